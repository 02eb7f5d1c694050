"""The Trainer of Hugging Face Transformers."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers import EarlyStoppingCallback, PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from trainspec import Curve, EpochEnded, Logged, Saved, Scenario, Unsupported, Validated, Validation, pytorch
from trainspec.pytorch.model import IGNORED

needs = "transformers 4.44 or later, with accelerate and PyTorch"
packages = ["transformers", "accelerate", "torch"]

# Its older releases read their own file of random states with a plain torch.load.
os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
transformers.logging.set_verbosity_error()
_STRATEGIES = {"epoch": "epoch", "update": "steps"}
# Of a cosine with restarts: more than any run gets through.
_PERIODS = 8
_CURVES = {"constant": "constant_with_warmup", "cosine_restarts": "cosine_with_restarts"}


class OwnMean(pytorch.Model):
    """A model that returns its batch's mean loss, as most do."""

    def forward(self, row: Any, inputs: Any, labels: Any, noise: torch.Tensor | None = None) -> Any:  # type: ignore[override]
        batch = {"row": row, "inputs": inputs, "labels": labels}
        if noise is not None:
            batch["noise"] = noise
        return {"loss": super().forward(batch), "logits": row}


class Counting(OwnMean):
    """A model that divides by the count that the Trainer gives it, as language models do."""

    def forward(self, row: Any, inputs: Any, labels: Any, **loss_kwargs: Any) -> Any:  # type: ignore[override]
        outputs, count = super().forward(row, inputs, labels), loss_kwargs.get("num_items_in_batch")
        return outputs if count is None else {**outputs, "loss": outputs["loss"] * (labels != IGNORED).sum() / count}


class LanguageModel(pytorch.Model):
    """A tiny Qwen2, with tied embeddings, in place of the scenario's model."""

    def _build(self) -> None:
        if self.scenario.problem.loss != "sequence":
            raise Unsupported("use for a table without tokens")
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.Qwen2Config(vocab_size=200, num_hidden_layers=1, initializer_range=0.5, **sizes)
        self.language_model = transformers.Qwen2ForCausalLM(config)
        for path, parameter in self.named_parameters():
            part = "bias" if path.endswith("bias") else "gamma" if parameter.ndim == 1 else "weights"
            self._paths[f"{path}/{part}"] = path
            # No decay would show in a bias of 0.
            parameter.data += 0.25 * (part == "bias")

    def _initialize(self) -> None:
        """The seed has done that."""

    def forward(self, row: Any, inputs: Any, labels: Any, **loss_kwargs: Any) -> Any:  # type: ignore[override]
        self.recorder.batch(row.tolist(), self.training)
        return {"loss": self.language_model(input_ids=inputs, labels=labels, **loss_kwargs).loss}


class _Observer(TrainerCallback):
    def __init__(self, model: pytorch.Model) -> None:
        self._scenario, self._recorder = model.scenario, model.recorder

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recorder.finished = self._recorder.finished or state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._recorder.finished == self._scenario.request_stop

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recorder.add(EpochEnded())

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self._recorder.add(Validated(metrics["eval_loss"]))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        # As its own loggers do, which also run on every replica.
        if "loss" in logs and state.is_world_process_zero:
            self._recorder.add(Logged(state.global_step, float(logs["loss"]), float(logs["learning_rate"])))


class _Trainer(Trainer):
    """Overrides only what a scenario asks for and no argument can say."""

    optimizer: Any
    lr_scheduler: Any
    makes_the_optimizer = False

    def _get_train_sampler(self, *args: Any) -> Any:
        shuffled = self.model.scenario.data.shuffle
        return super()._get_train_sampler(*args) if shuffled else torch.utils.data.SequentialSampler(self.train_dataset)

    def get_decay_parameter_names(self, model: Any) -> Any:
        return super().get_decay_parameter_names(model) if model.scenario.no_decay else dict(model.named_parameters())

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self.makes_the_optimizer:
            self.model.watches(super().create_optimizer(*args, **kwargs))
        self.optimizer = self.optimizer or pytorch.optimizer_for(self.model)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        scenario, curve = self.model.scenario, self.model.scenario.curve
        if self.lr_scheduler is None and (scenario.schedule or (curve and curve.kind == "piecewise")):
            self.lr_scheduler = pytorch.scheduler_for(scenario, getattr(self.optimizer, "optimizer", self.optimizer))
        periods = _PERIODS if curve and curve.kind == "cosine_restarts" else 1
        return super().create_scheduler(
            curve.warmup + periods * curve.length if curve else num_training_steps, optimizer
        )

    def _save(self, *args: Any, **kwargs: Any) -> None:
        with mock.patch("safetensors.torch.save_file", wraps=save_file) as writing:
            super()._save(*args, **kwargs)
        self.model.recorder.events += [Saved()] * writing.call_count


