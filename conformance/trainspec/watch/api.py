"""`audit`, `record`, `compare` and `resume` as calls in a test. A failure raises an `AssertionError` with the text."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable, Mapping, Sequence, Union

from trainspec.watch import audit as auditing
from trainspec.watch import compare as comparing
from trainspec.watch import resume as resuming
from trainspec.watch.findings import Report
from trainspec.watch.runners.job import SCRIPT_STEPS, TIMEOUT_SECS, Build, Job, words_of

File = Union[str, "os.PathLike[str]"]
Words = Union[str, Sequence[object]]


class AuditFailure(AssertionError):
    def __init__(self, report: Report | comparing.Comparison) -> None:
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
    """Look for training faults, and raise an `AssertionError` that lists them.

    Args:
        build: A script's path. Or a function without arguments that builds into the default graph, and returns a
            train op or `GANTrainOps`, alone or as in `return train_op, feeds`.
        allow: Intended cases, each a shell pattern on a finding's subject, or "KIND:PATTERN".
        steps: How many to take: 60 of a script, and 6 of a function.
        args: What it finds in `sys.argv`, as a list or as one line.
        timeout: The seconds that a script may go without training.
        publish: Whether a script's uploads go through. By default they are held back.
        writable: The folders that a script really writes to. By default it changes no file.

    Example:
        trainspec.audit("train.py", args="--batch-size 16", allow=["untrained:*encoder*"])
    """
    __tracebackhide__ = True
    return _passing(auditing.audit(_job(build, args, timeout, publish, writable), _patterns(allow), steps))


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
    """Write a recording for `compare`: 60 steps of a script, or 20 of a function. The arguments are `audit`'s.

    Example:
        trainspec.record("train.py", "before.npz", steps=30)
    """
    comparing.record(_job(build, args, timeout, publish, writable), Path(output), steps)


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
) -> comparing.Comparison:
    """Check that it trains as recorded. `rename` and `tolerance` are the command's options, and the rest `audit`'s.

    Example:
        trainspec.compare("train.py", "before.npz", rename={"Net": "Classifier"})
    """
    __tracebackhide__ = True
    result = comparing.compare(_job(build, args, timeout, publish, writable), Path(recording), rename, tolerance)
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
    """Check that a script goes on exactly after a kill. Its second start gets `resume_args` after `args`.

    Example:
        trainspec.resume("train.py", resume_args="--resume last.pt")
    """
    __tracebackhide__ = True
    job = _job(script, args, timeout, publish, writable)
    return _passing(resuming.resume(job, words_of(resume_args), _patterns(allow), steps))


def _job(target: Build | File, args: Words, timeout: float, publish: bool, writable: Iterable[File] | File) -> Job:
    folders = [writable] if isinstance(writable, (str, os.PathLike)) else writable
    target = os.fspath(target) if isinstance(target, os.PathLike) else target
    return Job(target, words_of(args), timeout, publish, [os.fspath(folder) for folder in folders])


def _patterns(allow: Iterable[str]) -> list[str]:
    return [allow] if isinstance(allow, str) else list(allow)


def _passing(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.passed:
        raise AuditFailure(report)
    return report
