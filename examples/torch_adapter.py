"""An adapter for an in-house PyTorch loop: `trainspec run --target examples/torch_adapter.py`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Callable

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from trainspec import EpochEnded, Event, Scenario, pytorch


def train(
    model: torch.nn.Module,
    optimizer: Optimizer,
    scheduler: LRScheduler,
    dataset: Dataset,
    settings: dict[str, Any],
    on_epoch_end: Callable[[], None],
) -> None:
    """Stands for your own loop, which knows nothing of trainspec."""
    steps = 0
    for epoch in itertools.islice(itertools.count(), settings["epochs"]):
        generator = torch.Generator().manual_seed(1000 * settings["seed"] + epoch)
        batches = list(DataLoader(dataset, settings["batch_size"], settings["shuffle"], generator=generator))
        for start in range(0, len(batches), settings["accumulate"]):
            if steps == settings["max_steps"]:
                return
            micro_batches = batches[start : start + settings["accumulate"]]
            optimizer.zero_grad()
            for batch in micro_batches:
                (model(batch) / len(micro_batches)).backward()
            if settings["clip"]:
                torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip"])
            optimizer.step()
            scheduler.step()
            steps += 1
        on_epoch_end()


class InHouse:
    features = pytorch.FEATURES | {"data", "shuffle", "accumulate", "step_limit", "clip_global_norm"}
    dialect = {**pytorch.DIALECT, "window_weighting": "equal"}

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        scenario = scenario.in_epochs(until_step)
        assert scenario.data is not None
        torch.manual_seed(scenario.data.seed)
        model = pytorch.Model(scenario)  # It records each batch, and each step of its optimizer.
        optimizer = pytorch.optimizer_for(model)
        scheduler = pytorch.scheduler_for(scenario, optimizer)
        settings = {**scenario.data._asdict(), "max_steps": until_step, "clip": scenario.clip_global_norm}
        dataset = pytorch.Rows(scenario.problem.table)
        train(model, optimizer, scheduler, dataset, settings, on_epoch_end=lambda: model.recorder.add(EpochEnded()))
        return model.ended()
