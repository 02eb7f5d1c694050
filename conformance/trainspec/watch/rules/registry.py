"""The one registry of rules, and the judge that turns what they yield into findings and notes."""

from __future__ import annotations

import enum
import importlib
import pkgutil
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, TypeVar

from trainspec.spec.errors import UsageError, suggestion
from trainspec.watch import debug, events, findings
from trainspec.watch.events import Event
from trainspec.watch.findings import UNCHECKED, Finding, Report, located, split_pattern
from trainspec.watch.run import Run, grouped

_Item = TypeVar("_Item")
NO_LANGUAGE_MODEL = "no language model's logits were seen"
NO_NEXT_TOKEN = "no logits were seen to be trained on the next tokens of given text"
NO_PADDING = "no padding was seen"
NO_VALIDATION = "no validation was recognised"
# Why a rule does not apply to a run without an event that it needs.
_ABSENT: dict[type[Event], str] = {
    events.Clipped: "no clipping by torch.nn.utils was seen",
    events.Coverage: "no DataLoader with a length was used",
    events.FirstInput: "no first layer was seen to get real numbers",
    events.Forward: "no model was seen to be called",
    events.Gradient: "no gradient was taken",
    events.Loaded: "no load of weights was seen",
    events.Loader: "no DataLoader with a length was used",
    events.LossInput: "no known loss function was called",
    events.Parameter: "no parameter was followed",
    events.Regularizer: "no regularization loss was seen",
    events.Reloaded: "no trained state was loaded into a second model",
    events.Rescored: "no training on sampled tokens was seen",
    events.Sampled: "no sample without a gradient was seen to feed a layer",
    events.Scheduler: "no PyTorch scheduler was made",
    events.Statistic: "no moving statistics were seen in training",
    events.Stored: "no save of a trained model was seen",
    events.Targets: "no classifier's logits were seen",
    events.Term: "no loss had terms whose gradients can be taken one by one",
    events.Tokens: NO_LANGUAGE_MODEL,
    events.Update: "no update was made",
}


class Seen(NamedTuple):
    """What a rule yields. It is printed as "where: kind: subject problem". Unless it is `sure`, it becomes a note."""

    subject: str
    problem: str
    where: str = ""
    sure: bool = True


Check = Callable[[Run], Iterator[Seen]]


class Reach(enum.Enum):
    """What a rule may make of a run that went on to unwatched updates and shortened epochs."""

    FIRST_STEPS = enum.auto()  # Nothing. It sees the run up to there, so shortening cannot cause its findings.
    PART = enum.auto()  # It may find a fault there, but has seen too few examples to pass.
    ALL = enum.auto()  # An epoch's length means nothing to it.


class Rule(NamedTuple):
    kind: str
    needs: Sequence[type[Event]]
    remedy: str
    check: Check
    reach: Reach = Reach.FIRST_STEPS

    @property
    def name(self) -> str:
        return self.check.__name__.replace("_", " ")


class NotApplicable(Exception):
    """A rule has nothing to look at. Its text is the reason, as a clause."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotApplicable(reason)


def some(items: Iterable[_Item], reason: str) -> list[_Item]:
    """What a rule looks at. With nothing, the rule does not apply, for this reason."""
    found = list(items)
    require(found, reason)
    return found


def too_few(steps: int) -> str:
    return f"there were fewer than {steps} steps"


_RULES: list[Rule] = []


def rule(
    kind: str, needs: Sequence[type[Event]], remedy: str, reach: Reach = Reach.FIRST_STEPS
) -> Callable[[Check], Check]:
    """Register a rule. It runs only on a run that has an event of each type that it `needs`.

    A rule that yields nothing has passed, so one with nothing to look at must say so, by `some` or `require`.
    Its docstring is its entry in the manual: what it finds, after "Not:" the correct code that it passes, and after
    "Example:" a diff that fixes the bug.
    """

    def register(check: Check) -> Check:
        _RULES.append(Rule(kind, needs, remedy, check, reach))
        return check

    return register


def all_rules() -> list[Rule]:
    package = importlib.import_module("trainspec.watch.rules")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return sorted(_RULES, key=lambda one: one.check.__module__)


def rules_for(run: Run) -> list[Rule]:
    """A resume has rules of its own, and a graph function has some that a script has not."""
    is_resume, is_graph = bool(run.all(events.Resumed)), bool(run.all(events.GraphBuilt))
    rules = [one for one in all_rules() if (events.Resumed in one.needs) == is_resume]
    return [one for one in rules if is_graph or events.GraphBuilt not in one.needs]


def check_patterns(patterns: Sequence[str]) -> None:
    kinds = {UNCHECKED, *(one.kind for one in all_rules())}
    for pattern in patterns:
        kind, _ = split_pattern(pattern)
        if kind and kind not in kinds:
            raise UsageError(f"The pattern {pattern!r} names no kind of finding. {suggestion(kind, kinds)}")


def judge(run: Run, rules: Iterable[Rule]) -> Report:
    report, first_steps = Report(run.steps), run.first_steps()
    gaps, skips = run.anywhere(events.Unchecked), run.anywhere(events.Skipped)
    for one in rules:
        found, reason = _within_reach(one, run, first_steps)
        sure = [seen for seen in found if seen.sure]
        gap = next((gap for gap in gaps if one.kind in gap.kinds or not gap.kinds), None)
        reason = next((skip.reason for skip in skips if one.kind in skip.kinds), reason)
        if sure:
            outcome, reason = findings.FOUND, ""
        elif gap:
            outcome, reason = findings.COULD_NOT_RUN, f"{gap.subject} {gap.problem}".rstrip(".")
        else:
            outcome = findings.NOT_APPLICABLE if reason else findings.PASSED
        debug.log(f"rule {one.check.__name__} ({one.kind}): {outcome}{f', as {reason}' if reason else ''}")
        report.checks.append(findings.Check(one.kind, one.name, outcome, reason))
        report.findings += [Finding(one.kind, seen.subject, seen.problem, seen.where, one.remedy) for seen in sure]
        for first, *rest in grouped([seen for seen in found if not seen.sure], lambda seen: seen.problem).values():
            likewise = f" Likewise {len(rest)} more." if rest else ""
            report.notes.append(located(first.where, f"{first.subject} {first.problem}{likewise}"))
    return report


def _within_reach(one: Rule, run: Run, first_steps: Run) -> tuple[list[Seen], str]:
    if one.reach == Reach.ALL or first_steps is run:
        return _apply(one, run)
    found, reason = _apply(one, first_steps)
    if reason or one.reach == Reach.PART:
        later, later_reason = _apply(one, run)
        if one.reach == Reach.PART and later:
            return later, ""
        if reason:
            return [], later_reason or "it needs whole epochs, of which each step is watched"
    return found, reason


def _apply(one: Rule, run: Run) -> tuple[list[Seen], str]:
    """What it found, or else why it does not apply."""
    try:
        for needed in one.needs:
            require(needed in run.kinds, _ABSENT.get(needed, f"there is no {needed.__name__} event"))
        return list(dict.fromkeys(one.check(run))), ""
    except NotApplicable as reason:
        return [], str(reason)
