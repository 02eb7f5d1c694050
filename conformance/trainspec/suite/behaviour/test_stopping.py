"""Limits, early stopping, the best checkpoint, and a second fit. A scripted epoch has two updates."""

from math import nan

import numpy as np
import pytest

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.diagnosis import spans
from trainspec.spec.errors import AdapterError
from trainspec.spec.events import Ended
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.settings import UPDATE, Stopping
from trainspec.spec.tolerances import EXACT
from trainspec.suite.behaviour.jobs import job, may_be_a_refusal, scored

each_mode = pytest.mark.parametrize("mode", ["min", "max"])
# Names that leave no doubt about which way is better.
DIRECTIONS = {"accuracy": "max", "token_loss": "min"}
each_metric = pytest.mark.parametrize("metric", DIRECTIONS)


def better_by(mode, costs):
    return [cost if mode == "min" else -cost for cost in costs], mode


def assert_stops_in_time(checker, metrics, mode="min", **stopping):
    checker.conforms(scored(metrics, mode, stopping=Stopping(**stopping)), to="STOP-003")


def assert_keeps_the_best(checker, metrics, mode="min"):
    checker.conforms(scored(metrics, mode, keep_best=True), to="STOP-010")


def updates_of_each_fit(trace):
    return np.diff([0, *trace.counts_at(Ended, UPDATE)]).tolist()


def fit_without_a_mode(checker, metric, values, **changes):
    """The trace, or None if the trainer refuses to guess the metric's direction."""
    scenario = scored(values, **changes)
    validation = scenario.validation._replace(metric=metric, mode=None)
    try:
        return checker.fit(scenario.but(validation=validation))
    except Exception as error:
        if not may_be_a_refusal(error) or metric not in str(error):
            raise
    # It is a refusal only if a direction is all that was missing.
    checker.fit(scenario.but(validation=validation._replace(mode=DIRECTIONS[metric])))
    return None


def holds(content, array):
    return any(np.asarray(array, dtype).tobytes() in content for dtype in ("<f4", "<f8"))


@requirement("STOP-001", CORE, sources.LOOPS)
@pytest.mark.parametrize("epochs", [1, 3])
def test_epoch_limit(checker, epochs):
    """A limit of n epochs gives n whole epochs, with an update for each batch."""
    checker.conforms(job("plain", epochs=epochs), to="STOP-001 ACCUM-002")


@requirement("STOP-002", CORE, sources.LOOPS)
@pytest.mark.parametrize("limit", [1, 6, 7, 15])
def test_step_limit(checker, limit):
    """A limit of n steps gives n updates, within an epoch, at its end, and over as many epochs as that takes."""
    checker.conforms(job("plain", epochs=None), until_step=limit, to="STOP-002 ACCUM-002")


@requirement("STOP-003", CORE, sources.CALLBACKS)
@pytest.mark.parametrize("patience", [1, 3])
def test_patience(checker, patience):
    """Training stops when `patience` validations in a row have not beaten the best metric."""
    assert_stops_in_time(checker, [3, 2, 5, 4, 3, 6, 7], patience=patience)


@requirement("STOP-004", CORE, sources.CALLBACKS)
def test_improvement_starts_the_wait_again(checker):
    """An improvement starts the wait again, and a run that keeps improving reaches its limit."""
    assert_stops_in_time(checker, [5, 6, 4, 6, 3, 6, 2], patience=2)


@requirement("STOP-005", CORE, sources.CALLBACKS)
def test_higher_is_better(checker):
    """Where a higher metric is better, patience runs out on falling metrics and not on rising ones."""
    assert_stops_in_time(checker, [1, 2, 3, 2, 1, 0, 9], "max", patience=2)


@requirement("STOP-006", CORE, sources.CALLBACKS)
@each_mode
def test_a_tie_is_no_improvement(checker, mode):
    """A metric that only equals the best is no improvement."""
    assert_stops_in_time(checker, *better_by(mode, [3, 2, 2, 2, 1, 1]), patience=2)


