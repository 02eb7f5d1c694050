"""Takes a few steps with a graph, reads its wiring, and emits events as a script's recorders do."""

from __future__ import annotations

import collections
import re
from typing import Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.watch.comparing.snapshots import LOSS
from trainspec.watch.events import Event, Gradient, NotFinite, Proven, Remark, Statistic, Update
from trainspec.watch.findings import listed
from trainspec.watch.recorders.tf import wiring
from trainspec.watch.runners.graph.model import Model
from trainspec.watch.runners.graph.session import InputEnded, NumericsError, Session
from trainspec.watch.runners.graph.structure import Variable, ancestors, descendants, is_variable, parents
from trainspec.watch.runners.graph.zeros import stuck_variables
from trainspec.watch.summaries import summary
from trainspec.watch.traversal import reached

_BATCH_STATISTIC = re.compile(r"(moving|running|pop|population)_?(mean|var|variance|std|stddev)(_\d+)?$", re.IGNORECASE)
_AVERAGE = re.compile(r"ExponentialMovingAverage(_\d+)?$|moving_(average|avg)(_\d+)?$")
SEED_STATE = re.compile(r"seed_generator_state(_\d+)?$")
_THRESHOLDS = ("Greater", "GreaterEqual", "Less", "LessEqual", "Floor")


class History:
    """What the steps did. The variables are kept whole only at the start and the checkpoint, so that large models fit.

    Attributes:
        saved: The variables that a checkpoint holds. Only these are traced.
        checkpoint_step: The step after which `checkpoint` is written, when the variables hold `at_checkpoint`.
        still: The variables that have kept their initial value. The others have `changed`.
    """

    def __init__(self, session: Session, checkpoint_step: int) -> None:
        self.session, self.checkpoint_step = session, checkpoint_step
        self.initial = self.still = self.at_checkpoint = session.read()
        self.saved = session.model.saved()
        self.checkpoint = ""
        self.is_finite = True

    @property
    def changed(self) -> set[str]:
        return self.initial.keys() - self.still.keys()

    def take_steps(self, steps: int, folder: str) -> Iterator[Event]:
        """It ends early with the input, or at the first value that is not finite."""
        session, model = self.session, self.session.model
        counter = "" if model.global_step is None else model.global_step.op.name
        for name, value in self.initial.items():
            if model.variables[name].trainable and not np.isfinite(value).all():
                self.is_finite = False
                yield NotFinite(name, f"holds {value[~np.isfinite(value)].flat[0]} from the start.")
        while session.finished < steps and self.is_finite:
            try:
                values = session.step(name for name in self.initial if name in self.saved)
            except NumericsError as error:
                self.is_finite = False
                yield NotFinite(error.op_name, f"raised an error. {error}")
                return
            except InputEnded:
                if session.finished < 2:
                    raise
                yield Remark(f"The input ended after {session.finished} steps.")
                return
            self.still = {name: old for name, old in self.still.items() if values[name].tobytes() == old.tobytes()}
            # A train op's value need not be the loss, so only one that is not finite is evidence.
            losses = session.trace[-1].tensors(LOSS).get("loss", ())
            loss = next((float(one) for one in losses if not np.isfinite(one)), None)
            weights = {name: summary(one, with_sums=True) for name, one in values.items() if self._is_shown(name, one)}
            self.is_finite = loss is None and all(np.isfinite(values[name]).all() for name in weights)
            if loss is not None:
                yield NotFinite("the loss", f"is {loss} at step {session.finished}.")
            yield Gradient(session.finished, "", None)
            count = int(values[counter]) - int(self.initial[counter]) if counter in values else None
            yield Update("", "", sources=[session.finished], weights=weights, step_count=count, counter=counter)
            if session.finished == self.checkpoint_step and self.saved:
                self.checkpoint, self.at_checkpoint = session.save(f"{folder}/model"), dict(values)

    def _is_shown(self, name: str, value: np.ndarray) -> bool:
        """An update has the trainable variables, and other state that has ceased to be finite."""
        variable = self.session.model.variables[name]
        if variable.trainable or variable.collection == "local":
            return variable.trainable
        # Other state may start at a marker, as a best loss so far starts at infinity.
        return bool((np.isfinite(self.initial[name]) > np.isfinite(value)).any())


def is_statistic(name: str) -> bool:
    return bool(_BATCH_STATISTIC.search(name) or _AVERAGE.search(name))


def losses(model: Model) -> Iterator[Event]:
    for (loss, *others), sources in model.differentiated:
        trained = [op for op in map(wiring.variable_op, sources) if is_variable(op) and op in model.ops]
        if trained and not others and loss.graph is model.graph:
            yield from (site.event for site in wiring.sites(loss))
            yield from wiring.collected_regularizers(loss, trained)


