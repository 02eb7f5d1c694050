"""The plugin's half in the process that reports: it has each case judged, and gives the verdict."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator

import pytest

from trainspec.harness import exchange, failures, junit, printing
from trainspec.harness.cases import BY_OPTION
from trainspec.harness.collection import ROOT_ID
from trainspec.harness.failures import Failure
from trainspec.harness.preflight import check_options
from trainspec.harness.results import CaseResult, Results
from trainspec.harness.selection import Selection
from trainspec.harness.supervisor import adopt_orphans
from trainspec.harness.verdicts import Verdicts
from trainspec.spec.errors import BAD_INPUT, CRASH, UsageError
from trainspec.spec.outcomes import DEVIATION, ERRORED, FAILED, PASSED, outcome_of_skip
from trainspec.spec.requirement import case_name
from trainspec.spec.tiers import API, METHODS

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter
    from xdist.workermanage import WorkerController

_MOST_RESTARTS = 100_000
_TIER_IDS = tuple(f"{ROOT_ID}/{tier}" for tier in (API, *METHODS))


class Controller:
    """Raises `UsageError` if the options are wrong."""

    def __init__(
        self,
        config: pytest.Config,
        selection: Selection,
        folder: Path,
        write_report: Callable[[list[Results], Path], None],
    ) -> None:
        self._config, self._folder, self._write_report = config, folder, write_report
        check_options(config)
        # A crash costs one case, however many there are.
        if getattr(config.option, "maxworkerrestart", "") is None:
            config.option.maxworkerrestart = _MOST_RESTARTS
            if config.pluginmanager.has_plugin("dsession"):  # Then xdist has read that option already.
                config.pluginmanager.getplugin("dsession")._max_worker_restart = _MOST_RESTARTS
        adopt_orphans()  # Or the supervisor would end a server that the user's conftest.py starts.
        self._verdicts = Verdicts(config, selection, folder)
        # For each node that has been reported on: itself and its spares, from the one that runs now.
        self._turns: dict[str, list[str]] = {}
        self._others_failed = False
        self._complaints: list[str] = []
        self._closing_lines: list[str] = []
        config.pluginmanager.register(_ShortSummary())

    @contextlib.contextmanager
    def _complaining(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self._complaints.append(str(error))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        if self._config.pluginmanager.has_plugin("dsession"):
            adopt_orphans(False)  # What a lost worker leaves is for the supervisor to end.

    def pytest_internalerror(self) -> None:
        # xdist reports a worker's, and goes on.
        self._verdicts.crashed = True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            is_ours = report.nodeid == ROOT_ID or report.nodeid.startswith(_TIER_IDS)
            self._verdicts.crashed |= is_ours
            self._verdicts.has_errors = True
            self._others_failed |= not is_ours

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: WorkerController, error: object) -> None:
        worker = node.gateway.id
        if error and exchange.loading_marker(self._folder, worker).exists():
            how = "hangs" if exchange.stack_dump(self._folder, worker).read_text() else "crashes its process"
            name = exchange.loading_marker(self._folder, worker).read_text("utf-8", "replace")
            exchange.post(self._folder, exchange.LOAD_ERROR, f"The target {name} {how} on import.")
            raise pytest.exit.Exception("the target would not load", returncode=BAD_INPUT)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        if report.nodeid in self._verdicts.collection.cases:
            stacks = exchange.stack_dump(self._folder, report.node.gateway.id).read_text()
            vars(report)["trainspec_failure"] = failures.of_lost_worker(stacks)._asdict()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Iterator[None]:
        """Judge a report before pytest counts or prints it."""
        if report.nodeid not in self._verdicts.collection.cases:
            self._verdicts.others_ran = True
            self._others_failed |= report.failed
        else:
            self._give_a_spare_its_id(report)
            if report.when == "call" or not report.passed:
                with self._complaining():
                    self._judge(report)
        if self._complaints:
            self._config.pluginmanager.getplugin("session").shouldfail = "the deviations file was refused"
        yield

    def _give_a_spare_its_id(self, report: pytest.TestReport) -> None:
        node = report.nodeid
        turns = self._turns.setdefault(node, [node, *self._verdicts.collection.spares.get(node, ())])
        report.nodeid = turns[0]
        if report.when == "setup" and report.nodeid != node:
            self._config.pluginmanager.getplugin("session").testscollected += 1
        if report.when == "teardown" and len(turns) > 1:
            del turns[0]

    def _judge(self, report: pytest.TestReport) -> None:
        case = self._verdicts.collection.cases[report.nodeid]
        judge = self._verdicts.judge_of(case.target)
        self._verdicts.finished.add(report.nodeid)
        if report.skipped and hasattr(report, "wasxfail"):  # By a mark of the user's.
            judge.add(CaseResult(case.requirement, case.name, DEVIATION, FAILED, reason=report.wasxfail))
            return
        if report.skipped:
            why = str(report.longrepr[2] if isinstance(report.longrepr, tuple) else "").replace("Skipped: ", "", 1)
            outcome, reason = outcome_of_skip(why)
            judge.add(CaseResult(case.requirement, case.name, outcome, message=reason))
            return
        failure = None
        if report.failed:
            failure = Failure(
                **getattr(report, "trainspec_failure", {"kind": ERRORED, "message": str(report.longrepr)})
            )
        result = judge.judge(case.requirement, case.name, failure)
        judge.add(result)
        if result.outcome == PASSED:
            return
        result.rerun = printing.rerun_command(self._config, report.nodeid, case)
        report.longrepr = printing.failure_text(result, failure.frames if failure else "", report)
        report.location = report.location[0], 0, case_name(case.requirement, case.name)
        if result.outcome == DEVIATION:
            report.outcome, report.wasxfail = "skipped", result.reason
        else:
            report.outcome = "failed"
            setattr(report, printing.RESULT, result)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        runs: list[Results] = []
        load_error = exchange.read(self._folder, exchange.LOAD_ERROR)
        if load_error:
            self._complaints.append(load_error)
        elif not self._complaints and not self._config.option.collectonly:
            with self._complaining():
                runs = self._give_verdicts()
        problems = [problem for run in runs for problem in run.problems] + self._complaints
        levels = {id: entry["level"] for run in runs for id, entry in run.requirements.items()}
        with self._complaining():
            junit.finish(self._config, problems, levels)
        if self._complaints:
            session.exitstatus = BAD_INPUT
        elif self._verdicts.crashed:
            session.exitstatus = CRASH
        elif not all(run.ok for run in runs) and session.exitstatus in (0, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = 1

    def _give_verdicts(self) -> list[Results]:
        by_target, options = self._verdicts.by_target(), self._config.option
        runs = list(by_target.values())
        if runs and self._others_failed:
            self._closing_lines.append("Tests outside the suite failed. They fail the run, and are not in its verdict.")
        for key, run in by_target.items():
            self._closing_lines += self._verdicts.judge_of(key).closing_lines(run)
        if options.trainspec_json:
            with self._complaining():
                _write_json([by_target[BY_OPTION]] if BY_OPTION in by_target else runs, Path(options.trainspec_json))
        if options.trainspec_html:
            with self._complaining():
                self._write_report(runs, Path(options.trainspec_html))
        return runs

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> Iterator[None]:
        stats = terminalreporter.stats
        everything = {kind: stats[kind] for kind in (FAILED, "error") if kind in stats}
        stats.update({kind: list(printing.one_for_each_reason(reports)) for kind, reports in everything.items()})
        yield
        stats.update(everything)

    def pytest_unconfigure(self) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal:
            for line in self._closing_lines:
                terminal.write_line(line)
        for complaint in self._complaints:
            sys.stdout.flush()
            print(f"trainspec: {complaint}", file=sys.stderr)


class _ShortSummary:
    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        """pytest calls this after it has printed the failures, and before it lists them."""
        printing.leave_only_names(terminalreporter.stats)


def _write_json(runs: list[Results], path: Path) -> None:
    if len(runs) > 1:
        names = ", ".join(run.target for run in runs)
        raise UsageError(f"A results file holds one target, and this run has several: {names}. Select one with -k.")
    runs[0].write(path)
