"""`audit`, `record`, `compare` and `resume` as calls in a test. A failure raises an `AssertionError` with the text."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence, Union

from trainspec.harness.loading import command_line
from trainspec.watch import recording as graph_recording
from trainspec.watch.audit import AUDIT_STEPS, examine
from trainspec.watch.compare import Comparison
from trainspec.watch.compare import compare as compare_function
from trainspec.watch.findings import Report
from trainspec.watch.limits import MAX_MEGABYTES
from trainspec.watch.observers import Build
from trainspec.watch.record import RECORDED_STEPS
from trainspec.watch.record import record as record_function
from trainspec.watch.script import recording as script_recording
from trainspec.watch.script.audit import examine_script
from trainspec.watch.script.compare import ScriptComparison, compare_script, record_script
from trainspec.watch.script.launch import SCRIPT_STEPS, TIMEOUT_SECS, Script, words_of
from trainspec.watch.script.resume import resume_script

File = Union[str, "os.PathLike[str]"]
Words = Union[str, Sequence[Any]]


class AuditFailure(AssertionError):
    def __init__(self, report: Any) -> None:
        super().__init__(f"\n{report}")
        self.report = report


def audit(
    build: Build | File,
    *,
    allow: Iterable[str] = (),
    steps: int | None = None,
    args: Words = (),
    timeout: float = TIMEOUT_SECS,
    publish: bool = False,
    writable: Iterable[File] | File = (),
) -> Report:
    """Look for training faults.

    Args:
        build: A script's path. Or a function without arguments that builds into the default graph, and returns a
            train op or `GANTrainOps`, alone or as in `return train_op, feeds`.
        allow: Intended cases, each a shell pattern on the name that a finding begins with, or "KIND:PATTERN".
        steps: How many to take: 60 of a script, and 6 of a function.
        args: What it finds in `sys.argv`, as a list or as one line.
        timeout: The seconds that a script may go without training.
        publish: Whether a script's uploads go through. By default they are held back.
        writable: The folders that a script really writes to. By default it changes no file.
    """
    __tracebackhide__ = True
    if isinstance(build, (str, os.PathLike)):
        script = _script(build, args, timeout, publish, writable)
        return _passing(examine_script(script, _patterns(allow), SCRIPT_STEPS if steps is None else steps))
    with command_line(words_of(args)):
        return _passing(examine(build, allow=allow, steps=AUDIT_STEPS if steps is None else steps))


def record(
    build: Build | File,
    output: File,
    *,
    steps: int | None = None,
    args: Words = (),
    timeout: float = TIMEOUT_SECS,
    publish: bool = False,
    writable: Iterable[File] | File = (),
) -> None:
    """Write a recording for `compare`: 60 steps of a script, or 20 of a function. The arguments are `audit`'s."""
    if isinstance(build, (str, os.PathLike)):
        script = _script(build, args, timeout, publish, writable)
        record_script(script, Path(output), SCRIPT_STEPS if steps is None else steps)
        return
    with command_line(words_of(args)):
        record_function(build, Path(output), RECORDED_STEPS if steps is None else steps, MAX_MEGABYTES)


def compare(
    build: Build | File,
    recording: File,
    *,
    rename: Mapping[str, str] | None = None,
    tolerance: float | None = None,
    args: Words = (),
    timeout: float = TIMEOUT_SECS,
    publish: bool = False,
    writable: Iterable[File] | File = (),
) -> Comparison | ScriptComparison:
    """Check that it trains as recorded. `rename` and `tolerance` are the command's options, and the rest `audit`'s."""
    __tracebackhide__ = True
    result: Comparison | ScriptComparison
    if isinstance(build, (str, os.PathLike)):
        script = _script(build, args, timeout, publish, writable)
        result = compare_script(script, script_recording.load(Path(recording), MAX_MEGABYTES), rename, tolerance)
    else:
        with command_line(words_of(args)):
            result = compare_function(build, graph_recording.load(Path(recording)), rename, tolerance)
    if not result.equal:
        raise AuditFailure(result)
    return result


def resume(
    script: File,
    *,
    resume_args: Words = (),
    allow: Iterable[str] = (),
    steps: int = SCRIPT_STEPS,
    args: Words = (),
    timeout: float = TIMEOUT_SECS,
    publish: bool = False,
    writable: Iterable[File] | File = (),
) -> Report:
    """Check that a script goes on exactly after a kill. Its second start gets `resume_args` after `args`."""
    __tracebackhide__ = True
    started = _script(script, args, timeout, publish, writable)
    return _passing(resume_script(started, words_of(resume_args), _patterns(allow), steps))


def _script(path: File, args: Words, timeout: float, publish: bool, writable: Iterable[File] | File) -> Script:
    folders = [writable] if isinstance(writable, (str, os.PathLike)) else writable
    return Script(os.fspath(path), words_of(args), timeout, publish, [os.fspath(folder) for folder in folders])


def _patterns(allow: Iterable[str]) -> list[str]:
    return [allow] if isinstance(allow, str) else list(allow)


def _passing(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.passed:
        raise AuditFailure(report)
    return report
