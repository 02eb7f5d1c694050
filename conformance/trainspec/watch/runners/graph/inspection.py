"""Reads from a graph's wiring why a variable stays still, or a mask repeats."""

from __future__ import annotations

import collections
import re
from typing import Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.watch.events import Event, FixedMask, IdleUpdate, Remark, Statistic, Stuck
from trainspec.watch.findings import listed
from trainspec.watch.recorders.tf import wiring
from trainspec.watch.runners.graph.audit import History
from trainspec.watch.runners.graph.model import Model
from trainspec.watch.runners.graph.session import Session
from trainspec.watch.runners.graph.structure import Variable, ancestors, descendants, is_variable, parents
from trainspec.watch.runners.graph.zeros import stuck_variables
from trainspec.watch.traversal import reached

_BATCH_STATISTIC = re.compile(r"(moving|running|pop|population)_?(mean|var|variance|std|stddev)(_\d+)?$", re.IGNORECASE)
_AVERAGE = re.compile(r"ExponentialMovingAverage(_\d+)?$|moving_(average|avg)(_\d+)?$")
SEED_STATE = re.compile(r"seed_generator_state(_\d+)?$")
_THRESHOLDS = ("Greater", "GreaterEqual", "Less", "LessEqual", "Floor")


def is_statistic(name: str) -> bool:
    return bool(_BATCH_STATISTIC.search(name) or _AVERAGE.search(name))


def losses(model: Model) -> Iterator[Event]:
    for (loss, *others), sources in model.differentiated:
        trained = [op for op in map(wiring.variable_op, sources) if is_variable(op) and op in model.ops]
        if trained and not others and loss.graph is model.graph:
            yield from (site.event for site in wiring.sites(loss))
            yield from wiring.collected_regularizers(loss, trained)


def idle_updates(model: Model) -> Iterator[IdleUpdate]:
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
            yield IdleUpdate(op.name, stale)


def still_weights(model: Model, session: Session, history: History) -> Iterator[Event]:
    zeros, waiting = stuck_variables(session, history.still, history.samples), []
    for variable in (model.variables[name] for name in history.still if model.variables[name].trainable):
        if variable.name in zeros:
            yield Stuck(variable.name, f"its update is zero, because {zeros[variable.name]}")
        elif variable.written:
            waiting.append(variable.name)
        elif variable.used:
            yield Stuck(variable.name, "the step uses it, but it has no gradient or the optimizer was not given it")
        else:
            yield Stuck(variable.name, "the step does not use it")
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


def fixed_masks(model: Model, history: History) -> Iterator[FixedMask]:
    seeds = [one for one in model.variables.values() if SEED_STATE.search(one.name) and one.used and not one.written]
    yield from (FixedMask(seed.name, is_seed=True) for seed in seeds)
    explained = descendants([seed.op for seed in seeds], model.ops, control=False)
    first, *later = history.samples
    for source, sample in first.items():
        if source.kind == "uniform" and sample.size > 1 and all(np.array_equal(sample, one[source]) for one in later):
            op = model.graph.get_tensor_by_name(source.name).op
            # Other samples may be fixed on purpose, as synthetic data and a shuffle for the epoch are.
            if _becomes_mask(op) and op not in explained:
                yield FixedMask(op.name)


def _becomes_mask(op: tf.Operation, depth: int = 4) -> bool:
    """Whether a uniform sample is scaled, shifted and then held against a threshold."""
    return any(
        user.type in _THRESHOLDS
        or (depth > 0 and user.type in ("Mul", "Add", "AddV2", "Cast") and _becomes_mask(user, depth - 1))
        for user in op.outputs[0].consumers()
    )
