"""How a case can end."""

from __future__ import annotations

import unittest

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


class Unsupported(unittest.SkipTest):
    """The target lacks a name or a feature. A test runner takes this for a skip."""

    @property
    def reason(self) -> str:
        return f"the target has no {self.args[0]}"

    def __str__(self) -> str:
        return f"{UNSUPPORTED}: {self.reason}"


class NotRun(unittest.SkipTest):
    """This machine cannot run the case."""

    def __str__(self) -> str:
        return f"{NOT_RUN}: {self.args[0]}"
