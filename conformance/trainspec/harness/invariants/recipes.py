"""The invariants of the parity tier. Most undo one setting of a recipe, which must change nothing."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from trainspec.harness.invariants.registry import Invariants, require
from trainspec.harness.invariants.training import Training
from trainspec.spec import agreement
from trainspec.spec.outcomes import NotRun
from trainspec.spec.recipes import IGNORED, Example, Outcome
from trainspec.spec.tolerances import EXACT, ONE_STEP, TOLERANCES

invariant = Invariants[Training]()
_RESUMES = "SHARD-003 LORA-004 SHARD-004"
_ONE_PROCESS = {"replicas": 1, "sharded": False}


def _require_one_model(run: Training) -> None:
    require(run.recipe.dtype == "float32", "float32")
    require(run.recipe.afterwards != "merge", "a model that has not been merged")


def _same_without(run: Training, **plain: object) -> Outcome:
    """Assert that the job's updates are those with these settings in place of its own."""
    __tracebackhide__ = True
    _require_one_model(run)
    require(any(getattr(run.recipe, name) != value for name, value in plain.items()), "a setting to undo")
    require(run.recipe.updates, "an update")
    # The layout of a batch decides which random number each entry gets.
    require(not run.recipe.dropout or list(plain) == ["checkpointing"], "a model without dropout")
    return run.same_updates(run.recipe.but(**plain))


def _require_a_fair_split(run: Training) -> None:
    """Where micro-batches or replicas count alike by design, they must hold as many targets."""
    require(not run.dialect["loss_couples_examples"], "a loss that is a mean of each example's")
    splits = {"window_weighting": run.recipe.accumulate, "replica_weighting": run.recipe.replicas}
    is_by_size = all(run.dialect[name] == "by_size" for name, parts in splits.items() if parts > 1)
    is_even = "unequal_lengths" not in run.recipe.features and "rollouts" not in run.features
    require(is_by_size or is_even, "micro-batches of one size")


def _assert_resume_is_exact(run: Training) -> None:
    __tracebackhide__ = True
    require(len(run.job.segments) > 1 and "reshard" not in run.job.features, "a resume on as many ranks")
    require(run.recipe.afterwards != "merge", "a model that has not been merged")
    run.same_updates(run.recipe, EXACT)


@invariant("SHARD-003")
def resume_is_exact(run: Training) -> None:
    require(not run.recipe.lora, "a model without LoRA")
    _assert_resume_is_exact(run)


@invariant("LORA-004")
def resume_with_lora_is_exact(run: Training) -> None:
    require(run.recipe.lora, "LoRA")
    _assert_resume_is_exact(run)


@invariant("SHARD-004")
def resume_on_other_ranks_is_the_same(run: Training) -> None:
    require("reshard" in run.job.features and not run.recipe.dropout, "a resume on other ranks, without dropout")
    _require_one_model(run)
    require(not run.dialect["loss_couples_examples"], "a loss that is a mean of each example's")
    require("unequal_lengths" not in run.recipe.features, "examples of one length")
    run.same_updates(run.recipe.but(**_ONE_PROCESS))


def _assert_split_changes_nothing(run: Training, feature: str) -> None:
    __tracebackhide__ = True
    require(feature in run.features, f"the feature {feature}")
    _require_a_fair_split(run)
    _same_without(run, accumulate=1, **_ONE_PROCESS)


@invariant("TOKEN-001", after=_RESUMES)
def split_of_completions_changes_nothing(run: Training) -> None:
    _assert_split_changes_nothing(run, "completions")


@invariant("PREF-001", after=_RESUMES)
def split_of_preferences_changes_nothing(run: Training) -> None:
    _assert_split_changes_nothing(run, "preferences")


@invariant("RL-001", after=_RESUMES)
def split_of_rollouts_changes_nothing(run: Training) -> None:
    require(run.recipe.replicas == 1 and run.recipe.updates == 1, "one update in one process, for the same samples")
    _assert_split_changes_nothing(run, "rollouts")


@invariant("SHARD-001", after=f"{_RESUMES} TOKEN-001 PREF-001")
def ranks_equal_one_process(run: Training) -> None:
    require(run.recipe.replicas > 1 and "rollouts" not in run.features, "several ranks, on given examples")
    _require_a_fair_split(run)
    _same_without(run, accumulate=1, **_ONE_PROCESS)


@invariant("TOKEN-003", after=_RESUMES)
def eos_as_the_pad_token_changes_nothing(run: Training) -> None:
    _same_without(run, pad_with_eos=False)


@invariant("TOKEN-004", after=_RESUMES)
def padding_changes_nothing(run: Training) -> None:
    require(run.recipe.padding != "packed", "padding")
    _same_without(run, padding="right", pad_to=None)


@invariant("TOKEN-005", after=_RESUMES)
def packing_changes_nothing(run: Training) -> None:
    require(run.recipe.padding == "packed", "packing")
    _same_without(run, padding="right")


@invariant("LM-001", after=_RESUMES)
def gradient_checkpointing_changes_nothing(run: Training) -> None:
    plain = _same_without(run, checkpointing=None)
    if plain.recomputed or not run.outcome.recomputed:
        require("LM-001" in run.asked, "layers that are recomputed")
        raise NotRun("switching gradient checkpointing on has not changed whether layers are recomputed")


