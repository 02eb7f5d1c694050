"""The NumPy trainer's loop. With no fault it is right, and each fault changes it in one place."""

from __future__ import annotations

import dataclasses
import pickle
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from faulty_trainer.patience import Patience
from faulty_trainer.updates import Part, Replica, is_finite
from trainspec.oracle.network import Pass
from trainspec.oracle.optimizers import OptimizerState
from trainspec.oracle.rates import factor_at, rate_at
from trainspec.spec.events import Batch, Ended, EpochEnded, Event, Logged, OnReplica, Saved, Step, Validated
from trainspec.spec.recorder import Recorder
from trainspec.spec.scenario import Optimizer, Scenario
from trainspec.spec.settings import BATCH, EPOCH, UPDATE, Curve, Data, Every, Validation
from trainspec_fixtures.problems import Arrays, Dropout, Problem


@dataclasses.dataclass
class _State:
    """What a checkpoint holds beside the weights and the optimizer state."""

    dropout_rng: np.random.RandomState
    augmentation_rng: np.random.RandomState
    patience: dict[str, Patience]
    epoch: int = 0
    position: int = 0
    micro_batches: int = 0
    updates: int = 0
    scheduled: int = 0
    scheduled_epochs: int = 0
    reductions: int = 0
    validations: int = 0
    cycle: list[list[Part]] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    average: Arrays | None = None
    best: Arrays | None = None
    best_file: bytes = b""


_FORGOTTEN = {
    "epoch_not_saved": "epoch",
    "position_not_saved": "position",
    "rng_state_not_saved": "dropout_rng",
    "schedule_not_saved": "scheduled",
    "metrics_not_saved": "patience",
    "accumulated_gradients_not_saved": "cycle",
    "average_not_saved": "average",
    "augmentation_not_saved": "augmentation_rng",
    "validation_shuffle_not_saved": "validations",
}


def _declared_variables(problem: Problem) -> list[str]:
    return [name for layer in problem.declared for name in problem.initial if name.startswith(f"{layer.name}/")]


def _take_as_state_of(optimizer: Optimizer, optimizer_state: Mapping[str, OptimizerState]) -> None:
    """Read the saved sums of squares as whatever this optimizer keeps."""
    for state in optimizer_state.values():
        if state._settings.name != optimizer.name:
            state._settings, state._first = optimizer, state._second


