"""The trainers that learn from rewards for the model's own samples: GRPO and RLOO."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Iterator, Mapping, Sequence
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, Trainer

from trainspec import LogProbs, Outcome, Recipe, Unsupported
from trainspec.spec.outcomes import NotRun
from trainspec.spec.recipes import EOS
from trainspec.targets._hf.tokenizer import text_of
from trainspec.targets._trl.base import TrlTrainer, log_probs

_GENERATIONS = 2
# Long enough for a random model to end some completions, and not all.
_LONGEST = 48


def _reward(completion_ids: Sequence[Sequence[int]], **_: object) -> list[float]:
    return [sum(ids) % 17 / 16 for ids in completion_ids]


@dataclasses.dataclass
class _Seen:
    """What a trainer has sampled for its last update, and what its loss was given in all."""

    tokens: list[Tensor] = dataclasses.field(default_factory=list)  # For each position, of all completions.
    sampled: list[Tensor] = dataclasses.field(default_factory=list)  # Their log-probabilities.
    used: list[Tensor] = dataclasses.field(default_factory=list)  # The same in the loss, for each micro-batch.
    batches: list[Mapping[str, Tensor]] = dataclasses.field(default_factory=list)

    @property
    def is_real(self) -> Tensor:
        """A completion that has ended is sampled on, until all have."""
        is_eos = torch.stack(self.tokens) == EOS
        return is_eos.cumsum(0) - is_eos.int() == 0

    def sampling(self) -> LogProbs:
        """Sorted, since the trainer shuffles the completions."""
        both = torch.cat(self.used), torch.stack(self.sampled)[self.is_real]
        return LogProbs(*(np.sort(each.cpu().numpy()) for each in both))

    def reference(self, untrained: PreTrainedModel, temperature: float) -> LogProbs:
        used, expected = [], []
        for batch in self.batches:
            for row, is_real in enumerate(batch["completion_mask"].bool()):
                prompt = batch["prompt_ids"][row, batch["prompt_mask"][row].bool()]
                used += batch["ref_per_token_logps"][row, is_real].tolist()
                completion = batch["completion_ids"][row, is_real]
                expected += list(log_probs(untrained, prompt.tolist(), completion.tolist(), temperature))
        return LogProbs(np.array(used), np.array(expected))


@contextlib.contextmanager
def _watching(kind: type[Trainer]) -> Iterator[_Seen]:
    seen, sample = _Seen(), torch.multinomial
    compute_loss, compute_log_probs = kind.compute_loss, kind._get_per_token_logps_and_entropies

    def sampling(probabilities: Tensor, num_samples: int) -> Tensor:
        if seen.used:
            seen.tokens, seen.sampled, seen.used = [], [], []
        tokens = sample(probabilities, num_samples)
        seen.tokens.append(tokens[:, 0])
        seen.sampled.append(probabilities.gather(1, tokens)[:, 0].log())
        return tokens

    def loss(trainer: Trainer, model: torch.nn.Module, batch: Mapping[str, Tensor], **options: object) -> Tensor:
        seen.batches.append(batch)
        return compute_loss(trainer, model, batch, **options)

    def scoring(*args: object, **kwargs: object) -> Sequence[Tensor]:
        found: Sequence[Tensor] = compute_log_probs(*args, **kwargs)
        if found[0].requires_grad:
            seen.used.append(found[0].detach()[seen.batches[-1]["completion_mask"].bool()])
        return found

    with mock.patch.multiple(kind, compute_loss=loss, _get_per_token_logps_and_entropies=scoring):
        with mock.patch("torch.multinomial", sampling):
            yield seen


class GrpoLoss(TrlTrainer):
    name = "GRPO"
    features = {"rollouts", "unequal_lengths", "accumulate", "perturbed"}
    requirements = ["RL-001"]

    def rows(self, recipe: Recipe) -> list[dict[str, object]]:
        """A batch counts completions, so it takes fewer prompts."""
        return [{"prompt": text_of(example.prompt)} for example in recipe.examples[::_GENERATIONS]]

    def options(self, recipe: Recipe) -> dict[str, object]:
        sampling = {"temperature": recipe.temperature, "num_generations": _GENERATIONS}
        return {**sampling, "max_completion_length": _LONGEST, **super().options(recipe)}

    def made(self, kind: type[Trainer], model: PreTrainedModel, **arguments: object) -> Trainer:
        return kind(model, reward_funcs=_reward, **arguments)

    def train_recipe(self, recipe: Recipe, workdir: Path) -> Outcome:
        if len(recipe.examples) % _GENERATIONS:
            raise Unsupported("batch that holds only part of a prompt's completions")
        with _watching(self.classes()[0]) as seen:
            outcome = super().train_recipe(recipe, workdir)
        if recipe.accumulate > 1 and len(seen.is_real.sum(0).unique()) == 1:
            raise NotRun("this model's completions are all of one length")
        if "reference" in self.features:
            outcome = outcome._replace(reference=seen.reference(self.tiny_model(recipe), recipe.temperature))
        return outcome._replace(sampling=seen.sampling())


class Grpo(GrpoLoss):
    requirements = ["RL-*"]


class GrpoWithReference(Grpo):
    features = Grpo.features | {"reference", "lora_linear", "stop_at"}
    requirements = ["RL-*", "PREF-002"]


class Rloo(Grpo):
    name = "RLOO"
