"""Keeps a tier's invariants in order, and holds a run to them."""

from __future__ import annotations

import copy
import dataclasses
from typing import Callable, Collection, Generic, Iterator, NamedTuple, TypeVar

from trainspec.harness.replay import dialect_hint
from trainspec.spec.dialects import DIALECTS, Dialect
from trainspec.spec.errors import check_name


class NotApplicable(Exception):
    """The run gives an invariant nothing to look at, or correct trainers may differ on it."""


class IllConditioned(NotApplicable):
    """The numbers differ, and rounding errors could be why."""


def require(condition: object, reason: str) -> None:
    """`reason` says what the invariant needs."""
    if not condition:
        raise NotApplicable(reason)


class Verdict(NamedTuple):
    """`error` is None if the invariant held."""

    requirement: str
    error: AssertionError | IllConditioned | None


class Subject:
    """What invariants look at. `asked` are the ids of those that its case is about."""

    dialect: Dialect
    asked: Collection[str] = ()

    def lacking(self, id: str, need: str) -> AssertionError:
        """An invariant that was asked for does not apply. The run may have left out what it looks at."""
        return AssertionError(f"The run cannot be held to {id}, which needs {need}.")


_Run = TypeVar("_Run", bound=Subject)


@dataclasses.dataclass
class _Invariant(Generic[_Run]):
    check: Callable[[_Run], None]
    after: list[str]
    dialects: list[str]


class Invariants(Generic[_Run]):
    def __init__(self) -> None:
        self._by_id: dict[str, _Invariant[_Run]] = {}

    @property
    def ids(self) -> list[str]:
        return list(self._by_id)

    def __call__(
        self, id: str, after: str = "", dialects: str = ""
    ) -> Callable[[Callable[[_Run], None]], Callable[[_Run], None]]:
        """Register an invariant, which asserts.

        Args:
            after: The ids that it builds on. If one of those is broken, this one would only repeat that.
            dialects: Those that it reads. A failure names another value that would pass.
        """

        def register(check: Callable[[_Run], None]) -> Callable[[_Run], None]:
            self._by_id[id] = _Invariant(check, after.split(), dialects.split())
            return check

        return register

    def verdicts(self, run: _Run, is_wanted: Callable[[str], bool] = bool) -> Iterator[Verdict]:
        """Of those that apply. The ones that the run is asked about come first, and must apply."""
        for id in run.asked:
            check_name("invariant", id, self._by_id)
        in_doubt: set[str] = set()
        for id in filter(is_wanted, dict.fromkeys([*run.asked, *self._in_order(self._by_id)])):
            if id not in run.asked and in_doubt.intersection(self._by_id[id].after):
                in_doubt.add(id)
                continue
            error: AssertionError | IllConditioned | None = None
            try:
                self._by_id[id].check(run)
            except AssertionError as broken:
                error = self._with_hint(id, run, broken)
            except IllConditioned as doubt:
                error = doubt
            except NotApplicable as lack:
                if id not in run.asked:
                    continue
                error = run.lacking(id, str(lack))
            if isinstance(error, AssertionError):
                in_doubt.add(id)
            yield Verdict(id, error)

    def _in_order(self, ids: Collection[str]) -> Iterator[str]:
        for id in ids:
            yield from self._in_order(self._by_id[id].after)
            yield id

    def _with_hint(self, id: str, run: _Run, error: AssertionError) -> AssertionError:
        for change in ({name: value} for name in self._by_id[id].dialects for value in DIALECTS[name]):
            other = copy.copy(run)
            other.dialect = {**run.dialect, **change}
            try:
                self._by_id[id].check(other)
            except (AssertionError, NotApplicable):
                continue
            return AssertionError(f"{str(error).splitlines()[0]} {dialect_hint(change)}")
        return error
