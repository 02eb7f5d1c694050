"""Which tokens are trained on, how they are weighted, and how a batch is laid out."""

import pytest

from trainspec.spec import sources
from trainspec.spec.recipes import Recipe
from trainspec.spec.requirement import CORE, requirement
from trainspec.suite.parity.examples import EQUAL, TEXTS, UNEQUAL, examples_for, splits


@requirement("TOKEN-001", CORE, sources.ACCUMULATION)
@splits
def test_split_batch_equals_the_whole(parity, split):
    """Accumulating a batch, or sharing it between replicas, gives the update of the whole, whatever its lengths."""
    parity.needs("completions", loss_couples_examples=False)
    parity.conforms(Recipe(examples_for(parity, split), **split), to="TOKEN-001")


@requirement("TOKEN-002", CORE, sources.FINE_TUNING)
@pytest.mark.parametrize("examples", [UNEQUAL, TEXTS], ids=["prompts", "texts"])
def test_loss_is_the_mean_over_targets(parity, examples):
    """The loss is the mean cross-entropy of each completion's tokens and its EOS, and of no prompt or padding."""
    parity.needs("cross_entropy", "logits")
    parity.conforms(Recipe(examples), to="TOKEN-002")


@requirement("TOKEN-003", CORE, sources.report("huggingface/trl#3200"))
@pytest.mark.parametrize("examples", [UNEQUAL, TEXTS], ids=["prompts", "texts"])
def test_eos_stays_a_target_as_the_pad_token(parity, examples):
    """Padding with EOS changes nothing: a real EOS stays a target, and the padding does not become one."""
    parity.needs("completions")
    parity.conforms(Recipe(examples, pad_with_eos=True), to="TOKEN-003")


@requirement("TOKEN-004", CORE, sources.PADDING)
@pytest.mark.parametrize("padding", ["right", "left"])
def test_padded_equals_unpadded(parity, padding):
    """Padding, on either side, changes no update."""
    parity.conforms(Recipe(EQUAL, padding=padding, pad_to=13), to="TOKEN-004")


@requirement("TOKEN-005", CORE, sources.PACKING)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packed_equals_separate(parity, attention):
    """Examples that are packed into one sequence give the update of separate ones: none sees another."""
    parity.conforms(Recipe(UNEQUAL, attention=attention, padding="packed"), to="TOKEN-005")
