"""The trainers that learn from preferences: DPO and its relatives, and the reward model's."""

from __future__ import annotations

import numpy as np
from transformers import AutoModelForSequenceClassification, PreTrainedModel, Trainer

from trainspec import LogProbs, Outcome, Recipe, Unsupported
from trainspec.spec.recipes import EOS
from trainspec.targets._hf.tokenizer import text_of
from trainspec.targets._trl.base import TrlTrainer, log_probs


class Pairs(TrlTrainer):
    features = {"preferences", "unequal_lengths", "accumulate", "replicas", "perturbed"}
    requirements = ["PREF-001"]

    def rows(self, recipe: Recipe) -> list[dict[str, object]]:
        return [dict(zip(("prompt", "chosen", "rejected"), map(text_of, example))) for example in recipe.examples]


class Orpo(Pairs):
    name = "ORPO"


class Cpo(Pairs):
    name = "CPO"


class Reward(Pairs):
    name = "Reward"

    def made(self, kind: type[Trainer], model: PreTrainedModel, **arguments: object) -> Trainer:
        return kind(AutoModelForSequenceClassification.from_pretrained(model.name_or_path, num_labels=1), **arguments)


class DpoLoss(Pairs):
    name = "DPO"


class Dpo(DpoLoss):
    features = Pairs.features | {"reference", "lora_linear", "stop_at", "pad_to"}
    requirements = ["PREF-*", "TOKEN-004"]

    def observed(self, outcome: Outcome, recipe: Recipe, trainer: Trainer) -> Outcome:
        """Its logs give the reference away: a reward is beta times the difference from the policy's log-probability."""
        logs = [log for log in trainer.state.log_history if "rewards/chosen" in log]
        used = np.array([log["logps/chosen"] - log["rewards/chosen"] / trainer.args.beta for log in logs])
        chosen = [example for example, row in zip(recipe.examples, self.rows(recipe)) if row.get("label", True)]
        untrained = self.tiny_model(recipe)
        expected = np.mean([log_probs(untrained, one.prompt, [*one.completion, EOS]).sum() for one in chosen])
        return outcome._replace(reference=LogProbs(used, np.full(len(used), expected)))


class Kto(Dpo):
    """It takes no pairs, so every other example is a good one."""

    name = "KTO"

    def options(self, recipe: Recipe) -> dict[str, object]:
        if recipe.batch_size == 1 and self.dialect.get("loss_couples_examples"):
            raise Unsupported("baseline from a micro-batch of one example")
        return super().options(recipe)

    def rows(self, recipe: Recipe) -> list[dict[str, object]]:
        return [
            {"prompt": text_of(example.prompt), "completion": text_of(example.completion), "label": number % 2 == 0}
            for number, example in enumerate(recipe.examples)
        ]
