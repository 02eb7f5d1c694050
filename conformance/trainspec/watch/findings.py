"""What an audit or a resume reports, and how intended cases are declared."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import itertools
import textwrap
from typing import Dict, Iterator, NamedTuple, Optional, Sequence

UNCHECKED = "unchecked"
UNCHECKED_REMEDY = f"Remove the cause, or accept what is missing with --allow '{UNCHECKED}:PATTERN'."
PASSED, FOUND, NOT_APPLICABLE, COULD_NOT_RUN = "passed", "finding", "not applicable", "could not run"
_MOST_SHOWN, _WIDTH = 4, 120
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


class Check(NamedTuple):
    """How one rule ended. `name` says what it looks for, and `reason` why it did not apply or could not run."""

    kind: str
    name: str
    outcome: str
    reason: str = ""


class Span(NamedTuple):
    text: str
    is_trained: bool


class TrainedText(NamedTuple):
    """What a language model is trained on, in the examples that were read.

    Attributes:
        tokens: How many they have, without padding. `trained` of them are targets.
        truncated: How many reach the longest length and have no end, or None if that cannot be told.
        shown: A few of them, as text if a tokenizer was found, and else as ids.
    """

    model: str
    examples: int
    tokens: int
    trained: int
    truncated: int | None
    shown: Sequence[Sequence[Span]]

    @property
    def summary(self) -> str:
        share = f"{self.trained} of {self.tokens} tokens ({self.trained / max(self.tokens, 1):.0%})"
        truncated = "" if self.truncated is None else f" Truncated: {self.truncated}."
        return (
            f"{self.model} is trained on {share} in the {counted(self.examples, 'example')} that were read.{truncated}"
        )

    def __str__(self) -> str:
        lines = [f"{self.summary} Trained tokens are in [[ ]]:"]
        for spans in self.shown:
            text = "".join(f"[[{span.text}]]" if span.is_trained else span.text for span in spans)
            # A line break or an escape sequence in the data must not act on the terminal.
            lines.append("    " + "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text))
        return "\n".join(lines)


def split_pattern(pattern: str) -> tuple[str, str]:
    """The kind, or "", and the pattern for the name. TensorFlow's names end in a colon and a number."""
    kind, colon, name = pattern.partition(":")
    return (kind, name) if colon and not name.isdigit() else ("", pattern)


@dataclasses.dataclass
class Report:
    """The outcome of an audit or a resume. Notes say what it could not decide, and fail nothing.

    `unchecked` is the evidence that it should have got, and did not. With any of that, it has not passed.
    `checks` says how each rule ended, and `trained_text` what each language model is trained on.
    """

    steps: int = 0
    findings: list[Finding] = dataclasses.field(default_factory=list)
    allowed: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    curves: Curves = dataclasses.field(default_factory=dict, repr=False)
    unchecked: list[Finding] = dataclasses.field(default_factory=list)
    checks: list[Check] = dataclasses.field(default_factory=list, repr=False)
    trained_text: list[TrainedText] = dataclasses.field(default_factory=list, repr=False)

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
        lines = [*self._outcomes(), *map(str, self.trained_text)]
        reported = [*self.findings, *self.unchecked]
        for (kind, remedy), group in itertools.groupby(reported, lambda one: (one.kind, one.remedy)):
            findings = list(group)
            lines += [located(f.where, f"{f.kind}: {f.subject} {f.problem}") for f in findings[:_MOST_SHOWN]]
            if len(findings) > _MOST_SHOWN:
                lines.append(f"    Likewise {listed([finding.subject for finding in findings[_MOST_SHOWN:]])}.")
            lines.append(f"    Remedy: {remedy}")
            lines.append(f"    Example: run `trainspec explain {kind}`, or see docs/findings.md#{kind}")
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join([*lines, self.verdict])

    def _outcomes(self) -> Iterator[str]:
        passed = [one for one in self.checks if one.outcome == PASSED]
        if passed:
            yield _wrapped(f"Passed: {self._kinds(passed, by_name=False)}.")
        for outcome, title in ((NOT_APPLICABLE, "Did not apply:"), (COULD_NOT_RUN, "Could not run:")):
            checks = sorted(one for one in self.checks if one.outcome == outcome)
            if checks:
                yield title
            for reason in dict.fromkeys(one.reason for one in checks):
                yield _wrapped(f"    {self._kinds([one for one in checks if one.reason == reason])}: {reason}.")

    def _kinds(self, checks: Sequence[Check], by_name: bool = True) -> str:
        """A kind stands for its rules if all of them are among the checks."""
        labels = []
        for kind in sorted({one.kind for one in checks}):
            names, total = (
                [one.name for one in checks if one.kind == kind],
                sum(one.kind == kind for one in self.checks),
            )
            which = ", ".join(names) if by_name else f"{len(names)} of {total}"
            labels.append(kind if len(names) == total else f"{kind} ({which})")
        return ", ".join(labels)

    @property
    def verdict(self) -> str:
        outcomes = collections.Counter(one.outcome for one in self.checks)
        found = counted(len(self.findings), "finding") if self.findings else "No findings"
        if self.unchecked and not self.findings:
            found = "No verdict: no fault"
        allowed = f", {len(self.allowed)} allowed" if self.allowed else ""
        parts = [f"{found} in {counted(outcomes[PASSED] + outcomes[FOUND], 'check')}{allowed}"]
        if outcomes[COULD_NOT_RUN]:
            parts.append(f"{outcomes[COULD_NOT_RUN]} could not run")
        if outcomes[NOT_APPLICABLE]:
            parts.append(f"{outcomes[NOT_APPLICABLE]} more did not apply")
        return f"{'; '.join(parts)}. Watched {counted(self.steps, 'step')}."


def _wrapped(line: str) -> str:
    return textwrap.fill(line, _WIDTH, subsequent_indent=" " * 8, break_on_hyphens=False)


def located(where: str, text: str) -> str:
    return f"{where}: {text}" if where else text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
