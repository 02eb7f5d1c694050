"""Scenarios of your own, in a test or in a script."""

from trainspec.harness.checker import Checker
from trainspec.harness.parity import Parity
from trainspec.harness.stream_reader import StreamReader
from trainspec.spec.comparison import TraceMismatch
from trainspec.spec.errors import AdapterError, UsageError
from trainspec.spec.outcomes import NotRun, Unsupported
from trainspec.suite.gan_runs import GanChecker, GanRun

__all__ = [
    "AdapterError",
    "Checker",
    "GanChecker",
    "GanRun",
    "NotRun",
    "Parity",
    "StreamReader",
    "TraceMismatch",
    "Unsupported",
    "UsageError",
]
