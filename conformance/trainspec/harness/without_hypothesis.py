"""Lets the suite run where Hypothesis cannot be installed, as on a GPU image with no network."""

from __future__ import annotations

import importlib.util
import sys
from typing import Callable
from unittest import mock

import pytest

from trainspec.spec.outcomes import NOT_RUN
from trainspec.spec.requirement import Test


def _leave_as_it_is(*args: object, **kwargs: object) -> Callable[[Test], Test]:
    return lambda test: test


def stub_if_missing() -> None:
    """Without Hypothesis, make its import succeed, and report each case that generates examples as not run."""
    if sys.modules.get("hypothesis") or importlib.util.find_spec("hypothesis"):
        return
    skip = pytest.mark.skip(reason=f"{NOT_RUN}: Hypothesis is not installed")
    stub = mock.MagicMock(given=lambda *args, **kwargs: skip, settings=_leave_as_it_is, example=_leave_as_it_is)
    sys.modules.update({"hypothesis": stub, "hypothesis.strategies": stub.strategies})
