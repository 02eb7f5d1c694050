"""The framework's own schedules. Under SGD, each update shows its learning rate."""

from math import nan

import pytest

from trainspec.oracle.epochs import expected_cycles
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.scenario import Optimizer
from trainspec.spec.settings import Curve
from trainspec.spec.tolerances import UPDATE
from trainspec.suite.behaviour.jobs import job, scored
from trainspec.suite.behaviour.scenarios import STEPS, scenario_of

each_end = pytest.mark.parametrize("end", [0.0, 0.25])


def assert_follows(checker, *kind, **settings):
    checker.follows_oracle((scenario_of("mlp").but(curve=Curve(*kind, **settings)), STEPS))


@requirement("SCHEDULE-004", CORE, sources.SCHEDULERS)
@pytest.mark.parametrize("warmup", [1, 4])
def test_warm_up(checker, warmup):
    """A warm-up of n updates starts at 0, and reaches the full learning rate after n."""
    assert_follows(checker, "constant", warmup=warmup)


@requirement("SCHEDULE-005", CORE, sources.SCHEDULERS)
@each_end
def test_linear(checker, end):
    """Linear decay reaches its end value after its length, and stays there."""
    assert_follows(checker, "linear", end=end)


@requirement("SCHEDULE-006", CORE, sources.SCHEDULERS)
@each_end
@pytest.mark.parametrize("power", [0.5, 2.0])
def test_polynomial(checker, power, end):
    """Polynomial decay follows its power to its end value, and stays there."""
    assert_follows(checker, "polynomial", power=power, end=end)


@requirement("SCHEDULE-007", CORE, sources.paper("Loshchilov and Hutter, arXiv:1608.03983"))
@each_end
def test_cosine(checker, end):
    """Cosine decay takes half a wave from the full learning rate to its end value."""
    assert_follows(checker, "cosine", length=STEPS - 1, end=end)


@requirement("SCHEDULE-008", CORE, sources.paper("Loshchilov and Hutter, arXiv:1608.03983"))
@pytest.mark.parametrize(("length", "growth"), [(4, 1), (3, 2)])
def test_cosine_restarts(checker, length, growth):
    """A cosine with restarts is back at the full learning rate on the very update at which each period begins."""
    assert_follows(checker, "cosine_restarts", length=length, growth=growth)


@requirement("SCHEDULE-009", CORE, sources.docs("PyTorch's MultiStepLR, and Optax"))
def test_piecewise(checker):
    """A piecewise constant learning rate changes once as many updates are finished as a boundary says."""
    assert_follows(checker, "piecewise", boundaries=(3, 8))


@requirement("SCHEDULE-010", CORE, sources.SCHEDULERS)
def test_interpolated(checker):
    """An interpolated learning rate meets its value at each boundary, and keeps the last one."""
    assert_follows(checker, "interpolated", boundaries=(3, 8))


@requirement("SCHEDULE-011", CORE, sources.report("google-deepmind/optax#1403"))
@pytest.mark.parametrize("boundaries", [(0, 4), (1, 2, 3), (STEPS - 1, STEPS)], ids=["zero", "adjacent", "last"])
@pytest.mark.parametrize("kind", ["piecewise", "interpolated"])
def test_boundaries_at_the_edges(checker, kind, boundaries):
    """A boundary may be at 0, next to another one, or at the run's end."""
    assert_follows(checker, kind, boundaries=boundaries)


@requirement("SCHEDULE-012", CORE, sources.SCHEDULERS)
@pytest.mark.parametrize("kind", ["linear", "polynomial", "cosine", "cosine_restarts", "piecewise"])
def test_decay_takes_over_from_the_warm_up(checker, kind):
    """A decay counts from the end of its warm-up, with no update skipped or repeated at the hand-over."""
    assert_follows(checker, kind, warmup=4, length=4 if kind == "cosine_restarts" else 8, boundaries=(2, 5))


