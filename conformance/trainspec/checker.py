"""Runs scenarios on a target, and holds the traces against the oracle."""

from __future__ import annotations

import itertools
import tempfile
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from trainspec import dialects
from trainspec.comparison import TraceMismatch, first_divergence
from trainspec.errors import AdapterError
from trainspec.oracle.training import Leg, expected_trace
from trainspec.outcomes import unsupported
from trainspec.processes import in_new_process
from trainspec.scenario import Scenario, Step
from trainspec.target import Target
from trainspec.tolerances import TOLERANCES


class Checker:
    def __init__(self, target: Target, device: str = "cpu") -> None:
        self._target = target
        self._device = device

    def run(self, *legs: Leg, new_process: bool = False) -> list[Step]:
        """Train each (scenario, until_step) in turn in one new workdir, and return the whole trace."""
        __tracebackhide__ = True
        needed = {"resume"} if len(legs) > 1 else set()
        missing = needed.union(*(scenario.features for scenario, _ in legs)) - self._target.features
        if missing:
            unsupported(" and no ".join(sorted(missing)))
        trace: list[Step] = []
        with tempfile.TemporaryDirectory(prefix="trainspec-") as workdir:
            for scenario, until_step in legs:
                arguments = (self._target, scenario.but(device=self._device), until_step, Path(workdir))
                steps = in_new_process(_run_leg, *arguments) if new_process and trace else _run_leg(*arguments)
                _check_numbers([step.number for step in steps], len(trace), until_step)
                trace += steps
        return trace

    def follows_oracle(self, *legs: Leg, new_process: bool = False) -> list[Step]:
        """As `run`, and assert that every step is the oracle's."""
        __tracebackhide__ = True
        trace = self.run(*legs, new_process=new_process)
        tolerance = TOLERANCES[legs[0][0].dtype]
        dialect = dialects.complete(self._target.dialect)
        divergence = first_divergence(expected_trace(legs, dialect), trace, tolerance)
        if divergence is None:
            return trace
        opening = [(scenario, min(until_step, divergence.step)) for scenario, until_step in legs]
        for change in dialects.changes_to(dialect):
            if not any(
                first_divergence(expected_trace(part, {**dialect, **change}), trace, tolerance)
                for part in (opening, legs)
            ):
                raise TraceMismatch(
                    divergence, f"The run would match with the dialect {change}. If that is intended, declare it."
                )
        raise TraceMismatch(divergence)


def _check_numbers(numbers: Sequence[int], resumed_at: int, until_step: int) -> None:
    __tracebackhide__ = True
    wanted = list(range(resumed_at + 1, until_step + 1))
    if numbers != wanted:
        problem = (
            "Too few steps"
            if len(numbers) < len(wanted)
            else "Too many steps"
            if len(numbers) > len(wanted)
            else "Wrong step numbers"
        )
        resumed = f", resuming after step {resumed_at}," if resumed_at else ""
        shown = numbers if len(numbers) <= 8 else f"{len(numbers)}, from {numbers[0]} to {numbers[-1]}"
        raise AssertionError(
            f"{problem}: the run{resumed} should give steps {resumed_at + 1} to {until_step}, and gave {shown}."
        )


def _run_leg(target: Target, scenario: Scenario, until_step: int, workdir: Path) -> list[Step]:
    # An adapter may train its initial arrays in place.
    own = scenario.but(problem=scenario.problem.copy())
    steps = target.adapter.run(own, until_step, workdir)
    if not hasattr(steps, "__iter__"):
        raise AdapterError(f"run() must yield a Step for each step, but returned {steps!r}.")
    return [_checked(step, scenario) for step in itertools.islice(steps, until_step + 2)]


def _checked(yielded: Any, scenario: Scenario) -> Step:
    """A copy of the step, since a framework may hand out views of its live variables."""
    if not isinstance(yielded, tuple) or len(yielded) not in (3, 4) or not hasattr(yielded[2], "keys"):
        raise AdapterError(f"run() must yield Step(number, loss, variables by name), not {yielded!r:.200}.")
    step = Step(*yielded)
    if step.loss is None or np.shape(step.loss) != ():
        raise AdapterError(f"The loss of step {step.number} must be one number, not {step.loss!r}.")
    for name, initial in scenario.problem.initial.items():
        if name not in step.variables:
            raise AdapterError(f"Step {step.number} lacks the variable {name}. It has {sorted(step.variables)}.")
        if np.shape(step.variables[name]) != initial.shape:
            raise AdapterError(
                f"{name} has shape {tuple(np.shape(step.variables[name]))} in step {step.number}, not {initial.shape}."
            )
    if step.device != scenario.device:
        raise AssertionError(f"Step {step.number} was to run on the {scenario.device}, and ran on the {step.device}.")
    variables = {name: np.array(step.variables[name], np.float64) for name in scenario.problem.initial}
    return Step(int(step.number), float(step.loss), variables, step.device)
