"""All the invariants of the behaviour tier."""

# In this order, so that of two that one fault breaks, the one that is nearer to its cause is reported first.
from trainspec.harness.invariants import examples, updates, validation, endings, logs, resumes  # noqa: F401, I001
from trainspec.harness.invariants.resumes import RESUMES
from trainspec.harness.invariants.run import Run, invariant as invariants
from trainspec.harness.invariants.updates import ORACLE

__all__ = ["ORACLE", "RESUMES", "Run", "invariants"]
