"""Several micro-batches to one update."""

import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.runs import assert_same_updates
from trainspec.suite.behaviour.jobs import in_one_batch, job
from trainspec_fixtures import tables


def assert_equals_one_batch(checker, scenario):
    accumulated = checker.fit(scenario)
    assert_same_updates(checker.fit(in_one_batch(scenario)), accumulated)


@requirement("ACCUM-001", CORE, sources.report("Lightning-AI/pytorch-lightning#18619"))
@pytest.mark.parametrize("steps", [2, 3])
def test_micro_batches_equal_one_batch(checker, steps):
    """k micro-batches of one size give the update of one batch that holds them all."""
    assert_equals_one_batch(checker, job("plain", accumulate=steps))


@requirement("ACCUM-002", CORE, sources.report("huggingface/accelerate#2790"))
@pytest.mark.parametrize("steps", [2, 6])
def test_one_update_for_each_window(checker, steps):
    """The optimizer steps after every kth micro-batch, and after no other."""
    checker.conforms(job("plain", accumulate=steps), to="ACCUM-002")


@requirement("ACCUM-003", CORE, sources.ACCUMULATION)
@pytest.mark.parametrize("optimizer", ["momentum", "adam", "rmsprop"])
def test_optimizer_state_advances_once(checker, optimizer):
    """The optimizer's moments, and the count that corrects their bias, advance once an update."""
    checker.fits_oracle(job(f"{optimizer}-accumulate"))


@requirement("ACCUM-004", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["tokens-partial", "partial"])
def test_unequal_micro_batches_weigh_as_declared(checker, case):
    """Micro-batches of unequal size are weighted as the dialect says: by tokens, by examples, or all alike."""
    checker.fits_oracle(job(f"{case}-accumulate"))


@requirement("ACCUM-005", CORE, sources.report("huggingface/transformers#34191"))
@pytest.mark.parametrize("steps", [2, 3])
def test_every_token_counts_alike(checker, steps):
    """Where micro-batches count by size, accumulating unequal token counts equals one batch of all the tokens."""
    checker.needs(window_weighting="by_size")
    assert_equals_one_batch(checker, job("tokens", accumulate=steps, batch_size=2, epochs=1))


@requirement("ACCUM-006", CORE, sources.report("huggingface/transformers#39659"))
@pytest.mark.parametrize("steps", [4, 5])
def test_short_last_window(checker, steps):
    """An epoch's short last accumulation cycle is not lost, and has the size that the dialect says."""
    checker.fits_oracle(job("plain", accumulate=steps, epochs=1))


@requirement("ACCUM-007", CORE, sources.ACCUMULATION)
@pytest.mark.parametrize("case", ["plain", "tokens"])
def test_short_window_equals_a_partial_batch(checker, case):
    """Where a short accumulation cycle is a mean over what it holds, it equals one partial batch."""
    dialect = {"short_window": "own_size"}
    if case == "tokens":
        dialect["window_weighting"] = "by_size"
    checker.needs(**dialect)
    assert_equals_one_batch(checker, job(case, accumulate=4, epochs=1))


@requirement("ACCUM-008", CORE, sources.ACCUMULATION)
@pytest.mark.parametrize("steps", [4, 8])
def test_windows_across_epochs(checker, steps):
    """After an epoch that ends inside an accumulation cycle, even its first, later ones fall as the dialect says."""
    checker.fits_oracle(job("momentum", accumulate=steps, epochs=3))


@requirement("ACCUM-009", CORE, sources.report("keras-team/keras#19998"))
def test_weight_decay_once_an_update(checker):
    """Weight decay is applied once an update, not once a micro-batch."""
    checker.optional("no_decay")
    assert_equals_one_batch(checker, job("weight_decay-accumulate"))


@requirement("ACCUM-010", CORE, sources.docs("Lightning's WeightAveraging"))
def test_average_once_an_update(checker):
    """A moving average of the weights advances once an update."""
    checker.conforms(job("average-accumulate"), to="MODEL-008")


@requirement("ACCUM-011", CORE, sources.ACCUMULATION)
def test_schedule_once_an_update(checker):
    """A schedule counts updates, unless the dialect says that it counts micro-batches."""
    checker.optional("linear")
    checker.fits_oracle(job("curve-accumulate"))


@requirement("ACCUM-012", CORE, sources.ACCUMULATION)
@pytest.mark.parametrize("clip", ["clip_global", "clip_each", "clip_value"])
def test_clipping_once_an_update(checker, clip):
    """It is the accumulation cycle's whole gradient that is clipped, not each micro-batch's."""
    assert_equals_one_batch(checker, job(f"{clip}-accumulate"))


@requirement("ACCUM-013", CORE, sources.ACCUMULATION)
def test_statistics_advance_with_each_micro_batch(checker):
    """Batch norm's statistics advance with every micro-batch, from that micro-batch alone."""
    checker.fits_oracle(job("batch_norm-accumulate"))


@requirement("ACCUM-014", CORE, sources.ACCUMULATION)
def test_penalty_counts_once(checker):
    """A regularization loss on the weights counts once in an accumulation cycle."""
    assert_equals_one_batch(checker, job("penalty-accumulate"))


@requirement("ACCUM-015", CORE, sources.ACCUMULATION)
def test_step_limit_counts_updates(checker):
    """A limit in steps counts updates, so that the last accumulation cycle is a whole one."""
    checker.conforms(job("accumulate", epochs=None), until_step=4, to="STOP-002 ACCUM-002")


@requirement("ACCUM-016", CORE, sources.ACCUMULATION)
def test_sparse_gradients_accumulate(checker):
    """An embedding row that only one of the accumulated micro-batches looks up still gets its share of the update."""
    problem = tables.tokens()
    problem.batches[0]["mask"][:] = 1
    checker.fits_oracle(job("accumulate", problem=problem))
