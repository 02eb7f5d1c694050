"""Sharded and replicated training, held against one process."""

import pytest

from trainspec.spec import sources
from trainspec.spec.recipes import Recipe
from trainspec.spec.requirement import CORE, requirement
from trainspec.suite.parity.examples import examples

# They make equal micro-batches on two ranks and on three.
TWELVE = examples([2] * 12, [5] * 12)
ADAMW = {"optimizer": "adamw", "learning_rate": 2.0**-6}
SETTINGS = {
    "plain": {},
    "accumulate": {"accumulate": 3},
    # Far below the gradient's norm, so that the update is in proportion to the limit over the norm that was taken.
    "clip": {"clip_global_norm": 2.0**-4, "learning_rate": 1.0},
    "clip-accumulate": {"clip_global_norm": 2.0**-4, "learning_rate": 1.0, "accumulate": 2},
    "adamw": {**ADAMW, "accumulate": 2},
}


def spread(parity, recipe, replicas=2, **changes):
    """Over several ranks, which shard what they can. The same must hold of plain replicas."""
    return recipe.but(replicas=replicas, sharded=parity.has("sharded"), **changes)


@requirement("SHARD-001", CORE, sources.SHARDING)
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=list(SETTINGS))
def test_sharded_equals_one_process(parity, settings):
    """Ranks, sharded or not, make the updates of one process on the whole batch, with accumulation and clipping too."""
    parity.conforms(spread(parity, Recipe(TWELVE, updates=3, **settings)), to="SHARD-001")


@requirement("SHARD-002", CORE, sources.report("deepspeedai/DeepSpeed#7985"))
@pytest.mark.parametrize("accumulate", [1, 2])
def test_sharded_equals_one_process_in_bfloat16(parity, accumulate):
    """In bfloat16, the update of several ranks is that of one process on the same micro-batches.

    The learning rate is so large that the update does not drown in the rounding of the weights.
    """
    recipe = Recipe(TWELVE, dtype="bfloat16", learning_rate=16.0, accumulate=2 * accumulate)
    parity.same_updates(recipe, spread(parity, recipe, accumulate=accumulate))


@requirement("SHARD-003", CORE, sources.SHARDING)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sharded_resume_is_exact(parity, dtype):
    """A run on several ranks that is saved and resumed ends on the weights of an uninterrupted one."""
    recipe = spread(parity, Recipe(TWELVE, updates=4, accumulate=2, dtype=dtype, **ADAMW))
    parity.conforms(recipe.but(stop_at=2), recipe, to="SHARD-003")


@requirement("SHARD-004", CORE, sources.SHARDING)
@pytest.mark.parametrize(("first", "second"), [(2, 3), (2, 1)], ids=["2_to_3", "2_to_1"])
def test_resume_on_another_number_of_ranks(parity, first, second):
    """A checkpoint that is resumed on another number of ranks goes on as one process would have."""
    recipe = Recipe(TWELVE, updates=4, **ADAMW)
    parity.conforms(spread(parity, recipe, first, stop_at=2), spread(parity, recipe, second), to="SHARD-004")
