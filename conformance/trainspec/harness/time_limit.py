"""Ends a process whose target hangs, and sees to it that one which ends too soon is no pass."""

from __future__ import annotations

import contextlib
import faulthandler
import os
from pathlib import Path
from typing import ContextManager, Iterator, TextIO
from unittest import mock

import pytest

from trainspec.harness.supervisor import Ending, if_the_process_ends, is_supervised


class TimeLimit:
    """`stack_dump` is where an xdist worker leaves its stacks. Without xdist, they go to the terminal."""

    def __init__(self, config: pytest.Config, stack_dump: Path | None) -> None:
        self._is_watched = stack_dump is not None or is_supervised()
        self._stacks = stack_dump.open("w") if stack_dump else _uncaptured_stderr(config)
        config.add_cleanup(self._stacks.close)

    @contextlib.contextmanager
    def of(self, seconds: float, ending: Ending) -> Iterator[None]:
        # This ends the process even if the target holds the interpreter's lock. xdist then starts another.
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._stacks)
        try:
            with if_the_process_ends(ending), self._guarding_exit(ending):
                yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _guarding_exit(self, ending: Ending) -> ContextManager[object]:
        """With no process above this one to notice, a target's `os._exit(0)` would be a pass."""
        if self._is_watched:
            return contextlib.nullcontext()
        real_exit, pid = os._exit, os.getpid()

        def exit_with_a_verdict(status: int) -> None:
            if os.getpid() != pid:  # A fork may end as it likes.
                real_exit(status)
            print(f"\ntrainspec: {ending.reason} (status {status}).{ending.verdict}", file=self._stacks, flush=True)
            real_exit(ending.status or 1)

        return mock.patch.object(os, "_exit", exit_with_a_verdict)


def _uncaptured_stderr(config: pytest.Config) -> TextIO:
    capture = config.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        return open(os.dup(2), "w")
