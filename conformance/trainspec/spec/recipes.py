"""The parity tier's scenario: a way to train a language model. Two ways that mean the same must give the same."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import Collection, Mapping, NamedTuple, Sequence

import numpy as np

from trainspec.spec.errors import check_name
from trainspec.spec.scenario import CPU, GPU

if sys.version_info >= (3, 8):
    from typing import Protocol
else:
    from typing_extensions import Protocol

# Larger than the 50 tokens that sampling keeps by default, so that this default shows.
VOCABULARY = 96
PAD, BOS, EOS = 0, 1, 2
# The ids below this are left for a model's other special tokens.
FIRST_WORD = 32
IGNORED = -100
# Of AdamW. At the usual 1e-8, it would turn the rounding noise in a gradient of zero into a whole step.
ADAM_EPSILON = 2.0**-10

# The first of each is the default. Any other is a feature, named as in "padding_left".
CHOICES: dict[str, tuple[str | None, ...]] = {
    "dtype": ("float32", "bfloat16"),
    "padding": ("right", "left", "packed"),
    "attention": (None, "eager", "sdpa"),
    "checkpointing": (None, "reentrant", "non_reentrant"),
    "lora": (None, "linear", "dora", "embedding", "tied_embedding"),
    "afterwards": (None, "reload", "merge"),
}
# A recipe needs each of these when the field of that name is not at its default.
_FIELDS = """
    accumulate replicas sharded clip_global_norm pad_to pad_with_eos dropout tied stop_at logits perturbed
""".split()  # noqa: SIM905
FEATURES = {
    **{name: f"Recipe.{name}" for name in _FIELDS},
    **{f"{name}_{one}": f"a Recipe.{name} of {one!r}" for name, values in CHOICES.items() for one in values[1:]},
    "unequal_lengths": "examples of unequal lengths",
    "reshard": "a resume on another number of replicas",
    "completions": "a loss on the tokens of each example's completion",
    "cross_entropy": "a loss that is the plain cross-entropy of those tokens",
    "preferences": "a loss on completions that are preferred to rejected ones",
    "rollouts": "a loss on completions that the model samples, at Recipe.temperature",
    "reference": "a reference model, and Outcome.reference",
}


class Example(NamedTuple):
    """Token ids. The trainer is to learn `completion` and then `EOS`, or to prefer them to `rejected` and `EOS`.

    >>> Example(prompt=(40,), completion=(41, 42)).labels
    [-100, 41, 42, 2]
    """

    prompt: tuple[int, ...]
    completion: tuple[int, ...]
    rejected: tuple[int, ...] = ()

    @property
    def input_ids(self) -> list[int]:
        return [*self.prompt, *self.completion, EOS]

    @property
    def labels(self) -> list[int]:
        """Not yet shifted, as Transformers takes them."""
        return [*[IGNORED] * len(self.prompt), *self.completion, EOS]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A way to train the adapter's own model, which starts from the same weights each time.

    Each update takes all the examples, so their order does not matter. The learning rate is constant, and there is no
    weight decay.

    >>> recipe = Recipe([Example((40,), (41, 42))] * 8).but(accumulate=2, replicas=2)
    >>> recipe.batch_size, sorted(recipe.features)
    (2, ['accumulate', 'replicas'])

    Attributes:
        updates: With 0, the model is only built.
        optimizer: "sgd", or "adamw" with an epsilon of `ADAM_EPSILON`.
        accumulate: The micro-batches of an update, on each replica.
        sharded: Whether the replicas shard what the adapter can, be that weights, gradients or optimizer state.
        dtype: "float32", or "bfloat16" for arithmetic in that.
        padding: "right", "left", or "packed" for a micro-batch's examples in one sequence.
        pad_to: The length to pad to, in place of that of the micro-batch's longest example.
        pad_with_eos: Whether `EOS` is also the pad token, in place of `PAD`.
        attention: "eager", "sdpa", or None for the model's default.
        checkpointing: The kind of gradient checkpointing: "reentrant", "non_reentrant" or None.
        dropout: Whether the model has any.
        tied: Whether the output layer shares the embedding's weights, or None for the model's default.
        lora: What LoRA adapts: each "linear" layer, the same with "dora", the "embedding" alone, or a "tied_embedding"
            together with the output layer.
        afterwards: What is done to the trained model: "reload" saves and loads it, and "merge" folds LoRA into it.
        stop_at: Save a checkpoint after this update, and stop. The next call resumes from it.
        logits: Whether `Outcome.logits` is wanted.
        perturbed: Whether each initial weight is moved by about one ULP, at random. That shows what rounding can do.
    """

    examples: Sequence[Example]
    updates: int = 1
    optimizer: str = "sgd"
    learning_rate: float = 0.125
    accumulate: int = 1
    replicas: int = 1
    sharded: bool = False
    clip_global_norm: float | None = None
    dtype: str = "float32"
    padding: str = "right"
    pad_to: int | None = None
    pad_with_eos: bool = False
    attention: str | None = None
    checkpointing: str | None = None
    dropout: bool = False
    tied: bool | None = None
    lora: str | None = None
    afterwards: str | None = None
    temperature: float = 1.0
    stop_at: int | None = None
    logits: bool = False
    perturbed: bool = False
    device: str = CPU

    def __post_init__(self) -> None:
        check_name("optimizer", self.optimizer, ("sgd", "adamw"))
        check_name("device", self.device, (CPU, GPU))
        for name, values in CHOICES.items():
            if getattr(self, name) != values[0]:
                check_name(name, getattr(self, name), [value for value in values if value])
        if not self.examples or len(self.examples) % (self.accumulate * self.replicas):
            count = self.accumulate * self.replicas
            raise ValueError(f"{len(self.examples)} examples do not make {count} micro-batches of one size.")

    def but(self, **changes: object) -> Recipe:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def batch_size(self) -> int:
        """Of one micro-batch on one replica."""
        return len(self.examples) // (self.accumulate * self.replicas)

    @property
    def features(self) -> set[str]:
        """What an adapter must declare to be given it."""
        changed = [name for name in (*_FIELDS, *CHOICES) if getattr(self, name) != getattr(Recipe, name)]
        found = {f"{name}_{getattr(self, name)}" if name in CHOICES else name for name in changed}
        if len({(len(example.prompt), len(example.completion)) for example in self.examples}) > 1:
            found.add("unequal_lengths")
        return found


