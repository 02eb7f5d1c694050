"""Hugging Face Accelerate: the loop of its guides, with what `Accelerator` does for it."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Any, Iterator

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import GradientAccumulationPlugin, ProjectConfiguration, set_seed
from torch.utils.data import DataLoader

from trainspec import Data, EpochEnded, Event, Scenario, Unsupported, Validated, pytorch
from trainspec.spec.defaults import PYTORCH, with_default_optimizer
from trainspec.targets import _pytorch
from trainspec.targets._common import contained

needs = "accelerate 1.1 or later, with PyTorch 2.4 or later"
packages = ["accelerate", "torch"]


@contextlib.contextmanager
def own_state() -> Iterator[None]:
    """Accelerate keeps its settings for the life of the process, where another run or test would find them."""

    def reset() -> None:
        AcceleratorState._reset_state(True)
        GradientState._reset_state()

    reset()
    try:
        yield
    finally:
        reset()


class _Progress:
    """What its guides leave to the user's loop, saved through `register_for_checkpointing`."""

    def __init__(self, model: pytorch.Model) -> None:
        self._recorder, self.epoch, self.batches, self.saves = model.recorder, 0, 0, 0

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batches": self.batches, "saves": self.saves, "updates": self._recorder.finished}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.batches, self.saves = state["epoch"], state["batches"], state["saves"]
        self._recorder.finished = state["updates"]


