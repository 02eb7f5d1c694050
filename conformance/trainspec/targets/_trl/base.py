"""What the adapters for TRL's trainers share."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
from pathlib import Path
from typing import Sequence

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedModel, Trainer, TrainingArguments, set_seed

from trainspec import Recipe, Unsupported
from trainspec.targets._hf import lora
from trainspec.targets._hf.recipes import RecipeTrainer, training_arguments
from trainspec.targets._hf.tokenizer import tokenizer_for


class TrlTrainer(RecipeTrainer):
    """`options` go to its config. What a recipe does not say stays at TRL's default."""

    name: str  # As in "SFT", for SFTTrainer and SFTConfig.

    def __init__(self, dialect: dict[str, object] | None = None, **options: object) -> None:
        self.dialect, self._options = dialect or {}, options

    def rows(self, recipe: Recipe) -> list[dict[str, object]]:
        raise NotImplementedError

    def options(self, recipe: Recipe) -> dict[str, object]:
        return {**self._options, **({"pad_to_multiple_of": recipe.pad_to} if recipe.pad_to else {})}

    def made(self, kind: type[Trainer], model: PreTrainedModel, **arguments: object) -> Trainer:
        return kind(model, **arguments)

    def trainer(self, recipe: Recipe, model: PreTrainedModel, workdir: Path) -> Trainer:
        kind, config = self.classes()
        options = self.options(recipe)
        _check_known(config, options)
        # It loads the reference from where the model came from.
        model.config._name_or_path = model.name_or_path = str(workdir / "base")
        model.save_pretrained(model.name_or_path)
        if recipe.replicas > 1:
            torch.distributed.barrier()  # Only the first rank writes.
        set_seed(0)
        return self.made(
            kind,
            model,
            args=config(**training_arguments(recipe, workdir, self.features), **options),
            train_dataset=Dataset.from_list(self.rows(recipe)),
            processing_class=tokenizer_for(recipe),
            peft_config=lora.config_for(recipe, model) if recipe.lora else None,
        )

    def classes(self) -> tuple[type[Trainer], type[TrainingArguments]]:
        """The trainer and its config. Some move between TRL's core and its experiments."""
        for path in (f"trl.trainer.{self.name.lower()}_trainer", f"trl.experimental.{self.name.lower()}"):
            if importlib.util.find_spec(path.rpartition(".")[0]) and importlib.util.find_spec(path):
                module = importlib.import_module(path)
                if hasattr(module, f"{self.name}Config"):
                    return getattr(module, f"{self.name}Trainer"), getattr(module, f"{self.name}Config")
        raise Unsupported(f"{self.name}Trainer in this release")


def _check_known(config: type[TrainingArguments], options: dict[str, object]) -> None:
    """Options and losses come and go between releases."""
    fields = {field.name for field in dataclasses.fields(config)}
    for name, value in options.items():
        if name not in fields:
            raise Unsupported(f"{name} in this release")
        if name == "loss_type" and not re.search(f"[\"']{value}[\"']", config.__doc__ or ""):
            raise Unsupported(f"loss_type {value} in this release")


@torch.no_grad()
def log_probs(
    model: PreTrainedModel, prompt: Sequence[int], completion: Sequence[int], temperature: float = 1.0
) -> np.ndarray:
    """Of each token of the completion, from a plain call of the model."""
    logits = model.eval()(input_ids=torch.tensor([[*prompt, *completion]]), use_cache=False).logits[0] / temperature
    return logits[len(prompt) - 1 : -1].log_softmax(1)[range(len(completion)), list(completion)].numpy()
