"""Lightning's Trainer, under either of its package names."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import warnings
from pathlib import Path
from typing import Any, Callable, Dict, Union

import torch
from torch.utils.data import DataLoader

from trainspec import (
    Data,
    EpochEnded,
    Event,
    Every,
    Logged,
    Saved,
    Scenario,
    Unsupported,
    Validated,
    Validation,
    pytorch,
)
from trainspec.spec.defaults import PYTORCH, unless_default, with_default_optimizer
from trainspec.targets import _pytorch
from trainspec.targets._common import contained, miscount

needs = "lightning or pytorch-lightning 2.5.1 or later, with PyTorch 2.4 or later"
packages = ["lightning", "pytorch_lightning", "torch"]

pl: Any = importlib.import_module("lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning")
_Batch = Dict[str, torch.Tensor]


class Automatic(pl.LightningModule):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        self.scenario, self.model = scenario, pytorch.Model(scenario)
        self.recorder, self._stop_after = self.model.recorder, scenario.request_stop
        self._metric = (scenario.validation or Validation()).metric

    def configure_optimizers(self) -> object:
        optimizer, scenario = pytorch.optimizer_for(self.model), self.scenario
        curve = scenario.curve
        if not (curve or scenario.schedule or scenario.log_every):
            return optimizer
        config: dict[str, object] = {"name": "learning_rate"}
        if curve and curve.kind == "plateau":
            count, unit = (scenario.validation or Validation()).every
            if unit != "epoch":
                raise Unsupported("plateau that is checked inside an epoch")
            config.update(unless_default({"monitor": self._metric, "frequency": count}, frequency=1))
        elif not curve or curve.unit == "update":
            config["interval"] = "step"
            if curve:
                until_step = self.trainer.max_steps if self.trainer.max_steps > 0 else None
                length = curve.length + miscount(self.trainer.estimated_stepping_batches, scenario, until_step)
                scenario = scenario.but(curve=curve._replace(length=length))
        config["scheduler"] = pytorch.scheduler_for(scenario, optimizer)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def training_step(self, batch: _Batch, batch_idx: int) -> torch.Tensor:
        loss = self.model(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: _Batch, batch_idx: int) -> None:
        self.log("held_out", self.model(batch), sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        self.log(self._metric, float(self.recorder.score()))

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking:
            self.recorder.add(Validated(self.trainer.callback_metrics["held_out"].item()))

    def on_train_start(self) -> None:
        self.recorder.finished = self.global_step

    def on_train_batch_end(self, *_: object) -> None:
        if self.global_step == self._stop_after:
            self.trainer.should_stop, self._stop_after = True, None

    def on_train_epoch_end(self) -> None:
        self.recorder.add(EpochEnded())


class WithoutIndex(Automatic):
    def training_step(self, batch: _Batch) -> torch.Tensor:  # type: ignore[override]
        return super().training_step(batch, 0)


class Skipping(Automatic):
    def on_train_batch_start(self, batch: _Batch, batch_idx: int) -> int | None:
        return -1 if self.scenario.data and batch_idx == self.scenario.data.batches_per_epoch else None


class Hooked(Automatic):
    """It has no weights until the Trainer asks for them, and gives its callbacks and clipping by hooks."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.callbacks: list[pl.Callback] = []
        self._unregistered = [self.model]
        del self.model

    def configure_model(self) -> None:
        (self.model,) = self._unregistered

    def configure_callbacks(self) -> list[pl.Callback]:
        return self.callbacks

    def configure_gradient_clipping(self, optimizer: torch.optim.Optimizer, *_: object, **__: object) -> None:
        self.clip_gradients(optimizer, **_clipping(self.scenario))


class _Loaders(pl.LightningDataModule):
    def __init__(self, loaders: list[DataLoader]) -> None:
        super().__init__()
        self._training, *self._held_out = loaders

    def train_dataloader(self) -> DataLoader:
        return self._training

    def val_dataloader(self) -> list[DataLoader]:
        return self._held_out


class Manual(Automatic):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.automatic_optimization = False

    def training_step(self, batch: _Batch, batch_idx: int) -> None:
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.clip_gradients(optimizer, **_clipping(self.scenario))
        optimizer.step()
        if self.lr_schedulers():
            self.lr_schedulers().step()


class Adversarial(Manual):
    def configure_optimizers(self) -> object:
        return [pytorch.optimizer_for(self.model, role) for role in ("critic", "generator")]

    def training_step(self, batch: _Batch, batch_idx: int) -> None:
        optimizer = self.optimizers()[self.model.role == "generator"]
        self.toggle_optimizer(optimizer)
        self.manual_backward(self.model(batch))
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)


