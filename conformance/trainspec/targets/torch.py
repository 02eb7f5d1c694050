"""PyTorch: its optimizers, schedulers, clipping, loaders, loss scaling, averaging, DDP and state dicts."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import swa_utils
from torch.utils.data import DataLoader, DistributedSampler

from trainspec import Data, EpochEnded, Event, Every, Scenario, Unsupported, pytorch
from trainspec.spec.defaults import PYTORCH, unless_default, with_default_optimizer
from trainspec.targets import _pytorch
from trainspec.targets._torch import streams
from trainspec.targets._torch.fsdp import Fsdp, FsdpWithoutSync

needs = "PyTorch 2.4 or later"
packages = ["torch", "datasets", "torchdata"]


class Loop:
    """The loop of PyTorch's tutorials. Validation, stopping and logs would be this file's own code, so it has none."""

    features = _pytorch.FEATURES | {
        *("clip_norm", "clip_value", "loss_scale", "average", "curve_by_epoch", "frozen_statistics"),
        *("resume_shuffle", "resume_draws", "resume_augment", "seed_by_replica"),
    }
    dialect = {**_pytorch.DIALECT, "schedule_counts_skips": True}
    one_process_per_replica = True
    options: dict[str, bool] = {}

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        is_given_batches, scenario = scenario.data is None, scenario.in_epochs(until_step)
        data = scenario.data or Data()
        model = pytorch.Model(_pytorch.seeded(scenario, torch.manual_seed))
        device = next(model.parameters()).device.type
        optimizer = pytorch.optimizer_for(model, "", **self.options)
        scheduler = pytorch.scheduler_for(scenario, optimizer)
        by_epoch = scenario.curve and scenario.curve.unit == "epoch"
        scaler = torch.amp.GradScaler(device, scenario.loss_scale or 1.0, enabled=bool(scenario.loss_scale))
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        if scenario.average:
            decayed = swa_utils.get_ema_multi_avg_fn(scenario.average)
            parts["average"] = swa_utils.AveragedModel(model, multi_avg_fn=decayed)
        first_epoch = _load(parts, workdir)
        trained = nn.parallel.DistributedDataParallel(model) if scenario.replicas > 1 else model
        rank = torch.distributed.get_rank() if scenario.replicas > 1 else 0
        loader = _loader(scenario)
        saves_by_epoch = scenario.saving.n if scenario.saving and not is_given_batches else 0

        def ended() -> list[Event]:
            average = parts["average"].module.state_dict() if scenario.average else None
            return model.ended(averages=average and model.variables(average))

        for epoch in itertools.islice(itertools.count(), first_epoch, data.epochs):
            if scenario.replicas > 1:
                loader.sampler.set_epoch(epoch)
            skipped = model.recorder.finished % len(loader) if is_given_batches else 0
            for number, batch in itertools.islice(enumerate(loader, 1), skipped, None):
                if until_step is not None and model.recorder.finished >= until_step:
                    if is_given_batches:
                        _save(parts, epoch, workdir / "state.pt")
                    return ended()
                is_due = number % data.accumulate == 0 or number == len(loader)
                with contextlib.nullcontext() if is_due or trained is model else trained.no_sync():
                    with torch.autocast(device, torch.bfloat16, enabled=scenario.dtype == "mixed_bfloat16"):
                        loss = trained(batch)
                    scaler.scale(loss / data.accumulate).backward()
                if is_due:
                    _update(model, optimizer, scaler)
                    if not by_epoch:
                        scheduler.step()
                    if scenario.average:
                        parts["average"].update_parameters(model)
            if by_epoch:
                scheduler.step()
            model.recorder.add(EpochEnded())
            if rank == 0 and saves_by_epoch and (epoch + 1) % saves_by_epoch == 0:
                _save(parts, epoch + 1, workdir / "state.pt")
        return ended()


def _loader(scenario: Scenario) -> DataLoader:
    data = scenario.data or Data()
    dataset = pytorch.Rows(scenario.problem.table, data.augment)
    options = unless_default({"drop_last": data.drop_last}, drop_last=False)
    if scenario.replicas > 1:
        order = unless_default({"shuffle": data.shuffle, "seed": data.seed}, shuffle=True, seed=0)
        options["sampler"] = DistributedSampler(dataset, **order)
    elif data.shuffle:
        options["shuffle"] = True
    return DataLoader(dataset, data.batch_size // scenario.replicas, **options)


def _update(model: pytorch.Model, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
    scenario = model.scenario
    if scenario.clip_value or scenario.clip_norm or scenario.clip_global_norm:
        scaler.unscale_(optimizer)  # Otherwise `step` sees to it.
    if scenario.clip_value:
        nn.utils.clip_grad_value_(model.parameters(), scenario.clip_value)
    if scenario.clip_norm:
        for parameter in model.parameters():
            nn.utils.clip_grad_norm_(parameter, scenario.clip_norm)
    if scenario.clip_global_norm:
        nn.utils.clip_grad_norm_(model.parameters(), scenario.clip_global_norm)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def _generators(scenario: Scenario) -> list[ModuleType]:
    """The loader samples on the CPU, wherever the model is."""
    return [torch, torch.cuda] if scenario.device == "gpu" else [torch]


def _save(parts: dict[str, Any], epoch: int, path: Path) -> None:
    model = parts["model"]
    rng_states = [module.get_rng_state() for module in _generators(model.scenario)]
    torch.save(
        ({name: part.state_dict() for name, part in parts.items()}, epoch, model.recorder.finished, rng_states), path
    )


def _load(parts: dict[str, Any], workdir: Path) -> int:
    """Returns the epoch to go on with."""
    if not (workdir / "state.pt").exists():
        return 0
    states, epoch, parts["model"].recorder.finished, rng_states = torch.load(workdir / "state.pt")
    for name, state in states.items():
        parts[name].load_state_dict(state)
    for module, state in zip(_generators(parts["model"].scenario), rng_states):
        module.set_rng_state(state)
    return int(epoch)


class Foreach(Loop):
    options = {"foreach": True}
    requirements = ["STEP-*", "PRECISION-*", "MODEL-001", "MODEL-010", "RESUME-001", "RESUME-030"]


class Fused(Foreach):
    options = {"fused": True}

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        if scenario.optimizer.name in ("rmsprop", "adamax", "nadam", "adadelta"):
            raise Unsupported(f"fused {scenario.optimizer.name}")
        return super().run(scenario, until_step, workdir)


class Defaults(Loop):
    """Its optimizers with no setting given. They are then not the scenario's, so it is held against itself."""

    own_model = True
    requirements = ["RESUME-00[468]", "RESUME-01[12]", "DATA-015", "REPLICA-002"]

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        return super().run(with_default_optimizer(scenario, PYTORCH), until_step, workdir)


class TorchTrainer(Loop):
    variants = {
        "foreach": Foreach(),
        "fused": Fused(),
        "defaults": Defaults(),
        "fsdp": Fsdp(),
        "fsdp_no_sync": FsdpWithoutSync(),
        "datasets": streams.Datasets(),
        "datasets_batched": streams.DatasetsInBatches(),
        "datasets_stateful": streams.StatefulDatasets(),
        "torchdata": streams.StatefulLoader(),
    }
