"""What an audit or a resume reports, and how intended cases are declared."""

from __future__ import annotations

import dataclasses
import fnmatch
import itertools
from typing import Dict, NamedTuple, Optional, Sequence

UNCHECKED = "unchecked"
_MOST_SHOWN = 4
# By title, the values at each step of one run, or of two.
Curves = Dict[str, Sequence[Sequence[Optional[float]]]]


class Finding(NamedTuple):
    """One fault. `subject` names the tensor, op or model, and `where` is FILE:LINE in the user's code, if known."""

    kind: str
    subject: str
    problem: str
    where: str = ""
    remedy: str = ""

    def matches(self, pattern: str) -> bool:
        kind, name = split_pattern(pattern)
        spellings = self.subject, f"{self.subject}:0"
        return kind in ("", self.kind) and any(fnmatch.fnmatchcase(spelling, name) for spelling in spellings)


def split_pattern(pattern: str) -> tuple[str, str]:
    """The kind, or "", and the pattern for the name. TensorFlow's names end in a colon and a number."""
    kind, colon, name = pattern.partition(":")
    return (kind, name) if colon and not name.isdigit() else ("", pattern)


@dataclasses.dataclass
class Report:
    """The outcome of an audit or a resume. Notes say what it could not decide, and fail nothing.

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
        allowed: dict[Finding, None] = {}
        for pattern in patterns:
            # A pattern for a finding must not also accept missing evidence that has the same subject.
            among = self.unchecked if split_pattern(pattern)[0] == UNCHECKED else self.findings
            matching = dict.fromkeys(one for one in among if one.matches(pattern))
            if not matching:
                hint = f" To allow that kind, write '{pattern}:*'." if pattern in {one.kind for one in among} else ""
                self.notes.append(f"The pattern {pattern!r} matches no finding.{hint}")
            allowed.update(matching)
        self.allowed = list(allowed)
        self.findings = [one for one in self.findings if one not in allowed]
        self.unchecked = [one for one in self.unchecked if one not in allowed]

    def __str__(self) -> str:
        lines = []
        for remedy, group in itertools.groupby([*self.findings, *self.unchecked], lambda one: one.remedy):
            findings = list(group)
            lines += [located(f.where, f"{f.kind}: {f.subject} {f.problem}") for f in findings[:_MOST_SHOWN]]
            if len(findings) > _MOST_SHOWN:
                lines.append(f"    Likewise {listed([finding.subject for finding in findings[_MOST_SHOWN:]])}.")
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


def located(where: str, text: str) -> str:
    return f"{where}: {text}" if where else text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
