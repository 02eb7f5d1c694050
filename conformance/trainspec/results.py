"""The results of one run, and their file format."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from trainspec.outcomes import DEVIATION, ERRORED, FAILED, OUTCOMES, PASSED
from trainspec.requirement import LEVELS

FORMAT = "trainspec-results"
FORMAT_VERSION = 1


@dataclasses.dataclass
class CaseResult:
    """One case.

    Attributes:
        case: Its parameters, as pytest names them; "" if the requirement has one case or was not collected.
        outcome: One of `OUTCOMES`.
        kind: How it failed, as one of `KINDS`, or "".
        reason: A known deviation's.
        divergence: The fields of a `Divergence`, if a trace differed. In a file, values that are not finite are null.
    """

    requirement: str
    case: str
    outcome: str
    kind: str = ""
    message: str = ""
    reason: str = ""
    rerun: str = ""
    divergence: dict[str, Any] | None = None


@dataclasses.dataclass
class Results:
    """One run.

    Attributes:
        versions: Of Python and of the frameworks that the target loaded.
        requirements: The "level" and "statement" of each id, so that a file can be read by any later release.
        problems: What fails the run apart from its cases, such as a deviation that matches nothing.
    """

    target: str
    device: str = "cpu"
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    requirements: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    cases: list[CaseResult] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)

    def counts(self, level: str) -> dict[str, int]:
        """The number of cases with each outcome that occurs."""
        found = collections.Counter(c.outcome for c in self.cases if self.requirements[c.requirement]["level"] == level)
        return {outcome: found[outcome] for outcome in OUTCOMES if found[outcome]}

    @property
    def checked_anything(self) -> bool:
        return any(case.outcome in (PASSED, FAILED, ERRORED, DEVIATION) for case in self.cases)

    @property
    def ok(self) -> bool:
        return not self.problems and not any(case.outcome in (FAILED, ERRORED) for case in self.cases)

    def verdict(self) -> str:
        counts = {level: self.counts(level) for level in LEVELS if self.counts(level)}
        parts = [f"{level}: {', '.join(f'{n} {name}' for name, n in found.items())}" for level, found in counts.items()]
        return " | ".join([f"{'PASS' if self.ok else 'FAIL'} {self.target}", *parts])

    def write(self, path: Path) -> None:
        document = {"format": FORMAT, "version": FORMAT_VERSION, **_json_safe(dataclasses.asdict(self))}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
