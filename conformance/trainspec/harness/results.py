"""The results of one run, and their file format."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from trainspec.harness.inputs import PastLimit, one_line, parse_json, reading, validate
from trainspec.harness.outputs import write_output
from trainspec.spec.errors import UsageError
from trainspec.spec.outcomes import DEVIATION, ERRORED, FAILED, OUTCOMES, PASSED, UNSUPPORTED, Unsupported
from trainspec.spec.requirement import LEVELS
from trainspec.spec.tiers import METHODS

FORMAT = "trainspec-results"
FORMAT_VERSION = 2
_MOST_MEGABYTES = 32
SCHEMA = Path(__file__).with_suffix(".schema.json")
# The message of a requirement that cannot apply to an adapter. Stored results hold these words.
FOR_GRAPHS = "needs graph-mode functions"
_OF_ANOTHER_TIER = {FOR_GRAPHS, *(Unsupported(f"method {method}").reason for method in METHODS.values())}
# A report repeats a run's target and versions for each requirement.
_LONGEST_HEADING = 5000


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

    @property
    def is_checked(self) -> bool:
        return self.outcome in (PASSED, FAILED, ERRORED, DEVIATION)

    @property
    def can_apply(self) -> bool:
        return self.outcome != UNSUPPORTED or self.message not in _OF_ANOTHER_TIER


@dataclasses.dataclass
class SearchSummary:
    """How far a search got.

    Attributes:
        scenarios: Those that were drawn and run. `discarded` of them had numbers that rounding errors could explain.
        skipped: Those that were drawn, and were unsupported or could not be run.
        pairs, triples: How many of the `possible_pairs` and `possible_triples` of features have met in a scenario.
    """

    seed: int
    scenarios: int
    discarded: int
    skipped: int
    pairs: int
    possible_pairs: int
    triples: int
    possible_triples: int

    def __str__(self) -> str:
        counts = [f"{self.scenarios:,} scenarios", f"{self.discarded:,} discarded as ill-conditioned"]
        if self.skipped:
            counts.append(f"{self.skipped:,} more unsupported or not run")
        pairs, triples = _share(self.pairs, self.possible_pairs), _share(self.triples, self.possible_triples)
        return f"search with seed {self.seed}: {', '.join(counts)} | covered: {pairs} pairs, {triples} triples"


def _share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{100 * part // whole if whole else 100}% of {whole:,}"


@dataclasses.dataclass
class Results:
    """One run.

    Attributes:
        versions: Of Python and of the frameworks that the target loaded.
        requirements: The "level" and "statement" of each id, so that a file can be read by any later release.
        problems: What fails the run apart from its cases, such as a deviation that matches nothing.
        quick: Whether it was a run with --quick. A file has this field only if it was.
        paths: Where each package under test was imported from. A file without this field is of version 1.
        search: If it was one. Its cases are then each invariant that held, and each distinct cause of a failure.
    """

    target: str
    device: str = "cpu"
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    requirements: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    cases: list[CaseResult] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    quick: bool = False
    paths: dict[str, str] = dataclasses.field(default_factory=dict)
    search: SearchSummary | None = None

    def counts(self, level: str) -> dict[str, int]:
        """The number of cases with each outcome that occurs, among those that can apply."""
        cases = (case for case in self.cases if self.requirements[case.requirement]["level"] == level)
        found = collections.Counter(case.outcome for case in cases if case.can_apply)
        return {outcome: found[outcome] for outcome in OUTCOMES if found[outcome]}

    def counts_text(self, level: str) -> str:
        return ", ".join(f"{count} {outcome}" for outcome, count in self.counts(level).items())

    @property
    def checked(self) -> set[str]:
        """The requirements of which a case was judged."""
        return {case.requirement for case in self.cases if case.is_checked}

    @property
    def coverage(self) -> str:
        if self.search:  # It lists only the invariants that applied, so there is no total.
            return str(len(self.checked))
        return f"{len(self.checked)} of {len({case.requirement for case in self.cases if case.can_apply})}"

    @property
    def ok(self) -> bool:
        failed = any(case.outcome in (FAILED, ERRORED) for case in self.cases)
        return bool(self.checked) and not self.problems and not failed

    @property
    def origins(self) -> list[str]:
        """As "name version in path"."""
        return [f"{name} {self.versions.get(name, '(no version)')} in {path}" for name, path in self.paths.items()]

    def verdict(self) -> str:
        parts = [f"{'PASS' if self.ok else 'FAIL'} {self.target}"]
        if self.search:
            found = {case.case for case in self.cases if case.outcome in (FAILED, ERRORED)}
            causes = f"causes found: {len(found)}, known: {len({case.reason for case in self.cases if case.reason})}"
            return " | ".join([*parts, causes, str(self.search), f"invariants: {self.coverage}", *self.origins])
        if self.quick:
            parts.append("quick run")
        parts += [f"{level}: {self.counts_text(level)}" for level in LEVELS if self.counts(level)]
        return " | ".join([*parts, f"requirements checked: {self.coverage}", *self.origins])

    def write(self, path: Path) -> None:
        document = {"format": FORMAT, "version": FORMAT_VERSION, **_json_safe(dataclasses.asdict(self))}
        for name in ("quick", "search"):
            if not document[name]:
                del document[name]
        if not self.paths:
            del document["paths"]
            document["version"] = 1
        write_output(path, json.dumps(document, indent=1, allow_nan=False) + "\n")

    @staticmethod
    def read(path: Path) -> Results:
        """Raise `UsageError` unless the file holds whole results, in a version that this release knows."""
        with reading(path, "results file", _MOST_MEGABYTES) as data:
            return _parse(data, path)


def _parse(data: bytes, path: Path) -> Results:
    try:
        document = parse_json(data)
    except ValueError as error:
        raise UsageError(f"The results file {path} is truncated, or is not JSON: {error}.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UsageError(f"{path} is not a results file. `trainspec run --json` writes those.")
    version = document.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"The results file {path} has format version {version}, and this trainspec reads up to "
            f"{FORMAT_VERSION}. Upgrade trainspec."
        )
    try:
        return _from_document(document)
    except ValueError as error:
        raise UsageError(f"The results file {path} is damaged: {one_line(error)}") from error


def _from_document(document: dict[str, Any]) -> Results:
    validate(document, SCHEMA)
    if len(f"{document['target']}{document['versions']}") > _LONGEST_HEADING:
        raise PastLimit(f"its target and versions are longer than {_LONGEST_HEADING:,} characters")
    for index, case in enumerate(document["cases"]):
        if case["requirement"] not in document["requirements"]:
            raise ValueError(f"cases/{index} is of {case['requirement']!r}, which is not among the requirements")

    def built(kind: Any, values: dict[str, Any]) -> Any:
        return kind(*(values[field.name] for field in dataclasses.fields(kind)))

    cases = [built(CaseResult, case) for case in document["cases"]]
    search = built(SearchSummary, document["search"]) if "search" in document else None
    return built(Results, {"quick": False, "paths": {}, **document, "cases": cases, "search": search})


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