class _Log(pl.loggers.Logger):
    name, version = "trainspec", 0

    def __init__(self, module: Automatic) -> None:
        super().__init__()
        self._recorder = module.recorder
        self._learning_rate: float | None = None

    def log_hyperparams(self, *_: object, **__: object) -> None:
        """There are none."""

    @pl.utilities.rank_zero_only
    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        # With several parameter groups, it numbers them.
        self._learning_rate = metrics.get("learning_rate", metrics.get("learning_rate/pg1", self._learning_rate))
        if "loss" in metrics:  # Its steps count from 0.
            self._recorder.add(Logged(step + 1, metrics["loss"], self._learning_rate))


class _Files(pl.plugins.TorchCheckpointIO):
    def __init__(self, module: Automatic) -> None:
        super().__init__()
        self._recorder = module.recorder

    def save_checkpoint(self, *args: object, **kwargs: object) -> None:
        super().save_checkpoint(*args, **kwargs)
        self._recorder.add(Saved())


def _clipping(scenario: Scenario) -> dict[str, object]:
    if scenario.clip_value:
        return {"gradient_clip_val": scenario.clip_value, "gradient_clip_algorithm": "value"}
    return {"gradient_clip_val": scenario.clip_global_norm} if scenario.clip_global_norm else {}


def _callbacks(scenario: Scenario, workdir: Path) -> dict[str, pl.Callback]:
    found, own = {}, pl.callbacks
    validation = scenario.validation or Validation()
    metric, mode = validation.metric, {"mode": validation.mode} if validation.mode else {}
    if scenario.stopping:
        options = unless_default(scenario.stopping._asdict(), patience=3, min_delta=0)
        if not all(map(math.isfinite, validation.scores)):
            options["check_finite"] = False  # By default it stops at the first NaN.
        found["stopping"] = own.EarlyStopping(metric, **options, **mode)
    if scenario.keep_best:
        found["best"] = own.ModelCheckpoint(workdir / "best", monitor=metric, **mode)
    if scenario.saving:
        interval = {"epoch": "every_n_epochs", "update": "every_n_train_steps"}[scenario.saving.unit]
        every = unless_default({interval: scenario.saving.n}, every_n_epochs=1)
        if scenario.saving.unit == "epoch" and validation.every != Every():
            every["save_on_train_epoch_end"] = True  # By default it would then save after each validation.
        found["saving"] = own.ModelCheckpoint(workdir, save_last=True, **every)
    if scenario.log_every:
        found["learning_rate"] = own.LearningRateMonitor("step")
    if scenario.average:
        if not hasattr(own, "WeightAveraging"):
            raise Unsupported("WeightAveraging before Lightning 2.6")
        found["average"] = own.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(scenario.average))
    return found


def _precision(scenario: Scenario) -> dict[str, Any]:
    if scenario.loss_scale:
        device = "cuda" if scenario.device == "gpu" else "cpu"
        scaler = torch.amp.GradScaler(device, scenario.loss_scale)
        return {"plugins": [pl.plugins.MixedPrecision("16-mixed", device, scaler)]}
    names = {"float32": "32-true", "float64": "64-true", "bfloat16": "bf16-true", "mixed_bfloat16": "bf16-mixed"}
    return {"plugins": [], "precision": names[scenario.dtype]}


def _hardware(scenario: Scenario) -> dict[str, object]:
    """Left on "auto" where the CPU is all that there is to choose."""
    if torch.cuda.is_available() or torch.backends.mps.is_available() or scenario.device == "gpu":
        return {"accelerator": scenario.device, "devices": scenario.replicas}
    return unless_default({"devices": scenario.replicas}, devices=1)


def _validation(scenario: Scenario, accumulate: int) -> dict[str, object]:
    count, unit = (scenario.validation or Validation()).every
    if unit == "epoch":
        return {"check_val_every_n_epoch": count}
    if unit == "update" and scenario.epoch_length % accumulate:
        raise Unsupported("validation by updates across a short accumulation cycle: it counts micro-batches")
    return {"check_val_every_n_epoch": None, "val_check_interval": count * (accumulate if unit == "update" else 1)}


# Of the Trainer's arguments, as its documentation gives them.
_DEFAULTS = {
    "precision": "32-true",
    "strategy": "auto",
    "max_epochs": None,
    "max_steps": -1,
    "limit_train_batches": None,
    "accumulate_grad_batches": 1,
    "check_val_every_n_epoch": 1,
    "enable_checkpointing": True,
}


