"""Handlers, in the driver and in the loop: early stopping, the best checkpoint, progress, and saved state."""

import json
import os
import shutil
import sys
from math import inf, nan
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.applications import PowerCut, Run, Watcher, at, chased, cut_power, saved_steps
from trainspec.suite.api.helpers import Terminal, caught_warnings, stored_in, summaries_in
from trainspec.suite.api.runs import Run as Job
from trainspec.suite.api.runs import each_entry, part_of
from trainspec.suite.api.tables import table


def scored(api, model_dir, scores, *handlers, **options):
    """A run that validates after each iteration, with these metrics."""
    options = {"final_iter": len(scores), "validation_every_n": 1, **options}
    return Run(api, model_dir, scores=scores, handlers=handlers, **options)


def assert_best_is(step, logdir, folder="best"):
    __tracebackhide__ = True
    best = os.path.join(logdir, folder)
    assert saved_steps(best) == [step]
    assert len(list(Path(best).glob("*.index"))) == 1
    assert_close(stored_in(best)["weight"], chased(step)[0], "the best checkpoint's weight")


@requirement("DRIVER-030", SAFETY, sources.OURS)
@table(
    "options scores last",
    [
        ("default", {}, [3, 2, 2, 2, 2, 2, 2, 0], 7),
        ("patience_1", {"patience": 1}, [3, 2, 2.5, 0], 3),
        ("patience_2", {"patience": 2}, [5, 6, 4, 7, 3.9, 6, 5, 0], 7),
        ("improving", {"patience": 2}, [4, 3, 2, 1], 4),
        ("min_delta", {"patience": 2, "min_delta": 1}, [9, 8.5, 7.5, 7, 6.5, 0], 5),
        ("max", {"patience": 2, "mode": "max"}, [1, 3, 2, 3, 9], 4),
        ("max_min_delta", {"patience": 2, "mode": "max", "min_delta": 1}, [1, 3, 3.5, 4, 9], 4),
    ],
)
def test_early_stopping(api, options, scores, last):
    """`EarlyStopping` ends training once `patience` validations in a row fail to beat the best by over `min_delta`."""
    assert scored(api, None, scores, api.EarlyStopping("score", **{"mode": "min", **options})).last == last


@requirement("DRIVER-031", SAFETY, sources.OURS)
@table("mode scores", [("min", "min", [nan, 5, nan, 4, nan, nan, 0]), ("max", "max", [nan, 4, -inf, 5, nan, nan, 9])])
def test_early_stopping_on_nan(api, mode, scores):
    """For `EarlyStopping`, NaN is no improvement and does not hide later ones."""
    assert scored(api, None, scores, api.EarlyStopping("score", patience=2, mode=mode)).last == 6


@requirement("DRIVER-032", SAFETY, sources.OURS)
def test_early_stopping_across_a_resume(api, logdir):
    """After a resume `EarlyStopping` knows the best value and the wait up to the checkpoint. A stopped run stays so."""

    def resume(**options):
        return scored(
            api, logdir, [3, nan, 4, 5, 4, 0, 0], api.EarlyStopping("score", patience=4, mode="min"), **options
        )

    with pytest.raises(PowerCut):
        resume(save_every_n=2, after=at("T4", cut_power))
    assert resume().iterations == "T3 V3 T4 V4 T5 V5"
    assert resume().calls == ["begin5", "end5"]


@requirement("DRIVER-033", SAFETY, sources.OURS, quick=None)
@table("options step", [("min", {}, 2), ("max", {"mode": "max"}, 3)])
def test_best_checkpoint(api, logdir, options, step):
    """`BestCheckpoint` keeps the first checkpoint with the best metric in "best", and leaves the others as they are."""
    scored(api, logdir, [3, 1, 5, 1, 5, 2], api.BestCheckpoint("score", **{"mode": "min", **options}))
    assert_best_is(step, logdir)
    assert saved_steps(logdir) == [6]


