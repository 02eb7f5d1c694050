"""What trainlib's messages, driver and towers do beyond the suite, and what the suite accepts of older messages."""

import json
import types

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import trainlib
from trainlib.core.logdir import notes
from trainlib.core.outline import as_handlers
from trainspec.harness.target import Api
from trainspec.suite.api import test_messages as requirements
from trainspec.suite.api.applications import Run
from trainspec.suite.api.towered import TowerRun, examples


def test_message_keeps_the_private_names_that_niftynet_tests_read():
    message = trainlib.IterationMessage()
    message.current_iter_output = "output"
    assert message._current_iter_output == "output"
    message.current_iter = 3
    assert message._current_iter_tic > 0 and message._current_iter_output is None


def test_suite_accepts_the_forms_of_earlier_releases(monkeypatch):
    phases = {name: value.capitalize() for name, value in requirements.PHASES.items()}
    for name, value in {**phases, "_PHASES": tuple(phases.values())}.items():
        monkeypatch.setattr(trainlib.core.messages, name, value)

    class EarlierMessage(trainlib.IterationMessage):
        def __init__(self):
            super().__init__()
            self.should_stop = False

    api = Api(types.SimpleNamespace(**{**vars(trainlib), **phases, "IterationMessage": EarlierMessage}))
    assert api.IterationMessage().to_console_string().startswith("Training iter 0")
    requirements.test_constants(api)
    requirements.test_new_message(api)
    requirements.test_flags_follow_phase(api, "VALID")
    requirements.test_console_string(api, "TRAIN", {"loss": 0.5}, "loss=0.5")
    requirements.test_console_string_of_other_output(api, None)
    requirements.test_any_sequence_of_changes(api)


SCORE_FILE = """
{"version": 2, "scores": [[1, "2.0"]]}
[2, "nan"]
[3, "0.5"]
"""


def test_score_files_have_the_documented_format(tmp_path):
    handlers = [trainlib.EarlyStopping("score", mode="min"), trainlib.BestCheckpoint("score/negated", mode="max")]
    Run(trainlib, tmp_path, scores=[2, np.nan, 0.5], final_iter=3, validation_every_n=1, handlers=handlers)
    assert (tmp_path / "early_stopping.score.json").read_text() == SCORE_FILE.lstrip()
    lines = (tmp_path / "best.score_negated.json").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"version": 2, "scores": [[1, "-2.0"]]}, [3, "-0.5"]]


def test_scores_are_kept_where_files_cannot_be_appended_to(tmp_path, monkeypatch):
    def refuse(path, entry):
        raise OSError("refused by the test")

    monkeypatch.setattr(notes, "append", refuse)
    Run(trainlib, tmp_path, final_iter=3, validation_every_n=1, handlers=[trainlib.EarlyStopping()])
    assert len(notes.read(str(tmp_path / "early_stopping.loss.json"), "scores", list)) == 3


def test_a_keras_callback_is_no_handler():
    callback = tf.keras.callbacks.Callback

    class Mixed(callback, trainlib.Handler):
        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs)

    class Bridged(Mixed):
        def after_epoch(self, message):
            self.on_epoch_end(0)

    with pytest.raises(TypeError, match="Keras callbacks"):
        as_handlers([callback()])
    with pytest.raises(TypeError, match=r"Mixed\.on_epoch_end"):
        as_handlers([Mixed()])
    assert as_handlers([Bridged()])


def test_layers_train_on_two_towers_as_on_one():
    """A layer adds its regularizer once, inside the first tower's name scope, yet it belongs to every tower."""
    try:
        layers = tf.layers
        layers.dense  # noqa: B018
    except (AttributeError, ImportError):
        pytest.skip("Keras 3 has no tf.compat.v1.layers.")

    def model(batch, is_training):
        options = {"kernel_initializer": tf.ones_initializer(), "kernel_regularizer": tf.nn.l2_loss}
        output = layers.dense(batch["x"], 1, **options)[:, 0]
        layers.batch_normalization(batch["x"], training=is_training, momentum=0.5)
        return tf.reduce_mean(tf.square(output - batch["y"]))

    one, two = (TowerRun(trainlib, [model] * count, examples(7), examples(3)) for count in (1, 2))
    np.testing.assert_allclose(two.state["dense/kernel"], one.state["dense/kernel"], rtol=1e-12)
    assert two.results["validation"] == pytest.approx(one.results["validation"], rel=1e-12)
    assert two.state["batch_normalization/moving_mean"].all()
