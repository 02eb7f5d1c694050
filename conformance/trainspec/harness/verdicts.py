"""From what a run collected and finished, to the results of each of its targets."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

import pytest

from trainspec.harness import exchange
from trainspec.harness.cases import BY_OPTION
from trainspec.harness.exchange import Case, Collection, TargetInfo
from trainspec.harness.judge import Judge
from trainspec.harness.results import FOR_GRAPHS, CaseResult, Results
from trainspec.harness.selection import Selection
from trainspec.spec.outcomes import NOT_RUN, UNSUPPORTED
from trainspec.spec.requirement import catalogue


class Verdicts:
    """The controller fills in its attributes as the run goes.

    Attributes:
        finished: The node ids of the cases that have a result.
        crashed: Whether trainspec or pytest has.
        others_ran: Whether the run holds tests of the user's own.
        has_errors: Whether a file could not be collected.
    """

    def __init__(self, config: pytest.Config, selection: Selection, folder: Path) -> None:
        self._config, self._selection, self._folder = config, selection, folder
        self._collection: Collection | None = None
        self._judges: dict[str, Judge] = {}
        self.finished: set[str] = set()
        self.crashed = self.others_ran = self.has_errors = False

    @property
    def collection(self) -> Collection:
        self._collection = self._collection or exchange.read(self._folder, exchange.COLLECTION)
        return self._collection or Collection.empty()

    def judge_of(self, key: str) -> Judge:
        """By `Case.target`. A target stays unknown for as long as its fixture has only failed or skipped."""
        if key not in self._judges:
            name = key or self._config.option.trainspec_target or "(no target)"
            self._judges[key] = Judge(TargetInfo(name, {}, {}, [], None, False, False), self._config.option)
        judge = self._judges[key]
        target = None if judge.target.versions else exchange.read(self._folder, exchange.target_info(key))
        if target:
            self._judges[key] = Judge(target, self._config.option)
            for result in judge.results().cases:
                self._judges[key].add(result)
        return self._judges[key]

    def by_target(self) -> dict[str, Results]:
        """Empty if the run is not about the suite: it has none of our options, and its -k or -m is for other tests."""
        collection, options = self.collection, self._config.option
        keys = {*(collection.cases[node].target for node in collection.selected), *collection.left_out}
        if not keys and self._selection.is_explicit:
            keys = {case.target for case in collection.cases.values()} or {BY_OPTION}
        runs = {key: self._results_of(key) for key in sorted(keys)}
        # Such a -k may happen to match some unsupported cases too.
        if (options.keyword or options.markexpr) and self.others_ran and not self._selection.is_explicit:
            if all(case.outcome == UNSUPPORTED for run in runs.values() for case in run.cases):
                return {}
        names = [run.target for run in runs.values()]
        for key, run in runs.items():
            if key != BY_OPTION and names.count(run.target) > 1:
                run.target += f" of {key}"
        return runs

    def _results_of(self, key: str) -> Results:
        judge, collection = self.judge_of(key), self.collection
        own = {node: case for node, case in collection.cases.items() if case.target == key}
        for result in [*collection.left_out.get(key, ()), *self._absent_api_tier(judge.target, set(own.values()))]:
            judge.add(result)
        results = judge.results()
        results.problems = list(collection.misspelt)
        # Naming one test by pytest's node id hides the others from collection, and so does --lf.
        if not (any("::" in argument for argument in self._config.args) or self._config.getoption("lf", False)):
            results.problems += judge.stale_deviations([case[1:] for case in own.values()])
        unfinished = len(own.keys() & set(collection.selected) - self.finished)
        if self.crashed:
            results.problems.append("trainspec or pytest crashed, so this run says nothing about the target.")
        elif unfinished:
            results.problems.append(f"The run was cut short: {unfinished} of its tests did not finish.")
        elif not results.checked and not (own or judge.target.versions):
            why = "no --target is given, and no test imports trainspec.checks"
            results.problems.append(f"Nothing was checked: {'a test file failed to load' if self.has_errors else why}.")
        elif not results.checked:
            is_selected = any(case.can_apply for case in results.cases) or (results.cases and not own)
            why = "the target supports no selected case" if is_selected else "the options leave no case selected"
            results.problems.append(f"Nothing was checked: {why}.")
        return results

    def _absent_api_tier(self, target: TargetInfo, collected: set[Case]) -> Iterator[CaseResult]:
        absent = catalogue().keys() - {case.requirement for case in collected}
        for entry in (catalogue()[id] for id in absent):
            if entry.tier == "api" and self._selection.takes(entry) and not self.crashed:
                if target.is_api:
                    yield CaseResult(entry.id, "", NOT_RUN, message="the API tier, which trainspec.checks lacks")
                else:
                    yield CaseResult(entry.id, "", UNSUPPORTED, message=FOR_GRAPHS)
