"""DeepSpeed's engine, at each stage of ZeRO."""

from __future__ import annotations

import contextlib
import io
import os
from pathlib import Path
from typing import Mapping
from unittest import mock

import torch

from trainspec import Outcome, Recipe, pytorch

# Replicas run on the CPU, and it chooses its accelerator as it is imported.
with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"), contextlib.redirect_stdout(io.StringIO()):
    import deepspeed
    from deepspeed.checkpoint import ds_to_universal

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It is optional, and needs a C++ build.

needs = "DeepSpeed 0.19.8 or later, with PyTorch 2.6 or later"
packages = ["deepspeed", "torch"]


def _make_universal(folder: Path) -> None:
    """What its guide has users do before they resume on another number of ranks."""
    tag = (folder / "latest").read_text()
    options = [f"--input_folder={folder / tag}", f"--output_folder={folder / 'universal'}", "--inject_missing_state"]
    with mock.patch("sys.argv", ["ds_to_universal", *options, "--num_extract_workers=1", "--num_merge_workers=1"]):
        ds_to_universal.main(ds_to_universal.parse_arguments())


class Zero:
    """Without `sharded` it runs at stage 0, on one rank."""

    features = {"accumulate", "replicas", "sharded", "clip_global_norm", "dtype_bfloat16", "stop_at", "reshard"}
    requirements = ["SHARD-*"]
    needs_process_group = True

    def __init__(self, stage: int = 3, zero: Mapping[str, object] | None = None, **options: object) -> None:
        self._options = {"zero_optimization": {"stage": stage, **(zero or {})}, **options}

    def config(self, recipe: Recipe) -> dict[str, object]:
        config: dict[str, object] = {
            "train_batch_size": len(recipe.examples),
            "gradient_accumulation_steps": recipe.accumulate,
            "gradient_clipping": recipe.clip_global_norm or 0.0,
            "bf16": {"enabled": recipe.dtype == "bfloat16"},
        }
        if recipe.sharded:
            config.update(self._options, zero_allow_untested_optimizer=True)
        return config

    def train_recipe(self, recipe: Recipe, workdir: Path) -> Outcome:
        deepspeed.init_distributed("gloo")
        model, config, rank = pytorch.LanguageModel(), self.config(recipe), torch.distributed.get_rank()
        before = pytorch.weights_of(model.to(getattr(torch, recipe.dtype)))
        shards = list(workdir.glob("*/*optim_states.pt"))
        if shards and len(shards) != recipe.replicas:
            if rank == 0:
                _make_universal(workdir)
            torch.distributed.barrier()
            config["checkpoint"] = {"load_universal": True}
        optimizer = pytorch.recipe_optimizer(recipe, model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        if (workdir / "latest").exists():
            engine.load_checkpoint(workdir)
        losses = []
        for _ in range(engine.global_steps, recipe.stop_at or recipe.updates):
            for batch in pytorch.micro_batches(recipe, rank):
                loss = engine(**batch)
                engine.backward(loss)
                engine.step()
            losses.append(loss.item())
        if recipe.stop_at:
            engine.save_checkpoint(workdir)
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return Outcome(before, pytorch.weights_of(model), losses)


# At the default sizes, this model's gradients would fit into one bucket, and stage 3 would keep its weights whole.
_AS_IF_LARGE = {"reduce_bucket_size": 400, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class DeepSpeed(Zero):
    """Its own cases are those of stage 3."""

    preload = ["deepspeed.runtime.zero.muon.muon_optimizer"]
    variants = {
        "zero1": Zero(1),
        "zero2": Zero(2),
        "zero2_small_buckets": Zero(2, {"reduce_bucket_size": 400}),
        "zero3_small_buckets": Zero(3, _AS_IF_LARGE),
        "zero1_float32_sums": Zero(1, data_types={"grad_accum_dtype": "fp32"}),
        "zero2_offload": Zero(2, _OFFLOAD, zero_force_ds_cpu_optimizer=False),
    }
