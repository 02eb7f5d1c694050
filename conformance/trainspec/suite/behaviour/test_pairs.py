"""The machinery in pairs, since that is where released bugs were."""

import itertools

import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, requirement
from trainspec.suite.behaviour.jobs import assert_resumes, job

# Each pair is a case of its own, so that a feature which a target lacks, or one known fault, hides no other pair.
PARTS = "accumulate partial shuffle curve clip_global weight_decay penalty subset batch_norm dropout loss_scale".split()  # noqa: SIM905


@requirement("COMBINE-003", CORE, sources.LOOPS)
@pytest.mark.parametrize("case", [f"{a}-{b}" for a, b in itertools.combinations([*PARTS, "validate_by_epoch"], 2)])
def test_machinery_works_in_pairs(checker, case):
    """Any two of accumulation, data, schedule, clipping, decay, regularization, layers, scaling, validation agree."""
    checker.optional("linear", "no_decay")
    checker.fits_oracle(job(f"momentum-{case}"))


@requirement("COMBINE-004", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("case", [*(part for part in PARTS if part not in ("shuffle", "dropout")), "validate_by_epoch"])
def test_each_part_resumes(checker, case):
    """Each of those parts comes through a resume at an epoch's end."""
    checker.optional("linear", "no_decay")
    assert_resumes(checker, job(f"momentum-{case}-save_by_epoch"), 6)


@requirement("COMBINE-005", CORE, sources.DATA_PARALLEL)
@pytest.mark.parametrize("case", ["partial", "subset", "loss_scale", "tied", "dropout", "tokens"])
def test_each_part_works_on_replicas(checker, case):
    """Partial batches, frozen and tied variables, loss scaling, dropout and sparse gradients work on replicas."""
    checker.fits_oracle(job(f"{case}-replicas"))


# Each shows a fault that no pair of its parts does.
MIXES = {
    "short_cycle-replicas": lambda: job("momentum-replicas", accumulate=4),
    "clip_each-loss_scale-accumulate": lambda: job("clip_each-loss_scale-accumulate"),
}


@requirement("COMBINE-007", CORE, sources.LOOPS)
@pytest.mark.parametrize("case", MIXES)
def test_any_mix_works(checker, case):
    """Any mix of the features that a target declares runs without an error, and makes the oracle's updates."""
    checker.fits_oracle(MIXES[case]())
