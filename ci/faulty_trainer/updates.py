"""The NumPy trainer's gradients and updates."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from trainspec.oracle.network import Pass
from trainspec.oracle.optimizers import OptimizerState
from trainspec.oracle.training import frozen_layers, update_from
from trainspec.spec.scenario import Scenario
from trainspec_fixtures.problems import Arrays


class Part(NamedTuple):
    """One replica's share of one micro-batch."""

    replica: int
    size: float
    loss: float
    gradients: Arrays


def is_finite(gradients: Arrays) -> bool:
    return all(np.isfinite(gradient).all() for gradient in gradients.values())


class Replica:
    def __init__(self, scenario: Scenario, dialect: Mapping[str, Any], fault: str) -> None:
        self.scenario, self._dialect, self._fault = scenario, dialect, fault
        self.variables = dict(scenario.problem.initial)
        self.optimizer_state: dict[str, OptimizerState] = {}
        self._leftover: Arrays = {}

    def forward(
        self, batch: Arrays, kept: np.ndarray | None, frozen: Sequence[str], parts: int
    ) -> tuple[float, Arrays]:
        """Moves the statistics, and gives the loss and the gradients."""
        scenario, fault = self.scenario, self._fault
        factors = {
            "regularization_ignored": 0,
            "regularization_in_each_part": parts,
            "regularization_not_scaled": 1 / (scenario.loss_scale or 1),
        }
        activity = scenario.activity_penalty * (len(batch["row"]) if fault == "activity_is_summed" else 1)
        forward_call = Pass(scenario.problem, self.variables, self._dialect, frozen)
        if fault == "mask_ignored":
            batch = {key: column for key, column in batch.items() if key != "norm_mask"}
        with np.errstate(invalid="ignore"):
            loss = forward_call.run(batch, kept, scenario.weight_penalty * factors.get(fault, 1), activity)
        self.variables.update(forward_call.statistics)
        return loss, forward_call.gradients

    def frozen(self) -> list[str]:
        return [] if self._fault == "frozen_statistics_move" else list(frozen_layers(self.scenario, self._dialect))

    def rival_gradients(self, batch: Arrays, role: str) -> Arrays:
        problem, labels = self.scenario.problem, np.ones((len(batch["row"]), 1))
        other, inputs = [layer.name for layer in problem.layers if not layer.name.startswith(role)], batch["inputs"]
        if role == "critic":
            generated = Pass(problem.part("generator"), self.variables, self._dialect, other).logits(inputs)
            problem, inputs = problem.part(role), np.vstack([batch["real"], generated])
            labels = np.vstack([labels, 0 * labels])
        other = [] if self._fault == "generator_moves_the_critics_statistics" else other
        forward_call = Pass(problem, self.variables, self._dialect, other)
        forward_call.run({"inputs": inputs, "labels": labels})
        self.variables.update(forward_call.statistics)
        gradients = {name: gradient + self._leftover.get(name, 0) for name, gradient in forward_call.gradients.items()}
        if self._fault == "critic_keeps_the_generators_gradient":
            self._leftover = {name: each for name, each in gradients.items() if not name.startswith(role)}
        role = "" if self._fault == "generator_trains_the_critic" else role
        return {name: gradient for name, gradient in gradients.items() if name.startswith(role)}

    def combined(self, parts: Sequence[Part], is_short: bool) -> dict[str, Any]:
        scenario, fault, data = self.scenario, self._fault, self.scenario.data
        assert data is not None
        if fault == "parts_clipped_apart":
            parts = [part._replace(gradients=self._clipped(part.gradients)) for part in parts]
        sizes = np.array([1.0 if fault == "means_are_averaged" else part.size for part in parts])
        factors = {
            "accumulation_cycle_is_summed": data.accumulate,
            "short_cycle_divided_as_full": len(parts) / data.accumulate if is_short else 1,
            "partial_batch_divided_as_full": sizes.sum() / data.batch_size,
            "unscaled_twice": 1 / (scenario.loss_scale or 1),
        }
        weights = sizes / sizes.sum() * factors.get(fault, 1)
        if fault == "last_micro_batch_alone":
            weights[: -scenario.replicas] = 0
        with np.errstate(invalid="ignore"):
            return {
                name: sum(w * part.gradients[name] for w, part in zip(weights, parts)) for name in parts[0].gradients
            }

    def _clipped(self, gradients: Arrays) -> Arrays:
        scenario = self.scenario
        if self._fault == "values_clipped_from_above_alone":
            return {name: np.minimum(each, scenario.clip_value or np.inf) for name, each in gradients.items()}
        if self._fault == "norm_of_1_is_no_limit" and scenario.clip_global_norm == 1:
            return gradients
        scale = (scenario.loss_scale or 1) if self._fault == "clipped_while_scaled" else 1
        scaled = {name: gradient * scale for name, gradient in gradients.items()}
        clipped = update_from(scenario, scaled, 0, self._dialect).gradients
        return {name: np.divide(each, scale) for name, each in clipped.items()}

    def update(self, gradients: Arrays, learning_rate: float, finished: int) -> bool:
        """Returns whether it was made."""
        scenario, fault = self.scenario, self._fault
        if fault == "overflow_becomes_zero":
            gradients = {name: np.nan_to_num(each, posinf=0, neginf=0) for name, each in gradients.items()}
        if fault == "overflow_stays_in_the_sum":  # Which is cleared by multiplying it by 0.
            with np.errstate(invalid="ignore"):
                self._leftover = gradients = {n: each + 0 * self._leftover.get(n, 0) for n, each in gradients.items()}
        gradients = {name: each for name, each in gradients.items() if name in scenario.trained}
        largest = max(np.abs(gradient).max() for gradient in gradients.values()) * (scenario.loss_scale or 1)
        if not is_finite(gradients) or (fault == "scale_never_backs_off" and largest > 2.0**128):
            if fault == "skipped_update_decays":
                self.decay(learning_rate)
            return False
        if fault == "decay_is_l2_regularization":
            gradients = {name: each + scenario.weight_decay * self.variables[name] for name, each in gradients.items()}
        before = dict(self.variables)
        decay_rates = {"decay_ignores_the_schedule": scenario.optimizer.rate, "decay_is_l2_regularization": 0}
        self.decay(decay_rates.get(fault, learning_rate))
        for name, gradient in (gradients if scenario.rivals else self._clipped(gradients)).items():
            factor = 1 if fault == "group_learning_rates_ignored" else scenario.group_rates.get(name, 1)
            for _ in range(2 if fault == "tied_variable_updated_twice" and name.startswith("twice") else 1):
                after = self._optimizer_state_of(name, finished).apply(before[name], gradient, learning_rate * factor)
                self.variables[name] = self._stored(name, self.variables[name], after - before[name])
        return True

    def _optimizer_state_of(self, name: str, finished: int) -> OptimizerState:
        settings = self.scenario.optimizer
        if self._fault == "nearest_plain_optimizer":
            nearest = {"nesterov": "momentum", "adadelta": "rmsprop"}.get(settings.name, "adam")
            settings = settings._replace(name=nearest)
        if self._fault == "smallest_epsilon_is_raised":
            settings = settings._replace(epsilon=max(settings.epsilon, 1e-6))
        state = self.optimizer_state.get(name, OptimizerState(settings, self._dialect)).resumed_with(settings)
        if self._fault == "rivals_share_a_count":
            state._updates = finished
        self.optimizer_state[name] = state
        return state

    def _stored(self, name: str, value: np.ndarray, change: np.ndarray) -> np.ndarray:
        if self._fault == "vector_tail_alone_is_updated":
            change = change * (np.arange(change.size) >= change.size // 16 * 16).reshape(change.shape)
        new = value + change
        if self._fault == "mixed_weights_are_rounded":
            new = (new.astype(np.float32).view(np.uint32) >> 16 << 16).view(np.float32).astype(np.float64)
        return np.maximum(new, 0) if name in self.scenario.non_negative and self._fault != "constraint_ignored" else new

    def decay(self, learning_rate: float) -> None:
        scenario = self.scenario
        names = scenario.problem.trainable if self._fault == "frozen_variables_decay" else scenario.trained
        for name in names:
            if name not in scenario.no_decay or self._fault == "exclusions_ignored":
                own = learning_rate * scenario.group_rates.get(name, 1)
                self.variables[name] = self.variables[name] * (1 - own * scenario.weight_decay)
