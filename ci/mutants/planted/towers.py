"""Faults in towers and their trainer."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow.compat.v1 as tf

from mutants.registry import CLASSIC_SLIP, mutant, wrap
from trainlib.apps import towers, trainer
from trainlib.core.messages import TRAIN


def _on_resume(change: Callable[[Any, int], None]) -> None:
    """Call `change(batches, step)` with the training batches of a run that resumes after `step`."""

    @wrap(trainer._Epochs, "begin")
    def _(begin: Any, self: Any, driver: Any) -> None:
        begin(self, driver)
        if driver.iteration:
            change(self._batches[TRAIN], driver.iteration)

    @wrap(trainer._Batches, "__getitem__")
    def _(batch_at: Any, self: Any, number: int) -> Any:
        return batch_at(self, number - getattr(self, "lag", 0))


@mutant("TOWER-017", "Lightning-AI/pytorch-lightning#1182")
def resume_starts_the_epoch_over() -> None:
    """A mid-epoch resume starts the data over."""
    _on_resume(lambda batches, step: setattr(batches, "lag", step % batches.per_epoch))


@mutant("TOWER-017", "huggingface/transformers#17032")
def resume_reseeds_the_shuffle() -> None:
    """Shuffling is reseeded on a resume at an epoch's end."""
    _on_resume(lambda batches, step: setattr(batches, "lag", 0 if step % batches.per_epoch else step))


@mutant("TOWER-017", "Lightning-AI/pytorch-lightning#19403")
def resume_repeats_a_batch() -> None:
    """A resume repeats the last batch."""
    _on_resume(lambda batches, step: setattr(batches, "lag", 1))


@mutant("TOWER-004", "keras-team/keras#20609")
def regularizer_once_per_tower() -> None:
    """The regulariser counts once per replica."""

    @wrap(towers.Team, "__init__")
    def _(initialize: Any, self: Any, members: Any) -> None:
        initialize(self, members)
        self._regularizers *= len(members)


@mutant("TOWER-003", "huggingface/transformers#37766")
def shares_averaged_without_weights() -> None:
    """Means of unequal shards are averaged without weights."""

    @wrap(towers.Team, "__init__")
    def _(initialize: Any, self: Any, members: Any) -> None:
        initialize(self, members)
        self._weights = [1 / len(members)] * len(members)


@mutant("TOWER-016", "Lightning-AI/pytorch-lightning#6988")
def validation_advances_the_training_rng() -> None:
    """Validation advances the RNG state of training."""

    @wrap(towers.Team, "scores")
    def _(scores: Any, self: Any, is_training: bool) -> Any:
        draws = [op for tower in self.towers for op in tower.training.ops if op.type.startswith("Random")]
        with tf.control_dependencies(draws):
            return scores(self, is_training)


@mutant("TOWER-006", CLASSIC_SLIP)
def clipped_after_averaging() -> None:
    """Gradients are clipped after the towers are averaged, not before."""

    @wrap(towers._PerTowerGradients, "compute_gradients")
    def _(compute: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        limit, self._clip_value = self._clip_value, None
        pairs = compute(self, *args, **kwargs)
        return pairs if limit is None else [(towers.gradients.clip_by_value(g, limit), v) for g, v in pairs]


@mutant("TOWER-008", CLASSIC_SLIP)
def towers_race_on_statistics() -> None:
    """Towers update a shared moving statistic in any order."""

    @wrap(towers, "order_update_ops")
    def _(order: Any, members: Any) -> None:
        """Adds no ordering."""


@mutant("TOWER-001", CLASSIC_SLIP)
def towers_share_one_device() -> None:
    """A tower's device is accepted and ignored."""

    @wrap(towers.Tower, "__init__")
    def _(initialize: Any, self: Any, model_fn: Any, like: Any, device: Any = None, name: str = "tower") -> None:
        initialize(self, model_fn, like, None, name)