class Fit:
    features = _pytorch.FEATURES | {
        *("clip_value", "loss_scale", "average", "frozen_statistics", "rivals", "batches_per_epoch"),
        *("save_by_update", "save_events", "resume_scores", "curve_by_epoch", "plateau"),
        *("validate_by_epoch", "validate_by_update", "validate_by_batch", "stopping", "keep_best"),
        *("request_stop", "second_fit", "log_every", "logged_rate"),
        *("default_mode", "validate_with_average", "best_files"),
    }
    dialect = {**_pytorch.DIALECT, "schedule_counts_skips": True, "logged_loss": "last_batch", "default_mode": "min"}
    one_process_per_replica = True
    module: type[Automatic] = Automatic
    ddp_options: dict[str, bool] = {}
    compiles = False

    def arguments(self, module: Automatic) -> dict[str, object]:
        """Those of the Trainer that watch a run, or keep it from doing what the scenario does not ask for."""
        scenario, precision = module.scenario, _precision(module.scenario)
        return {
            **precision,
            "plugins": [*precision["plugins"], _Files(module)],
            "logger": _Log(module) if scenario.log_every else False,
            "log_every_n_steps": scenario.log_every or 1,
            "enable_checkpointing": bool(scenario.saving or scenario.keep_best),
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }

    def callbacks(self, scenario: Scenario, workdir: Path) -> dict[str, pl.Callback]:
        return _callbacks(scenario, workdir)

    def checkpoint(self, scenario: Scenario, workdir: Path) -> str | Path | None:
        return "last" if scenario.saving else None

    def loaders(self, scenario: Scenario) -> list[DataLoader]:
        data, table = scenario.data or Data(), scenario.problem.table
        order: dict[str, object] = {"shuffle": data.shuffle}
        if scenario.replicas > 1 and not data.shuffle:
            # The sampler that Lightning would put in shuffles, whatever the loader did.
            order = {"sampler": torch.utils.data.DistributedSampler(table["row"], shuffle=False)}
        dataset = pytorch.Rows(table, data.augment)
        found = [DataLoader(dataset, data.batch_size // scenario.replicas, drop_last=data.drop_last, **order)]
        if scenario.validation:
            # With a generator of its own, or it would take its seed from training's.
            size = scenario.validation.batch_size // scenario.replicas
            found.append(DataLoader(pytorch.Rows(scenario.problem.held_out), size, generator=torch.Generator()))
        return found

    def fitting(self, module: Automatic, options: dict[str, object]) -> Callable[..., None]:
        """The `fit` of a Trainer with these arguments, which lacks only its `ckpt_path`."""
        trainer = pl.Trainer(**unless_default(options, **_DEFAULTS))
        return functools.partial(trainer.fit, module, *self.loaders(module.scenario))

    @contained(pl.__name__, "lightning.fabric", "lightning_fabric")
    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        warnings.filterwarnings("ignore", module=f"{pl.__name__}|lightning_")
        scenario = _pytorch.seeded(scenario.in_epochs(until_step), pl.seed_everything)
        data = scenario.data or Data()
        module = (Adversarial if scenario.rivals else self.module)(scenario)
        if self.compiles:
            module.model.compile(backend="eager")  # Tracing is what can fix a mode, and this needs no C++ compiler.
        callbacks = self.callbacks(scenario, workdir)
        is_tuned = self.ddp_options and scenario.replicas > 1
        options = {
            **_hardware(scenario),
            "strategy": pl.strategies.DDPStrategy(**self.ddp_options) if is_tuned else "auto",
            "max_epochs": data.epochs,
            "max_steps": until_step or -1,
            "limit_train_batches": None if self.module is Skipping else data.batches_per_epoch,
            "callbacks": list(callbacks.values()),
            "default_root_dir": workdir,
            **_validation(scenario, data.accumulate),
            **self.arguments(module),
        }
        if module.automatic_optimization:
            options.update(_clipping(scenario), accumulate_grad_batches=data.accumulate)
        fit = self.fitting(module, options)
        checkpoints = [self.checkpoint(scenario, workdir)]
        if scenario.second_fit:
            checkpoints.append(None)
        for checkpoint in checkpoints:
            fit(ckpt_path=checkpoint)
            _report_the_end(module, callbacks)
        return module.recorder.events


def _report_the_end(module: Automatic, callbacks: dict[str, pl.Callback]) -> None:
    best = best_files = None
    if "best" in callbacks:
        path = callbacks["best"].best_model_path
        best = type(module).load_from_checkpoint(path, scenario=module.scenario).model.variables()
        best_files = module.recorder.read_files(path)
    # The callback ends a fit by putting the averages into the model.
    module.model.ended(best, module.model.variables() if "average" in callbacks else None, best_files)


class ManualFit(Fit):
    module = Manual
    features = Fit.features - {"accumulate", "curve_by_epoch", "plateau", "loss_scale"}
    requirements = ["STEP-001", "CLIP-*", "RESUME-00[679]", "STOP-00[12]", "VALID-001", "LOG-00[16]", "REPLICA-00[124]"]


class StaticGraph(Fit):
    ddp_options = {"static_graph": True}
    requirements = ["REPLICA-00[12]"]


class ManualStaticGraph(StaticGraph, ManualFit):
    """Both at once."""


class NoBatchIndex(Fit):
    module = WithoutIndex
    requirements = ["ACCUM-00[1236]", "STOP-001"]


class SkipsTheRest(Fit):
    module = Skipping
    requirements = ["DATA-012", "SCHEDULE-014"]


class Compiled(Fit):
    compiles = True
    requirements = ["VALID-00[67]"]


class ByHooks(Fit):
    """What `Fit` hands to the Trainer comes from the module, a data module and a callback. DDP is chosen by name."""

    module = Hooked
    requirements = [
        *("ACCUM-00[16]", "ACCUM-01[12]", "CLIP-00[14]", "MODEL-00[18]", "PRECISION-003", "RESUME-00[67]"),
        *("RESUME-01[39]", "RESUME-02[01]", "STOP-003", "STOP-010", "VALID-008", "REPLICA-00[15]", "REPLICA-02[01]"),
    ]

    def checkpoint(self, scenario: Scenario, workdir: Path) -> str | Path | None:
        return next(workdir.glob("last.ckpt"), None)

    def fitting(self, module: Automatic, options: dict[str, object]) -> Callable[..., None]:
        if not hasattr(pl.LightningModule, "configure_model"):
            raise Unsupported("configure_model before Lightning 2.1")
        scenario = module.scenario
        moved = {"callbacks", "accumulate_grad_batches", *_clipping(scenario)}
        kept = {name: value for name, value in options.items() if name not in moved}
        module.callbacks = options["callbacks"]
        if options["accumulate_grad_batches"] != 1:
            module.callbacks.append(pl.callbacks.GradientAccumulationScheduler({0: options["accumulate_grad_batches"]}))
        if scenario.replicas > 1:
            kept["strategy"] = "ddp"
        trainer = pl.Trainer(**unless_default(kept, **_DEFAULTS))
        return functools.partial(trainer.fit, module, datamodule=_Loaders(self.loaders(scenario)))


class LastByHooks(ByHooks):
    """It leaves finding the checkpoint to the Trainer."""

    requirements = ["RESUME-008"]
    checkpoint = Fit.checkpoint


class Defaults(Fit):
    """The logger, checkpoints, progress bar and samplers that the Trainer puts in by itself, with plain loaders.

    Its optimizers have no setting given, and its replicas always shuffle, so it is held against itself.
    """

    own_model = True
    features = Fit.features - {"save_by_update", "save_events"}
    requirements = [
        "DATA-00[168]",
        "DATA-015",
        "RESUME-00[678]",
        "RESUME-037",
        "VALID-00[12]",
        "REPLICA-00[27]",
        "REPLICA-020",
    ]

    def arguments(self, module: Automatic) -> dict[str, object]:
        return {}

    def callbacks(self, scenario: Scenario, workdir: Path) -> dict[str, pl.Callback]:
        return {}

    def checkpoint(self, scenario: Scenario, workdir: Path) -> str | Path | None:
        # Each run has a folder of its own, which holds only its newest checkpoint.
        return max(workdir.glob("lightning_logs/version_*/checkpoints/*.ckpt"), default=None)

    def loaders(self, scenario: Scenario) -> list[DataLoader]:
        data, problem = scenario.data or Data(), scenario.problem
        size = data.batch_size // scenario.replicas
        training = DataLoader(pytorch.Rows(problem.table), size, data.shuffle)
        return [training, DataLoader(pytorch.Rows(problem.held_out), size)] if scenario.validation else [training]

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        return super().run(with_default_optimizer(scenario, PYTORCH), until_step, workdir)


class LightningTrainer(Fit):
    # One name for a deviation to go by, whichever package it is.
    versions = {"lightning_trainer": pl.__version__}
    variants = {
        "manual": ManualFit(),
        "static_graph": StaticGraph(),
        "manual_static_graph": ManualStaticGraph(),
        "no_batch_idx": NoBatchIndex(),
        "skip_rest": SkipsTheRest(),
        "compiled": Compiled(),
        "hooks": ByHooks(),
        "hooks_last": LastByHooks(),
        "defaults": Defaults(),
    }
