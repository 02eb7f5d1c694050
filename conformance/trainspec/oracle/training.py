"""Whole runs."""

from __future__ import annotations

from typing import Any, Mapping, Sequence, Tuple

import numpy as np

from trainspec.dialects import complete
from trainspec.oracle.network import Pass
from trainspec.oracle.optimizers import Slots, rate_at
from trainspec.scenario import Scenario, Step
from trainspec_fixtures.problems import Arrays

# A scenario, and the step to train it until. Each leg resumes from the one before.
Leg = Tuple[Scenario, int]


def expected_trace(legs: Sequence[Leg], declared_dialect: Mapping[str, Any] | None = None) -> list[Step]:
    dialect = complete(declared_dialect or {})
    first = legs[0][0]
    variables = dict(first.problem.initial)
    slots = {name: Slots(first.optimizer, dialect) for name in first.problem.trainable}
    trace: list[Step] = []
    for scenario, until_step in legs:
        problem = scenario.problem
        frozen = {layer.name for layer in problem.layers} - {name.split("/")[0] for name in scenario.trained}
        for number in range(len(trace) + 1, until_step + 1):
            step = Pass(
                problem, variables, dialect, frozen if dialect["frozen_batch_norm"] == "freezes_statistics" else ()
            )
            loss = step.run(problem.batch(number))
            rate = rate_at(scenario.optimizer.rate, scenario.schedule, number - 1)
            variables = {**variables, **step.statistics}
            for name, gradient in _transformed(scenario, step.gradients, dialect["clip_epsilon"]).items():
                variables[name] = slots[name].apply(variables[name], gradient, rate, step.looked_up.get(name, True))
            trace.append(Step(number, loss, variables))
    return trace


def _transformed(scenario: Scenario, all_gradients: Arrays, epsilon: float) -> Arrays:
    def clipped(gradients: Arrays, limit: float) -> Arrays:
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values())) + epsilon
        return {name: gradient * limit / max(norm, limit) for name, gradient in gradients.items()}

    gradients = {name: all_gradients[name] * scenario.multipliers.get(name, 1) for name in scenario.trained}
    if scenario.clip_norm:
        gradients = {name: clipped({name: gradient}, scenario.clip_norm)[name] for name, gradient in gradients.items()}
    return clipped(gradients, scenario.clip_global_norm) if scenario.clip_global_norm else gradients
