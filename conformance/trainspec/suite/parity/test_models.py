"""What must hold of a causal language model, however it is computed and stored."""

import pytest

from trainspec.spec import agreement, sources
from trainspec.spec.recipes import Recipe
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.tolerances import TOLERANCES
from trainspec.suite.parity.examples import EQUAL, UNEQUAL, examples

CHECKPOINTED = {"plain": {}, "dropout": {"dropout": True}, "lora": {"lora": "linear", "updates": 2}}
RELOADED = {"whole": {}, "tied": {"tied": True}, "lora": {"lora": "linear"}}


@requirement("LM-001", CORE, sources.RECOMPUTATION)
@pytest.mark.parametrize("settings", CHECKPOINTED.values(), ids=list(CHECKPOINTED))
@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant"])
def test_gradient_checkpointing_changes_nothing(parity, kind, settings):
    """Gradient checkpointing changes no update, with dropout or with a frozen embedding too."""
    parity.conforms(Recipe(UNEQUAL, checkpointing=kind, **settings), to="LM-001")


@requirement("LM-002", CORE, sources.ATTENTION)
@pytest.mark.parametrize("batch", [EQUAL, UNEQUAL], ids=["unpadded", "padded"])
def test_sdpa_equals_eager_attention(parity, batch):
    """Scaled dot-product attention gives the update of eager attention."""
    parity.needs("attention_eager")
    parity.conforms(Recipe(batch, attention="sdpa"), to="LM-002")


@requirement("LM-003", CORE, sources.CAUSAL_LM)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_no_position_sees_a_later_one(parity, attention):
    """Changing the tokens after a position does not change its logits."""
    (first,) = examples([0], [14])
    (other,) = examples([0], [14], seed=1)
    shared = [1, 2, 5, 9, 13]
    forks = [first._replace(completion=first.completion[:count] + other.completion[count:]) for count in shared]
    expected, *found = parity.train(Recipe([first, *forks], updates=0, logits=True, attention=attention)).logits
    for count, logits in zip(shared, found):
        what = f"With other tokens from position {count} on, the logits before it"
        agreement.assert_close(logits[:count], expected[:count], TOLERANCES["float32"], what)


def unmoved(outcome):
    updates = agreement.updates_of(outcome)
    return [name for name, update in updates.items() if not update.any() and name not in outcome.frozen]


@requirement("LM-004", SAFETY, sources.OURS)
def test_every_parameter_is_trained(parity):
    """Every parameter that is to be trained gets a gradient.

    AdamW moves a weight for a gradient that SGD's update would lose in rounding.
    """
    recipe = Recipe(UNEQUAL, updates=2, optimizer="adamw", learning_rate=2.0**-6)
    outcome = parity.train(recipe)
    still = unmoved(outcome)
    if still and parity.has("dropout"):  # A router such as SparseMixer learns only through its noise.
        with_noise = unmoved(parity.train(recipe.but(dropout=True)))
        still = [name for name in still if name in with_noise]
    assert not still, f"{len(still)} of {len(outcome.before)} parameters did not move: {', '.join(still[:6])}."


@requirement("LM-005", CORE, sources.SAVING)
@pytest.mark.parametrize("settings", RELOADED.values(), ids=list(RELOADED))
def test_reloaded_model_is_the_same(parity, settings):
    """A model that is saved and loaded has the same weights and logits, and its tied weights are still tied."""
    parity.conforms(Recipe(UNEQUAL, afterwards="reload", logits=True, **settings), to="LM-005")


@requirement("LM-006", CORE, sources.DROPOUT)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_inference_has_no_dropout(parity, attention):
    """In inference mode, a model with dropout gives the logits of one without."""
    recipe = Recipe(EQUAL[:1], updates=0, attention=attention)
    parity.same_logits(recipe, recipe.but(dropout=True))
