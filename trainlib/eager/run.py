"""The outline of a run, for a `TrainStep` on a dataset."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
import warnings
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import numpy as np
import tensorflow as tf

from trainlib.core.arguments import Batch
from trainlib.core.messages import CONSOLE, IterationMessage
from trainlib.core.outline import Handler, Run, as_metrics
from trainlib.core.progress import ProgressHandler
from trainlib.core.spelling import overrides
from trainlib.eager.calls import Training, Validation
from trainlib.eager.feed import Feed, from_folder, in_folder
from trainlib.eager.history import History
from trainlib.eager.labels import listed_labels, model_labels
from trainlib.eager.model import keyed
from trainlib.eager.outcomes import END_OF_INPUT, UPDATES
from trainlib.eager.saving import Checkpoint, VariableSaving
from trainlib.eager.step import TrainStep

# A signal and the progress bar wait for one call of several steps.
_SECONDS_A_CALL, _MOST_GROWTH = 0.2, 16
_ENDLESS = 2**62
_STEP_FOLDERS = ("model", "optimizer", "window", "counter", "other")


class Interval(NamedTuple):
    """In "step", "epoch", "batch" or "second". A count of 0 means never."""

    n: int
    unit: str = "step"


class Plan(NamedTuple):
    """When things are due. `limits` has the counts to end at, by unit."""

    limits: Mapping[str, int]
    validating: Interval
    saving: Interval
    log_every: int
    keep_checkpoints: int


class FitRun(Run):
    """Plugs in a call that takes all the steps up to the next one at which something is due.

    Attributes:
        step: The step that is being run.
        history: What `fit` will return, so far.
    """

    def __init__(
        self, step: TrainStep, feed: Feed, logdir: str, plan: Plan, evaluate: Any, handlers: list[Handler]
    ) -> None:
        self._log, by_time = History(step, plan.log_every), plan.saving.unit == "second"
        own_dir = logdir if step.replicas.is_chief else None
        save_every_n, save_secs = (0, plan.saving.n) if by_time else (plan.saving.n, math.inf)
        super().__init__(own_dir, [self._log, *handlers], plan.validating.n, 1, save_every_n, save_secs)
        self._validation_unit, self._save_unit = plan.validating.unit, plan.saving.unit
        self._saved_by_others = bool(logdir)
        self.step, self.history = step, self._log.lists
        self._validation = evaluate if isinstance(evaluate, Validation) else None
        if evaluate:
            self.history["val_step"] = []
        if self._validation:
            self.history.update({f"val_{name}": [] for name in [*evaluate.names, *evaluate.metrics]})
        self._feed, self._logdir, self._evaluate, self._limits = feed, logdir, evaluate, plan.limits
        self._keep, self._intervals = plan.keep_checkpoints, [plan.validating, plan.saving]
        if any(all(overrides(one, base, "after_iteration") for base in (Handler, ProgressHandler)) for one in handlers):
            self._intervals.append(Interval(1))
        self._training = Training(step, feed.source.dataset.element_spec, feed.length == tf.data.UNKNOWN_CARDINALITY)
        others = keyed("other", self._training.others)
        self._variables = {**step.variables, **others}
        self._labels = {**step.labels(), **model_labels({"other": list(others.values())}, others)}
        self._description = {
            "labels": self._labels,
            "listed": listed_labels(step.model.variables),
            "optimizer": step.optimizer_names,
        }
        self._batches, self._stride = 0, 1
        self._states: Mapping[str, Any] | None = None
        self._before: Mapping[str, int] = {}
        self._input_fault, self._was_interrupted = "", False

    def run(self) -> bool:
        """Return False if a signal has ended it, and the signal's handler has returned."""
        with self.step.learning_rates.during_a_run():
            self._train()
        if self._input_fault:  # Only now, when what was trained has been saved.
            raise ValueError(self._input_fault)
        if self._evaluate and self._states is None and not self.history["val_step"] and not self._was_interrupted:
            warnings.warn("The run ended before its first validation. Give a shorter validate_every.", stacklevel=4)
        return not self._was_interrupted

    @property
    def epoch(self) -> int:
        """Those that are finished."""
        return self._feed.epoch

    def saving_in(self, folder: str, keep: int | None) -> VariableSaving:
        # The input's state may hold examples. Only a resume needs it, and other checkpoints get handed on.
        extras = functools.partial(self._extras, with_input=folder == self.model_dir)
        return VariableSaving(folder, keep or self._keep, self._variables, extras)

    def _extras(self, with_input: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        keys = {id(variable): key for key, variable in self._variables.items()}
        tensors = self._feed.tensors() if with_input else {}
        note = {
            "step": self.iteration,
            "batches": self._batches,
            "data": self._feed.place(),
            "rates": self.step.learning_rates.given,
            **self._description,
            "averages": {keys[id(weight)]: keys[id(average)] for weight, average in self.step.averages()},
        }
        if with_input and self._validation:
            note["validation"] = self._validation.source.shape
            tensors.update(in_folder("validation", self._validation.source.rng_state()))
        return note, in_folder("data", tensors)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._feed.opened(may_repeat=self._limits.get("epoch", _ENDLESS) > 1))
            if self._validation:
                stack.enter_context(self._validation.source.opened())
            self._check_input()
            stack.callback(self._close_logs)
            yield

    def _close_logs(self) -> None:
        for log in self._logs.values():
            log.close()

    def _check_input(self) -> None:
        if self._logdir:
            self._feed.check_saveable()
            self._training.compiled.warn_of_global_rng("The step")
            if self._validation:
                self._validation.compiled.warn_of_global_rng("Validation")
        if self.step.replicas.span_workers:
            prints = self.step.replicas.exchange(_fingerprint(self._feed.first_batch()))
            if (prints != prints[0]).any():
                raise ValueError("The workers' datasets differ. Each must read the same batches: seed the shuffle.")

    @contextlib.contextmanager
    def _resumed(self, checkpoint: str | None) -> Iterator[None]:
        replicas = self.step.replicas
        name = replicas.text_of_the_chief(os.path.relpath(checkpoint, self._logdir) if checkpoint else "")
        if name:
            self._restore(Checkpoint(checkpoint or os.path.join(self._logdir, name)))
        replicas.exchange([0])  # The chief may now prune that checkpoint.
        self.step.epoch.assign(self.epoch)
        if "epoch" in self._limits and self._feed.length > 0:
            self.final_iter = self._limits["epoch"] * math.ceil(self._feed.length / self.step.accumulate)
        if "step" in self._limits:
            self.final_iter = min(self._limits["step"], self.final_iter or _ENDLESS)
        yield

    def _restore(self, checkpoint: Checkpoint) -> None:
        note = checkpoint.note()
        remedy = "Train in another logdir, and start from its weights with warm_start."
        optimizer = self.step.optimizer_names
        if note.get("optimizer", optimizer) != optimizer:
            remedy = f"It holds the optimizer state of {note['optimizer']}, and the step has {optimizer}. {remedy}"
        keys = checkpoint.keys_for(self._labels, _STEP_FOLDERS)
        pairs = [(keys[key], variable) for key, variable in self._variables.items()]
        checkpoint.assign(pairs, set(checkpoint.keys_in(*_STEP_FOLDERS)) - set(keys.values()), remedy)
        self.step.model.finalize_state()
        # The saved learning rates are in the order of the checkpoint's optimizers.
        places = {id(variable): int(key.partition("/")[2]) for key, variable in pairs}
        own = [places[id(variable)] for variable in self.step.learning_rates.variables]
        saved = dict(zip(sorted(own), note["rates"]))
        self.step.learning_rates.reapply_changed([saved[place] for place in own])
        tensors = from_folder("data", checkpoint.read(checkpoint.keys_in("data")))
        self._feed.restore(note["data"], tensors)
        if self._validation and note.get("validation") == self._validation.source.shape:
            self._validation.source.set_rng_state(from_folder("validation", tensors))
        self.iteration, self._batches, self._states = note["step"], note["batches"], note["states"]

    def _begin(self, states: Mapping[str, Any] | None) -> None:
        super()._begin(self._states)

    def _counts(self) -> dict[str, int]:
        return {"step": self.iteration, "epoch": self.epoch, "batch": self._batches}

    def _is_over(self, signals: list[int]) -> bool:
        counts = self._counts()
        stops = self._should_stop() or any(counts[unit] >= limit for unit, limit in self._limits.items())
        wishes = self.step.replicas.exchange([self._stride, stops, max(signals, default=0)])
        self._stride = int(wishes[0, 0])
        # A signal to one worker ends them all alike.
        signals += [number for number in set(wishes[:, 2].tolist()) if number and number not in signals]
        self._was_interrupted = bool(signals)
        return bool(wishes[:, 1:].any())

    def _room_in(self, unit: str) -> int:
        count = self._counts()[unit]
        rooms = [n - count % n for n, own in self._intervals if own == unit and n]
        return min([*rooms, self._limits.get(unit, _ENDLESS) - count])

    def _take(self, message: IterationMessage) -> bool:
        if message.is_validation:
            self.step.swap_averages()  # They are the weights that `fit` returns.
            try:
                message.current_iter_output = {CONSOLE: as_metrics(self._evaluate())}
            finally:
                self.step.swap_averages()
            return True
        feed, self._before, started = self._feed, self._counts(), time.perf_counter()
        batches = min(self._room_in("batch"), feed.length - feed.position if feed.length > 0 else _ENDLESS)
        for_updates = self.step.batches_for(min(self._stride, self._room_in("step")))
        fault, records = self._training(feed.iterator, min(batches, for_updates))
        cycles = len(records) / self.step.accumulate
        # A few batches may have been fast only because they were prefetched.
        self._stride = max(int(cycles * min(_SECONDS_A_CALL / (time.perf_counter() - started), _MOST_GROWTH)), 1)
        feed.position, self._batches = feed.position + len(records), self._batches + len(records)
        if fault == END_OF_INPUT and not feed.position:
            self._input_fault = "dataset is empty."
            if feed.epoch:
                self._input_fault = "dataset is empty the second time. A generator must start again at each call."
            return False
        ends_epoch = fault == END_OF_INPUT or feed.position == feed.length
        if ends_epoch:
            fault, record = self.step.flush_quietly()
            records = records if fault else np.vstack([records, record])
        updates = records[records[:, UPDATES] > 0]
        # Before a fault is raised, so that TensorBoard shows what led up to it.
        shown = self._log.add(updates, self.iteration, self.epoch + 1)
        self.step.raise_for(fault)
        if ends_epoch:
            feed.end_epoch()
            self.step.epoch.assign(feed.epoch)
        self.iteration += len(updates)
        message.current_iter, message.current_iter_output = self.iteration, {CONSOLE: shown}
        return True

    def _after_iteration(self, message: IterationMessage) -> bool:
        if message.is_validation or self.iteration > self._before["step"]:
            super()._after_iteration(message)
        if message.is_training and self.epoch > self._before["epoch"]:
            for handler in (handler for handler in self.handlers if hasattr(handler, "after_epoch")):
                handler.after_epoch(message)
            self._stop_if_asked(message)
        return True  # A validation that is due is still held, since a resume would not come back to it.

    def _last_calls(self) -> list[Callable[[], Any]]:
        return [lambda: self.step.replicas.exchange([0])]  # The chief has saved.


def _fingerprint(batch: Batch) -> list[int]:
    columns = map(tf.io.serialize_tensor, tf.nest.flatten(() if batch is None else batch, expand_composites=True))
    return [int(tf.strings.to_hash_bucket_fast(tf.strings.reduce_join(["", *columns]), 2**62))]
