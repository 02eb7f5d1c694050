"""Scenarios with `data`, by the words that name them in a case's id, and what their requirements assert."""

from __future__ import annotations

import unittest
from typing import Any, Callable, Sequence

import numpy as np

from trainspec.harness.checker import Checker
from trainspec.harness.invariants.behaviour import RESUMES
from trainspec.spec.errors import AdapterError
from trainspec.spec.features import MORE_OPTIMIZERS, OPTIMIZERS
from trainspec.spec.scenario import Optimizer, Scenario, loading
from trainspec.spec.settings import BATCH, EPOCH, UPDATE, Curve, Data, Every, Validation
from trainspec.suite.behaviour.scenarios import CLIP, optimizer_of
from trainspec_fixtures import tables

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


def assert_resumes(checker: Checker, scenario: Scenario, *cuts: int, new_process: bool = False, to: str = "") -> None:
    """That a run which has simulated crashes equals the uninterrupted one."""
    __tracebackhide__ = True
    checker.conforms(scenario, cuts=cuts, new_process=new_process, to=f"{to} {RESUMES}")


def may_be_a_refusal(error: Exception) -> bool:
    """Whether the trainer raised it. The others are the suite's own: a failed check, a faulty adapter or a skip."""
    return not isinstance(error, (AssertionError, AdapterError, unittest.SkipTest))
