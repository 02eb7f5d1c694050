"""What an observer tells of a script, in the order in which it happened. `where` is FILE:LINE in the user's code.

Checks and comparisons know a framework through these alone.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Optional, Sequence, Union

LOGITS, PROBABILITIES, LOG_PROBABILITIES, VALUES = "logits", "probabilities", "log-probabilities", "values"
BY_HAND = "the update by hand"
OPTIMIZER, SCHEDULER, SCALER, CLIPPING = "optimizer", "schedule", "scaler", "clipping"
Value = Union[float, str]
# A schedule's values, by the number of steps from now. None is past its end.
Future = Mapping[int, Optional[float]]


class Rows(NamedTuple):
    """A batch of input.

    Attributes:
        digests: Of the first rows.
        moments: For real numbers: their mean, their deviation, and the deviation within a row.
        sums: A summary to which every row adds, whatever their order.
        cut_from: For a batch that keeps coming, the rows of the largest of the script's arrays that holds it.
    """

    count: int  # type: ignore[assignment]
    digests: Sequence[int]
    moments: Sequence[float] = ()
    sums: Any = None
    cut_from: int = 0


class Lap(NamedTuple):
    """One time through a loader. `batches` is 0 if that is not known, and `taken` counts those that it has given."""

    loader: int
    number: int
    batches: int = 0
    taken: int = 0


class Pass(NamedTuple):
    """A call of a model, from outside any model.

    Attributes:
        model: The whole model, of which `entry` was called.
        training: The model's mode.
        resting: Layers of its trainable part that have a training mode, and were not in it.
        active: Layers that were in their training mode.
        declared: Whether a trainer made the call as its validation.
        unread: The type of an input that could not be read, if that is why there are no `rows`.
    """

    number: int
    model: str
    entry: str
    where: str
    training: bool
    resting: Sequence[str]
    active: Sequence[str]
    rows: Rows | None
    lap: Lap | None
    declared: bool
    unread: str = ""


class Gradient(NamedTuple):
    """The gradient of a loss was taken, through these passes."""

    number: int
    where: str
    loss: float | None
    passes: Sequence[int]


class Settings(NamedTuple):
    """Hyperparameters and counters, by name.

    Attributes:
        kind: OPTIMIZER, SCHEDULER, SCALER or CLIPPING.
        owners: The weights that an optimizer has them for, or else the name of the object.
        future: Of a scheduler, at the first update of a run or after a checkpoint.
    """

    kind: str
    owners: Sequence[str]
    values: Mapping[str, Value]
    future: Future | None = None


class Update(NamedTuple):
    """An optimizer's step. Tensors are summaries, by name.

    Attributes:
        models: Those whose weights it holds.
        count: The optimizer's own count of its steps, if it has one.
        sources: The gradients that were added up for it.
        wiped: Whether its gradients had been taken, and were then cleared.
        state: Its slots before the step. It is kept only to tell runs apart, as the next four are.
        before: The weights before the step.
        buffers: The models' other state, such as moving statistics.
        chance: Digests of the random generators.
        settings: Its own, and those of its schedulers and its loss scaler.
        kept: How many graphs of past updates are still in memory.
        graph_size: The ops in the graph, or the times that the step has been traced.
    """

    optimizer: str
    where: str
    rates: Sequence[float]
    sources: Sequence[int]
    gradients: Mapping[str, Any]
    weights: Mapping[str, Any]
    models: Sequence[str] = ()
    count: int | None = None  # type: ignore[assignment]
    maximizes: bool = False
    wiped: bool = False
    state: Mapping[str, Any] = {}
    before: Mapping[str, Any] = {}
    buffers: Mapping[str, Any] = {}
    chance: Mapping[str, int] = {}
    settings: Sequence[Settings] = ()
    kept: int = 0
    graph_size: int = 0
    megabytes: float = 0.0


class Clipped(NamedTuple):
    """Gradients were clipped to `limit`. `fresh` says that some were waiting for their update."""

    where: str
    limit: float
    fresh: bool
    measure: str = ""


class Unscaled(NamedTuple):
    """Gradients were divided by the loss scale."""

    scale: float


class Scored(NamedTuple):
    """A loss function got a prediction. Its fields from `low` on are of the prediction's values.

    Attributes:
        expects: LOGITS, PROBABILITIES, LOG_PROBABILITIES or VALUES.
        squashed: "softmax" or "sigmoid", if that is what made the prediction.
        classes: How many it is a choice among, or 0 if each entry stands alone.
        normalised: Where the prediction, or its exponential, sums to one: over "classes", "rows", both or neither.
    """

    where: str
    function: str
    expects: str
    shape: Sequence[int | None] = ()
    target_shape: Sequence[int | None] = ()
    squashed: str = ""
    classes: int = 0
    low: float = 0.0
    high: float = 0.0
    normalised: Sequence[str] = ()


class Penalty(NamedTuple):
    """A penalty on weights was made, and its gradient is in the loss so many `times`."""

    name: str
    where: str
    times: int


class Sampled(NamedTuple):
    """A trained layer was fed a draw that gives no gradient to what it was drawn from."""

    name: str
    where: str


class Seeded(NamedTuple):
    """A global random generator was given a seed."""

    where: str
    seed: str


class WorkerDrew(NamedTuple):
    """A loader's worker drew from a generator for its first batch, which was in this state."""

    dataset: int
    generator: str
    state: int