class Loop:
    features = _pytorch.FEATURES | {
        *("clip_value", "validate_by_epoch", "save_by_update", "save_by_batch"),
        *("resume_position", "resume_draws", "resume_augment", "resume_validation", "seed_by_replica"),
    }
    dialect = _pytorch.DIALECT
    one_process_per_replica = True
    accumulation: dict[str, bool] = {}
    loading: dict[str, bool] = {}
    seeding: dict[str, bool] = {}
    has_data_seed = False

    # Where `save_state` and `load_state` go. With None, Accelerate numbers the checkpoints and finds the newest.
    folder: str | None = None

    def accelerator(self, scenario: Scenario, workdir: Path) -> Accelerator:
        data = scenario.data or Data()
        steps = data.accumulate
        options: dict[str, object] = {"cpu": scenario.device == "cpu"}
        if scenario.dtype == "mixed_bfloat16":
            options["mixed_precision"] = "bf16"
        if self.accumulation:
            options["gradient_accumulation_plugin"] = GradientAccumulationPlugin(num_steps=steps, **self.accumulation)
        elif steps > 1:
            options["gradient_accumulation_steps"] = steps
        if self.loading:
            seed = {"data_seed": data.seed} if self.has_data_seed else {}
            options["dataloader_config"] = DataLoaderConfiguration(**self.loading, **seed)
        if scenario.saving and not self.folder:
            options["project_config"] = ProjectConfiguration(str(workdir), automatic_checkpoint_naming=True)
        return self.construct(options)

    def construct(self, options: dict[str, object]) -> Accelerator:
        return Accelerator(**options)

    def loader(self, dataset: pytorch.Rows, batch_size: int, shuffle: bool, drop_last: bool = False) -> DataLoader:
        # Accelerate sees to a shuffle's generator. Any other loader would take its seed from dropout's.
        generator = None if shuffle else torch.Generator()
        return DataLoader(dataset, batch_size, shuffle, drop_last=drop_last, generator=generator)

    @contained()
    @own_state()
    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        scenario = scenario.in_epochs(until_step)
        data = scenario.data or Data()
        shares = 1 if self.loading.get("split_batches") else scenario.replicas
        if shares > 1 and (scenario.curve or scenario.schedule):
            raise Unsupported("schedule that counts updates: it steps one once for each process")
        accelerator = self.accelerator(scenario, workdir)
        scenario = _pytorch.seeded(scenario, functools.partial(set_seed, **self.seeding))
        model = pytorch.Model(scenario)
        optimizer = pytorch.optimizer_for(model)
        scheduler = pytorch.scheduler_for(scenario, optimizer)
        dataset = pytorch.Rows(scenario.problem.table, data.augment)
        loader = self.loader(dataset, data.batch_size // shares, data.shuffle, data.drop_last)
        trained, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
        progress = _Progress(model)
        accelerator.register_for_checkpointing(progress)
        folder = self.folder and str(workdir / self.folder)
        if any(workdir.rglob("optimizer.bin")):
            accelerator.load_state(folder)
            # Its checkpoints hold neither count.
            accelerator.project_configuration.iteration = progress.saves
            loader.set_epoch(progress.epoch)

        def save_if_due(unit: str, count: int) -> None:
            if scenario.saving and scenario.saving.unit == unit and count % scenario.saving.n == 0:
                progress.saves += 1
                accelerator.save_state(folder)

        while progress.epoch != data.epochs:
            rest = loader
            if progress.batches >= len(loader):
                rest = []
            elif progress.batches:
                rest = accelerator.skip_first_batches(loader, progress.batches)
            for batch in rest:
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
            if rest is not loader:
                loader.set_epoch(progress.epoch)  # It counts its own epochs, and has not run this one.
            validation = scenario.validation
            if validation and progress.epoch % validation.every.n == 0:
                held_out = pytorch.Rows(scenario.problem.held_out)
                _validate(
                    accelerator, model, self.loader(held_out, validation.batch_size // shares, validation.shuffle)
                )
            save_if_due("epoch", progress.epoch)
        return model.ended()


def _validate(accelerator: Accelerator, model: pytorch.Model, loader: DataLoader) -> None:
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
    requirements = ["REPLICA-00[1579]", "REPLICA-015", "REPLICA-020"]


class Seedable(Loop):
    """Its way to a shuffle that a resume can make again."""

    features = Loop.features | {"resume_shuffle"}
    loading = {"use_seedable_sampler": True}
    requirements = ["DATA-*", "RESUME-01[01]", "REPLICA-00[79]", "REPLICA-010", "REPLICA-02[02]"]


class DataSeed(Seedable):
    """That shuffle with a seed of its own, which all replicas share."""

    has_data_seed = True
    requirements = ["DATA-00[678]", "REPLICA-010", "REPLICA-02[02]"]


class Launched(Loop):
    """Its settings come from the environment, as `accelerate launch` leaves them."""

    requirements = ["ACCUM-00[126]", "PRECISION-007", "RESUME-01[67]", "REPLICA-00[15]"]

    def construct(self, options: dict[str, object]) -> Accelerator:
        os.environ["ACCELERATE_USE_CPU"] = str(options.pop("cpu"))
        for name in {"mixed_precision", "gradient_accumulation_steps"}.intersection(options):
            os.environ[f"ACCELERATE_{name.upper()}"] = str(options.pop(name))
        return Accelerator(**options)


class Setter(Loop):
    requirements = ["ACCUM-00[126]", "ACCUM-011", "REPLICA-005"]

    def construct(self, options: dict[str, object]) -> Accelerator:
        steps = options.pop("gradient_accumulation_steps", 1)
        accelerator = Accelerator(**options)
        accelerator.gradient_accumulation_steps = steps
        return accelerator


class DeviceSpecificSeed(Loop):
    """Its way to give each replica random numbers of its own."""

    features = Loop.features | {"replica_draws"}
    seeding = {"device_specific": True}
    requirements = ["REPLICA-00[79]", "REPLICA-01[89]"]


class Defaults(Loop):
    """A bare `Accelerator`, plain loaders, and optimizers with no setting given, so it is held against itself."""

    own_model = True
    folder = "state"
    requirements = ["DATA-00[168]", "DATA-015", "RESUME-00[678]", "RESUME-012", "VALID-00[12]", "REPLICA-00[279]"]

    def loader(self, dataset: pytorch.Rows, batch_size: int, shuffle: bool, drop_last: bool = False) -> DataLoader:
        return DataLoader(dataset, batch_size, shuffle, drop_last=drop_last)

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        return super().run(with_default_optimizer(scenario, PYTORCH), until_step, workdir)


class AccelerateTrainer(Loop):
    variants = {
        "sync_each_batch": SyncEachBatch(),
        "split_batches": SplitBatches(),
        "seedable": Seedable(),
        "data_seed": DataSeed(),
        "launched": Launched(),
        "setter": Setter(),
        "device_specific_seed": DeviceSpecificSeed(),
        "defaults": Defaults(),
    }
