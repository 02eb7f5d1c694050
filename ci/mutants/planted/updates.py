"""Faults in train ops and gradients."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

import trainlib
from mutants.registry import CLASSIC_SLIP, SEEN_IN_ORIGINALS, mutant, wrap
from trainlib.core import gradients
from trainlib.graph import train_op


def _rewrite_pairs(rewrite: Any) -> None:
    @wrap(train_op, "assemble_update")
    def _(assemble: Any, loss: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        return assemble(loss, rewrite(pairs), *args, **kwargs)


@mutant("CONVERGE-006", CLASSIC_SLIP)
def learning_rate_ten_percent_high() -> None:
    """Every step is 10% too large."""
    _rewrite_pairs(lambda pairs: gradients.apply_multipliers(pairs, [1.1] * len(pairs)))


@mutant("STEP-001", CLASSIC_SLIP)
def sum_for_mean() -> None:
    """The gradient is that of the sum over a batch of 16, not of the mean."""
    _rewrite_pairs(lambda pairs: gradients.apply_multipliers(pairs, [16] * len(pairs)))


@mutant("STEP-001", CLASSIC_SLIP)
def bias_untrained() -> None:
    """Biases are never trained."""
    _rewrite_pairs(lambda pairs: [(gradients.scale(g, 0) if "bias" in v.name else g, v) for g, v in pairs])


@mutant("MULTIPLY-001", CLASSIC_SLIP)
def multiplier_applied_twice() -> None:
    """Each gradient multiplier is applied twice."""
    wrap(gradients, "apply_multipliers")(lambda apply, pairs, factors: apply(apply(pairs, factors), factors))


@mutant("SUBSET-001", CLASSIC_SLIP)
def subset_ignored() -> None:
    """All variables are trained, whichever are asked for."""
    wrap(train_op, "distinct_variables")(lambda distinct, variables: distinct(None))


@mutant("COMBINE-002", CLASSIC_SLIP)
def clipping_before_multipliers() -> None:
    """`optimize_loss` clips first and multiplies second."""

    @wrap(trainlib, "optimize_loss")
    def _(
        optimize: Any, *args: Any, gradient_multipliers: Any = None, clip_gradients: Any = None, **kwargs: Any
    ) -> Any:
        def swapped(pairs: Any) -> Any:
            return trainlib.multiply_gradients(
                gradients.clip_by_global_norm(pairs, clip_gradients), gradient_multipliers
            )

        if gradient_multipliers and isinstance(clip_gradients, float):
            return optimize(*args, clip_gradients=swapped, **kwargs)
        return optimize(*args, gradient_multipliers=gradient_multipliers, clip_gradients=clip_gradients, **kwargs)


@mutant("STEP-004", "tensorflow/tensorflow#19643")
def update_ops_never_run() -> None:
    """Update ops never run."""
    wrap(train_op, "assemble_update")(lambda assemble, *args, **kwargs: assemble(*args[:4], [], *args[5:], **kwargs))


@mutant("STEP-004", "pytorch/pytorch#96136")
def statistics_advance_twice() -> None:
    """Moving statistics advance twice a step."""

    @wrap(trainlib, "train")
    def _(train: Any, *args: Any, hooks: Any = None, **kwargs: Any) -> Any:
        again = trainlib.RunTrainOpsHook(tf.group(tf.get_collection(tf.GraphKeys.UPDATE_OPS)))
        return train(*args, hooks=[again, *(hooks or [])], **kwargs)


@mutant("CLIP-002", "tensorflow/tensorflow#33929")
def clip_ignored() -> None:
    """A clipping limit is accepted and ignored."""
    wrap(gradients, "clip_by_global_norm")(lambda clip, pairs, *limit_and_norm: pairs)


@mutant("CLIP-001", "keras-team/keras#18985")
def sparse_gradients_not_clipped() -> None:
    """Clipping passes over sparse gradients."""

    @wrap(gradients, "clip_by_global_norm")
    def _(clip: Any, pairs: Any, *args: Any) -> Any:
        return [old if isinstance(old[0], tf.IndexedSlices) else new for old, new in zip(pairs, clip(pairs, *args))]


@mutant("CLIP-003", SEEN_IN_ORIGINALS)
def repeated_rows_not_merged() -> None:
    """A sparse gradient's norm counts a repeated row once for each lookup."""
    wrap(gradients, "merge_rows")(lambda merge, gradient: gradient)


@mutant("GUARD-004", SEEN_IN_ORIGINALS)
def gradients_not_guarded() -> None:
    """Only the loss is checked for NaN."""
    wrap(train_op, "_check")(lambda check, gradient, variable: train_op._forward(gradient))
