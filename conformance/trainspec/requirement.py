"""Marks a test as the check of one requirement."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

CORE = "core"
SAFETY = "safety"
LEVELS = (CORE, SAFETY)

Test = TypeVar("Test", bound=Callable[..., Any])


def requirement(id: str, level: str, *, time_limit: float | None = None) -> Callable[[Test], Test]:
    """The test's docstring, up to its first blank line, is the requirement's statement.

    The catalogue reads this decorator from the source, so give the id as a literal and the level by name.
    `time_limit` replaces the default, in seconds, for each case.
    """

    def mark(test: Test) -> Test:
        vars(test).update(requirement_id=id, time_limit=time_limit)
        return test

    return mark


def case_name(requirement_id: str, case: str) -> str:
    """As --case takes it."""
    return f"{requirement_id}[{case}]" if case else requirement_id
