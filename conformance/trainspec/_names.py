"""The names of the package itself."""

from trainspec.searching.api import search
from trainspec.spec.events import Batch, CutOff, Ended, EpochEnded, Event, Logged, OnReplica, Saved, Step, Validated
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.recipes import Example, LogProbs, Outcome, Recipe
from trainspec.spec.recorder import Recorder
from trainspec.spec.scenario import Adapter, Optimizer, Scenario, Schedule
from trainspec.spec.settings import Curve, Data, Every, Rivals, Stopping, Validation
from trainspec.spec.streams import Stream
from trainspec.watch.api import audit, compare, record, resume
from trainspec_fixtures.problems import BatchNorm, Dense, Dropout, Embedding

__all__ = [
    "Adapter",
    "Batch",
    "BatchNorm",
    "Curve",
    "CutOff",
    "Data",
    "Dense",
    "Dropout",
    "Embedding",
    "Ended",
    "EpochEnded",
    "Event",
    "Every",
    "Example",
    "LogProbs",
    "Logged",
    "OnReplica",
    "Optimizer",
    "Outcome",
    "Recipe",
    "Recorder",
    "Rivals",
    "Saved",
    "Scenario",
    "Schedule",
    "Step",
    "Stopping",
    "Stream",
    "Unsupported",
    "Validated",
    "Validation",
    "audit",
    "compare",
    "record",
    "resume",
    "search",
]