@requirement("SCHEDULE-013", CORE, sources.LOOPS)
@pytest.mark.parametrize("case", ["plain", "accumulate"])
def test_schedule_by_epoch(checker, case):
    """A schedule that counts epochs holds its learning rate through each, and steps once at its end."""
    checker.optional("linear")
    checker.fits_oracle(job(f"epoch_curve-{case}", epochs=3))


@requirement("SCHEDULE-014", CORE, sources.report("Lightning-AI/pytorch-lightning#21307"))
def test_short_epochs_count(checker):
    """An epoch that is ended early counts as one for the schedule."""
    checker.optional("linear")
    checker.fits_oracle(job("epoch_curve", epochs=3, batches_per_epoch=2))


@requirement("SCHEDULE-015", CORE, sources.docs("Keras' ReduceLROnPlateau"))
@pytest.mark.parametrize("patience", [1, 2])
def test_plateau(checker, patience):
    """When `patience` validations in a row have not beaten the best, the next update has a lower learning rate."""
    checker.fits_oracle(scored([3, 2, 4, 4, 1, 2], curve=Curve("plateau", patience=patience)))


@requirement("SCHEDULE-016", CORE, sources.SCHEDULERS)
def test_plateau_where_higher_is_better(checker):
    """Where a higher metric is better, a plateau is one of falling or equal metrics."""
    checker.fits_oracle(scored([1, 2, 3, 3, 2, 4], "max", curve=Curve("plateau")))


@requirement("SCHEDULE-017", SAFETY, sources.OURS)
def test_plateau_waits_again_after_a_cut(checker):
    """After a reduction, a plateau waits its whole patience again, and still counts from the best metric."""
    checker.fits_oracle(scored([1, 5, 4, 3, 2, 2, 2], curve=Curve("plateau")))


@requirement("SCHEDULE-018", SAFETY, sources.OURS)
def test_nan_is_a_plateau(checker):
    """For a plateau, NaN is no improvement, and does not hide later ones."""
    checker.fits_oracle(scored([nan, 3, 2, nan, nan, 1, 1], curve=Curve("plateau")))


@requirement("SCHEDULE-019", CORE, sources.LOOPS)
def test_schedule_runs_on_across_epochs(checker):
    """A schedule that counts updates runs on across epochs, and counts a partial batch's update too."""
    checker.optional("cosine", "warmup")
    checker.fits_oracle(job("partial", curve=Curve("cosine", length=9, warmup=3)))


@requirement("SCHEDULE-020", SAFETY, sources.OURS)
@pytest.mark.parametrize("kind", ["constant", "cosine", "plateau"])
def test_small_learning_rate(checker, kind):
    """A very small learning rate is used as given, and decays from there. No floor that nobody asked for raises it."""
    checker.needs_the_oracle()
    if kind == "constant":
        scenario = job("plain", epochs=1, optimizer=Optimizer("sgd", 2.0**-30))
    elif kind == "cosine":
        scenario = job("plain", epochs=1, optimizer=Optimizer("sgd", 2.0**-20), curve=Curve("cosine"))
    else:
        # No smaller, because PyTorch's plateau documents that it ignores a reduction of less than 1e-8.
        scenario = scored([1, 2, 2, 2], optimizer=Optimizer("sgd", 2.0**-20), curve=Curve("plateau"))
    # In float32, only a variable that starts at 0 shows so small an update.
    scenario.problem.initial["output/bias"][:] = 0
    trace = checker.fit(scenario)
    cycles = expected_cycles(trace, checker.dialect)
    assert len(trace.steps) == len(cycles), f"There should be {len(cycles)} updates, not {len(trace.steps)}."
    for step, cycle in zip(trace.steps, cycles):
        what = f"after update {step.number}, at the learning rate {cycle.rate:.3g}, output/bias"
        assert_close(step.variables["output/bias"], cycle.step.variables["output/bias"], what, UPDATE)


@requirement("SCHEDULE-022", SAFETY, sources.OURS)
@each_end
def test_cosine_holds_its_end_value(checker, end):
    """A run that outlasts its cosine decay stays at the end value, and does not climb the next wave."""
    checker.needs("cosine_holds")
    assert_follows(checker, "cosine", length=5, end=end)
