"""Runs with the settings that frameworks have by default, and with what they work out by themselves."""

import pytest

from trainspec.oracle.epochs import expected_cycles
from trainspec.spec import defaults, sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.scenario import restarted
from trainspec.spec.tolerances import ROUNDING
from trainspec.suite.behaviour.jobs import job
from trainspec.suite.behaviour.scenarios import scenario_of

OPTIMIZER_DEFAULTS = {
    "pytorch": defaults.PYTORCH,
    "transformers": defaults.TRANSFORMERS,
    "keras": defaults.KERAS,
    "optax": defaults.OPTAX,
}
OPTIMIZER_CASES = [
    f"{name}-{framework}"
    for framework, optimizers in OPTIMIZER_DEFAULTS.items()
    for name, settings in optimizers.items()
    if any(value is not None for value in settings.values())
]
# What makes a run's number of updates harder to count than its examples over its batch size.
LENGTHS = {
    "short_cycle": lambda: job("curve", accumulate=4, epochs=3),
    "one_cycle": lambda: job("curve", accumulate=8, epochs=4),
    "partial-accumulate": lambda: job("curve-last_1", accumulate=5, epochs=3),
    "drop_last": lambda: job("curve-partial-drop_last"),
    "short_epochs": lambda: job("curve", batches_per_epoch=3),
    "replicas": lambda: job("curve-partial-replicas"),
}


@requirement("STEP-019", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", OPTIMIZER_CASES)
def test_optimizers_at_their_defaults(checker, case):
    """Each optimizer follows its formula at the settings that PyTorch, Transformers, Keras and Optax have by default.

    An adapter that leaves out a setting which has its framework's default value also checks that default.
    """
    name, framework = case.split("-")
    scenario = defaults.with_default_optimizer(job(name, epochs=3), OPTIMIZER_DEFAULTS[framework])
    initial = scenario.problem.initial
    for value in initial.values():
        value /= 4  # So that float32 holds an update at a small learning rate with digits to spare.
    if OPTIMIZER_DEFAULTS[framework][name].get("epsilon"):
        # So small an epsilon shows only beside gradients of its own size.
        scenario.problem.batches[0]["inputs"][:] *= [1, 2.0**-6, 2.0**-12, 2.0**-18, 2.0**-24]
    trace = checker.fits_oracle(scenario)
    # The weights move so little that a wrong setting could hide within the tolerance on their values.
    expected, actual = (
        {name: step.variables[name] - initial[name] for name in initial}
        for step in (expected_cycles(trace, checker.dialect)[-1].step, trace.steps[-1])
    )
    assert_close(actual, expected, "the change of the weights over the run", ROUNDING)


@requirement("CLIP-005", SAFETY, sources.OURS)
def test_clipping_at_norm_1(checker):
    """At the global norm of 1 that Transformers has by default, larger gradients are clipped and smaller ones not."""
    scenario = job("plain", clip_global_norm=1.0)
    scenario.problem.batches[0]["inputs"][:8] *= 4
    checker.fits_oracle(scenario)


@requirement("SCHEDULE-021", CORE, sources.LOOPS)
@pytest.mark.parametrize("case", LENGTHS)
def test_schedule_fits_the_run(checker, case):
    """A schedule keeps its length with short accumulation cycles, partial or dropped batches, and replicas.

    These are what a trainer can miscount when it sizes the schedule by the run's number of updates.
    """
    checker.optional("linear")
    checker.fits_oracle(LENGTHS[case]())


@requirement("RESUME-037", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("saving", ["save_by_epoch", "save_by_update"])
def test_resume_takes_the_newest_checkpoint(checker, saving):
    """A resume goes on from the newest of more than ten checkpoints, whose names may not sort as their numbers do."""
    checker.fits_oracle(job(saving, batch_size=24, epochs=13), cuts=[11])


@requirement("RESUME-038", SAFETY, sources.OURS)
def test_exclusions_from_decay_resume(checker):
    """Variables that are excluded from weight decay are still excluded after a resume."""
    scenario = scenario_of("adamw-mlp").but(weight_decay=2.0, no_decay=("hidden/bias", "output/bias"))
    checker.follows_oracle((scenario, 3), (restarted(scenario), 6))
