"""The plugin's half in the process that reports: it judges each case, and gives the verdict."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import shlex
import sys
from pathlib import Path
from typing import Any, Callable, Iterator

import pytest

from trainspec.harness import exchange
from trainspec.harness.budget import OverBudget, budget
from trainspec.harness.deviations import LIMITS, Deviation
from trainspec.harness.options import as_pytest_options, deviations_of, device_of, target_of
from trainspec.harness.results import FOR_GRAPHS, CaseResult, Results
from trainspec.spec.dialects import EXCUSED_BY
from trainspec.spec.errors import BAD_INPUT, CRASH, OutputError
from trainspec.spec.outcomes import CRASHED, DEVIATION, ERRORED, FAILED, KINDS, NOT_RUN, PASSED, TIMEOUT, UNSUPPORTED
from trainspec.spec.requirement import SUITE, case_name, catalogue


class Controller:
    def __init__(self, config: Any, folder: Path, write_report: Callable[[list[Results], Path], None]) -> None:
        self._config, self._write_report = config, write_report
        self._folder = folder
        self._deviations = deviations_of(config.option)
        self._collection: dict[str, Any] = {}
        self._cases: dict[str, CaseResult] = {}
        self._other_tests: set[str] = set()
        self._closing_lines: list[str] = []
        self._applicable: list[Deviation] | None = None
        self._notes: set[str] = set()
        self._complaints: list[str] = []
        self._crashed = False
        self.results = Results(
            target_of(config.option), device_of(config.option), quick=bool(config.option.trainspec_quick)
        )

    def _collected(self) -> dict[str, Any]:
        self._collection = self._collection or exchange.read(self._folder, exchange.COLLECTION) or {}
        return self._collection or collections.defaultdict(dict)

    def pytest_sessionstart(self, session: Any) -> None:
        self._session = session

    def pytest_internalerror(self) -> None:
        # xdist reports a worker's, and goes on.
        self._crashed = True

    def pytest_collectreport(self, report: Any) -> None:
        self._crashed |= report.failed and SUITE in (self._config.rootpath / report.fspath).resolve().parents

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["trainspec_exchange"] = str(self._folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: Any) -> None:
        worker = node.gateway.id
        if error and exchange.loading_marker(self._folder, worker).exists():
            how = "hangs" if exchange.stack_dump(self._folder, worker).read_text() else "crashes its process"
            exchange.post(self._folder, exchange.LOAD_ERROR, f"The target {self.results.target} {how} on import.")
            raise pytest.exit.Exception("the target would not load", returncode=BAD_INPUT)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, report: Any) -> None:
        stacks = exchange.stack_dump(self._folder, report.node.gateway.id).read_text()
        message = f"The time limit ran out. {stacks[:4000]}" if stacks else "The process crashed."
        report.longrepr = message
        report.trainspec_failure = {"kind": TIMEOUT if stacks else CRASHED, "message": message, "divergence": None}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logreport(self, report: Any) -> Iterator[None]:
        """Judge a report before pytest counts or prints it."""
        case = self._collected()["cases"].get(report.nodeid)
        if case is None:
            self._other_tests.add(report.nodeid)
        else:
            report.user_properties = [("requirement", case[0]), ("level", catalogue()[case[0]].level)]
            if report.when == "call" or not report.passed:
                result = self._judge(report, *case)
                earlier = self._cases.get(report.nodeid)
                if earlier is None or earlier.outcome not in (FAILED, ERRORED):
                    self._cases[report.nodeid] = result
        yield
        if case and report.when not in ("setup", "call", "teardown"):
            # A crashed case has no teardown, which is when JUnit XML takes a test's properties.
            teardown = pytest.TestReport(
                report.nodeid, report.location, {}, "passed", None, "teardown", node=report.node
            )
            self._config.hook.pytest_runtest_logreport(report=teardown)

    def _judge(self, report: Any, requirement: str, case: str) -> CaseResult:
        if report.skipped:
            why = str(report.longrepr[2] if isinstance(report.longrepr, tuple) else "").replace("Skipped: ", "", 1)
            outcome = UNSUPPORTED if why.startswith(UNSUPPORTED) else NOT_RUN
            return CaseResult(requirement, case, outcome, message=why.partition(": ")[2] or why)
        result = CaseResult(requirement, case, PASSED)
        if report.failed:
            failure = getattr(report, "trainspec_failure", {"kind": ERRORED, "message": str(report.longrepr)})
            result = CaseResult(requirement, case, KINDS[failure["kind"]], **failure)
        listed, expected = [], None
        with self._matching_deviations():
            listed = [d for d in self._applicable_deviations() if d.covers(requirement, case)]
            expected = next((d for d in listed if d.expects(result.kind, result.message)), None)
        if expected:
            result.outcome, result.reason = DEVIATION, expected.reason
            report.outcome, report.wasxfail = "skipped", expected.reason
        elif listed and report.passed and EXCUSED_BY.get(requirement) in self._collected()["declared"]:
            self._notes.add(f"The deviation {listed[0]} can go: the target declares {EXCUSED_BY[requirement]}.")
        elif listed and report.passed:
            result.outcome = report.outcome = FAILED
            result.message = report.longrepr = (
                f"It passes, but is listed as the deviation {listed[0]}. Remove that entry."
            )
        elif listed:
            wanted = listed[0].kind + (f" matching {listed[0].match!r}" if listed[0].match else "")
            result.message = (
                f"The deviation {listed[0]} expects the kind {wanted}, but this is {result.kind}: {result.message}"
            )
        elif report.failed:
            named = {name for d in self._deviations if d.requirement == requirement for name in d.versions}
            for name in named - set(self._collected()["versions"]):
                self._notes.add(
                    f"No deviation for {name} applies: it is not installed, or the target does not declare it."
                )
        if result.outcome != PASSED:
            result.rerun = self._rerun_command(case_name(requirement, case))
        if report.failed:
            entry = catalogue()[requirement]
            message = result.message.partition("\nassert ")[0][:600]  # pytest's own account is in the traceback.
            report.sections.insert(
                0, (requirement, f"{entry.statement} ({entry.source})\n{message}\nRerun: {result.rerun}")
            )
        return result

    @contextlib.contextmanager
    def _matching_deviations(self) -> Iterator[None]:
        """Whether a pattern backtracks without end shows only against the text at hand. If so, the run stops."""
        try:
            with budget(LIMITS.seconds, LIMITS.memory_megabytes):
                yield
        except OverBudget as error:
            self._applicable = []
            self._session.shouldfail = "the deviations file was refused"
            self._complaints.append(
                f"The deviations file {self._config.option.trainspec_deviations} is past a limit: "
                f"matching its patterns takes {error}. Simplify its `match` or `cases`."
            )

    def _applicable_deviations(self) -> list[Deviation]:
        if self._applicable is None:
            self._applicable = [d for d in self._deviations if d.holds_for(self._collected()["versions"])]
        return self._applicable

    def _rerun_command(self, case: str) -> str:
        options = as_pytest_options(self._config.option, ("target", "device", "deviations"))
        limit = self._config.option.trainspec_time_limit
        selection = ["--case", case, *([f"--time-limit={limit:g}"] if limit else [])]
        return " ".join(map(shlex.quote, ["trainspec", "run", *options, "--", *selection]))

    def _stale_deviations(self) -> Iterator[str]:
        collected = self._collected()["cases"]
        # Naming one case by pytest's node id hides the others from collection.
        if any("::" in argument for argument in self._config.args):
            return
        nodes_of: dict[str, list[str]] = {}
        for node, (requirement, _) in collected.items():
            nodes_of.setdefault(requirement, []).append(node)
        for deviation in self._applicable_deviations():
            known = nodes_of.get(deviation.requirement, [])
            nodes = [node for node in known if deviation.covers(*collected[node])]
            absent = [node in self._cases and self._cases[node].outcome == UNSUPPORTED for node in nodes]
            if (known and all(absent)) or deviation.requirement in self._collected()["unsupported"]:
                yield f"The deviation {deviation} matches no case that the target supports. Remove or correct it."

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: Any) -> None:
        load_error = exchange.read(self._folder, exchange.LOAD_ERROR)
        if load_error:
            self._complaints.append(load_error)
        else:
            self._give_verdict(session)
        if self._complaints:
            session.exitstatus = BAD_INPUT
        elif self._crashed:
            session.exitstatus = CRASH

    def _give_verdict(self, session: Any) -> None:
        if self._config.option.collectonly or (self._other_tests and not self._cases):
            return
        results = self.results
        results.versions, results.paths = self._collected()["versions"], self._collected()["paths"]
        absent = [CaseResult(id, "", UNSUPPORTED, message=FOR_GRAPHS) for id in self._collected()["unsupported"]]
        absent += [
            CaseResult(id, "", NOT_RUN, message="what a quick run leaves out") for id in self._collected()["slow"]
        ]
        results.cases = sorted([*self._cases.values(), *absent], key=lambda case: (case.requirement, case.case))
        for entry in (catalogue()[case.requirement] for case in results.cases):
            results.requirements[entry.id] = {"level": entry.level, "statement": entry.statement}
        results.problems = list(self._collected()["misspelt"])
        with self._matching_deviations():
            results.problems += self._stale_deviations()
        if self._complaints:
            return
        unfinished = session.testscollected - len(self._cases) - len(self._other_tests)
        if self._crashed:
            results.problems.append("trainspec or pytest crashed, so this run says nothing about the target.")
        elif unfinished > 0:
            results.problems.append(f"The run was cut short: {unfinished} of its tests did not finish.")
        elif not results.checked:
            why = "the target supports no selected case" if results.cases else "the options leave no case selected"
            results.problems.append(f"Nothing was checked: {why}.")
        elif results.ok and session.exitstatus != 0:
            results.problems.append("A file could not be collected, or a test outside the suite failed.")
        if not results.ok and session.exitstatus in (0, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = 1
        self._write_files()
        not_run = sorted({f"Not run: {case.message}" for case in results.cases if case.outcome == NOT_RUN})
        self._closing_lines = [
            *not_run,
            *_most_missed(results),
            *sorted(self._notes),
            *results.problems,
            results.verdict(),
        ]

    def _write_files(self) -> None:
        outputs: list[tuple[str | None, Callable[[Path], None]]] = [
            (self._config.option.trainspec_json, self.results.write),
            (self._config.option.trainspec_html, functools.partial(self._write_report, [self.results])),
        ]
        for path, write in outputs:
            try:
                if path:
                    write(Path(path))
            except OutputError as error:
                self._complaints.append(str(error))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Iterator[None]:
        """Of the cases that fail for one reason, print the first, and name the rest under it."""
        failed = terminalreporter.stats.get("failed", [])
        alike: dict[str, list[Any]] = {}
        for report in failed:
            case = self._cases.get(report.nodeid)
            alike.setdefault(_reason_of(case) if case else report.nodeid, []).append(report)
        for first, *others in alike.values():
            if others:
                ids = dict.fromkeys(self._cases[report.nodeid].requirement for report in others)
                first.sections.insert(1, (f"Cases that fail for the same reason: {len(others)} more", ", ".join(ids)))
        shown, everything = [reports[0] for reports in alike.values()], failed[:]
        failed[:] = shown
        yield
        failed[:] = everything

    def pytest_unconfigure(self) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        for line in self._closing_lines if terminal else ():
            terminal.write_line(line)
        for complaint in self._complaints:
            sys.stdout.flush()
            print(f"trainspec: {complaint}", file=sys.stderr)


def _most_missed(results: Results) -> list[str]:
    """A line on what the target would have to offer for more requirements to be checked."""
    checked, lacking = results.checked, collections.defaultdict(set)
    for case in results.cases:
        if case.outcome == UNSUPPORTED and case.can_apply and case.requirement not in checked:
            for name in case.message.partition("the target has no ")[2].split(" and no "):
                lacking[name].add(case.requirement)
    most = sorted(lacking, key=lambda name: (-len(lacking[name]), name))[:5]
    listed = ", ".join(f"{name} ({len(lacking[name])})" for name in most)
    return [f"Unchecked requirements most often need: {listed}."] if most else []


def _reason_of(case: CaseResult) -> str:
    """Equal for failures with one cause: an error but for its numbers, an undeclared dialect, or the same words."""
    dialect = re.search("would match with the dialect .*", case.message)
    return dialect[0] if dialect else re.sub(r"\d+", "", case.message) if case.outcome == ERRORED else case.message