@requirement("STOP-007", SAFETY, sources.OURS)
@pytest.mark.parametrize("metrics", [[3, nan, 2, nan, nan, 1], [nan, 3, 2, 1, 4, 4, 0]], ids=["later", "first"])
def test_nan_is_no_improvement(checker, metrics):
    """A metric of NaN is no improvement, and does not hide the ones after it."""
    assert_stops_in_time(checker, metrics, patience=2)


@requirement("STOP-008", SAFETY, sources.OURS)
@each_mode
def test_min_delta(checker, mode):
    """A gain of less than `min_delta` is no improvement. The dialect says whether small gains add up."""
    assert_stops_in_time(checker, *better_by(mode, [9, 8.375, 7.75, 7.625, 7.5, 0]), patience=2, min_delta=1.0)


@requirement("STOP-009", CORE, sources.CALLBACKS)
@each_mode
def test_zero_is_a_score(checker, mode):
    """A best metric of exactly 0 counts as any other, for patience and for the best checkpoint."""
    checker.optional("keep_best")
    scenario = scored(*better_by(mode, [1, 0, 3, 2, 1, 1]), stopping=Stopping(2), keep_best=True)
    checker.conforms(scenario, to="STOP-003 STOP-010" if checker.has("keep_best") else "STOP-003")


@requirement("STOP-010", CORE, sources.CALLBACKS)
@each_mode
@pytest.mark.parametrize("epoch", [1, 3, 4])
def test_best_checkpoint(checker, epoch, mode):
    """The best checkpoint holds the weights that had the best metric, be they the first, the last or between."""
    costs = [4, 2, 5, 3]
    costs[epoch - 1] = 1
    assert_keeps_the_best(checker, *better_by(mode, costs))


@requirement("STOP-011", SAFETY, sources.OURS)
def test_best_of_equals(checker):
    """Of two checkpoints with the best metric, the first is kept, unless the dialect says the last."""
    assert_keeps_the_best(checker, [3, 1, 2, 1, 2])


@requirement("STOP-012", SAFETY, sources.OURS)
@pytest.mark.parametrize("metrics", [[3, 2, nan, 4], [nan, 3, 2, 4]], ids=["later", "first"])
def test_nan_is_never_best(checker, metrics):
    """A metric of NaN never makes the best checkpoint, and does not block later ones."""
    assert_keeps_the_best(checker, metrics)


@requirement("STOP-013", CORE, sources.CALLBACKS)
@each_mode
def test_early_stop_restores_the_best(checker, mode):
    """A run that stops early and restores its best ends with that epoch's weights and statistics."""
    checker.optional("batch_norm")
    scenario = scored(*better_by(mode, [3, 1, 2, 2, 0]), "batch_norm", stopping=Stopping(2), restore_best=True)
    checker.conforms(scenario, to="STOP-013")


@requirement("STOP-014", CORE, sources.report("keras-team/keras#12511"))
def test_full_run_restores_the_best(checker):
    """The best weights are restored too when the run reaches its limit before patience runs out."""
    checker.conforms(scored([3, 1, 2], stopping=Stopping(5), restore_best=True), to="STOP-013")


@requirement("STOP-015", CORE, sources.LOOPS)
def test_final_weights_are_the_last(checker):
    """Unless it is asked to restore the best, a run ends with its last update's weights."""
    checker.optional("keep_best")
    checker.conforms(scored([3, 1, 2, 2, 0], stopping=Stopping(2), keep_best=True), to="STOP-015")


@requirement("STOP-016", CORE, sources.LOOPS)
@pytest.mark.parametrize("update", [4, 6])
def test_stop_request(checker, update):
    """A callback's request to stop ends the run after that update, in mid-epoch or at an epoch's end."""
    checker.conforms(job("plain", request_stop=update), to="STOP-016")


@requirement("STOP-017", CORE, sources.report("Lightning-AI/pytorch-lightning#19177"))
def test_request_does_not_outlive_its_fit(checker):
    """A request that stopped one fit does not stop the next."""
    found = updates_of_each_fit(checker.fit(job("plain", epochs=3, request_stop=6, second_fit=True)))

    def check(dialect):
        wanted = [6, 12 if dialect == "continues" else 18]
        assert found == wanted, f"The two fits should make {wanted} updates, and made {found}."

    checker.by_dialect("second_fit", check)


