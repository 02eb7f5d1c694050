"""How a case can end."""

from __future__ import annotations

from typing import NoReturn

import pytest

PASSED = "passed"
FAILED = "failed"
ERRORED = "errored"
UNSUPPORTED = "unsupported"
NOT_RUN = "not run"
DEVIATION = "known deviation"
OUTCOMES = (PASSED, FAILED, ERRORED, DEVIATION, UNSUPPORTED, NOT_RUN)

# The kinds of failure that a deviation can expect, and the outcome of each.
TIMEOUT = "timeout"
CRASHED = "crashed"
KINDS = {FAILED: FAILED, TIMEOUT: FAILED, ERRORED: ERRORED, CRASHED: ERRORED}


def unsupported(what: str) -> NoReturn:
    """End the case because the target lacks a name or a feature."""
    pytest.skip(f"{UNSUPPORTED}: the target has no {what}")


def not_run(reason: str) -> NoReturn:
    """End the case because this machine cannot run it."""
    pytest.skip(f"{NOT_RUN}: {reason}")
