"""The environment variables of a process that runs the suite."""

from __future__ import annotations

import argparse
import gc
import os
from pathlib import Path

from trainspec.harness import devices
from trainspec.harness.options import device_of
from trainspec.harness.quiet import quieten_tensorflow


def own_the_process(options: argparse.Namespace, scratch: Path) -> None:
    """Settings that cannot be undone once a framework has read them, so they are not forced on a user's own tests."""
    # The models are tiny, and each worker has a core: large thread pools only get in each other's way.
    # Ops still run two at a time, so that races can happen.
    settings = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "2", "OMP_NUM_THREADS": "1"}
    settings.update(HYPOTHESIS_STORAGE_DIRECTORY=str(scratch / "hypothesis"))
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    # Tracing makes many objects that live as long as their case. At Python's threshold, collecting takes 6% of a run.
    gc.set_threshold(20_000)
    quieten_tensorflow()
    os.environ.update(devices.environment(device_of(options)))
