"""Loss scaling, overflows and 16-bit types."""

import numpy as np
import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.runs import assert_same_updates
from trainspec.spec.scenario import Optimizer
from trainspec.suite.behaviour.jobs import fast_sgd, job
from trainspec_fixtures import tables

WAYS = {"loss_scale": {"loss_scale": 1024.0}, "skip_overflows": {"skip_overflows": True}}
each_way = pytest.mark.parametrize("way", WAYS)


def assert_scale_cancels(checker, case, scale=1024.0):
    scaled = checker.fit(job(case, loss_scale=scale))
    assert_same_updates(checker.fit(job(case)), scaled)


def overflowing(case, way, example):
    return job(case, problem=tables.overflowing(tables.mlp(), example), **WAYS[way])


def one_wide_step(dtype):
    """Tensors that are longer than any SIMD vector, and no multiple of one."""
    return job("plain", problem=tables.mlp(width=27), dtype=dtype, batch_size=24, epochs=1)


@requirement("PRECISION-001", CORE, sources.report("keras-team/keras#21233"))
@pytest.mark.parametrize("scale", [2.0, 32768.0])
@pytest.mark.parametrize("case", ["sgd", "adam"])
def test_loss_scale_cancels_out(checker, case, scale):
    """A scaled loss gives the updates of the unscaled one."""
    assert_scale_cancels(checker, case, scale)


@requirement("PRECISION-002", CORE, sources.MIXED_PRECISION)
@each_way
@pytest.mark.parametrize("example", [0, 9])
def test_overflow_skips_the_update(checker, example, way):
    """An update whose gradient is not finite moves no weight and no optimizer state, be it the first or not."""
    checker.fits_oracle(overflowing("adam", way, example))


@requirement("PRECISION-003", CORE, sources.MIXED_PRECISION)
@pytest.mark.parametrize("clip", ["clip_global", "clip_value"])
def test_clipping_follows_unscaling(checker, clip):
    """A clipping limit holds for the true gradient, not for the scaled one."""
    assert_scale_cancels(checker, clip)


@requirement("PRECISION-004", CORE, sources.MIXED_PRECISION)
@pytest.mark.parametrize("case", ["accumulate", "penalty"])
def test_all_of_the_gradient_is_unscaled_once(checker, case):
    """Every micro-batch's gradient, and a regularization loss's, is scaled and unscaled exactly once."""
    assert_scale_cancels(checker, case)


@requirement("PRECISION-005", CORE, sources.MIXED_PRECISION)
@each_way
def test_overflow_spares_the_weights_from_decay(checker, way):
    """A skipped update applies no weight decay either."""
    checker.optional("no_decay")
    checker.fits_oracle(overflowing("weight_decay", way, 9))


@requirement("PRECISION-006", CORE, sources.report("pytorch/pytorch#191763"))
@pytest.mark.parametrize("optimizer", ["sgd", "momentum"])
def test_bfloat16_updates_every_entry(checker, optimizer):
    """In bfloat16, every entry gets its update, to within that type's rounding."""
    checker.fits_oracle(one_wide_step("bfloat16").but(optimizer=Optimizer(optimizer, 2.0)))


@requirement("PRECISION-007", CORE, sources.MIXED_PRECISION)
def test_mixed_precision_keeps_small_updates(checker):
    """With bfloat16 arithmetic the weights stay float32, so that an update too small for bfloat16 is not lost."""
    checker.needs_the_oracle()
    scenario = one_wide_step("mixed_bfloat16")
    start = scenario.problem.initial["output/kernel"]
    slow = checker.fit(scenario.but(optimizer=Optimizer("sgd", 2.0**-10))).steps[0].variables["output/kernel"]
    fast = checker.fits_oracle(fast_sgd(scenario)).steps[0].variables["output/kernel"]
    error = np.abs((slow - start) * 2.0**10 - (fast - start)).max() / np.abs(fast - start).max()
    assert error < 0.01, f"At a learning rate of 2^-10, the update is off by {error:.0%} of its largest entry."


@requirement("PRECISION-008", CORE, sources.MIXED_PRECISION)
@each_way
def test_overflow_inside_a_window(checker, way):
    """A micro-batch that overflows spoils neither the weights nor the accumulation cycles after its own."""
    checker.conforms(overflowing("momentum-accumulate", way, 9), to="PRECISION-008")


@requirement("PRECISION-009", CORE, sources.MIXED_PRECISION)
def test_overflow_on_one_replica(checker):
    """When one replica's share overflows, every replica skips the update."""
    checker.fits_oracle(overflowing("momentum-replicas", "loss_scale", 9))


@requirement("PRECISION-010", CORE, sources.MIXED_PRECISION)
def test_scale_backs_off(checker):
    """A loss scale that makes finite gradients overflow is lowered until training goes on."""
    checker.conforms(job("plain", loss_scale=2.0**127, weight_penalty=4.0, epochs=3), to="PRECISION-008")


@requirement("PRECISION-011", SAFETY, sources.OURS)
@each_way
def test_schedule_across_an_overflow(checker, way):
    """A skipped update leaves the schedule where it is, unless the dialect says that it counts."""
    checker.optional("linear")
    checker.fits_oracle(overflowing("curve", way, 9))


@requirement("LOG-008", SAFETY, sources.OURS)
@each_way
def test_logged_loss_across_an_overflow(checker, way):
    """A skipped update's loss counts in both the sum and the count of a logged mean, or in neither."""
    checker.needs_the_oracle()
    checker.conforms(overflowing("plain", way, 9).but(log_every=1), to="LOG-008")
