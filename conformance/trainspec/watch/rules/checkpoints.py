"""Whether a function's graph can be built again, and go on from a checkpoint."""

from __future__ import annotations

from typing import Iterator

from trainspec.watch.events import Diverged, Renamed, Unsaved
from trainspec.watch.findings import listed
from trainspec.watch.rules.registry import Seen, rule
from trainspec.watch.run import Run


@rule("unsaved", [Unsaved], "Keep it in the GLOBAL_VARIABLES collection, and create the Saver after the train op.")
def unsaved_state(run: Run) -> Iterator[Seen]:
    """State that a checkpoint leaves out. Not: Metrics in local variables."""
    for name, effect in run.all(Unsaved):
        yield Seen(name, f"changes in training, but a checkpoint leaves it out. {effect}".strip())


@rule("names", [Renamed], "Name each layer and variable. Checkpoints go by name, and Keras numbers unnamed layers.")
def changing_names(run: Run) -> Iterator[Seen]:
    """A variable that a second build names differently. Not: Keras 3's seed variables, which cannot be named."""
    for name, new in run.all(Renamed):
        yield Seen(name, f"is called {new} when the model is built again." if new else "is in only one of two builds.")


@rule(
    "resume", [Diverged], "Keep state in saved variables, schedule by the global step, and seed the graph's building."
)
def resumed_graph_diverges(run: Run) -> Iterator[Seen]:
    """The resumed run diverges from the uninterrupted one. Not: An input pipeline or a random op that starts again."""
    for name, step, difference, suspects in run.all(Diverged):
        advice = f" Look at {listed(suspects)}, whose value comes from Python." if suspects else ""
        yield Seen(name, f"diverges from the uninterrupted run after a resume at step {step}. {difference}{advice}")
