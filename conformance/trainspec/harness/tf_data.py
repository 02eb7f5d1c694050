"""Keeps tf.data's autotuning out of the suite's datasets.

Its thread can miss the end of its iterator. Whoever frees that iterator then waits for up to a minute, which looks like
a hang.
"""

from __future__ import annotations

from typing import ContextManager
from unittest import mock

import tensorflow as tf

_Options = tf.data.Options


def _untuned_options() -> tf.data.Options:
    options = _Options()
    options.autotune.enabled = False
    return options


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return dataset.with_options(_untuned_options())


def untuned_by_default() -> ContextManager[object]:
    """For the datasets that Keras makes of arrays, which take no options from outside."""
    return mock.patch.object(tf.data, "Options", _untuned_options)
