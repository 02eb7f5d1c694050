"""The fixtures of both tiers. Override `implementation` to check something else than the --target."""

from __future__ import annotations

import pytest

from trainspec.harness.checker import Checker
from trainspec.harness.loading import as_target, load_target
from trainspec.harness.options import target_of
from trainspec.harness.target import Target


@pytest.fixture
def implementation(pytestconfig: pytest.Config) -> Target:
    return load_target(target_of(pytestconfig.option))


@pytest.fixture
def target(implementation: object) -> Target:
    return as_target(implementation)


@pytest.fixture
def variant() -> str:
    """The plugin parametrizes this, for a target that has variants."""
    return ""


@pytest.fixture
def checker(target: Target, variant: str, pytestconfig: pytest.Config) -> Checker:
    device = pytestconfig.getoption("trainspec_device", None) or "cpu"
    return Checker(target.variant(variant) if variant else target, device)
