"""Loads a target by its name."""

from trainspec.harness.loading import load_target

__all__ = ["load_target"]