def idle_updates(model: Model) -> Iterator[Proven]:
    items = tf.nest.flatten(model.graph.get_collection(tf.GraphKeys.UPDATE_OPS))
    # An assignment to a resource variable comes as a variable, whose op is the assignment.
    items = [item.op if hasattr(item, "initializer") else item for item in items if not callable(item)]
    updates = dict.fromkeys(getattr(update, "op", update) for update in map(model.graph.as_graph_element, items))
    idle = [op for op in updates if op not in model.ops]
    needed = ancestors(idle)
    writing = descendants([op for variable in model.variables.values() for op in variable.writers], needed)
    # Of several towers that share their statistics, it is usual to run the updates of only one.
    stale_by_writer = collections.defaultdict(list)
    for place, variable in enumerate(one for one in model.variables.values() if not one.written):
        for writer in variable.writers:
            stale_by_writer[writer].append((place, variable.name))
    writing_stale = descendants(stale_by_writer, needed)
    for op in idle:
        writers = reached([op], lambda child: writing_stale.intersection(parents(child)))
        stale = [name for _, name in sorted({entry for writer in writers for entry in stale_by_writer[writer]})]
        if stale or op not in writing:
            purpose = f", so nothing updates {', '.join(stale)}" if stale else ""
            yield Proven("update-op", op.name, f"is in UPDATE_OPS but never runs{purpose}.")


def still_weights(model: Model, history: History) -> Iterator[Event]:
    zeros, waiting = stuck_variables(history.session, history.still), []
    for variable in (model.variables[name] for name in history.still if model.variables[name].trainable):
        if variable.name in zeros:
            cause = f"its update is zero, because {zeros[variable.name]}"
        elif variable.written:
            waiting.append(variable.name)
            continue
        elif variable.used:
            cause = "the step uses it, but it has no gradient or the optimizer was not given it"
        else:
            cause = "the step does not use it"
        yield Proven("untrained", variable.name, f"is trainable but never changes: {cause}.")
    if waiting:
        yield Remark(
            f"The optimizer reaches {listed(waiting)}, but made no change yet. That is expected during a warm-up, "
            "for a bias whose gradient cancels, and for embeddings that were not yet looked up."
        )


def still_statistics(model: Model, history: History) -> Iterator[Statistic]:
    with_moving_statistics = {_layer(name) for name in history.changed if is_statistic(name)}
    trained = {_layer(name) for name in history.changed if model.variables[name].trainable}
    # An update under a condition on the step may yet run.
    timed = descendants([] if model.global_step is None else [model.global_step.op], model.ops, control=False)
    branches = [op for op in model.ops if op.type in ("Switch", "RefSwitch", "If")]
    waiting = descendants([op for op in branches if op.inputs[op.type != "If"].op in timed], model.ops)
    for name in filter(is_statistic, history.still):
        variable = model.variables[name]
        if variable.written:
            # One statistic can be at rest, as can the average of a variable that is.
            is_excused = _layer(name) in with_moving_statistics or variable.writers & waiting
            if _BATCH_STATISTIC.search(name) and not is_excused:
                yield Statistic(name, "", False, "its update is part of the step, and changes nothing")
        elif _has_update(variable):
            yield Statistic(name, "", False, "the graph has an update for it, which no step runs")
        # Statistics that the step reads and nothing updates are those of a layer in inference mode.
        elif not variable.used and _layer(name) in trained:
            yield Statistic(name, "", False, "its layer is trained, but nothing updates it")


def _layer(name: str) -> str:
    return name.rpartition("/")[0]


def _has_update(variable: Variable) -> bool:
    """An update builds on the old value, which a restore does not."""
    return any(
        writer.type not in ("Assign", "AssignVariableOp")
        or variable.op in reached([writer.inputs[1].op], lambda op: parents(op, control=False))
        for writer in variable.writers
    )


def fixed_masks(model: Model, history: History) -> Iterator[Proven]:
    seeds = [one for one in model.variables.values() if SEED_STATE.search(one.name) and one.used and not one.written]
    for seed in seeds:
        yield Proven("dropout", seed.name, "never advances, so its layer samples the same mask at every step.")
    explained = descendants([seed.op for seed in seeds], model.ops, control=False)
    first, *later = history.session.samples
    for source, sample in first.items():
        if source.kind == "uniform" and sample.size > 1 and all(np.array_equal(sample, one[source]) for one in later):
            op = model.graph.get_tensor_by_name(source.name).op
            # Other samples may be fixed on purpose, as synthetic data and a shuffle for the epoch are.
            if _becomes_mask(op) and op not in explained:
                yield Proven("dropout", op.name, "samples the same mask at every step.")


def _becomes_mask(op: tf.Operation, depth: int = 4) -> bool:
    """Whether a uniform sample is scaled, shifted and then held against a threshold."""
    return any(
        user.type in _THRESHOLDS
        or (depth > 0 and user.type in ("Mul", "Add", "AddV2", "Cast") and _becomes_mask(user, depth - 1))
        for user in op.outputs[0].consumers()
    )
