"""A conformance suite for training code."""

from typing import TYPE_CHECKING, Any

from trainspec.scenario import Optimizer, Scenario, Schedule, Step
from trainspec_fixtures.problems import BatchNorm, Dense, Embedding

if TYPE_CHECKING:
    from trainspec.models.audit import audit as audit

__all__ = ["BatchNorm", "Dense", "Embedding", "Optimizer", "Scenario", "Schedule", "Step"]


def __getattr__(name: str) -> Any:
    # `audit` needs TensorFlow and the rest does not, so it is imported on first use, and is not in `__all__`.
    if name == "audit":
        from trainspec.models.audit import audit

        return audit
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
