"""A conformance suite for training code."""

from trainspec.scenario import Optimizer, Scenario, Schedule, Step
from trainspec_fixtures.problems import BatchNorm, Dense, Embedding

__all__ = ["BatchNorm", "Dense", "Embedding", "Optimizer", "Scenario", "Schedule", "Step"]
