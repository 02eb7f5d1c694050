"""Joins the parts."""

from __future__ import annotations

import keras

from trainspec.watch.recorders.keras.layers import Layers
from trainspec.watch.recorders.keras.losses import Losses
from trainspec.watch.recorders.keras.updates import Updates
from trainspec.watch.recorders.watcher import Watcher


def install(watcher: Watcher) -> None:
    Updates(watcher, Layers(watcher))
    Losses(watcher).install()
    watcher.patch(keras.Model, "export", watcher.muted)
