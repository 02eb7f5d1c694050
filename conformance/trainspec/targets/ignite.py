"""PyTorch-Ignite: its supervised trainer and evaluator, with its own handlers, schedulers and distributed helpers."""

from __future__ import annotations

import contextlib
import inspect
import logging
import warnings
from pathlib import Path
from typing import Callable, Dict, Iterator, Mapping

import ignite.distributed as idist
import torch
from ignite.contrib.engines.common import setup_common_training_handlers
from ignite.engine import (
    CallableEventWithFilter,
    Engine,
    Events,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from ignite.handlers import (
    Checkpoint,
    ConcatScheduler,
    CosineAnnealingScheduler,
    DiskSaver,
    EarlyStopping,
    EMAHandler,
    LRScheduler,
    ParamScheduler,
    PiecewiseLinear,
    ReduceLROnPlateauScheduler,
    create_lr_scheduler_with_warmup,
    global_step_from_engine,
)
from ignite.metrics import Loss
from ignite.utils import manual_seed
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader

from trainspec import (
    Curve,
    Data,
    EpochEnded,
    Event,
    Every,
    Logged,
    Recorder,
    Saved,
    Scenario,
    Stopping,
    Unsupported,
    Validated,
    Validation,
    pytorch,
)
from trainspec.spec.defaults import PYTORCH, unless_default, with_default_optimizer
from trainspec.spec.recipes import IGNORED
from trainspec.targets import _pytorch
from trainspec.targets._common import contained

needs = "pytorch-ignite 0.5.1 or later, with PyTorch 2.4 or later"
packages = ["ignite", "torch"]

_Batch = Dict[str, Tensor]
# What `Checkpoint` saves, by name: anything with a state dict.
_Parts = Dict[str, object]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Its helpers set their own loggers' levels at each call, and an engine logs a simulated crash as an error."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def _inputs_and_labels(batch: _Batch, **_: object) -> tuple[_Batch, Tensor]:
    return batch, batch["labels"]


def _loss_of(output: Tensor, labels: Tensor) -> Tensor:
    """The model computes it."""
    return output


def _loss_count(labels: Tensor) -> int:
    """The number of examples or tokens that the loss is a mean over."""
    return len(labels) if labels.is_floating_point() else int((labels != IGNORED).sum())


def _after(every: Every, data: Data) -> CallableEventWithFilter:
    """An engine counts micro-batches, and has no event for an update."""
    if every.unit == "epoch":
        return Events.EPOCH_COMPLETED(every=every.n)
    return Events.ITERATION_COMPLETED(every=every.n * (data.accumulate if every.unit == "update" else 1))


def _own_scheduler(curve: Curve, optimizer: Optimizer, lr: float) -> ParamScheduler:
    end = curve.end * lr
    if curve.kind.startswith("cosine") and curve.length == 1:
        raise Unsupported("cosine of one step")
    if curve.kind == "cosine_restarts":
        growth = unless_default({"cycle_mult": curve.growth}, cycle_mult=1)
        return CosineAnnealingScheduler(optimizer, "lr", lr, end, curve.length, **growth)
    if curve.kind == "cosine":
        # Alone, it would restart at the update that should have the end value.
        falling = CosineAnnealingScheduler(optimizer, "lr", lr, end, curve.length)
        return ConcatScheduler([falling, PiecewiseLinear(optimizer, "lr", [(0, end)])], [curve.length])
    milestones = {0: lr}
    if curve.kind == "linear":
        milestones[curve.length] = end
    elif curve.kind != "constant":
        for count, boundary in enumerate(curve.boundaries):
            if curve.kind == "piecewise" and boundary:
                milestones[boundary - 1] = lr * curve.factor**count
            milestones[boundary] = lr * curve.factor ** (count + 1)
    return PiecewiseLinear(optimizer, "lr", sorted(milestones.items()))


def _with_warmup(scheduler: ParamScheduler | lr_scheduler.LRScheduler, steps: int) -> ParamScheduler:
    # Its duration includes the event at which the full learning rate is reached.
    return create_lr_scheduler_with_warmup(scheduler, 0.0, steps + 1)


class _Saver(DiskSaver):
    def __init__(self, folder: Path, recorder: Recorder) -> None:
        super().__init__(folder, require_empty=False)
        self._recorder = recorder

    def _save_func(self, checkpoint: Mapping[str, object], path: Path, func: Callable[..., object]) -> None:
        """Every replica calls the saver. Only one that writes comes here."""
        super()._save_func(checkpoint, path, func)
        self._recorder.add(Saved())


class Supervised:
    """On the default `Engine`, which promises nothing about the data or the random numbers after a resume."""

    # Its training step neither clips nor has bfloat16 autocast.
    features = _pytorch.FEATURES - {"clip_global_norm", "mixed_bfloat16"} | {
        *("interpolated", "plateau", "curve_by_epoch", "batches_per_epoch", "loss_scale", "average", "seed_by_replica"),
        *("save_by_update", "save_by_batch", "save_events", "resume_scores", "log_every"),
        *("validate_by_epoch", "validate_by_update", "validate_by_batch"),
        *("stopping", "keep_best", "best_files", "request_stop", "second_fit"),
    }
    dialect = {
        **_pytorch.DIALECT,
        "short_window": "carried",
        "schedule_counts_skips": True,
        "min_delta_from": "best_score",
        "average_start": "initial_weights",
        "logged_loss": "last_batch",
    }
    one_process_per_replica = True
    engine_options: dict[str, bool] = {}

    def scheduler(self, scenario: Scenario, optimizer: Optimizer) -> ParamScheduler | lr_scheduler.LRScheduler:
        """Ignite's own where it has one, and otherwise PyTorch's."""
        curve = scenario.curve
        if curve and curve.kind == "interpolated" and scenario.group_rates:
            raise Unsupported("interpolated curve with a learning rate for each group")
        if curve is None or curve.kind == "polynomial" or scenario.group_rates:
            return pytorch.scheduler_for(scenario, optimizer)
        scheduler = _own_scheduler(curve, optimizer, scenario.optimizer.rate)
        return _with_warmup(scheduler, curve.warmup) if curve.warmup else scheduler

    def early_stopping(self, stopping: Stopping, validation: Validation, trainer: Engine, evaluator: Engine) -> object:
        # By position, since the argument for `min_delta` has changed its name.
        min_delta = [stopping.min_delta] if stopping.min_delta else []
        handler = EarlyStopping(stopping.patience, _higher_is_better(validation), trainer, *min_delta)
        evaluator.add_event_handler(Events.COMPLETED, handler)
        return handler

    def load(self, parts: _Parts, path: Path) -> None:
        Checkpoint.load_objects(parts, path)

    @contained()
    @_quiet()
    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        warnings.filterwarnings("ignore", module="ignite")
        scenario = _pytorch.seeded(scenario.in_epochs(until_step), manual_seed)
        data = scenario.data or Data()
        model = pytorch.Model(scenario)
        recorder, optimizer = model.recorder, pytorch.optimizer_for(model)
        # On one process, `auto_model` would take a GPU that the scenario does not ask for.
        parts: _Parts = {"model": idist.auto_model(model) if scenario.replicas > 1 else model, "optimizer": optimizer}
        loading = unless_default({"drop_last": data.drop_last}, drop_last=False)
        dataset = pytorch.Rows(scenario.problem.table, data.augment)
        loader = idist.auto_dataloader(dataset, batch_size=data.batch_size, shuffle=data.shuffle, **loading)
        trainer = self._trainer(scenario, parts, loader)

        # Handlers run in the order in which they are added, so the checkpoint comes last.
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: recorder.add(EpochEnded()))
        if scenario.log_every:
            log = idist.one_rank_only()(lambda: recorder.add(_logged(trainer, data)))
            trainer.add_event_handler(_after(Every(scenario.log_every, "update"), data), log)
        if scenario.schedule or (scenario.curve and scenario.curve.kind != "plateau"):
            parts["scheduler"] = self._schedule(scenario, trainer, optimizer)
        average = EMAHandler(model, 1 - scenario.average) if scenario.average else None
        if average:
            average.attach(trainer, **({"event": _after(Every(1, "update"), data)} if data.accumulate > 1 else {}))
            parts["average"] = average.ema_model
        if scenario.validation:
            parts.update(self._validate(model, trainer, optimizer, workdir))
        if scenario.request_stop:
            due = Events.ITERATION_COMPLETED(once=scenario.request_stop * data.accumulate)
            trainer.add_event_handler(due, lambda: trainer.terminate())
        if scenario.saving:
            # It holds its own list of files, so a resumed run too leaves only its newest.
            checkpoint = Checkpoint(parts, _Saver(workdir, recorder), include_self=True)
            trainer.add_event_handler(_after(scenario.saving, data), checkpoint)
            for path in workdir.glob("checkpoint_*.pt"):
                self.load({**parts, "checkpointer": checkpoint}, path)
                recorder.finished = trainer.state.iteration // data.accumulate

        limit = _limit(trainer, data, until_step)
        for _ in range(2 if scenario.second_fit else 1):
            trainer.run(loader, epoch_length=data.batches_per_epoch, **limit)
            _report_the_end(model, parts.get("best"), average)
        return recorder.events

    def _trainer(self, scenario: Scenario, parts: _Parts, loader: DataLoader) -> Engine:
        """Adds it to `parts`, with any loss scaler."""
        accumulation = {"gradient_accumulation_steps": (scenario.data or Data()).accumulate}
        options: dict[str, object] = {
            **self.engine_options,
            **unless_default(accumulation, gradient_accumulation_steps=1),
        }
        if scenario.loss_scale:
            parts["scaler"] = torch.amp.GradScaler("cuda" if scenario.device == "gpu" else "cpu", scenario.loss_scale)
            options.update(amp_mode="amp", scaler=parts["scaler"])
        parts["trainer"] = trainer = create_supervised_trainer(
            parts["model"], parts["optimizer"], _loss_of, prepare_batch=_inputs_and_labels, **options
        )
        # This tells a distributed sampler the epoch. It also stops at a loss of NaN, which a scaler should skip.
        sampler = loader.sampler if scenario.replicas > 1 else None
        setup_common_training_handlers(trainer, sampler, with_pbars=False, stop_on_nan=not scenario.loss_scale)
        return trainer

    def _schedule(self, scenario: Scenario, trainer: Engine, optimizer: Optimizer) -> object:
        """Ignite's schedulers set the learning rate before it is used, and PyTorch's step after."""
        data, scheduler = scenario.data or Data(), self.scheduler(scenario, optimizer)
        unit = scenario.curve.unit if scenario.curve else "update"
        if not isinstance(scheduler, ParamScheduler):
            trainer.add_event_handler(_after(Every(1, unit), data), lambda: scheduler.step())
        elif unit == "epoch":
            trainer.add_event_handler(Events.EPOCH_STARTED, scheduler)
        else:
            starts_a_cycle = Events.ITERATION_STARTED(lambda _, iteration: (iteration - 1) % data.accumulate == 0)
            trainer.add_event_handler(starts_a_cycle, scheduler)
        return scheduler

    def _validate(self, model: pytorch.Model, trainer: Engine, optimizer: Optimizer, workdir: Path) -> _Parts:
        """Attaches an evaluator, and returns the handlers that follow its metric."""
        scenario, recorder = model.scenario, model.recorder
        validation, curve = scenario.validation or Validation(), scenario.curve
        metrics = {"held_out": Loss(_loss_of, batch_size=_loss_count)}
        evaluator = create_supervised_evaluator(model, metrics, prepare_batch=_inputs_and_labels)
        # With a generator of its own, or it would take its seed from training's. Replicas shuffle by default.
        options = {"batch_size": validation.batch_size, "shuffle": False, "generator": torch.Generator()}
        loader = idist.auto_dataloader(pytorch.Rows(scenario.problem.held_out), **options)
        trainer.add_event_handler(_after(validation.every, scenario.data or Data()), lambda: evaluator.run(loader))

        def report() -> None:
            recorder.add(Validated(evaluator.state.metrics["held_out"]))
            evaluator.state.metrics[validation.metric] = recorder.score()

        evaluator.add_event_handler(Events.COMPLETED, report)
        handlers: _Parts = {}
        if curve and curve.kind == "plateau":
            # Its patience is the number of bad metrics that it lets pass.
            settings = {"mode": validation.mode, "factor": curve.factor, "patience": curve.patience - 1, "threshold": 0}
            settings = unless_default(settings, mode="min")
            handlers["scheduler"] = ReduceLROnPlateauScheduler(optimizer, validation.metric, **settings)
        if scenario.keep_best:
            handlers["best"] = Checkpoint(
                {"model": model},
                DiskSaver(workdir / "best", require_empty=False),
                score_function=_higher_is_better(validation),
                global_step_transform=global_step_from_engine(trainer),
            )
        for handler in handlers.values():
            evaluator.add_event_handler(Events.COMPLETED, handler)
        if scenario.stopping:
            handlers["stopping"] = self.early_stopping(scenario.stopping, validation, trainer, evaluator)
        return handlers


