"""Hugging Face Accelerate: the loop of its guides, with what `Accelerator` does for it."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import GradientAccumulationPlugin, set_seed
from torch.utils.data import DataLoader

from trainspec import EpochEnded, Scenario, Unsupported, Validated, pytorch

needs = "accelerate 0.30 or later, with PyTorch"
packages = ["accelerate", "torch"]

# Its older releases read their own file of random states with a plain torch.load.
os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


class _Progress:
    """What its guides leave to the user's loop, saved through `register_for_checkpointing`."""

    def __init__(self, model: pytorch.Model) -> None:
        self._recorder, self.epoch, self.batches = model.recorder, 0, 0

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batches": self.batches, "updates": self._recorder.finished}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.batches, self._recorder.finished = state["epoch"], state["batches"], state["updates"]


class Loop:
    features = pytorch.FEATURES | {
        *("clip_global_norm", "clip_value", "mixed_bfloat16", "data", "shuffle", "drop_last", "accumulate"),
        *("step_limit", "replicas", "validate_by_epoch", "resume", "save_by_epoch", "save_by_update", "save_by_batch"),
        *("resume_position", "resume_draws", "augment", "resume_augment", "resume_validation"),
        *("resume_other_optimizer", "reordered"),
    }
    dialect = {
        **pytorch.DIALECT,
        "window_weighting": "equal",
        "short_window": "full_size",
        "replica_weighting": "equal",
        "uneven_shards": "padded",
    }
    one_process_per_replica = True
    accumulation: dict[str, Any] = {}
    loading: dict[str, Any] = {}
    seeding: dict[str, bool] = {}

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Any]:
        scenario = scenario.in_epochs(until_step)
        data: Any = scenario.data
        splits = self.loading.get("split_batches")
        if scenario.replicas > 1 and scenario.curve and not splits:
            raise Unsupported("schedule that counts updates: it steps one once for each process")
        # Both are kept for the life of the process.
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        accelerator = Accelerator(
            cpu=scenario.device == "cpu",
            mixed_precision="bf16" if scenario.dtype == "mixed_bfloat16" else "no",
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=data.accumulate, **self.accumulation),
            dataloader_config=DataLoaderConfiguration(**self.loading),
        )
        set_seed(data.seed, **self.seeding)
        model = pytorch.Model(scenario)
        optimizer = pytorch.optimizer_for(model)
        scheduler = pytorch.scheduler_for(scenario, optimizer)
        size = data.batch_size // (1 if splits else scenario.replicas)
        # Accelerate sees to a shuffle's generator. Any other loader would take its seed from dropout's.
        options = {"drop_last": data.drop_last, "generator": None if data.shuffle else torch.Generator()}
        loader = DataLoader(pytorch.Rows(scenario.problem.table, data.augment), size, data.shuffle, **options)
        trained, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
        progress = _Progress(model)
        accelerator.register_for_checkpointing(progress)
        if (workdir / "state").exists():
            accelerator.load_state(str(workdir / "state"))

        def save_if_due(unit: str, count: int) -> None:
            if scenario.saving and scenario.saving.unit == unit and count % scenario.saving.n == 0:
                # Safetensors keeps one name of a tied tensor.
                accelerator.save_state(str(workdir / "state"), safe_serialization=False)

        while progress.epoch != data.epochs:
            loader.set_epoch(progress.epoch)
            rest = accelerator.skip_first_batches(loader, progress.batches) if progress.batches else loader
            for batch in rest if progress.batches < len(loader) else ():
                if model.recorder.finished == until_step:
                    return model.ended()
                with accelerator.accumulate(trained):
                    accelerator.backward(trained(batch))
                    if accelerator.sync_gradients and scenario.clip_value:
                        accelerator.clip_grad_value_(trained.parameters(), scenario.clip_value)
                    if accelerator.sync_gradients and scenario.clip_global_norm:
                        accelerator.clip_grad_norm_(trained.parameters(), scenario.clip_global_norm)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                progress.batches += 1
                save_if_due("batch", progress.epoch * len(loader) + progress.batches)
                if accelerator.sync_gradients:
                    save_if_due("update", model.recorder.finished)
            model.recorder.add(EpochEnded())
            progress.epoch, progress.batches = progress.epoch + 1, 0
            if scenario.validation and progress.epoch % scenario.validation.every.n == 0:
                _validate(accelerator, model, scenario.validation.batch_size // (1 if splits else scenario.replicas))
            save_if_due("epoch", progress.epoch)
        return model.ended()


def _validate(accelerator: Any, model: pytorch.Model, batch_size: int) -> None:
    rows = pytorch.Rows(model.scenario.problem.held_out)
    shuffle = bool(model.scenario.validation and model.scenario.validation.shuffle)
    loader = DataLoader(rows, batch_size, shuffle, generator=None if shuffle else torch.Generator())
    losses = []
    model.eval()
    with torch.no_grad():
        for batch in accelerator.prepare(loader):
            losses.append(accelerator.gather_for_metrics(model(batch).repeat(len(batch["row"]))))
    model.train()
    model.recorder.add(Validated(torch.cat(losses).mean().item()))


class SyncEachBatch(Loop):
    accumulation = {"sync_each_batch": True}
    requirements = ["ACCUM-00[1236]", "REPLICA-005"]


class SplitBatches(Loop):
    loading = {"split_batches": True}
    requirements = ["REPLICA-00[1579]", "REPLICA-015"]


class Seedable(Loop):
    """Its way to a shuffle that a resume can make again."""

    features = Loop.features | {"resume_shuffle"}
    loading = {"use_seedable_sampler": True}
    requirements = ["DATA-*", "RESUME-01[01]", "REPLICA-00[79]", "REPLICA-010"]


class DeviceSpecificSeed(Loop):
    """Its way to give each replica random numbers of its own."""

    features = Loop.features | {"replica_draws"}
    seeding = {"device_specific": True}
    requirements = ["REPLICA-01[89]"]


class AccelerateTrainer(Loop):
    variants = {
        "sync_each_batch": SyncEachBatch(),
        "split_batches": SplitBatches(),
        "seedable": Seedable(),
        "device_specific_seed": DeviceSpecificSeed(),
    }