@requirement("DRIVER-034", SAFETY, sources.OURS)
@table("mode step", [("min", "min", 4), ("max", "max", 2)])
def test_nan_is_never_best(api, logdir, mode, step):
    """NaN never counts as the best metric, and does not block later ones."""
    saved_after_nan = []
    look = at("T2", lambda _: saved_after_nan.extend(saved_steps(os.path.join(logdir, "best"))))
    scored(api, logdir, [nan, 3, nan, 2, nan], api.BestCheckpoint("score", mode=mode), after=look)
    assert saved_after_nan == []
    assert_best_is(step, logdir)


@requirement("DRIVER-035", SAFETY, sources.OURS, quick=None)
def test_best_checkpoint_across_a_resume(api, logdir):
    """After a resume only a better metric replaces the best checkpoint, unless that has been deleted."""
    scores = [3, 1, 4, 2, 0.5, 7]
    for final_iter, step in [(3, 2), (4, 2), (5, 5)]:
        scored(api, logdir, scores, api.BestCheckpoint("score", mode="min"), final_iter=final_iter)
        assert_best_is(step, logdir)
    shutil.rmtree(os.path.join(logdir, "best"))
    scored(api, logdir, scores, api.BestCheckpoint("score", mode="min"))
    assert_best_is(6, logdir)


@requirement("DRIVER-036", SAFETY, sources.OURS, quick=None)
def test_several_best_checkpoints(api, logdir):
    """Each `BestCheckpoint` follows its own metric, "loss" by default, in its own folder. Sharing one is refused."""
    with pytest.raises(ValueError):
        scored(api, logdir, [0], api.BestCheckpoint(), api.BestCheckpoint("score", mode="min"))
    # Validation's loss only grows.
    other = api.BestCheckpoint("score/negated", mode="min", folder="other")
    handlers = api.BestCheckpoint(), other, api.EarlyStopping(patience=2)
    assert scored(api, logdir, [1, 5, 2, 9], *handlers).last == 3
    assert_best_is(1, logdir)
    assert_best_is(2, logdir, "other")


@requirement("DRIVER-037", SAFETY, sources.OURS, quick=None)
def test_unreadable_score_file(api, logdir):
    """A score file that is damaged, or from a later version, is a `ValueError` that names it."""
    scored(api, logdir, [1], api.EarlyStopping("score", mode="min"))
    (path,) = Path(logdir).glob("*.json")
    stored = json.loads(path.read_text())
    for content in (path.read_text()[:-5], "{}", "[]", json.dumps({**stored, "version": stored["version"] + 1})):
        path.write_text(content)
        with pytest.raises(ValueError, match=path.name):
            scored(api, logdir, [1, 2], api.EarlyStopping("score", mode="min"))


@requirement("DRIVER-038", SAFETY, sources.OURS)
@pytest.mark.parametrize(
    ("handler", "name", "value"),
    [
        ("EarlyStopping", "mode", "lowest"),
        ("EarlyStopping", "patience", 0),
        ("EarlyStopping", "min_delta", -1),
        ("BestCheckpoint", "mode", "lowest"),
        ("BestCheckpoint", "folder", ""),
        ("BestCheckpoint", "folder", "a/b"),
        ("BestCheckpoint", "folder", ".."),
    ],
)
def test_bad_handler_arguments(api, handler, name, value):
    """A handler's bad argument is a `ValueError` that names it."""
    with pytest.raises(ValueError, match=name):
        getattr(api, handler)(**{name: value})


@requirement("DRIVER-039", SAFETY, sources.OURS, quick=None)
def test_handlers_that_cannot_work(api):
    """A metric that validation does not give, or a `BestCheckpoint` with no `model_dir`, is a `ValueError`."""
    with pytest.raises(ValueError, match="accuracy"):
        scored(api, None, [1], api.EarlyStopping("accuracy"))
    with pytest.raises(ValueError, match="model_dir"):
        scored(api, None, [1], api.BestCheckpoint())


