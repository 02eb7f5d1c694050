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


_HAS_NO, _AND_NO = "the target has no ", " and no "


class Unsupported(unittest.SkipTest):
    """The target lacks a name or a feature, which each argument names. A test runner takes this for a skip.

    An adapter raises it from `run` for a gap that is narrower than a feature.

    >>> print(Unsupported("fused RMSProp"))
    unsupported: the target has no fused RMSProp
    """

    @property
    def reason(self) -> str:
        return _HAS_NO + _AND_NO.join(map(str, self.args))

    def __str__(self) -> str:
        return f"{UNSUPPORTED}: {self.reason}"


class NotRun(unittest.SkipTest):
    """This machine cannot run the case, for the reason that is given. A test runner takes this for a skip."""

    def __str__(self) -> str:
        return f"{NOT_RUN}: {self.args[0]}"


def outcome_of_skip(text: str) -> tuple[str, str]:
    """The outcome and the reason of a skip. Only its text gets through pytest and from a child process."""
    return UNSUPPORTED if text.startswith(UNSUPPORTED) else NOT_RUN, text.partition(": ")[2] or text


def lacking_in(reason: str) -> list[str]:
    """The arguments of the `Unsupported` that has this `reason`."""
    return reason.partition(_HAS_NO)[2].split(_AND_NO)