def _schedule(scenario: Scenario) -> dict[str, Any]:
    curve = scenario.curve or Curve("constant")
    kind = _CURVES.get(curve.kind, curve.kind)
    options: dict[str, Any] = {}
    if curve.growth != 1:
        raise Unsupported("restarts that grow")
    if curve.kind == "plateau":
        # Its patience is the number of bad scores that it lets pass.
        kind, options = "reduce_lr_on_plateau", {"factor": curve.factor, "patience": curve.patience - 1, "threshold": 0}
        options["mode"] = scenario.validation and scenario.validation.mode
    elif curve.kind == "polynomial" or (curve.kind == "linear" and curve.end):
        power = curve.power if curve.kind == "polynomial" else 1.0
        kind, options = "polynomial", {"power": power, "lr_end": curve.end * scenario.optimizer.rate}
    elif curve.kind == "cosine" and curve.end:
        kind, options = "cosine_with_min_lr", {"min_lr_rate": curve.end}
    elif curve.kind == "cosine_restarts":
        options = {"num_cycles": _PERIODS}
    kind = "constant" if kind == "piecewise" else kind
    return {"lr_scheduler_type": kind, "lr_scheduler_kwargs": options, "warmup_steps": curve.warmup}


def _intervals(scenario: Scenario) -> dict[str, Any]:
    validation = scenario.validation
    ranks = bool(scenario.stopping or scenario.keep_best or scenario.restore_best)
    # The best score is noted only when a checkpoint is written.
    saving = scenario.saving or (validation.every if validation and ranks else None)
    found: dict[str, Any] = {"save_strategy": "no", "logging_strategy": "steps" if scenario.log_every else "no"}
    for name, every in [("save", saving), ("eval", validation and validation.every)]:
        if every and every.unit == "epoch" and every.n > 1:
            raise Unsupported("interval of several epochs")
        if every:
            found.update({f"{name}_strategy": _STRATEGIES[every.unit], f"{name}_steps": every.n})
    if validation:
        found.update(per_device_eval_batch_size=validation.batch_size // scenario.replicas)
        if validation.scores:
            found.update(metric_for_best_model=validation.metric)
        if validation.scores and validation.mode:
            found.update(greater_is_better=validation.mode == "max")
    must_restore = scenario.stopping is not None and Version(transformers.__version__) < Version("4.49")
    if must_restore and scenario.keep_best:
        raise Unsupported("early stopping that leaves the last weights, before 4.49")
    restores = scenario.restore_best or must_restore
    return {**found, "logging_steps": scenario.log_every or 1, "load_best_model_at_end": restores}


class Fit:
    features = pytorch.FEATURES | {
        *("clip_global_norm", "mixed_bfloat16", "data", "shuffle", "drop_last", "accumulate", "step_limit", "replicas"),
        *("resume", "save_by_epoch", "save_by_update", "save_events", "plateau"),
        *("resume_position", "resume_shuffle", "resume_draws", "resume_scores"),
        *("validate_by_epoch", "validate_by_update", "stopping", "keep_best", "restore_best"),
        *("request_stop", "second_fit", "log_every", "logged_rate", "default_mode", "best_files"),
        *("augment", "resume_augment", "resume_other_optimizer", "reordered"),
    }
    dialect = {
        **pytorch.DIALECT,
        "window_weighting": "equal",
        "replica_weighting": "equal",
        "uneven_shards": "padded",
        "validation_draws": "loader_seed",
        "min_delta_from": "best_score",
        "second_fit": "restarts",
    }
    one_process_per_replica = True
    model: Any = OwnMean

    def arguments(self, scenario: Scenario, until_step: int | None) -> dict[str, Any]:
        data: Any = scenario.data
        settings = scenario.optimizer
        return {
            "use_cpu": scenario.device == "cpu",
            "seed": data.seed,
            "per_device_train_batch_size": data.batch_size // scenario.replicas,
            "gradient_accumulation_steps": data.accumulate,
            "dataloader_drop_last": data.drop_last,
            "num_train_epochs": data.epochs or 1,
            "max_steps": until_step or -1,
            "optim": "sgd" if settings.name == "sgd" else "adamw_torch",
            "learning_rate": settings.rate,
            "adam_beta1": settings.beta1,
            "adam_beta2": settings.beta2,
            "adam_epsilon": settings.epsilon,
            "weight_decay": scenario.weight_decay,
            "max_grad_norm": scenario.clip_global_norm or 0,
            "bf16": scenario.dtype == "mixed_bfloat16",
            "restore_callback_states_from_checkpoint": True,
            "remove_unused_columns": False,
            "label_names": ["labels"],
            "ddp_backend": "gloo" if scenario.replicas > 1 else None,
            "dataloader_pin_memory": False,
            "disable_tqdm": True,
            "report_to": [],
            **_schedule(scenario),
            **_intervals(scenario),
        }

    # Its arguments pass settings on through the environment, where the next run would find them.
    @mock.patch.dict(os.environ)
    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Any]:
        # Its own optimizer leaves frozen variables out, and a run on given batches may resume with others frozen.
        is_its_own = scenario.data and scenario.optimizer.name in ("sgd", "adam", "adamw") and not scenario.group_rates
        scenario = scenario.in_epochs(until_step)
        if "tied" in scenario.features and scenario.saving:
            raise Unsupported("checkpoints of tied weights, outside its own models")
        arguments = TrainingArguments(str(workdir), **self.arguments(scenario, until_step))
        transformers.set_seed(arguments.seed)
        model = self.model(scenario)
        metric = (scenario.validation or Validation()).metric
        trainer = _Trainer(
            model,
            arguments,
            train_dataset=pytorch.Rows(scenario.problem.table, "augment" in scenario.features),
            eval_dataset=pytorch.Rows(scenario.problem.held_out) if scenario.validation else None,
            compute_metrics=lambda predictions: {metric: model.recorder.score()},
            callbacks=[_Observer(model), *([EarlyStoppingCallback(*scenario.stopping)] if scenario.stopping else [])],
        )
        trainer.makes_the_optimizer = bool(is_its_own)
        trainer.remove_callback(PrinterCallback)
        saved = get_last_checkpoint(str(workdir))
        for _ in range(1 + scenario.second_fit):
            trainer.train(saved)
            best = trainer.state.best_model_checkpoint if scenario.keep_best else None
            model.ended(
                best=best and model.variables(load_file(Path(best, "model.safetensors"))),
                best_files=best and model.recorder.read_files(best),
            )
        return list(model.recorder.events)


class CountedTokens(Fit):
    model: Any = Counting
    # A penalty would be the model's to divide, and its forward takes no noise.
    features = Fit.features - {"weight_penalty", "augment"}
    dialect = {**Fit.dialect, "window_weighting": "by_size", "replica_weighting": "by_size"}
    requirements = ["ACCUM-*", "REPLICA-00[156]", "REPLICA-016", "LOG-002", "VALID-008"]

    def arguments(self, scenario: Scenario, until_step: int | None) -> dict[str, Any]:
        known = {field.name for field in dataclasses.fields(TrainingArguments)}
        across = {"average_tokens_across_devices": True} if "average_tokens_across_devices" in known else {}
        if scenario.replicas > 1 and not across:
            raise Unsupported("average_tokens_across_devices")
        return {**super().arguments(scenario, until_step), **across}


class CausalLanguageModel(CountedTokens):
    model = LanguageModel
    own_model = True
    requirements = ["ACCUM-00[57]", "STEP-007", "RESUME-006", "REPLICA-016"]


class TransformersTrainer(Fit):
    variants = {"counted": CountedTokens(), "causal_lm": CausalLanguageModel()}
