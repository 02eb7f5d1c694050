"""Scenarios with `data`, by the words that name them in a case's id, and what their requirements assert."""

from __future__ import annotations

import functools
import operator
import unittest
from typing import Any, Callable, Sequence

import numpy as np

from trainspec.harness.checker import Checker
from trainspec.spec.comparison import TraceMismatch, first_divergence
from trainspec.spec.diagnosis import kind_of_update, miscounted, place_of
from trainspec.spec.errors import AdapterError
from trainspec.spec.events import Batch, Step
from trainspec.spec.features import MORE_OPTIMIZERS, OPTIMIZERS
from trainspec.spec.scenario import Optimizer, Scenario, loading
from trainspec.spec.settings import BATCH, EPOCH, UPDATE, Curve, Data, Every, Validation
from trainspec.spec.tolerances import EXACT, TOLERANCES, Tolerance
from trainspec.spec.traces import Trace
from trainspec.suite.behaviour.scenarios import CLIP, optimizer_of
from trainspec_fixtures import tables

# For two runs whose sums are taken in another order.
ROUNDING = TOLERANCES["float32"]
# 24 examples are 6 batches of 4. The others end on a batch of 2, 3 or 1.
_EXAMPLES = {"partial": 22, "last_3": 23, "last_1": 21}
_LAYERS = ("tied", "batch_norm", "dropout")


def _decayed(scenario: Scenario) -> Scenario:
    spared = tuple(name for name in scenario.problem.trainable if name.endswith(("/bias", "/gamma", "/beta")))
    return scenario.but(optimizer=optimizer_of("adamw"), weight_decay=2.0, no_decay=spared)


_OPTIONS: dict[str, Callable[[Scenario], Scenario]] = {
    "plain": lambda s: s,
    "accumulate": lambda s: loading(s, accumulate=2),
    "shuffle": lambda s: loading(s, shuffle=True),
    "augment": lambda s: loading(s, augment=True),
    "drop_last": lambda s: loading(s, drop_last=True),
    "clip_global": lambda s: s.but(clip_global_norm=CLIP),
    "clip_each": lambda s: s.but(clip_norm=CLIP),
    "clip_value": lambda s: s.but(clip_value=CLIP / 4),
    "weight_decay": _decayed,
    "curve": lambda s: s.but(curve=Curve("linear", length=20)),
    "epoch_curve": lambda s: s.but(curve=Curve("linear", length=4, unit=EPOCH)),
    "subset": lambda s: s.but(train_only=(s.problem.trainable[0], "output/bias")),
    "penalty": lambda s: s.but(weight_penalty=0.125),
    "activity": lambda s: s.but(activity_penalty=0.125),
    "average": lambda s: s.but(average=0.75),
    "loss_scale": lambda s: s.but(loss_scale=1024.0),
    "replicas": lambda s: s.but(replicas=2),
    "validate_by_epoch": lambda s: s.but(validation=Validation()),
    "validate_by_update": lambda s: s.but(validation=Validation(Every(2, UPDATE))),
    "validate_by_batch": lambda s: s.but(validation=Validation(Every(3, BATCH))),
    "save_by_epoch": lambda s: s.but(saving=Every(1, EPOCH)),
    "save_by_update": lambda s: s.but(saving=Every(1, UPDATE)),
    "save_by_batch": lambda s: s.but(saving=Every(1, BATCH)),
}


def job(case: str, **changes: Any) -> Scenario:
    """Two epochs of SGD on an MLP, but for the words: "adam-dropout-shuffle". Keywords set fields of either level."""
    words = case.split("-")
    examples = next((_EXAMPLES[word] for word in words if word in _EXAMPLES), 24)
    problem = (
        tables.tokens(examples) if "tokens" in words else tables.mlp(examples, *(w for w in _LAYERS if w in words))
    )
    name = next((word for word in words if word in OPTIMIZERS + MORE_OPTIMIZERS), "sgd")
    scenario = Scenario(problem, optimizer_of(name), data=Data())
    for word in words:
        if word not in (*_EXAMPLES, *_LAYERS, "tokens", name):
            scenario = _OPTIONS[word](scenario)
    scenario = loading(scenario, **{key: value for key, value in changes.items() if key in Data._fields})
    return scenario.but(**{key: value for key, value in changes.items() if key not in Data._fields})