class LogProbs(NamedTuple):
    """Two accounts of the same tokens' log-probabilities: those that the trainer `used`, and what they should be."""

    used: np.ndarray
    expected: np.ndarray


class Outcome(NamedTuple):
    """What a recipe gave.

    Attributes:
        before: Each parameter, whole, before any training or resuming. Tied weights have one name, and those of a
            LoRA's base model have the names that they have without it.
        after: The same at the end.
        losses: One for each update that this call has made.
        logits: The final model's in inference mode, if wanted, for each example alone: [length, vocabulary].
        frozen: The parameters that are not meant to be trained by these examples.
        recomputed: Whether a layer was run again in the backward pass, as gradient checkpointing does.
        sampling: The log-probabilities in the loss, against those by which the tokens were sampled.
        reference: The reference model's log-probabilities in the loss, against those of the untrained model.
        device: "gpu" if the weights were there.
    """

    before: Mapping[str, np.ndarray]
    after: Mapping[str, np.ndarray]
    losses: Sequence[float]
    logits: Sequence[np.ndarray] = ()
    frozen: Collection[str] = ()
    recomputed: bool = False
    sampling: LogProbs | None = None
    reference: LogProbs | None = None
    device: str = CPU


class RecipeAdapter(Protocol):
    """An adapter for the parity tier. It declares its `features`, and may declare a `dialect` and `variants`."""

    def train_recipe(self, recipe: Recipe, workdir: Path) -> Outcome:
        """Resume from `workdir` if that holds a checkpoint, and train. With replicas, each process calls this."""


class RecipeJob(NamedTuple):
    """Recipes that are trained in turn in one workdir. All but the last have a `stop_at`."""

    segments: Sequence[Recipe]

    @property
    def features(self) -> set[str]:
        needed = {name for recipe in self.segments for name in recipe.features}
        return needed | ({"reshard"} if len({recipe.replicas for recipe in self.segments}) > 1 else set())

    @property
    def traits(self) -> frozenset[str]:
        recipe = self.segments[-1]
        circumstances = {
            "adamw": recipe.optimizer == "adamw",
            "several_updates": recipe.updates > 1,
            "several_resumes": len(self.segments) > 2,
            "no_prompts": not any(example.prompt for example in recipe.examples),
            "temperature": recipe.temperature != 1,
        }
        return frozenset(self.features).union(name for name, holds in circumstances.items() if holds)
