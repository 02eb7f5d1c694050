"""examples/train_towers.py, in a short form."""

import re
import runpy
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_towers.py"))


def test_learns_the_digits_and_resumes(example, tmp_path, capsys):
    example["main"]([str(tmp_path), "--epochs", "3"])
    printed = capsys.readouterr().out
    accuracies = dict(re.findall(r"(\w+): loss \S+, accuracy (\S+)", printed))
    assert set(accuracies) == {"training", "validation", "test"}
    assert float(accuracies["validation"]) > 0.85 and float(accuracies["test"]) > 0.85
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("-69")
    assert tf.train.latest_checkpoint(str(tmp_path / "best"))

    example["main"]([str(tmp_path), "--epochs", "3"])
    assert capsys.readouterr().out.splitlines() == [line for line in printed.splitlines() if line.startswith("test")]


def test_build_gives_a_train_op_that_needs_no_feeds(example):
    with tf.Graph().as_default():
        train_op = example["build"]()
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            losses = [session.run(train_op) for _ in range(40)]
    assert losses[-1] < losses[0] / 2
