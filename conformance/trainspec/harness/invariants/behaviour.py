"""All the invariants of the behaviour tier."""

from trainspec.harness.invariants import endings, examples, logs, resumes, updates, validation  # noqa: F401
from trainspec.harness.invariants.resumes import RESUMES
from trainspec.harness.invariants.run import Run
from trainspec.harness.invariants.run import invariant as invariants
from trainspec.harness.invariants.updates import ORACLE

__all__ = ["ORACLE", "RESUMES", "Run", "invariants"]
