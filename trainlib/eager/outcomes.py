"""What each batch did, in a form that costs a compiled loop few ops."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import tensorflow as tf

from trainlib.core.arguments import as_dtype

# The columns of a record.
UPDATES, LEARNING_RATE, FIRST_LOSS = range(3)
# In place of a fault's number.
END_OF_INPUT = -1


class Outcome(NamedTuple):
    """What a batch did.

    Attributes:
        fault: 0, or the number of what was not finite, for `TrainStep.raise_for`.
        record: For the history.
    """

    fault: tf.Tensor
    record: tf.Tensor


def record(losses: Sequence[tf.Tensor | float], updates: int, learning_rate: tf.Tensor | float = 0.0) -> tf.Tensor:
    """One float64 vector.

    Args:
        losses: The update's, for each objective. NaN for one that it did not train.
        updates: 1 if the batch ended an accumulation cycle, even if an overflow skipped its update.
        learning_rate: The update's.
    """
    return tf.convert_to_tensor([as_dtype(part, tf.float64) for part in (updates, learning_rate, *losses)])