class Saved(NamedTuple):
    """A model's state was written to a file, with the random generators in these states."""

    where: str
    chance: Mapping[str, int]


class Restored(NamedTuple):
    """A random generator's state was set, and they were then in these."""

    chance: Mapping[str, int]


class Parameter(NamedTuple):
    """A trainable tensor, at the end.

    Attributes:
        optimizer: The one that holds it, if any does.
        loaded: Whether its values came from a file or from another model.
        hidden: Whether its layer is called by a model that does not know of it.
        fate: Of its layer's output, where that is known: "loss", "dropped", "elsewhere", or "unused" if there is none.
    """

    name: str
    where: str
    optimizer: str
    has_gradient: bool
    moved: bool
    loaded: bool = False
    hidden: bool = False
    fate: str = ""


class Statistic(NamedTuple):
    """A moving statistic of a layer that was trained in training mode, at the end."""

    name: str
    where: str
    moved: bool


class Scheduler(NamedTuple):
    """At the end. `half_period` is the steps after which its rate turns to rise again, if it does."""

    name: str
    where: str
    optimizer: str
    steps: int
    half_period: int = 0


class Source(NamedTuple):
    """A loader of training data, at the end.

    Attributes:
        augments: Whether it adds random draws to data that it holds.
        varies: Whether an item differs each time that it is asked for.
    """

    loader: int
    dataset: int
    where: str
    augments: bool
    varies: bool


class Probed(NamedTuple):
    """The model was asked whether one output depends on other "rows", on later "tokens", or on "dropout".

    `change` is relative. The model was in inference mode, except when asked for a dropout that goes by its "mode".
    Unless `is_sure`, what was taken for rows may be the steps of a sequence or the nodes of a graph.
    """

    model: str
    where: str
    on: str
    change: float
    is_sure: bool = True


class Replicated(NamedTuple):
    """The script has asked for its model to be kept the same on all ranks."""

    where: str


class Sharded(NamedTuple):
    """Each rank holds its own part of the weights."""


class Remark(NamedTuple):
    """Something that the watch changed, or a check that does not apply."""

    text: str


class Unchecked(NamedTuple):
    """Evidence that the watch should have got, and did not. The run cannot pass."""

    subject: str
    problem: str
    where: str = ""


class Crashed(NamedTuple):
    """An error ended a thread or a process, which need not end the script."""

    subject: str
    cause: str


class Began(NamedTuple):
    """The process has begun to train. `time` is in seconds since 1970."""

    rank: int
    world: int
    time: float


class Finished(NamedTuple):
    """The watch is over. Unless `stopped`, the script came to its own end."""

    stopped: bool
    versions: str
