"""These cases run eagerly, on a target that has TensorFlow 2 mode."""

from __future__ import annotations

import pytest
import tensorflow as tf
from packaging.version import Version

from trainspec.harness.target import Api
from trainspec.spec.outcomes import Unsupported


@pytest.fixture(autouse=True)
def graph(api: Api) -> None:
    """Takes the place of the fixture that opens one."""
    if "create_train_step" not in api:
        raise Unsupported("create_train_step")
    if Version(tf.__version__).release < (2, 16):
        raise Unsupported("TensorFlow 2.16")