def scored(metrics: Sequence[float], mode: str = "min", case: str = "plain", **changes: Any) -> Scenario:
    """One epoch of two updates for each metric, which its validation gives."""
    validation = Validation(scores=tuple(np.repeat(metrics, 2).tolist()), mode=mode)
    return job(case, **{"batch_size": 12, "epochs": len(metrics), "validation": validation, **changes})


def in_one_batch(scenario: Scenario) -> Scenario:
    """With each accumulation cycle as one large batch."""
    data = scenario.data or Data()
    return loading(scenario, batch_size=data.batch_size * data.accumulate, accumulate=1)


def fast_sgd(scenario: Scenario) -> Scenario:
    return scenario.but(optimizer=Optimizer("sgd", 1.0))


def assert_same_updates(expected: Trace, actual: Trace, tolerance: Tolerance = ROUNDING) -> None:
    __tracebackhide__ = True
    found = first_divergence(expected.steps, actual.steps, tolerance)
    if found:
        place = place_of(actual, lambda event: isinstance(event, Step) and event.number == found.step)
        kind = kind_of_update(found, expected.steps, actual.steps, actual.scenario.problem.initial)
        raise TraceMismatch(found, f"{place} {kind}".strip())


def assert_same_batches(expected: Trace, actual: Trace) -> None:
    """The same examples in the same order, and the same dropout and augmentation."""
    __tracebackhide__ = True
    for number, (wanted, got) in enumerate(zip(expected.orders, actual.orders), 1):
        assert not miscounted(got, wanted), f"In epoch {number}, {miscounted(got, wanted)}."
    for number, (one, other) in enumerate(zip(expected.batches, actual.batches), 1):
        place = place_of(actual, functools.partial(operator.is_, other))
        assert one.rows == other.rows, f"Micro-batch {number} held the examples {other.rows}, not {one.rows}. {place}"
        has_same_mask = np.array_equal(np.asarray(one.kept), np.asarray(other.kept))
        assert has_same_mask, f"Micro-batch {number} drew another dropout mask. {place}"
        assert one.noise == other.noise, f"Micro-batch {number} drew another augmentation. {place}"
    lengths = [list(map(len, trace.epochs)) for trace in (expected, actual)]
    assert lengths[0] == lengths[1], f"The epochs should hold {lengths[0]} micro-batches, and held {lengths[1]}."


def assert_same_run(expected: Trace, actual: Trace) -> None:
    """To the bit."""
    __tracebackhide__ = True
    assert_same_batches(expected, actual)
    assert_same_updates(expected, actual, EXACT)


def assert_each_row_once(orders: Sequence[Sequence[int]], scenario: Scenario) -> None:
    __tracebackhide__ = True
    epochs = (scenario.data or Data()).epochs
    assert len(orders) == epochs, f"There should be {epochs} epochs, and there were {len(orders)}."
    for number, order in enumerate(orders, 1):
        fault = miscounted(order, scenario.problem.table["row"].tolist())
        assert not fault, f"In epoch {number}, {fault}."


def assert_resumes(checker: Checker, scenario: Scenario, *cuts: int, new_process: bool = False) -> Trace:
    """That a run which has simulated crashes equals the uninterrupted one."""
    __tracebackhide__ = True
    resumed = checker.fit(scenario, cuts=cuts, new_process=new_process)
    assert_same_run(checker.fit(scenario), resumed)
    return resumed


def noise_of(batches: Sequence[Batch]) -> list[float]:
    """The random numbers that the input pipeline sampled for these batches' examples."""
    if any(batch.noise is None or len(batch.noise) != len(batch.rows) for batch in batches):
        raise AdapterError("With Data.augment, each Batch of training must have one number of `noise` per example.")
    return [number for batch in batches for number in batch.noise or ()]


def may_be_a_refusal(error: Exception) -> bool:
    """Whether the trainer raised it. The others are the suite's own: a failed check, a faulty adapter or a skip."""
    return not isinstance(error, (AssertionError, AdapterError, unittest.SkipTest))
