"""`MirroredStrategy` on logical CPUs, which importing this makes."""

from __future__ import annotations

import contextlib
import functools

import tensorflow as tf

from trainspec.spec.outcomes import NotRun

# This is refused once TensorFlow has run, and then the replicas' cases say so.
with contextlib.suppress(RuntimeError):
    _cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@functools.lru_cache(maxsize=None)
def mirrored(replicas: int) -> tf.distribute.Strategy:
    """One for the process, since the collectives of two would take each other's keys."""
    cpus = [device.name for device in tf.config.list_logical_devices("CPU")][:replicas]
    if len(cpus) < replicas:
        raise NotRun("TensorFlow had started with too few logical devices")
    return tf.distribute.MirroredStrategy(cpus)