@invariant("LM-002", after=_RESUMES)
def sdpa_equals_eager_attention(run: Training) -> None:
    require(run.recipe.attention == "sdpa" and "attention_eager" in run.features, "both kinds of attention")
    _same_without(run, attention="eager")


@invariant("LM-005", after=_RESUMES)
def reloaded_model_is_the_same(run: Training) -> None:
    require(run.recipe.afterwards == "reload" and run.recipe.logits, "the logits of a reloaded model")
    _require_one_model(run)
    kept, reloaded = run.same_logits(run.recipe.but(afterwards=None)), run.outcome
    agreement.assert_same_names(reloaded.after, kept.after, "After a reload")
    changed = [name for name, weight in kept.after.items() if not np.array_equal(weight, reloaded.after[name])]
    assert not changed, f"A reload has changed {len(changed)} parameters, such as {changed[0]}."


@invariant("LORA-002")
def merged_equals_unmerged(run: Training) -> None:
    recipe = run.recipe
    require(recipe.afterwards == "merge" and recipe.logits and recipe.dtype == "float32", "a merged model's logits")
    unmerged = run.same_logits(recipe.but(afterwards=None))
    if "LORA-002" in run.asked:
        base = run.train(recipe.but(updates=0, lora=None, afterwards=None))
        change = agreement.gap(agreement.all_logits(unmerged), agreement.all_logits(base))
        assert change > TOLERANCES["float32"].relative, "Training the LoRA has not changed the logits."


@invariant("LORA-003")
def base_never_moves(run: Training) -> None:
    require(run.recipe.lora, "LoRA")
    _require_one_model(run)
    after = run.outcome.after
    for name, weight in run.train(run.recipe.but(updates=0, lora=None, afterwards=None, **_ONE_PROCESS)).before.items():
        assert name in after, f"With LoRA, the model has no {name}."
        assert np.array_equal(after[name], weight), f"{name} has moved, though it is the base model's."


def _token_losses(logits: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
    logits = np.array(logits, np.float64)
    logits -= logits.max(1, keepdims=True)
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens]


def _mean_losses(examples: Sequence[Example], logits: Sequence[np.ndarray]) -> dict[str, float]:
    """The right loss first, and then what the usual mistakes give."""
    losses = [_token_losses(each[:-1], example.input_ids[1:]) for example, each in zip(examples, logits)]
    unshifted = [_token_losses(each, one.input_ids)[len(one.prompt) :] for one, each in zip(examples, logits)]
    targets = [each[np.not_equal(example.labels[1:], IGNORED)] for example, each in zip(examples, losses)]
    together = np.concatenate(targets)
    labels = sum(label != IGNORED for example in examples for label in example.labels)
    return {
        "": together.mean(),
        "EOS is no target": np.concatenate([each[:-1] for each in targets]).mean(),
        "the prompts are targets too": np.concatenate(losses).mean(),
        "the divisor counts each example's first label, which the shift drops": together.sum() / labels,
        "the labels are not shifted, so that each token is its own target": np.concatenate(unshifted).mean(),
        "it is a mean of the examples' means": float(np.mean([each.mean() for each in targets])),
    }


@invariant("TOKEN-002", after="TOKEN-001 TOKEN-003 TOKEN-004 TOKEN-005")
def loss_is_the_mean_over_targets(run: Training) -> None:
    recipe = run.recipe
    require({"cross_entropy", "logits"} <= set(run.features), "the features cross_entropy and logits")
    require(len(run.job.segments) == 1 and recipe.updates, "the first update's loss")
    require(not recipe.dropout and recipe.replicas == 1, "one process without noise")
    _require_one_model(run)  # Or it would report the faults of padding and packing, whose own invariants need that.
    if recipe.accumulate > 1:
        _require_a_fair_split(run)
    loss = run.outcome.losses[0]
    candidates = _mean_losses(recipe.examples, run.train(recipe.but(updates=0, logits=True, afterwards=None)).logits)
    fits = [cause for cause, mean in candidates.items() if abs(loss - mean) <= ONE_STEP.relative * mean]
    cause = f" It would fit if {fits[0]}." if fits else ""
    assert "" in fits, f"The loss is {loss:.6g}, and the model's own logits give {candidates['']:.6g}.{cause}"


@invariant("PREF-002")
def reference_stays_fixed(run: Training) -> None:
    require("reference" in run.features and not run.recipe.dropout, "a reference model, without dropout")
    require(run.recipe.accumulate == 1, "whole batches")  # A trainer may report a mean of its micro-batches' means.
    _require_one_model(run)
    outcome = run.outcome
    assert any(update.any() for update in agreement.updates_of(outcome).values()), "Training has moved no weight."
    assert outcome.reference
    agreement.assert_close(*outcome.reference, TOLERANCES["float32"], "The reference's log-probabilities")


@invariant("RL-002")
def loss_has_the_log_probabilities_of_sampling(run: Training) -> None:
    require("rollouts" in run.features and not run.recipe.dropout, "rollouts, without dropout")
    require(run.recipe.dtype == "float32", "float32")
    sampling = run.outcome.sampling
    assert sampling
    agreement.assert_close(*sampling, TOLERANCES["float32"], "The log-probabilities in the loss")