def _limit(trainer: Engine, data: Data, until_step: int | None) -> dict[str, int | None]:
    """The argument of `run` that ends it."""
    if until_step is None:
        return {"max_epochs": data.epochs}
    iterations = until_step * data.accumulate
    if "max_iters" in inspect.signature(trainer.run).parameters:
        return {"max_iters": iterations}
    # Before Ignite 0.5.5, a handler ends the run. No epoch is shorter than one iteration.
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=iterations), lambda: trainer.terminate())
    return {"max_epochs": iterations}


def _higher_is_better(validation: Validation) -> Callable[[Engine], float]:
    return Checkpoint.get_default_score_fn(validation.metric, -1 if validation.mode == "min" else 1)


def _logged(trainer: Engine, data: Data) -> Logged:
    """Its loggers write the training step's output, each to a package of its own."""
    return Logged(trainer.state.iteration // data.accumulate, trainer.state.output)


def _report_the_end(model: pytorch.Model, best: Checkpoint | None, average: EMAHandler | None) -> None:
    averages = model.variables(average.ema_model.state_dict()) if average else None
    if best is None:
        model.ended(averages=averages)
        return
    idist.barrier()  # The first replica may still be writing it.
    loaded = pytorch.Model(model.scenario)
    Checkpoint.load_objects({"model": loaded}, best.last_checkpoint)
    model.ended(loaded.variables(), averages, model.recorder.read_files(best.last_checkpoint))


class Deterministic(Supervised):
    """On `DeterministicEngine`, which promises the uninterrupted run's data after a resume."""

    features = Supervised.features | {"resume_position", "resume_shuffle", "resume_draws"}
    engine_options = {"deterministic": True}
    requirements = [
        *("DATA-*", "RESUME-00[6-9]", "RESUME-0[12]*", "VALID-00[145]"),
        *("REPLICA-00[79]", "REPLICA-013", "REPLICA-02[02]"),
    ]

    def load(self, parts: _Parts, path: Path) -> None:
        # Given the path, it refuses this engine's state. The file is the run's own.
        Checkpoint.load_objects(parts, torch.load(path, weights_only=False))


class DeterministicByPath(Supervised):
    engine_options = Deterministic.engine_options
    requirements = ["RESUME-008"]


class WrappedSchedulers(Supervised):
    """PyTorch's schedulers inside `LRScheduler`."""

    features = Supervised.features - {"interpolated", "plateau"}
    requirements = ["SCHEDULE-*", "STEP-017", "RESUME-013"]

    def scheduler(self, scenario: Scenario, optimizer: Optimizer) -> ParamScheduler:
        curve = scenario.curve
        scheduler = pytorch.scheduler_for(scenario.but(curve=curve and curve._replace(warmup=0)), optimizer)
        return _with_warmup(scheduler, curve.warmup) if curve and curve.warmup else LRScheduler(scheduler)


class AttachedStopping(Supervised):
    """`EarlyStopping` with a mode, and attached by its own method."""

    dialect = {**Supervised.dialect, "min_delta_from": "last_improvement"}
    requirements = ["STOP-00[345689]", "RESUME-019"]

    def early_stopping(self, stopping: Stopping, validation: Validation, trainer: Engine, evaluator: Engine) -> object:
        if not hasattr(EarlyStopping, "attach"):
            raise Unsupported("EarlyStopping.attach before Ignite 0.5.4")
        metric = Checkpoint.get_default_score_fn(validation.metric)
        handler = EarlyStopping(stopping.patience, metric, trainer, stopping.min_delta, True, mode=validation.mode)
        # By default each run of the evaluator would reset it.
        handler.attach(evaluator, reset_engine=trainer)
        return handler


class Defaults(Supervised):
    """Its optimizers with no setting given. They are then not the scenario's, so it is held against itself."""

    own_model = True
    requirements = ["RESUME-00[468]", "DATA-015", "REPLICA-002"]

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        return super().run(with_default_optimizer(scenario, PYTORCH), until_step, workdir)


class IgniteTrainer(Supervised):
    variants = {
        "deterministic": Deterministic(),
        "deterministic_by_path": DeterministicByPath(),
        "lr_scheduler": WrappedSchedulers(),
        "attach": AttachedStopping(),
        "defaults": Defaults(),
    }
