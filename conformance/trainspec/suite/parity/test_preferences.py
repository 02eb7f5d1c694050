"""Training on preferences, as DPO does, and on rewards for the model's own samples, as GRPO does."""

import pytest

from trainspec.spec import sources
from trainspec.spec.recipes import Recipe
from trainspec.spec.requirement import CORE, requirement
from trainspec.suite.parity.examples import UNEQUAL, examples_for, splits


@requirement("PREF-001", CORE, sources.PREFERENCES)
@splits
def test_micro_batches_change_nothing(parity, split):
    """Accumulating a batch of preferences, or sharing it between replicas, gives the updates of the whole.

    In the first update the model still equals its reference, which hides most of a loss's shape.
    """
    parity.needs("preferences", loss_couples_examples=False)
    parity.conforms(Recipe(examples_for(parity, split), updates=2, **split), to="PREF-001")


@requirement("PREF-002", CORE, sources.PREFERENCES)
@pytest.mark.parametrize("lora", [None, "linear"], ids=["whole", "lora"])
@pytest.mark.parametrize("resumes", [False, True], ids=["uninterrupted", "resumed"])
def test_reference_stays_fixed(parity, resumes, lora):
    """The reference model's log-probabilities stay those of the untrained model, after a resume too."""
    parity.needs("reference")
    recipe = Recipe(UNEQUAL, updates=3, optimizer="adamw", learning_rate=2.0**-6, lora=lora)
    parity.conforms(*([recipe.but(stop_at=2)] if resumes else []), recipe, to="PREF-002")


@requirement("RL-001", CORE, sources.PREFERENCES)
@pytest.mark.parametrize("accumulate", [2, 8])
def test_micro_batches_change_nothing_in_rl(parity, accumulate):
    """Accumulating the same sampled completions in micro-batches gives the update of the whole batch."""
    parity.needs("rollouts", loss_couples_examples=False, window_weighting="by_size")
    parity.conforms(Recipe(UNEQUAL, accumulate=accumulate), to="RL-001")


@requirement("RL-002", CORE, sources.PREFERENCES)
@pytest.mark.parametrize("temperature", [1.0, 0.5, 2.0])
def test_training_has_the_log_probabilities_of_sampling(parity, temperature):
    """The loss gives each sampled token the log-probability by which it was sampled, at any temperature."""
    parity.needs("rollouts")
    parity.conforms(Recipe(UNEQUAL, temperature=temperature), to="RL-002")
