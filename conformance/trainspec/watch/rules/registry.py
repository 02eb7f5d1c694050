"""The one registry of rules, and the judge that turns what they yield into findings and notes."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence

from trainspec.spec.errors import UsageError, suggestion
from trainspec.watch import debug
from trainspec.watch.events import Event
from trainspec.watch.findings import UNCHECKED, Finding, Report, located, split_pattern
from trainspec.watch.run import Run, grouped


class Seen(NamedTuple):
    """What a rule yields. It is printed as "where: kind: subject problem". Unless it is `sure`, it becomes a note."""

    subject: str
    problem: str
    where: str = ""
    sure: bool = True


Check = Callable[[Run], Iterator[Seen]]


class Rule(NamedTuple):
    kind: str
    needs: Sequence[type[Event]]
    remedy: str
    check: Check


_RULES: list[Rule] = []


def rule(kind: str, needs: Sequence[type[Event]], remedy: str) -> Callable[[Check], Check]:
    """Register a rule. It runs only on a run that has an event of each type that it `needs`.

    Its docstring goes into the manual's table: what it finds, and then after "Not:" the sound habits that it passes.
    """

    def register(check: Check) -> Check:
        _RULES.append(Rule(kind, needs, remedy, check))
        return check

    return register


def all_rules() -> list[Rule]:
    package = importlib.import_module("trainspec.watch.rules")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return sorted(_RULES, key=lambda one: one.check.__module__)


def check_patterns(patterns: Sequence[str]) -> None:
    kinds = {UNCHECKED, *(one.kind for one in all_rules())}
    for pattern in patterns:
        kind, _ = split_pattern(pattern)
        if kind and kind not in kinds:
            raise UsageError(f"The pattern {pattern!r} names no kind of finding. {suggestion(kind, kinds)}")


def judge(run: Run, rules: Iterable[Rule]) -> Report:
    report, present = Report(run.steps), set(map(type, run.events))
    for kind, needs, remedy, check in rules:
        missing = [one.__name__ for one in needs if one not in present]
        if missing:
            debug.log(f"rule {check.__name__} ({kind}): skipped, as there is no {' and no '.join(missing)} event")
            continue
        found = list(dict.fromkeys(check(run)))
        debug.log(f"rule {check.__name__} ({kind}): {len(found)} found")
        report.findings += [Finding(kind, one.subject, one.problem, one.where, remedy) for one in found if one.sure]
        for first, *rest in grouped([one for one in found if not one.sure], lambda one: one.problem).values():
            likewise = f" Likewise {len(rest)} more." if rest else ""
            report.notes.append(located(first.where, f"{first.subject} {first.problem}{likewise}"))
    return report