@requirement("STOP-018", CORE, sources.report("keras-team/keras#22967"))
def test_second_fit_has_its_own_best(checker):
    """A second fit that is a run of its own is judged by its own metrics, however good the first one's were."""
    checker.needs(second_fit="restarts")
    scenario = scored([4, 3, 2, 1, 9, 8, 7, 6], epochs=4, stopping=Stopping(2), second_fit=True)
    found = updates_of_each_fit(checker.fit(scenario))
    assert found == [8, 8], f"Both fits improve in every epoch. They should make 8 updates each, and made {found}."


@requirement("STOP-019", CORE, sources.report("keras-team/keras#4709"))
def test_second_fit_goes_on_from_the_first(checker):
    """A second fit starts from the weights that the first one left."""
    checker.optional("accumulate")
    trace = checker.fits_oracle(job("accumulate", request_stop=3, second_fit=True))
    assert len(trace.steps) > 3, "The second fit made no update."


@requirement("STOP-020", SAFETY, sources.OURS)
@each_metric
def test_early_stopping_without_a_mode(checker, metric):
    """Given no direction, early stopping follows a rising accuracy or a falling loss, or refuses to guess.

    The dialect may say that lower is always better.
    """
    values = [0.5, 0.625, 0.75, 0.25, 0.125, 0.375]
    trace = fit_without_a_mode(checker, metric, values, stopping=Stopping(2))

    def check(dialect):
        wanted = 5 if dialect == "by_name" and DIRECTIONS[metric] == "max" else 3
        found = len(trace.epochs)
        assert found == wanted, f"With the {metric} {values} it should stop after epoch {wanted}, not {found}."

    if trace is not None:
        checker.by_dialect("default_mode", check)


@requirement("STOP-021", SAFETY, sources.OURS)
@each_metric
def test_best_checkpoint_without_a_mode(checker, metric):
    """Given no direction, the best checkpoint has the highest accuracy or the lowest loss, or the trainer refuses.

    The dialect may say that lower is always better.
    """
    trace = fit_without_a_mode(checker, metric, [0.5, 0.75, 0.25, 0.625], keep_best=True)

    def check(dialect):
        epoch = 2 if dialect == "by_name" and DIRECTIONS[metric] == "max" else 3
        what = f"the checkpoint with the best {metric}, against the weights of epoch {epoch}"
        assert_close(trace.end.best, dict(trace.steps[2 * epoch - 1].variables), what, EXACT)

    if trace is not None:
        checker.by_dialect("default_mode", check)


@requirement("STOP-022", SAFETY, sources.OURS)
@pytest.mark.parametrize("use", ["keep_best", "restore_best"])
def test_best_weights_are_those_that_were_validated(checker, use):
    """With a moving average, the weights that are kept or restored as the best are those that validation evaluated."""
    checker.needs("validate_with_average")
    checker.needs_the_oracle()
    scenario = scored([3, 1, 2], case="average", stopping=Stopping(5), **{use: True})
    checker.conforms(scenario, to="VALID-011 STOP-010" if use == "keep_best" else "VALID-011 STOP-013")


@requirement("STOP-023", SAFETY, sources.OURS)
@pytest.mark.parametrize("way", ["validate_by_epoch", "validate_by_update"])
def test_best_checkpoint_holds_no_examples(checker, way):
    """The best checkpoint, which is the one that gets shared, holds no training example, even from mid-epoch."""
    checker.optional("shuffle")
    checker.needs("best_files")
    scenario = job(f"shuffle-{way}", epochs=1, keep_best=True)
    # The first validation is the best, when a shuffle buffer is at its fullest.
    end = checker.fit(scenario.but(validation=scenario.validation._replace(scores=(1, 1, 2)))).end
    files = end.best_files or {}
    # If the weights cannot be found in the files, finding no example would prove nothing.
    if not (end.best and any(holds(content, end.best["output/bias"]) for content in files.values())):
        raise AdapterError("Ended.best_files must hold the weights of Ended.best. Decompress any file that needs it.")
    for name, content in files.items():
        found = [index for index, inputs in enumerate(scenario.problem.table["inputs"]) if holds(content, inputs)]
        assert not found, f"The inputs of {spans(found)} of the training data can be read from {name}."
