"""`audit`, `record` and `compare` on a function, returning their outcome whatever it is."""

from trainspec.watch import audit, compare
from trainspec.watch.runners.job import Job


def audited(build, **options):
    return audit.audit(Job(build), **options)


def record(build, *args, **options):
    return compare.record(Job(build), *args, **options)


def compared(build, *args, **options):
    return compare.compare(Job(build), *args, **options)