@requirement("DRIVER-040", SAFETY, sources.OURS, quick=None)
def test_progress_is_quiet_off_a_terminal(api, capsys):
    """`ProgressHandler` prints nothing when standard error is no terminal."""

    def printed(*handlers):
        scored(api, None, [1, 2], *handlers)
        return capsys.readouterr()

    printed()  # TensorFlow gives some notices only once.
    assert printed(api.ProgressHandler()) == printed()


@requirement("DRIVER-041", SAFETY, sources.OURS)
def test_progress_shows_on_a_terminal(api, monkeypatch):
    """On a terminal `ProgressHandler` shows the iteration, out of how many, and the training loss."""
    handler, terminal = api.ProgressHandler(), Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("LINES", "40")
    Run(api, initial_iter=6, final_iter=7, validation_every_n=1, handlers=[handler])
    shown = terminal.getvalue()
    last = shown.rpartition("\r")[2]
    assert "6/7" in shown and "7/7" in last and last.endswith("\n"), shown
    assert f"loss={(7 - 0.5) ** 2}" in last


each_loop = pytest.mark.parametrize("entry", ["train", "gan_train"])


@requirement("LOOP-029", SAFETY, sources.OURS)
@each_loop
def test_score_handlers_in_the_loop(target, entry, logdir):
    """`EarlyStopping` and `BestCheckpoint` work in `train` and `gan_train`, and remember their metrics on a resume."""

    def arguments():
        score = tf.gather([nan, 3, 1, 4, 2, 5, 0, 0, 0], tf.train.get_global_step())
        handlers = target.api.EarlyStopping("loss", patience=3), target.api.BestCheckpoint("loss")
        return {"handlers": handlers, "validation": {"loss": score}, "validation_every_n": 1}

    def resume(last_step):
        return Job(target, entry, logdir, options=arguments).to(last_step)

    assert [resume(3), resume(8), resume(8)] == [[1, 2, 3], [4, 5], []]
    assert saved_steps(os.path.join(logdir, "best")) == [2]
    Job(target, entry, os.path.join(logdir, "best")).assert_unbroken_at(2)
    Job(target, entry, logdir).assert_unbroken_at(5)


@requirement("LOOP-030", SAFETY, sources.OURS)
@each_loop
@pytest.mark.parametrize("form", ["tensors", "function"])
def test_validation_in_the_loop(target, entry, logdir, form):
    """The loop validates at each multiple of its interval, and gives handlers and TensorBoard a round's means."""
    watcher, values = Watcher(), iter([1.0, 3.0, 5.0, 9.0])

    def arguments():
        score = tf.py_func(lambda: next(values), [], tf.float64)
        validation = {"score": score} if form == "tensors" else lambda session: {"score": session.run(score)}
        return {
            "handlers": [target.api.Handler(), watcher],
            "validation": validation,
            "validation_every_n": 2,
            "validation_max_iter": 2,
        }

    Job(target, entry, logdir, options=arguments).to(5)
    assert " ".join(watcher.calls) == "begin0 T1 T2 V2 V2 validated2 T3 T4 V4 V4 validated4 T5 end5"
    assert watcher.validations == {2: {"score": 2}, 4: {"score": 7}}
    assert summaries_in(os.path.join(logdir, "validation")) == {"score": {2: 2, 4: 7}}


@requirement("CHECKPOINT-048", SAFETY, sources.OURS)
@each_entry
def test_handler_state_resumes(target, entry, logdir):
    """A handler's state is saved with each checkpoint, and a resume brings back that of the one it goes on from."""

    class Counter(target.api.Handler):
        steps = 0

        def after_iteration(self, message):
            self.steps += 1

        def state_to_save(self):
            return {"steps": self.steps}

        def restore_state(self, state):
            self.steps = state["steps"]

    def counted_to(last_step):
        counter = Counter()
        Job(target, entry, logdir, save_often=True, options=lambda: {"handlers": [counter]}).to(last_step)
        return counter.steps

    assert counted_to(4) == 4
    part_of(logdir, 4, "index").write_bytes(b"damaged")
    with caught_warnings():
        assert counted_to(6) == 6
