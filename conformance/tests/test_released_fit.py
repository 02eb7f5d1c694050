"""The checkpoints that `fit` wrote in format version 1 still open whole.

The released code made the files in released/fit/, from program.py. Never regenerate them.
"""

import importlib
import json
import shutil
import warnings
from pathlib import Path

import pytest
import tensorflow as tf
from packaging.version import Version

import trainlib

pytestmark = pytest.mark.skipif(Version(tf.__version__).release < (2, 16), reason="fit needs TensorFlow 2.16")

RELEASED = Path(__file__).parent / "released" / "fit"
EXPECTED = json.loads((RELEASED / "expected.json").read_text("utf-8"))


@pytest.fixture
def program():
    return importlib.import_module("released.fit.program")


@pytest.fixture
def logdir(tmp_path):
    shutil.copytree(RELEASED / "logdir", tmp_path / "run")
    assert json.loads(tf.train.load_variable(str(tmp_path / "run"), "trainlib"))["version"] == 1
    return tmp_path / "run"


def test_a_resume_ends_as_the_released_run_did(program, logdir):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert program.train(logdir, program.LAST_STEP) == pytest.approx(EXPECTED["last"], abs=1e-5)


def test_restore_best_loads_the_released_best(program, logdir):
    assert program.train(logdir, program.LAST_STEP, restore_best=True) == EXPECTED["best"]


@pytest.mark.parametrize(("folder", "expected"), [("", "stopped"), ("best", "best")])
def test_warm_start(program, logdir, folder, expected):
    model = program.build()
    trainlib.warm_start(model, logdir / folder)
    assert program.weights_of(model) == EXPECTED[expected]
