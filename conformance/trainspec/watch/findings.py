"""What an audit can find, the usual remedies, and how intended cases are declared."""

from __future__ import annotations

import dataclasses
import fnmatch
import itertools
from typing import Dict, NamedTuple, Optional, Sequence

from trainspec.spec.errors import UsageError, suggestion

_THROUGH_FUNCTION = "Call a Keras 3 layer through tf.function: `tf.function(lambda x: layer(x, training=True))(x)`."
UNCHECKED = "unchecked"
REMEDIES = {
    "untrained": "Connect it to the loss, give it to the optimizer, and check rates, multipliers and initial values. "
    "If it is meant to stay fixed, create it with trainable=False.",
    "update-op": "Build the train op with create_train_op, or under "
    "tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)), after the whole model.",
    "statistics": f"Make the train op depend on the update, in training mode and with a decay below 1. "
    f"{_THROUGH_FUNCTION}",
    "dropout": f"Use a seed that changes each step, such as one made from the global step. {_THROUGH_FUNCTION}",
    "global-step": "Pass global_step to exactly one of the optimizer calls that a step runs.",
    "unsaved": "Keep it in the GLOBAL_VARIABLES collection, and create the Saver after the train op.",
    "names": "Give each layer and variable a fixed name. A checkpoint finds variables by name, and Keras "
    "numbers the layers that have none.",
    "resume": "Keep all state in saved variables, compute schedules from the global step, and seed whatever is drawn "
    "while the graph is built.",
    "non-finite": "Look for a log, a root or a division at zero, for bad input, and for too high a learning rate.",
    UNCHECKED: f"Remove the cause, or accept what is missing with --allow '{UNCHECKED}:PATTERN'.",
}
# Each check of a script adds its own.
KINDS = {*REMEDIES}
_MOST_SHOWN = 4
# By title, the values at each step of one run, or of two.
Curves = Dict[str, Sequence[Sequence[Optional[float]]]]


class Finding(NamedTuple):
    """One fault. `kind` is one of `KINDS`, and `subject` names the variable or op."""

    kind: str
    subject: str
    problem: str

    @property
    def where(self) -> str:
        """FILE:LINE in the user's code, if that is known."""
        return getattr(self, "_where", "")

    @property
    def remedy(self) -> str:
        return REMEDIES[self.kind]

    def matches(self, pattern: str) -> bool:
        kind, colon, name = pattern.partition(":")
        if colon and kind in KINDS:
            return kind == self.kind and _name_matches(self.subject, name)
        return _name_matches(self.subject, pattern)


class Located(Finding):
    """A finding in a script. It unpacks into three fields, as any other does."""

    _where: str
    _remedy: str

    @classmethod
    def of(cls, kind: str, subject: str, problem: str, where: str, remedy: str) -> Located:
        finding = cls(kind, subject, problem)
        finding._where, finding._remedy = where, remedy
        return finding

    @property
    def remedy(self) -> str:
        return self._remedy


def _name_matches(name: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(spelling, pattern) for spelling in (name, f"{name}:0"))


def check_patterns(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        kind, colon, name = pattern.partition(":")
        if colon and kind not in KINDS and not name.isdigit():
            raise UsageError(f"The pattern {pattern!r} names no kind of finding. {suggestion(kind, KINDS)}")


@dataclasses.dataclass
class Report:
    """The outcome of an audit. Notes say what it could not decide, and fail nothing.

    `unchecked` is the evidence that it should have got, and did not. With any of that, it has not passed.
    """

    steps: int = 0
    findings: list[Finding] = dataclasses.field(default_factory=list)
    allowed: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    curves: Curves = dataclasses.field(default_factory=dict, repr=False)
    unchecked: list[Finding] = dataclasses.field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (self.findings or self.unchecked)

    def allow(self, patterns: Sequence[str]) -> None:
        # A pattern for a finding must not also wave through a gap that has the same subject.
        accepting = [pattern for pattern in patterns if pattern.startswith(f"{UNCHECKED}:")]
        for pattern in patterns:
            if not any(one.matches(pattern) for one in (self.unchecked if pattern in accepting else self.findings)):
                self.notes.append(f"The pattern {pattern!r} matches no finding.")
        self.allowed = [finding for finding in self.findings if any(map(finding.matches, patterns))]
        self.findings = [finding for finding in self.findings if not any(map(finding.matches, patterns))]
        self.allowed += [gap for gap in self.unchecked if any(map(gap.matches, accepting))]
        self.unchecked = [gap for gap in self.unchecked if gap not in self.allowed]

    def __str__(self) -> str:
        lines = []
        for (kind, remedy), group in itertools.groupby(
            [*self.findings, *self.unchecked], lambda one: (one.kind, one.remedy)
        ):
            findings = list(group)
            shown = findings[:_MOST_SHOWN] if isinstance(findings[0], Located) else findings
            lines += [f"{f.where}{': ' if f.where else ''}{kind}: {f.subject} {f.problem}" for f in shown]
            if findings[len(shown) :]:
                lines.append(f"    Likewise {listed([finding.subject for finding in findings[len(shown) :]])}.")
            lines.append(f"    Remedy: {remedy}")
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join([*lines, self.verdict])

    @property
    def verdict(self) -> str:
        found = counted(len(self.findings), "finding") if self.findings else "No findings"
        allowed = f", {len(self.allowed)} allowed" if self.allowed else ""
        steps = counted(self.steps, "step")
        if self.unchecked and not self.findings:
            return f"No verdict: {steps} showed no fault{allowed}, but not everything could be checked."
        return f"{found} in {steps}{allowed}."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
