"""Runs a search to its end, for the command and for a test."""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import math
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

from trainspec.harness import devices
from trainspec.harness.loading import as_target, target_by_options
from trainspec.harness.options import DEFAULT_TIME_LIMIT, add_run_options, as_words, device_of
from trainspec.harness.origins import search_current_folder
from trainspec.harness.preflight import check_run_options
from trainspec.harness.replicas import sendable
from trainspec.harness.results import Results
from trainspec.harness.target import Target
from trainspec.searching.causes import Finding
from trainspec.searching.engine import Limits, Search
from trainspec.searching.examiner import Examiner
from trainspec.searching.verdict import closing_lines, needs_in_words, results_of
from trainspec.searching.workers import Worker
from trainspec.spec.errors import UsageError, check_name
from trainspec.spec.outcomes import NotRun

SECONDS = 60.0
_SECONDS_BETWEEN_LINES = 10


class Settings(NamedTuple):
    seconds: float | None = None
    seed: int = 0
    scenarios: int | None = None
    workers: int | None = None
    time_limit: float = DEFAULT_TIME_LIMIT

    def check(self) -> None:
        for name, value in self._asdict().items():
            if name != "seed" and value is not None and not 0 < value < 1e7:
                raise UsageError(f"--{name.replace('_', '-')} must be above 0 and below ten million, not {value:g}.")


class Outcome(NamedTuple):
    results: Results
    text: str
    is_interrupted: bool


def search(
    target: object,
    seconds: float | None = None,
    seed: int = 0,
    *,
    scenarios: int | None = None,
    workers: int | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    deviations: str | os.PathLike[str] | None = None,
    device: str = "cpu",
) -> Results:
    """Draw scenarios for a trainer, and raise an `AssertionError` with the smallest one for each fault that they show.

    Args:
        target: An adapter, its class, a module of graph-mode functions, or a name as for --target.
        seconds: How long to draw for. By default 60, unless `scenarios` is given.
        seed: The same seed draws the same scenarios.
        scenarios: Stop after so many, which makes a test repeat on any machine.
        workers: The processes that run them. By default there is one for each core.
        time_limit: The seconds after which one scenario counts as hung.
        deviations: A file of known deviations, in place of the one beside the target.

    Example:
        trainspec.search(MyTrainer, seconds=30)
    """
    __tracebackhide__ = True
    parser = argparse.ArgumentParser()
    add_run_options(parser.add_argument)
    options, settings = parser.parse_args([]), Settings(seconds, seed, scenarios, workers, time_limit)
    options.trainspec_deviations, options.trainspec_device = deviations, device
    check_name("device", device, (devices.CPU, devices.GPU))
    if isinstance(target, str):
        options.trainspec_target = target
    check_run_options(options)
    if isinstance(target, str):
        outcome = search_by_options(options, settings)
    else:
        loaded = as_target(target)
        options.trainspec_target = loaded.name
        try:
            with sendable(loaded):
                outcome = _search(functools.partial(as_target, loaded), loaded.modules, options, settings)
        except NotRun as error:
            raise UsageError(f"A search needs an adapter at the top level of a module: {error.args[0]}.") from None
    if outcome.is_interrupted:
        raise KeyboardInterrupt
    if not outcome.results.ok:
        raise AssertionError(f"The search of {outcome.results.target} failed.\n{outcome.text}")
    print(outcome.text)
    return outcome.results


def search_by_options(options: argparse.Namespace, settings: Settings) -> Outcome:
    """Only the workers import the target."""
    search_current_folder()
    return _search(functools.partial(target_by_options, options), (), options, settings)


def _search(
    load: Callable[[], Target], preload: Sequence[str], options: argparse.Namespace, settings: Settings
) -> Outcome:
    settings.check()
    count = settings.workers or _cores()
    if device_of(options) == devices.GPU:
        count = settings.workers or min(count, devices.MOST_WORKERS_ON_A_GPU)
    seconds = settings.seconds or (math.inf if settings.scenarios else SECONDS)
    with tempfile.TemporaryDirectory(prefix="trainspec-") as folder, concurrent.futures.ThreadPoolExecutor(
        count
    ) as pool:
        workers = [Worker(load, preload, options, Path(folder, str(index))) for index in range(count)]
        try:
            description, *_ = pool.map(lambda worker: worker.call(DEFAULT_TIME_LIMIT, Examiner.describe), workers)
            if not description.domains:
                raise UsageError(
                    f"{description.target.name} has no `run` or `train_recipe`, so there is nothing to draw."
                )
            limits = Limits(seconds, settings.scenarios, settings.time_limit)
            found = Search(description, settings.seed, limits, _announce)
            is_interrupted = _wait_for([pool.submit(found.work, worker) for worker in workers], found)
            with found.lock:
                results = results_of(found, device_of(options), _rerun_command(options, settings, found))
                if is_interrupted:
                    results.problems.append("The search was cut short.")
                return Outcome(results, "\n".join(closing_lines(found, results)), is_interrupted)
        finally:
            for worker in workers:
                worker.kill()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _wait_for(threads: Sequence[concurrent.futures.Future[None]], found: Search) -> bool:
    """Show progress. Return whether Ctrl-C has ended it."""
    try:
        while True:
            done, running = concurrent.futures.wait(threads, _SECONDS_BETWEEN_LINES, concurrent.futures.FIRST_EXCEPTION)
            for thread in done:
                thread.result()
            if not running:
                return False
            with found.lock:
                causes = sum(not cause.findings[0].reason for cause in found.causes.distinct())
                _say(f"{found.seconds:.0f} s, {found.tally.ran:,} scenarios, {causes} found")
    except KeyboardInterrupt:
        return True


def _announce(finding: Finding) -> None:
    if not finding.reason:
        _say(f"{finding.symptom.requirement} fails with {needs_in_words(finding)}")


def _say(line: str) -> None:
    print(f"trainspec: {line}", file=sys.stderr, flush=True)


def _rerun_command(options: argparse.Namespace, settings: Settings, found: Search) -> str:
    """It draws what this search has, however fast the machine is."""
    drawn = found.tally.ran + sum(found.tally.skipped.values())
    words = as_words(options, ("target", "model", "trust-remote-code", "device", "deviations"))
    if settings.time_limit != DEFAULT_TIME_LIMIT:
        words.append(f"--time-limit={settings.time_limit:g}")
    return " ".join(
        map(shlex.quote, ["trainspec", "search", *words, f"--seed={settings.seed}", f"--scenarios={drawn}"])
    )
