"""Sets up the watch in a new Python process. To add a framework, write its observer and give it a row here."""

from __future__ import annotations

import functools
import importlib
import sys

from trainspec.watch.inside import children, endings, orders, renames, saves
from trainspec.watch.inside.patching import when_imported
from trainspec.watch.inside.publishing import libraries, requests
from trainspec.watch.inside.witness import witness

_OBSERVERS = {
    "torch": "pytorch.observer",
    "tensorflow": "tf.observer",
    "keras": "keras.observer",
    "numpy.random": "chance",
}


def start() -> None:
    witness.begin(orders.received())
    sys.dont_write_bytecode = True
    children.install()
    endings.install()
    renames.install()
    if witness.orders.saves:
        saves.install()
    if not witness.orders.publishes:
        requests.install()
        libraries.install()
    for framework, observer in _OBSERVERS.items():
        when_imported(framework, functools.partial(_observe, framework, observer))


def _observe(framework: str, observer: str) -> None:
    if framework == "keras" and not getattr(sys.modules["keras"], "__version__", "").startswith("3"):
        return  # Its tapes and sessions are still seen.
    with witness.guard():
        importlib.import_module(f"{__package__}.{observer}").install()
