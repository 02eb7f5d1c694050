"""The words for a case that failed: what differed comes first, and no path leads into the harness or site-packages."""

from __future__ import annotations

import os
import re
import reprlib
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest

from trainspec.spec.outcomes import CRASHED, ERRORED, FAILED, TIMEOUT
from trainspec.spec.requirement import SUITE

_LONGEST_MESSAGE, _MOST_FRAMES = 4000, 8
# As a traceback, or a dump of stacks, has it. The line of source is optional.
_FRAME = re.compile(r'^ +File "(.+)", line (\d+),? in (.+)(?:\n    +(?!File ")(.+))?', re.M)
_RUNNERS = {"_pytest", "pytest", "pluggy", "xdist", "execnet", "hypothesis"}
_EXPECTED = {
    "==": "Expected {right}, got {left}.",
    "is": "Expected {right}, got {left}.",
    "!=": "Expected anything but {right}.",
    "is not": "Expected anything but {right}.",
    "<": "Expected less than {right}, got {left}.",
    "<=": "Expected at most {right}, got {left}.",
    ">": "Expected more than {right}, got {left}.",
    ">=": "Expected at least {right}, got {left}.",
    "in": "Expected {left} to be in {right}.",
    "not in": "Expected {left} not to be in {right}.",
}


class Failure(NamedTuple):
    """How a case failed.

    Attributes:
        kind: One of `outcomes.KINDS`.
        raw: The exception's own text, with pytest's account of an `assert`. A deviation's `match` may quote that.
        frames: Where it happened in the code under test, innermost last.
        divergence: The fields of a `Divergence`, if a trace differed.
    """

    kind: str
    message: str
    raw: str = ""
    frames: str = ""
    divergence: dict[str, object] | None = None


class Comparison(NamedTuple):
    """One that did not hold in an `assert`."""

    left: object
    op: str
    right: object

    def __str__(self) -> str:
        brief = reprlib.Repr()
        brief.maxlist = brief.maxtuple = brief.maxset = brief.maxdict = 24
        brief.maxstring = brief.maxother = 300
        return _EXPECTED[self.op].format(left=brief.repr(self.left), right=brief.repr(self.right))


class _Frame(NamedTuple):
    path: str
    line: str
    function: str
    source: str

    @property
    def is_under_test(self) -> bool:
        path = Path(self.path)
        if SUITE.parent in path.parents:
            return path.relative_to(SUITE.parent).parts[0] in ("targets", "pytorch")
        return not self.path.startswith("<") and Path(without_prefixes(self.path)).parts[0] not in _RUNNERS

    def __str__(self) -> str:
        return f"{without_prefixes(self.path)}:{self.line}: in {self.function}\n    {self.source}".rstrip()


def describe(error: BaseException, comparison: Comparison | None) -> Failure:
    # A traceback from another process comes as the text of the error's cause.
    frames = _frames_in("".join([*traceback.format_tb(error.__traceback__), str(error.__cause__)]))
    shown = [frame for frame in frames if frame.is_under_test][-_MOST_FRAMES:]
    if isinstance(error, (AssertionError, pytest.fail.Exception)):
        kind, raw = FAILED, str(error).strip()
        message = f"\n{raw}".partition("\nassert ")[0].strip() or _bare_assert(frames, comparison)
    else:
        kind, raw = ERRORED, f"{type(error).__name__}: {error}"
        message, shown = raw, shown or frames[-1:]
    notes = getattr(error, "__notes__", [])
    divergence = getattr(error, "divergence", None)
    return Failure(
        kind,
        without_prefixes("\n".join([message, *notes]))[:_LONGEST_MESSAGE],
        "\n".join([raw, *notes])[:_LONGEST_MESSAGE],
        "\n".join(map(str, shown)),
        divergence and dict(divergence._asdict()),
    )


def of_lost_worker(stacks: str) -> Failure:
    """`stacks` are there if the time limit ended it."""
    if not stacks:
        return Failure(CRASHED, "The process crashed.")
    # The main thread comes last, with its innermost frame first.
    frames = _frames_in(stacks.rpartition("(most recent call first):")[2])
    shown = [str(frame) for frame in frames if frame.is_under_test][:_MOST_FRAMES]
    message = "\n".join(["The time limit ran out here:", *reversed(shown or [str(frame) for frame in frames[:1]])])
    return Failure(TIMEOUT, message, f"The time limit ran out. {stacks[:_LONGEST_MESSAGE]}")


def without_prefixes(text: str) -> str:
    """With each path in it relative to site-packages, or to the current folder."""
    text = re.sub(r"""(?<![^\s"'(])[^\s"'(]*[/\\](?:site|dist)-packages[/\\]""", "", text)
    return text.replace(f"{SUITE.parents[1]}{os.sep}trainspec", "trainspec").replace(f"{os.getcwd()}{os.sep}", "")


def _frames_in(text: str) -> list[_Frame]:
    return [_Frame(*found) for found in _FRAME.findall(text)]


def _bare_assert(frames: list[_Frame], comparison: Comparison | None) -> str:
    """For an `assert` without a message: the values that it compared, and its condition."""
    asserts = [frame.source for frame in frames if frame.source.startswith("assert ")]
    condition = asserts[-1][len("assert ") :] if asserts else frames[-1].source
    return f"{comparison or ''} This does not hold: {condition}".strip()
