"""Lightning's Trainer, under either of its package names."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainspec import EpochEnded, Logged, Saved, Scenario, Unsupported, Validated, Validation, pytorch

needs = "lightning or pytorch-lightning, 2.0 or later"
packages = ["lightning", "pytorch_lightning", "torch"]

pl: Any = importlib.import_module("lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning")
logging.getLogger(pl.__name__).setLevel(logging.ERROR)


class Automatic(pl.LightningModule):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        self.scenario, self.model = scenario, pytorch.Model(scenario)
        self.recorder, self._stop_after = self.model.recorder, scenario.request_stop
        self._metric = (scenario.validation or Validation()).metric

    def configure_optimizers(self) -> Any:
        optimizer, scenario = pytorch.optimizer_for(self.model), self.scenario
        config = {"scheduler": pytorch.scheduler_for(scenario, optimizer), "interval": "step", "name": "rate"}
        if scenario.curve and (scenario.curve.kind == "plateau" or scenario.curve.unit == "epoch"):
            config.update(interval="epoch", monitor=self._metric)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        loss = self.model(batch)
        self.log("loss", loss, batch_size=len(batch["row"]))
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("held_out", self.model(batch), batch_size=len(batch["row"]), sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        self.log(self._metric, float(self.recorder.score()))

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking:
            self.recorder.add(Validated(self.trainer.callback_metrics["held_out"].item()))

    def on_train_start(self) -> None:
        self.recorder.finished = self.global_step

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == self._stop_after:
            self.trainer.should_stop, self._stop_after = True, None

    def on_train_epoch_end(self) -> None:
        self.recorder.add(EpochEnded())


class WithoutIndex(Automatic):
    def training_step(self, batch: Any) -> Any:  # type: ignore[override]
        return super().training_step(batch, 0)


class Skipping(Automatic):
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        return -1 if self.scenario.data and batch_idx == self.scenario.data.batches_per_epoch else None


class Manual(Automatic):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.automatic_optimization = False

    def training_step(self, batch: Any, batch_idx: int) -> None:
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.clip_gradients(optimizer, **_clipping(self.scenario))
        optimizer.step()
        self.lr_schedulers().step()


class Adversarial(Manual):
    def configure_optimizers(self) -> Any:
        return [pytorch.optimizer_for(self.model, role) for role in ("critic", "generator")]

    def training_step(self, batch: Any, batch_idx: int) -> None:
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
        self._recorder, self._rate = module.recorder, None

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """There are none."""

    @pl.utilities.rank_zero_only
    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        self._rate = metrics.get("rate", self._rate)
        if "loss" in metrics:  # Its steps count from 0.
            self._recorder.add(Logged(step + 1, metrics["loss"], self._rate))


class _Files(pl.plugins.TorchCheckpointIO):
    def __init__(self, module: Automatic) -> None:
        super().__init__()
        self._recorder = module.recorder

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(*args, **kwargs)
        self._recorder.add(Saved())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> Any:
        """Its older releases leave `weights_only` at a default that PyTorch has changed since."""
        return torch.load(path, weights_only=False)


def _clipping(scenario: Scenario) -> dict[str, Any]:
    limit = scenario.clip_value or scenario.clip_global_norm
    return {"gradient_clip_val": limit, "gradient_clip_algorithm": "value" if scenario.clip_value else "norm"}


def _callbacks(scenario: Scenario, workdir: Path) -> dict[str, Any]:
    found, own = {}, pl.callbacks
    validation = scenario.validation or Validation()
    metric, mode = validation.metric, {"mode": validation.mode} if validation.mode else {}
    if scenario.stopping:
        patience, min_delta = scenario.stopping
        # By default it stops at the first NaN.
        found["stopping"] = own.EarlyStopping(metric, min_delta, patience, check_finite=False, **mode)
    if scenario.keep_best:
        found["best"] = own.ModelCheckpoint(workdir / "best", monitor=metric, **mode)
    if scenario.saving:
        interval = {"epoch": "every_n_epochs", "update": "every_n_train_steps"}[scenario.saving.unit]
        found["saving"] = own.ModelCheckpoint(workdir, "{step:06}", save_top_k=-1, **{interval: scenario.saving.n})
    if scenario.log_every:
        found["rate"] = own.LearningRateMonitor("step")
    if scenario.average:
        if not hasattr(own, "WeightAveraging"):
            raise Unsupported("WeightAveraging before Lightning 2.6")
        found["average"] = own.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(scenario.average))
    return found


def _precision(scenario: Scenario) -> dict[str, Any]:
    if scenario.loss_scale:
        device = "cuda" if scenario.device == "gpu" else "cpu"
        plugin = getattr(pl.plugins, "MixedPrecision", None) or pl.plugins.MixedPrecisionPlugin
        return {"plugins": [plugin("16-mixed", device, torch.amp.GradScaler(device, scenario.loss_scale))]}
    if scenario.dtype == "bfloat16" and pl.__version__.startswith("2.0."):
        raise Unsupported("bf16-true before Lightning 2.1")
    names = {"float32": "32-true", "float64": "64-true", "bfloat16": "bf16-true", "mixed_bfloat16": "bf16-mixed"}
    return {"plugins": [], "precision": names[scenario.dtype]}


def _validation(scenario: Scenario, accumulate: int) -> dict[str, Any]:
    if scenario.validation is None:
        return {"limit_val_batches": 0}
    count, unit = scenario.validation.every
    if unit == "epoch":
        return {"check_val_every_n_epoch": count}
    return {"check_val_every_n_epoch": None, "val_check_interval": count * (accumulate if unit == "update" else 1)}


class Fit:
    features = pytorch.FEATURES | {
        *("clip_global_norm", "clip_value", "loss_scale", "mixed_bfloat16", "average", "frozen_statistics", "rivals"),
        *("data", "shuffle", "drop_last", "accumulate", "batches_per_epoch", "step_limit", "replicas"),
        *("resume", "save_by_epoch", "save_by_update", "save_events", "resume_scores", "curve_by_epoch", "plateau"),
        *("validate_by_epoch", "validate_by_update", "validate_by_batch", "stopping", "keep_best"),
        *("request_stop", "second_fit", "log_every", "logged_rate", "augment", "resume_other_optimizer", "reordered"),
        *("default_mode", "validate_with_average", "best_files"),
    }
    dialect = {
        **pytorch.DIALECT,
        "window_weighting": "equal",
        "short_window": "full_size",
        "replica_weighting": "equal",
        "uneven_shards": "padded",
        "schedule_counts_skips": True,
        "logged_loss": "last_batch",
        "default_mode": "min",
    }
    one_process_per_replica = True
    module: Any = Automatic
    ddp_options: dict[str, Any] = {}
    compiles = False

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Any]:
        warnings.filterwarnings("ignore", module=f"{pl.__name__}|lightning_")
        scenario = scenario.in_epochs(until_step)
        data: Any = scenario.data
        pl.seed_everything(data.seed)
        module = (Adversarial if scenario.rivals else self.module)(scenario)
        if self.compiles:
            module.model.compile(backend="eager")  # Tracing is what can fix a mode, and this needs no C++ compiler.
        callbacks, options = _callbacks(scenario, workdir), _precision(scenario)
        options["plugins"].append(_Files(module))
        if module.automatic_optimization:
            options.update(_clipping(scenario), accumulate_grad_batches=data.accumulate)
        trainer = pl.Trainer(
            accelerator=scenario.device,
            devices=scenario.replicas,
            strategy=pl.strategies.DDPStrategy(**self.ddp_options) if scenario.replicas > 1 else "auto",
            max_epochs=data.epochs or -1,
            max_steps=until_step or -1,
            limit_train_batches=None if self.module is Skipping else data.batches_per_epoch,
            callbacks=list(callbacks.values()),
            logger=_Log(module) if scenario.log_every else False,
            log_every_n_steps=scenario.log_every or 1,
            default_root_dir=workdir,
            enable_checkpointing=bool(scenario.saving or scenario.keep_best),
            enable_progress_bar=False,
            enable_model_summary=False,
            **_validation(scenario, data.accumulate),
            **options,
        )
        loaders = _loaders(scenario)
        saved = max(workdir.glob("*.ckpt"), default=None)
        for _ in range(1 + scenario.second_fit):
            trainer.fit(module, *loaders, ckpt_path=saved)
            module.model.ended(**_reports(module.model, callbacks))
        return module.recorder.events


def _loaders(scenario: Scenario) -> list[Any]:
    """Each has a generator of its own, as PyTorch advises, or it would take its seed from dropout's."""

    def loader(rows: pytorch.Rows, size: int, **options: Any) -> Any:
        generator = torch.Generator().manual_seed(data.seed)
        return DataLoader(rows, size // scenario.replicas, generator=generator, **options)

    data: Any = scenario.data
    rows, held_out = pytorch.Rows(scenario.problem.table, data.augment), []
    if scenario.validation:
        held_out.append(loader(pytorch.Rows(scenario.problem.held_out), scenario.validation.batch_size))
    if scenario.replicas > 1 and not data.shuffle:
        # The sampler that Lightning would put in shuffles, whatever the loader did.
        sampler: Any = torch.utils.data.DistributedSampler(scenario.problem.table["row"], shuffle=False)
        return [loader(rows, data.batch_size, sampler=sampler, drop_last=data.drop_last), *held_out]
    return [loader(rows, data.batch_size, shuffle=data.shuffle, drop_last=data.drop_last), *held_out]


def _reports(model: pytorch.Model, callbacks: dict[str, Any]) -> dict[str, Any]:
    # The callback ends a fit by putting the averages into the model.
    reports: dict[str, Any] = {"averages": model.variables()} if "average" in callbacks else {}
    if "best" in callbacks:
        state = torch.load(callbacks["best"].best_model_path, weights_only=False)["state_dict"]
        reports["best"] = model.variables({name.partition(".")[2]: value for name, value in state.items()})
        reports["best_files"] = model.recorder.read_files(callbacks["best"].best_model_path)
    return reports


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
    }
