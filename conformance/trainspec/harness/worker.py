"""The plugin's half in a process that runs cases: it loads targets, selects cases and limits their time."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Generator, Iterator

import pytest
from _pytest.runner import runtestprotocol

from trainspec.harness import devices, exchange, failures, frameworks, quick
from trainspec.harness.cases import BY_OPTION, case_of, fixture_ids, info_of, target_from_fixture, target_key
from trainspec.harness.checker import Checker
from trainspec.harness.collection import ROOT_ID, SuiteNode
from trainspec.harness.environment import own_the_process
from trainspec.harness.exchange import Case
from trainspec.harness.garbage import uncollected
from trainspec.harness.invariants.registry import Verdict
from trainspec.harness.judge import deviations_of
from trainspec.harness.known import Known
from trainspec.harness.loading import target_by_options
from trainspec.harness.options import DEFAULT_TIME_LIMIT, device_of, target_of
from trainspec.harness.selection import Selection
from trainspec.harness.supervisor import Ending, adopt_orphans
from trainspec.harness.target import Target
from trainspec.harness.time_limit import TimeLimit
from trainspec.harness.without_hypothesis import stub_if_missing
from trainspec.spec.comparison import TraceMismatch
from trainspec.spec.errors import BAD_INPUT, UsageError
from trainspec.spec.jobs import AnyJob
from trainspec.spec.requirement import CORE, SUITE, case_name, catalogue

if TYPE_CHECKING:
    from pluggy import Result


class Worker:
    def __init__(self, config: pytest.Config, selection: Selection, folder: Path) -> None:
        self._options, self._selection, self._folder = config.option, selection, folder
        self._name = getattr(config, "workerinput", {}).get("workerid", "")
        if self._name:
            config.option.maxfail = 0  # Only the controller can tell a failure from a known deviation.
        self._time_limit = TimeLimit(config, exchange.stack_dump(folder, self._name) if self._name else None)
        # By `Case.target`. None for one that would not load, or that only pytest can make.
        self._targets: dict[str, Target | None] = {}
        self._known: dict[tuple[str, str], Known] = {}
        self._load_failed = False
        # In the order of collection, which no other plugin has changed.
        self._cases: dict[pytest.Function, Case] = {}
        self._has_other_tests = False
        self._collection = exchange.Collection.empty()
        self._spares: dict[pytest.Item, list[pytest.Function]] = {}
        self._reported_as = ""
        self._comparison: failures.Comparison | None = None
        # What the target starts stays below this process while it lives, and then falls to the supervisor, to be ended.
        adopt_orphans()

    @pytest.fixture
    def implementation(self) -> Target:
        """For a module that imports `trainspec.checks`, and has no fixture of this name."""
        return target_by_options(self._options)

    def _target(self, key: str, load: Callable[[], Target | None]) -> Target | None:
        """Load a target once, and tell the controller of it."""
        if key in self._targets:
            return self._targets[key]
        self._targets[key] = None
        marker = exchange.loading_marker(self._folder, self._name)
        name = key or target_of(self._options)
        marker.write_text(name, "utf-8", "replace")
        ending = Ending(BAD_INPUT, f"The target {name} hangs or crashes its process on import")
        # Importing a framework takes its time, however short the cases' limit is.
        seconds = max(self._options.trainspec_time_limit or DEFAULT_TIME_LIMIT, 30)
        if device_of(self._options) == devices.GPU:
            os.environ.update(devices.environment(devices.GPU))
        with self._time_limit.of(seconds, ending), self._reporting_bad_input(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with uncollected():
                target = load()
            if target:
                self._announce(key, target, has_variant_cases=True)
                self._targets[key] = target
        marker.unlink()
        gc.freeze()  # Or each full collection would walk all that the framework has imported.
        return self._targets[key]

    def _announce(self, key: str, target: Target, has_variant_cases: bool) -> None:
        target.check_requirements()
        if device_of(self._options) == devices.GPU:
            devices.require_framework_gpu()
        exchange.post(self._folder, exchange.target_info(key), info_of(target, self._options, has_variant_cases))

    @contextlib.contextmanager
    def _reporting_bad_input(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self._load_failed = True
            exchange.post(self._folder, exchange.LOAD_ERROR, str(error))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, Result[pytest.CollectReport], None]:
        outcome = yield
        if isinstance(collector, pytest.Session) and not outcome.excinfo:
            # Last, so that it is known by then whether the user's tests hold the suite already.
            outcome.get_result().result.append(SuiteNode.of(collector, SUITE, self._suite_files))

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return True if SUITE in collection_path.resolve().parents else None

    def _suite_files(self) -> set[Path]:
        is_asked_for = self._selection.paths or self._options.trainspec_target is not None
        if not is_asked_for or any(case.target == BY_OPTION for case in self._cases.values()):
            return set()
        if not self._has_other_tests:
            own_the_process(self._options, self._folder)
        stub_if_missing()
        target = self._target(BY_OPTION, lambda: target_by_options(self._options))
        if target is None:
            return set()
        return {entry.path for entry in catalogue().values() if target.takes(entry.id) and self._selection.takes(entry)}

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        requirement = getattr(metafunc.function, "requirement_id", None)
        if requirement is None:
            return
        key = target_key(metafunc.definition)
        target = self._target(key, functools.partial(self._load_for_checks, key, metafunc.definition))
        names = target and target.variants_for(requirement)
        if names and any(names) and "variant" in metafunc.fixturenames:
            metafunc.parametrize("variant", names, ids=[f"@{name}" for name in names])

    def _load_for_checks(self, key: str, test: pytest.Function) -> Target | None:
        if key != BY_OPTION:
            return target_from_fixture(test)
        if self._options.trainspec_target is None:
            module = test.nodeid.partition("::")[0]
            raise UsageError(f"{module} imports trainspec.checks. Give it an `implementation` fixture, or a --target.")
        return target_by_options(self._options)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        case = case_of(item)
        if case is None or not isinstance(item, pytest.Function):
            self._has_other_tests = True
            return
        if self._targets.get(case.target) is None and fixture_ids(item):
            # Only pytest can make its target, and each of the fixtures' parameters may make another.
            case = case._replace(target=f"{case.target}[{'-'.join(fixture_ids(item))}]")
        self._cases[item] = case
        item.add_marker(pytest.mark.filterwarnings("ignore"))  # A project's filters are for its own tests.
        item.extra_keyword_matches.add(item.function.__name__.replace("test", case.requirement.replace("-", "_"), 1))
        vars(item)["location"] = item.nodeid.partition("::")[0], 0, case_name(case.requirement, case.name)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """After -k and -m, so that a quick run picks among what they leave."""
        left = set() if self._load_failed else set(items)
        wanted = {
            item: case
            for item, case in self._cases.items()
            if item in left and self._applies(case) and self._selection.takes(catalogue()[case.requirement], case.name)
        }
        if self._options.trainspec_case and self._options.trainspec_target is not None:
            wanted = {item: case for item, case in wanted.items() if case.target == BY_OPTION}
        kept: set[pytest.Item] = self._quick_cases(wanted) if self._options.trainspec_quick else set(wanted)
        if not self._options.trainspec_case:
            kept.update(item for item in items if item not in self._cases)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
        gc.freeze()

    def _applies(self, case: Case) -> bool:
        """`trainspec.checks` brings every requirement for adapters, of whichever kind the target is."""
        target = self._targets.get(case.target)
        return target is None or target.takes(case.requirement)

    def _quick_cases(self, wanted: dict[pytest.Function, Case]) -> set[pytest.Item]:
        kept: set[pytest.Item] = set()
        by_node = {item.nodeid: item for item in wanted}
        for key in dict.fromkeys(case.target for case in wanted.values()):
            cases = {item: case for item, case in wanted.items() if case.target == key}
            plan = quick.plan(self._targets.get(key), cases, self._options.trainspec_with_slow)
            kept.update(by_node[node] for node in plan.picked)
            self._spares.update({by_node[node]: [by_node[n] for n in spares] for node, spares in plan.spares.items()})
            self._collection.spares.update(plan.spares)
            self._collection.left_out[key] = plan.left_out
        return kept

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._collection.cases.update({item.nodeid: case for item, case in self._cases.items()})
        self._collection.selected.extend(item.nodeid for item in session.items if item in self._cases)
        self._collection.misspelt.extend(self._selection.misspelt({case[1:] for case in self._cases.values()}))
        exchange.post(self._folder, exchange.COLLECTION, self._collection)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """Run a case. In a quick run, one that turns out to be unsupported hands over to the next of its spares."""
        if not isinstance(item, pytest.Function) or item not in self._cases:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._reported_as = item.nodeid  # xdist knows of no other. The controller gives a spare its own id back.
        for candidate in [item, *self._spares.get(item, ())]:
            reports = self._run_case(candidate, nextitem)
            if not any(report.skipped and not hasattr(report, "wasxfail") for report in reports):
                break
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run_case(self, item: pytest.Function, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        case, self._comparison = self._cases[item], None
        vars(item)["runtest"] = functools.partial(_without_exit, item.runtest)
        seconds = self._options.trainspec_time_limit or item.function.time_limit or DEFAULT_TIME_LIMIT
        reason = f"In {case_name(case.requirement, case.name)}, the time limit ran out or the target ended the process"
        target = self._targets.get(case.target)
        with self._time_limit.of(
            seconds, Ending(1, reason, f"\nFAIL {target.label if target else case.target} | cut short")
        ):
            with frameworks.single_threaded():
                return runtestprotocol(item, nextitem=nextitem)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if not isinstance(item, pytest.Function) or item not in self._cases:
            return
        key, target = self._cases[item].target, item.funcargs.get("target")
        # A target whose fixture takes arguments is known only now.
        if self._targets.get(key) is None and isinstance(target, Target):
            self._targets[key] = target
            with self._reporting_bad_input():
                self._announce(key, target, has_variant_cases=False)
        checker = item.funcargs.get("checker")
        if isinstance(checker, Checker) and isinstance(target, Target):
            checker.excuses = functools.partial(self._excuses, key, target, str(item.funcargs.get("variant", "")))

    def _excuses(self, key: str, target: Target, variant: str, verdict: Verdict, job: AnyJob) -> bool:
        """Whether a case may break an invariant that it is not about."""
        is_above_the_level = self._options.trainspec_level == CORE and catalogue()[verdict.requirement].level != CORE
        # Any variant answers for a run's length, since the oracle replays only what was trained.
        is_of_its_length = verdict.requirement in ("STOP-001", "STOP-002")
        if is_above_the_level or not (is_of_its_length or variant in target.variants_for(verdict.requirement)):
            return True
        if (key, variant) not in self._known:
            info, device = exchange.read(self._folder, exchange.target_info(key)), device_of(self._options)
            self._known[key, variant] = Known(target, variant, deviations_of(info, device) if info else [], device)
        return self._known[key, variant].excuses(verdict, job)

    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> None:
        self._comparison = failures.Comparison(left, op, right)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_report_to_serializable(self) -> Generator[None, Result[object], None]:
        # xdist loses the whole worker over a message that is not valid Unicode, as a file's name can be.
        outcome = yield
        outcome.force_result(_encodable(outcome.get_result()))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Result[pytest.TestReport], None]:
        outcome = yield
        if not isinstance(item, pytest.Function) or item not in self._cases:
            return
        report = outcome.get_result()
        report.nodeid = self._reported_as
        if report.failed and call.excinfo:
            error, checker = call.excinfo.value, item.funcargs.get("checker")
            failure = failures.describe(error, self._comparison)
            if isinstance(error, TraceMismatch) and not error.cause and isinstance(checker, Checker):
                failure = failure._replace(message=f"{failure.message}\n{checker.diagnose()}".strip())
            # An attribute of the report, which xdist carries to the controller.
            vars(report)["trainspec_failure"] = failure._asdict()
        elif report.skipped and isinstance(report.longrepr, tuple):
            report.longrepr = ROOT_ID, 1, report.longrepr[2]  # One place, so that pytest prints each reason once.


def _encodable(value: object) -> object:
    if isinstance(value, dict):
        return {key: _encodable(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_encodable, value))
    return value.encode("utf-8", "backslashreplace").decode("utf-8") if isinstance(value, str) else value


def _without_exit(run_case: Callable[[], None]) -> None:
    __tracebackhide__ = True
    try:
        run_case()
    except pytest.exit.Exception as error:
        raise RuntimeError(f"The target called pytest.exit: {error}") from error