class Loop:
    def __init__(
        self, scenario: Scenario, until_step: int | None, workdir: Path, dialect: Mapping[str, Any], fault: str
    ) -> None:
        self._scenario, self._until_step, self._fault, self._dialect = scenario, until_step, fault, dialect
        self._data, self._path, self._recorder = scenario.data or Data(), workdir / "state", Recorder(scenario)
        self._seed = 0 if fault == "seed_ignored" else self._data.seed
        if fault == "seed_0_is_no_seed":
            self._seed = self._seed or np.random.RandomState().randint(2**31)
        starts = [scenario] * scenario.replicas
        if fault == "initial_weights_not_broadcast":
            starts = [scenario.for_replica(index) for index in range(scenario.replicas)]
        self._replicas = [Replica(start, dialect, fault) for start in starts]
        self._state = _State(np.random.RandomState(self._seed), np.random.RandomState(self._seed), self._new_patience())
        self._skipped_loss = 0.0
        self._first_replicas_mask: np.ndarray | None = None
        self._held_out_losses: list[float] = []
        self._is_stopped, self._resumed_at, self._resumed_position = False, 0, 0
        if self._path.exists():
            self._load()

    def _new_patience(self) -> dict[str, Patience]:
        min_delta = self._scenario.stopping.min_delta if self._scenario.stopping else 0
        fault = self._fault
        return {"stopping": Patience(fault, min_delta), "best": Patience(fault), "plateau": Patience(fault)}

    def run(self) -> list[Event]:
        state, fault, last_epoch = self._state, self._fault, self._data.epochs
        if last_epoch and fault == "one_epoch_too_many":
            last_epoch += 1
        for _ in range(2 if self._scenario.second_fit else 1):
            while state.epoch != last_epoch and not (self._is_stopped or self._is_at_the_limit()):
                self._train_epoch()
            self._end()
            state.epoch = state.position = 0
            if fault != "request_outlives_its_fit":
                self._is_stopped = False
            if fault != "best_outlives_its_fit":
                state.patience = self._new_patience()
            if fault == "second_fit_starts_afresh":
                self._replicas[0].variables = dict(self._scenario.problem.initial)
        return self._recorder.events

    def _is_at_the_limit(self) -> bool:
        counts = {"limit_counts_micro_batches": self._state.micro_batches}
        counts["limit_counts_from_the_resume"] = self._state.updates - self._resumed_at
        return self._until_step is not None and counts.get(self._fault, self._state.updates) >= self._until_step

    def _emit(self, event: Event) -> None:
        self._recorder.events += [OnReplica(index, event) for index in range(len(self._replicas))]

    def _batches(self) -> list[np.ndarray]:
        data, fault, examples = self._data, self._fault, self._scenario.problem.table["row"]
        epoch = {
            "one_shuffle_for_all_epochs": 0,
            "shuffle_reseeded": self._state.epoch + self._resumed_at,
            "validation_moves_the_shuffle": self._state.epoch + len(self._held_out_losses),
        }.get(fault, self._state.epoch)
        rng = np.random.RandomState([self._seed, epoch])
        if (data.shuffle and fault != "only_batches_are_shuffled") or fault == "always_shuffles":
            examples = rng.permutation(examples)
        lost_at_the_resume = fault == "shared_shuffle_seed_not_saved" and self._resumed_at
        if fault == "each_replica_shuffles_by_its_own_seed" or lost_at_the_resume:
            self._deal_from_own_shuffles(examples, epoch)
        batches = np.split(examples, range(data.batch_size, len(examples), data.batch_size))
        if fault == "only_batches_are_shuffled":
            rng.shuffle(batches)
        if fault == "short_cycle_never_loaded":
            batches = batches[: len(batches) // data.accumulate * data.accumulate]
        is_partial = len(batches[-1]) < data.batch_size or fault == "full_batch_dropped"
        if is_partial and (data.drop_last or fault == "partial_batch_dropped"):
            batches.pop()
        if data.batches_per_epoch and fault == "short_epoch_one_too_long":
            return batches[: data.batches_per_epoch + 1]
        return batches[: data.batches_per_epoch]

    def _deal_from_own_shuffles(self, examples: np.ndarray, epoch: int) -> None:
        count, table = len(self._replicas), self._scenario.problem.table["row"]
        for index in range(1, count):
            seed = (self._scenario.for_replica(index).data or Data()).seed
            examples[index::count] = np.random.RandomState([seed, epoch]).permutation(table)[index::count]

    def _train_epoch(self) -> None:
        state, fault, batches = self._state, self._fault, self._batches()
        if fault == "dropout_reseeded_each_epoch":
            state.dropout_rng.seed(self._seed)
        if fault == "augmentation_starts_again_each_epoch":
            state.augmentation_rng.seed(self._seed)
        while state.position < len(batches):
            if self._is_stopped and fault != "request_waits_for_the_epochs_end":
                return
            if self._is_at_the_limit() and fault != "limit_waits_for_the_epochs_end":
                return
            self._train_batch(batches[state.position], is_last=state.position + 1 == len(batches))
        state.epoch, state.position, state.cycle, self._resumed_position = state.epoch + 1, 0, [], 0
        if not (fault == "short_epoch_not_counted" and self._data.batches_per_epoch):
            state.scheduled_epochs += 1
        if fault == "schedule_starts_again_each_epoch":
            state.scheduled = 0
        if fault == "epoch_ends_on_the_average":
            self._replicas[0].variables.update(state.average or {})
        self._emit(EpochEnded())
        self._do_what_is_due({EPOCH: state.epoch})

    def _train_batch(self, examples: np.ndarray, is_last: bool) -> None:
        state, fault, count = self._state, self._fault, len(self._replicas)
        shares = [examples[index::count] for index in range(count)]
        if fault == "replicas_get_the_same_examples":
            shares = [shares[0]] * count
        self._recorder.events += [OnReplica(index, Batch([])) for index, share in enumerate(shares) if not len(share)]
        state.cycle.append([self._part(index, share) for index, share in enumerate(shares) if len(share)])
        state.position, state.micro_batches = state.position + 1, state.micro_batches + 1
        is_full = len(state.cycle) == self._data.accumulate or fault == "steps_at_each_micro_batch"
        counts = {BATCH: state.micro_batches}
        if is_full or (is_last and fault != "short_cycle_dropped"):
            self._update(is_short=not is_full)
            counts[UPDATE] = state.micro_batches if fault == "intervals_count_micro_batches" else state.updates
        elif fault == "decay_at_each_micro_batch":
            self._replicas[0].decay(self._learning_rate(0))
        elif fault == "average_at_each_micro_batch":
            self._average()
        elif fault == "schedule_counts_micro_batches":
            state.scheduled += 1
        self._do_what_is_due(counts)

    def _part(self, index: int, examples: np.ndarray) -> Part:
        scenario, state, fault, replica = self._scenario, self._state, self._fault, self._replicas[index]
        batch, has_validated = scenario.problem.rows(list(examples)), bool(self._held_out_losses)
        if fault == "labels_not_shuffled":
            batch["labels"] = scenario.problem.rows(sorted(examples))["labels"]
        training = not (fault == "trains_in_inference_mode" or (fault == "stays_in_inference_mode" and has_validated))
        kept = self._dropout_mask(len(examples), keep_probability=0.5 if training else 1)
        resumed_as_the_chief = fault == "replicas_resume_as_the_chief" and self._resumed_at
        if index and (fault == "replicas_share_a_mask" or resumed_as_the_chief):
            kept = self._first_replicas_mask
        noise = list(state.augmentation_rng.uniform(size=len(examples))) if self._data.augment else None
        if index:
            self._recorder.add(OnReplica(index, Batch(list(examples), training, kept, noise)))
        else:
            self._first_replicas_mask = kept
            self._recorder.batch(list(examples), training, kept, noise)
        if scenario.rivals:
            return Part(index, 1, 0, replica.rival_gradients(batch, scenario.rivals.role_after(state.updates)))
        frozen = [] if fault == "validation_thaws" and has_validated else replica.frozen()
        before = dict(replica.variables)
        loss, gradients = replica.forward(batch, kept, frozen, self._data.accumulate * scenario.replicas)
        if fault == "statistics_once_a_cycle" and state.cycle:
            replica.variables = before
        size = len(examples)
        if "mask" in batch and fault != "examples_count_in_place_of_tokens":
            size = np.sum(batch["mask"])
        return Part(index, float(size), loss, gradients)

    def _dropout_mask(self, examples: int, keep_probability: float = 0.5) -> np.ndarray | None:
        problem = self._scenario.problem
        if not any(isinstance(layer, Dropout) for layer in problem.layers):
            return None
        return self._state.dropout_rng.uniform(size=(examples, len(problem.initial["hidden/bias"]))) < keep_probability

    def _learning_rate(self, replica: int) -> float:
        learning_rate = self._scheduled_learning_rate(replica)
        return max(learning_rate, 1e-5) if self._fault == "learning_rate_has_a_floor" else learning_rate

    def _scheduled_learning_rate(self, replica: int) -> float:
        scenario, state, fault = self._scenario, self._state, self._fault
        curve = scenario.curve or Curve("constant")
        learning_rate = rate_at(scenario.optimizer.rate, scenario.schedule, state.scheduled)
        if curve.kind == "plateau":
            if replica and fault == "only_the_chief_reduces_on_plateau":
                return learning_rate
            return learning_rate * curve.factor**state.reductions
        by_epoch = curve.unit == EPOCH and fault != "epoch_schedule_counts_updates"
        at = state.scheduled_epochs if by_epoch else state.scheduled
        if fault == "decay_counts_the_warm_up" and at >= curve.warmup:
            curve = curve._replace(warmup=0)
        if fault == "schedule_sized_by_rounding_down" and scenario.epoch_length % self._data.accumulate:
            curve = curve._replace(length=curve.length - (self._data.epochs or 0))
        if fault == "cosine_climbs_again" and at > curve.length:
            at = abs(2 * curve.length - at)
        if fault == "boundary_at_0_ignored":
            curve = curve._replace(boundaries=tuple(filter(None, curve.boundaries)))
        if fault == "schedule_one_ahead":
            at += 1
        return learning_rate * factor_at(curve, at)

    def _update(self, is_short: bool) -> None:
        state, fault = self._state, self._fault
        parts, state.cycle = [part for shares in state.cycle for part in shares], []
        loss = float(np.average([part.loss for part in parts], weights=[part.size for part in parts]))
        learning_rate = self._learning_rate(0)
        if fault == "average_from_before_the_update":
            self._average()
        is_made = False
        for index, replica in enumerate(self._replicas):
            gradients = replica.combined(self._parts_combined_by(index, parts) or parts, is_short)
            is_made |= replica.update(gradients, self._learning_rate(index), state.updates)
        if not is_made:
            if fault == "skipped_update_steps_the_schedule":
                state.scheduled += 1
            if fault == "skipped_loss_stays_in_the_logs_sum":
                self._skipped_loss += loss
            return
        self._recorder.finished = state.updates = state.updates + 1
        state.scheduled += len(self._replicas) if fault == "schedule_counts_replicas" else 1
        for index, replica in enumerate(self._replicas):
            self._recorder.add(OnReplica(index, Step(state.updates, loss, dict(replica.variables))))
        if fault != "average_from_before_the_update":
            self._average()
        self._log(loss + self._skipped_loss, learning_rate)
        self._skipped_loss = 0.0
        if state.updates == self._scenario.request_stop:
            self._is_stopped = True

    def _parts_combined_by(self, replica: int, parts: list[Part]) -> list[Part]:
        fault, count = self._fault, len(self._replicas)
        overflowed = not all(is_finite(part.gradients) for part in parts)
        if fault == "gradients_not_combined" or (fault == "only_the_replica_that_overflows_skips" and overflowed):
            return [part for part in parts if part.replica == replica]
        if fault == "short_cycle_not_combined" and len(parts) < count * self._data.accumulate:
            return [part for part in parts if part.replica == replica]
        if fault == "last_micro_batch_alone_is_combined":
            return [part for part in parts[:-count] if part.replica == replica] + parts[-count:]
        return parts

    def _average(self) -> None:
        now, decay = self._replicas[0].variables, self._scenario.average
        if decay:
            old = self._state.average or now
            self._state.average = {name: decay * old[name] + (1 - decay) * now[name] for name in self._scenario.trained}

    def _log(self, loss: float, learning_rate: float) -> None:
        scenario, state, fault = self._scenario, self._state, self._fault
        state.losses.append(loss)
        count = state.micro_batches if fault == "intervals_count_micro_batches" else state.updates
        if not scenario.log_every or count % scenario.log_every:
            return
        span = {"log_is_a_running_mean": 0, "log_covers_its_last_update": 1}.get(fault, scenario.log_every)
        factors = {"log_is_divided_by_the_cycle": 1 / self._data.accumulate, "log_is_scaled": scenario.loss_scale or 1}
        loss = float(np.mean(state.losses[-span:])) * factors.get(fault, 1)
        if fault == "log_counts_from_the_resume":
            count -= self._resumed_at
        if fault == "logs_the_next_learning_rate":
            learning_rate = self._learning_rate(0)
        self._write(Logged(count, loss, learning_rate))
        if fault == "logging_advances_the_rng":
            self._dropout_mask(1)

    def _write(self, event: Event) -> None:
        if self._fault == "every_replica_writes":
            self._emit(event)
        else:
            self._recorder.add(event)

    def _do_what_is_due(self, counts: Mapping[str, int]) -> None:
        def is_due(every: Every | None) -> bool:
            return every is not None and every.unit in counts and counts[every.unit] % every.n == 0

        validation = self._scenario.validation
        if validation and is_due(validation.every):
            self._validate(validation)
            self._follow_metric(-1 if self._is_higher_better(validation) else 1)
        if is_due(self._scenario.saving):
            self._save()

    def _is_higher_better(self, validation: Validation) -> bool:
        if validation.mode is not None:
            return validation.mode == "max" and self._fault != "lower_is_always_better"
        if self._fault in ("default_mode_is_min", "default_mode_is_max"):
            return self._fault == "default_mode_is_max"
        return not validation.metric.endswith("loss")

    def _averaged(self) -> Arrays:
        """The chief's variables, with the moving average in place of those that have one."""
        return {**self._replicas[0].variables, **(self._state.average or {})}

    def _validate(self, validation: Validation) -> None:
        problem, fault, chief = self._scenario.problem, self._fault, self._replicas[0]
        size = self._data.batch_size if fault == "validates_at_the_training_size" else validation.batch_size
        places = np.arange(len(problem.held_out["row"]))
        if fault == "chief_validates_its_share":
            places = places[:: len(self._replicas)]
        if validation.shuffle:
            np.random.RandomState([self._seed, self._state.validations]).shuffle(places)
        self._state.validations += 1
        batches = np.split(places, range(size, len(places), size))
        if fault == "last_held_out_batch_dropped":
            batches.pop()
        training, losses = fault == "validates_in_training_mode", []
        for own in batches:
            batch = {key: column[own] for key, column in problem.held_out.items()}
            kept = self._dropout_mask(len(own)) if training or fault == "validation_advances_the_rng" else None
            variables = chief.variables if fault == "average_is_not_validated" else self._averaged()
            frozen = [] if training else [layer.name for layer in problem.layers]
            forward_call = Pass(problem, variables, self._dialect, frozen)
            losses.append(forward_call.run(batch, kept))
            chief.variables.update(forward_call.statistics)
            self._recorder.batch(list(batch["row"]), training)
        weights = None if fault == "batch_means_are_averaged" else list(map(len, batches))
        self._held_out_losses.append(float(np.average(losses, weights=weights)))
        reported = self._held_out_losses if fault == "held_out_loss_is_never_reset" else self._held_out_losses[-1:]
        self._emit(Validated(float(np.mean(reported))))
        if fault == "validation_steps_the_schedule":
            self._state.scheduled += 1
        if fault == "validation_clears_gradients":
            for parts in self._state.cycle:
                for part in parts:
                    part.gradients.update({name: np.zeros_like(each) for name, each in part.gradients.items()})

    def _follow_metric(self, sign: int) -> None:
        scenario, state = self._scenario, self._state
        improved = {use: each.improves(sign * self._recorder.score()) for use, each in state.patience.items()}
        if improved["best"]:
            state.best = dict(self._replicas[0].variables)
            if self._fault != "best_is_not_averaged":
                state.best = self._averaged()
            stored = list(state.best.values())
            if self._fault == "best_holds_the_shuffle_buffer":
                stored += [scenario.problem.table["inputs"][examples] for examples in self._batches()[state.position :]]
            state.best_file = b"".join(array.tobytes() for array in stored)
        if scenario.curve and state.patience["plateau"].has_run_out(scenario.curve.patience):
            state.reductions += 1
            if self._fault != "plateau_reduces_again_at_once":
                state.patience["plateau"].waited = 0
        if scenario.stopping and state.patience["stopping"].has_run_out(scenario.stopping.patience):
            self._is_stopped = True
            if self._fault == "only_the_chief_stops" and len(self._replicas) > 1:
                self._recorder.add(OnReplica(1, Step(state.updates + 1, 0.0, self._replicas[1].variables)))

    def _end(self) -> None:
        fault, best, variables = self._fault, self._state.best or {}, dict(self._replicas[0].variables)
        restores = self._scenario.restore_best and (self._is_stopped or fault != "restores_only_after_a_stop")
        if restores or fault == "always_restores":
            variables.update(
                {k: v for k, v in best.items() if "moving_" not in k or fault != "statistics_not_restored"}
            )
        ended = Ended(variables, averages=self._state.average)
        if self._scenario.keep_best:
            ended.best, ended.best_files = best, {"best": self._state.best_file}
        self._emit(ended)

    def _save(self) -> None:
        if self._fault == "checkpoints_sort_as_text" and self._state.updates > 9:
            return  # The ninth will be taken for the newest.
        if self._fault == "saving_advances_the_rng":
            self._dropout_mask(1)
        state = self._state
        if self._fault == "position_counts_from_the_resume":
            state = dataclasses.replace(state, position=state.position - self._resumed_position)
        replicas = [(each.variables, each.optimizer_state) for each in self._replicas]
        if self._fault == "saves_with_the_average_swapped_in" and self._held_out_losses:
            replicas[0] = self._averaged(), self._replicas[0].optimizer_state
        self._path.write_bytes(pickle.dumps((state, replicas, _declared_variables(self._scenario.problem))))
        self._write(Saved())

    def _load(self) -> None:
        saved, replicas, saved_names = pickle.loads(self._path.read_bytes())
        forgotten = _FORGOTTEN.get(self._fault)
        if forgotten:
            setattr(saved, forgotten, getattr(self._state, forgotten))
        self._state = saved
        if self._fault == "resumed_epoch_counted_twice":
            self._state.scheduled_epochs += 1
        by_position = dict(zip(saved_names, _declared_variables(self._scenario.problem)))
        for replica, (variables, optimizer_state) in zip(self._replicas, replicas):
            if self._fault == "weights_load_by_position":
                variables = {by_position[name]: value for name, value in variables.items()}
            if self._fault == "optimizer_state_loads_by_position":
                optimizer_state = {by_position[name]: value for name, value in optimizer_state.items()}
            if self._fault == "any_optimizers_state_is_loaded":
                _take_as_state_of(self._scenario.optimizer, optimizer_state)
            if self._fault == "exclusions_not_saved":
                replica.scenario = replica.scenario.but(no_decay=())
            replica.variables = variables
            if self._fault != "optimizer_state_not_saved":
                replica.optimizer_state = optimizer_state
        self._recorder.finished = self._resumed_at = self._state.updates
        self._resumed_position = self._state.position
        stopping = self._scenario.stopping
        if stopping and self._fault != "resume_forgets_the_stop":
            self._is_stopped = self._state.patience["stopping"].has_run_out(stopping.patience)
        if self._fault == "mid_epoch_resume_trains_nothing":
            self._is_stopped = True
