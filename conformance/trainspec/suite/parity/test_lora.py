"""Low-rank adapters."""

import pytest

from trainspec.spec import sources
from trainspec.spec.recipes import Recipe
from trainspec.spec.requirement import CORE, requirement
from trainspec.suite.parity.examples import UNEQUAL

kinds = pytest.mark.parametrize("kind", ["linear", "dora", "embedding", "tied_embedding"])


def base_of(kind):
    return Recipe(UNEQUAL, updates=0, tied={"embedding": False, "tied_embedding": True}.get(kind))


def adapted(kind, updates=2, **settings):
    """One of LoRA's two matrices starts at zero, so the other moves only from the second update on."""
    return base_of(kind).but(updates=updates, optimizer="adamw", learning_rate=2.0**-5, lora=kind, **settings)


@requirement("LORA-001", CORE, sources.LORA)
@kinds
def test_starts_as_the_base(parity, kind):
    """Before any training, a model with LoRA gives the logits of its base."""
    parity.same_logits(base_of(kind), adapted(kind, updates=0))


@requirement("LORA-002", CORE, sources.LORA)
@kinds
def test_merged_equals_unmerged(parity, kind):
    """Merging a trained LoRA into its base does not change the logits."""
    parity.conforms(adapted(kind, afterwards="merge", logits=True), to="LORA-002")


@requirement("LORA-003", CORE, sources.LORA)
@kinds
def test_base_never_moves(parity, kind):
    """Training a LoRA leaves every weight of the base as it was."""
    parity.conforms(adapted(kind), to="LORA-003")


@requirement("LORA-004", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("kind", ["linear", "dora", "embedding"])
def test_resume_is_exact(parity, kind):
    """A LoRA run that is saved and resumed ends on exactly the weights of an uninterrupted one."""
    recipe = adapted(kind, updates=3, dropout=parity.has("dropout"))
    parity.conforms(recipe.but(stop_at=2), recipe, to="LORA-004")
