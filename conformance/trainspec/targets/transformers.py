"""The Trainer of Hugging Face Transformers."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import (
    EarlyStoppingCallback,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from trainspec import (
    Curve,
    Data,
    EpochEnded,
    Event,
    Logged,
    Saved,
    Scenario,
    Unsupported,
    Validated,
    Validation,
    pytorch,
)
from trainspec.pytorch.optimizers import class_and_arguments
from trainspec.spec.defaults import TRANSFORMERS, optimizer_arguments, unless_default
from trainspec.spec.recipes import IGNORED
from trainspec.spec.settings import UNSEEDED
from trainspec.targets import _pytorch
from trainspec.targets._common import contained, miscount
from trainspec.targets._hf.causal_lm import CausalLM, LabelSmoothing, WithBoundaries
from trainspec.targets.accelerate import own_state

needs = "transformers 4.57.1 or later, with accelerate 1.3 and PyTorch 2.6 or later"
packages = ["transformers", "accelerate", "torch", "peft"]

# Of TrainingArguments, as its documentation gives them.
_DEFAULTS = {
    "seed": 42,
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "dataloader_drop_last": False,
    "num_train_epochs": 3,
    "max_steps": -1,
    "max_grad_norm": 1.0,
    "bf16": False,
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": {},
    "warmup_steps": 0,
    "load_best_model_at_end": False,
    "restore_callback_states_from_checkpoint": False,
    "ddp_backend": None,
}
_CAN_KEEP_ORDER = hasattr(TrainingArguments, "train_sampling_strategy")
_STRATEGIES = {"epoch": "epoch", "update": "steps"}
# Of a cosine with restarts: more than any run gets through.
_PERIODS = 1024
_CURVES = {"constant": "constant_with_warmup", "cosine_restarts": "cosine_with_restarts"}


class OwnMean(pytorch.Model):
    """A model that returns its batch's mean loss, as most do."""

    def forward(self, row: Tensor, inputs: Tensor, labels: Tensor, noise: Tensor | None = None) -> dict[str, Tensor]:  # type: ignore[override]
        batch = {"row": row, "inputs": inputs, "labels": labels}
        if noise is not None:
            batch["noise"] = noise
        return {"loss": super().forward(batch), "logits": row}


class Counting(OwnMean):
    """A model that divides by the count that the Trainer gives it, as language models do."""

    def forward(self, row: Tensor, inputs: Tensor, labels: Tensor, **loss_kwargs: Tensor | None) -> dict[str, Tensor]:  # type: ignore[override]
        outputs, count = super().forward(row, inputs, labels), loss_kwargs.get("num_items_in_batch")
        return outputs if count is None else {**outputs, "loss": outputs["loss"] * (labels != IGNORED).sum() / count}


class LanguageModel(pytorch.Model):
    """A tiny Qwen2, with tied embeddings, in place of the scenario's model."""

    def _build(self) -> None:
        if self.scenario.problem.loss != "sequence":
            raise Unsupported("use for a table without tokens")
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.Qwen2Config(vocab_size=200, num_hidden_layers=1, initializer_range=0.5, **sizes)
        with torch.random.fork_rng([]):  # Seeding the run is the Trainer's work.
            torch.default_generator.manual_seed(0)
            self.language_model = transformers.Qwen2ForCausalLM(config)
        for path, parameter in self.named_parameters():
            part = "bias" if path.endswith("bias") else "gamma" if parameter.ndim == 1 else "weights"
            self._paths[f"{path}/{part}"] = path
            if part == "bias":
                parameter.data += 0.25  # No decay would show in a bias of 0.

    def _initialize(self) -> None:
        """The seed has done that."""

    def forward(self, row: Tensor, inputs: Tensor, labels: Tensor, **loss_kwargs: Tensor | None) -> dict[str, Tensor]:  # type: ignore[override]
        self.recorder.batch(row.tolist(), self.training)
        return {"loss": self.language_model(input_ids=inputs, labels=labels, **loss_kwargs).loss}


class _Observer(TrainerCallback):
    def __init__(self, model: pytorch.Model, trainer: Trainer) -> None:
        self._trainer = trainer
        self._model, self._scenario, self._recorder = model, model.scenario, model.recorder
        self._watched: torch.optim.Optimizer | None = None

    def on_train_begin(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        optimizer = self._trainer.optimizer
        while hasattr(optimizer, "optimizer"):  # Accelerate wraps it.
            optimizer = optimizer.optimizer
        # `optimizer_for` watches the one with groups of our own.
        if optimizer is not self._watched and not self._scenario.group_rates:
            self._watched = self._model.watches(optimizer)
        self._recorder.finished = self._recorder.finished or state.global_step

    def on_step_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_training_stop |= self._recorder.finished == self._scenario.request_stop

    def on_epoch_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._recorder.add(EpochEnded())

    def on_evaluate(
        self, args: object, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: object
    ) -> None:
        self._recorder.add(Validated(metrics["eval_loss"]))

    def on_log(
        self, args: object, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        # As its own loggers do, which also run on every replica.
        if "loss" in logs and state.is_world_process_zero:
            self._recorder.add(Logged(state.global_step, float(logs["loss"]), float(logs["learning_rate"])))


class _Trainer(Trainer):
    """Overrides only what a scenario asks for and no argument can say."""

    optimizer: torch.optim.Optimizer
    lr_scheduler: torch.optim.lr_scheduler.LRScheduler | None
    until_step: int | None = None
    may_thaw = False

    def _get_train_sampler(self, *args: object) -> torch.utils.data.Sampler:
        if self.model.scenario.data.shuffle or _CAN_KEEP_ORDER:
            return super()._get_train_sampler(*args)
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def get_decay_parameter_names(self, model: pytorch.Model) -> list[str]:
        if model.scenario.weight_decay and not model.scenario.no_decay:
            return list(dict(model.named_parameters()))
        return super().get_decay_parameter_names(model)

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        # It leaves frozen variables out, and would then refuse a checkpoint from before they were frozen.
        frozen = [each for each in self.model.parameters() if self.may_thaw and not each.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        optimizer = super().create_optimizer(*args, **kwargs)
        for parameter in frozen:
            parameter.requires_grad_(False)
        return optimizer

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> torch.optim.lr_scheduler.LRScheduler:
        scenario, curve = self.model.scenario, self.model.scenario.curve
        if self.lr_scheduler is None and (scenario.schedule or (curve and curve.kind == "piecewise")):
            self.lr_scheduler = pytorch.scheduler_for(scenario, getattr(self.optimizer, "optimizer", self.optimizer))
        if curve:
            length = curve.warmup + curve.length * (_PERIODS if curve.kind == "cosine_restarts" else 1)
            num_training_steps = length + miscount(num_training_steps, scenario, self.until_step)
        return super().create_scheduler(num_training_steps, optimizer)

    def _save(self, *args: object, **kwargs: object) -> None:
        with mock.patch("safetensors.torch.save_file", wraps=save_file) as writing:
            super()._save(*args, **kwargs)
        self.model.recorder.events += [Saved()] * writing.call_count


def _optimizer(scenario: Scenario) -> dict[str, object]:
    """The TrainingArguments that choose it. Without "optim" among them, it is the default one: AdamW."""
    settings = scenario.optimizer
    if settings.name in ("adam", "adamw"):
        keywords = {"rate": "learning_rate", "beta1": "adam_beta1", "beta2": "adam_beta2", "epsilon": "adam_epsilon"}
        as_adamw = scenario.but(optimizer=settings._replace(name="adamw"))
        return {**optimizer_arguments(as_adamw, TRANSFORMERS, **keywords)}
    return {"learning_rate": settings.rate, **({"optim": settings.name} if _has_a_name(scenario) else {})}


def _has_a_name(scenario: Scenario) -> bool:
    """Whether TrainingArguments can say the optimizer and all of its settings."""
    name = scenario.optimizer.name
    has_only_lr = set(class_and_arguments(scenario)[1]) <= {"lr"}
    return name in ("adam", "adamw") or (name in ("sgd", "rmsprop") and has_only_lr)


def _schedule(scenario: Scenario) -> dict[str, object]:
    curve = scenario.curve or Curve("constant")
    kind = _CURVES.get(curve.kind, curve.kind)
    options: dict[str, object] = {}
    if curve.growth != 1:
        raise Unsupported("restarts that grow")
    if curve.kind == "cosine_restarts" and curve.end:
        raise Unsupported("restarts from another end than 0")
    if curve.kind == "plateau":
        # Its patience is the number of bad metrics that it lets pass.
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


def _intervals(scenario: Scenario) -> dict[str, object]:
    validation = scenario.validation
    keeps_best = scenario.keep_best or scenario.restore_best
    # The best metric is noted only when a checkpoint is written.
    saving = scenario.saving or (validation.every if validation and (keeps_best or scenario.stopping) else None)
    if validation and keeps_best and saving != validation.every:
        raise Unsupported("best checkpoint apart from its other checkpoints")
    if saving and "tied" in scenario.features:
        raise Unsupported("checkpoints of tied weights, outside its own models")
    if (
        validation
        and "drop_last" in scenario.features
        and len(scenario.problem.held_out["row"]) % validation.batch_size
    ):
        raise Unsupported("drop_last that spares validation's last batch")
    found: dict[str, object] = {"save_strategy": "no", "load_best_model_at_end": scenario.restore_best}
    found.update({"logging_steps": scenario.log_every} if scenario.log_every else {"logging_strategy": "no"})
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
    return found


class Fit:
    features = _pytorch.FEATURES | {
        *("save_by_update", "save_events", "plateau", "validate_by_epoch", "validate_by_update"),
        *("resume_position", "resume_shuffle", "resume_draws", "resume_scores", "resume_augment"),
        *("stopping", "keep_best", "restore_best", "default_mode", "best_files"),
        *("request_stop", "second_fit", "log_every", "logged_rate"),
    }
    dialect = {
        **_pytorch.DIALECT,
        "short_window": "own_size",
        "validation_draws": "loader_seed",
        "min_delta_from": "best_score",
        "second_fit": "restarts",
    }
    one_process_per_replica = True
    model: type[pytorch.Model] = OwnMean

    def arguments(self, scenario: Scenario, until_step: int | None) -> dict[str, object]:
        data = scenario.data or Data()
        return {
            "use_cpu": scenario.device == "cpu",
            "seed": _DEFAULTS["seed"] if data.seeding == UNSEEDED else data.seed,
            "per_device_train_batch_size": data.batch_size // scenario.replicas,
            "gradient_accumulation_steps": data.accumulate,
            "dataloader_drop_last": data.drop_last,
            "num_train_epochs": data.epochs or _DEFAULTS["num_train_epochs"],  # `max_steps` overrides it.
            "max_steps": until_step or -1,
            "bf16": scenario.dtype == "mixed_bfloat16",
            "restore_callback_states_from_checkpoint": scenario.stopping is not None,
            "ddp_backend": "gloo" if scenario.replicas > 1 else None,
            "disable_tqdm": True,
            "report_to": [],
            **_intervals(scenario),
            **self.recipe(scenario),
        }

    def training_arguments(self, workdir: Path, arguments: dict[str, object]) -> TrainingArguments:
        return TrainingArguments(str(workdir), **arguments)

    def recipe(self, scenario: Scenario) -> dict[str, object]:
        """The arguments that choose the optimizer, the schedule, clipping and the examples' order."""
        found = {**_optimizer(scenario), **_schedule(scenario), "max_grad_norm": scenario.clip_global_norm or 0}
        if _CAN_KEEP_ORDER and scenario.data and not scenario.data.shuffle:
            found["train_sampling_strategy"] = "sequential"
        return found

    def trainer(
        self, model: pytorch.Model, until_step: int | None, on_given_batches: bool, **options: object
    ) -> Trainer:
        if model.scenario.group_rates:
            options["optimizers"] = pytorch.optimizer_for(model), None
        elif not _has_a_name(model.scenario):
            options["optimizer_cls_and_kwargs"] = class_and_arguments(model.scenario)
        trainer = _Trainer(None if "model_init" in options else model, **options)
        # Only there may a later segment freeze other variables.
        trainer.until_step, trainer.may_thaw = until_step, on_given_batches
        return trainer

    @contained("transformers")
    @own_state()
    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        on_given_batches, scenario = scenario.data is None, scenario.in_epochs(until_step)
        scenario = _pytorch.seeded(scenario, lambda seed: None)  # The Trainer takes it as an argument.
        arguments = unless_default(self.arguments(scenario, until_step), **_DEFAULTS)
        model = self.model(scenario)
        metric = (scenario.validation or Validation()).metric
        trainer = self.trainer(
            model,
            until_step,
            on_given_batches,
            args=self.training_arguments(workdir, arguments),
            train_dataset=pytorch.Rows(scenario.problem.table, "augment" in scenario.features),
            eval_dataset=pytorch.Rows(scenario.problem.held_out) if scenario.validation else None,
            compute_metrics=lambda predictions: {metric: model.recorder.score()},
        )
        trainer.add_callback(_Observer(model, trainer))
        if scenario.stopping:
            patience, min_delta = scenario.stopping
            stopping = {"early_stopping_patience": patience, "early_stopping_threshold": min_delta}
            stopping = unless_default(stopping, early_stopping_patience=1, early_stopping_threshold=0)
            trainer.add_callback(EarlyStoppingCallback(**stopping))
        trainer.remove_callback(PrinterCallback)
        resumes = any(workdir.glob("checkpoint-*"))
        for _ in range(2 if scenario.second_fit else 1):
            trainer.train(resume_from_checkpoint=resumes)
            best = trainer.state.best_model_checkpoint if scenario.keep_best else None
            if best:
                # It has no public loader for a model that is not one of its own. `restore_best` checks its private one.
                variables = model.variables(load_file(Path(best, "model.safetensors")))
                model.ended(best=variables, best_files=model.recorder.read_files(best))
            else:
                model.ended()
        return list(model.recorder.events)


class CountedTokens(Fit):
    model: type[pytorch.Model] = Counting
    # A regularization loss would be the model's to divide, and its forward takes no noise.
    features = Fit.features - {"weight_penalty", "augment"}
    dialect = {**Fit.dialect, "window_weighting": "by_size", "replica_weighting": "by_size"}
    requirements = ["ACCUM-*", "REPLICA-00[156]", "REPLICA-016", "LOG-002", "VALID-008"]


class CausalLanguageModel(CountedTokens):
    model = LanguageModel
    own_model = True
    requirements = ["ACCUM-00[57]", "STEP-007", "RESUME-006", "REPLICA-016"]


class Unfused(Fit):
    """From PyTorch 2.8 on, its default AdamW is the fused one."""

    requirements = ["STEP-00[5-7]", "STEP-018", "RESUME-006"]

    def recipe(self, scenario: Scenario) -> dict[str, object]:
        return {"optim": "adamw_torch", **super().recipe(scenario)}


class Setters(Fit):
    """Its arguments come through their `set_` methods, its shuffle has a seed of its own, and it makes its model."""

    features = Fit.features | {"seed_by_replica"}
    requirements = ["STEP-005", "ACCUM-001", "DATA-00[578]", "STOP-00[12]", "RESUME-00[67]", "REPLICA-02*"]

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        self._data_seed = (scenario.data or Data()).seed  # The first replica's.
        return super().run(scenario, until_step, workdir)

    def training_arguments(self, workdir: Path, arguments: dict[str, object]) -> TrainingArguments:
        def taken(**names: str) -> dict[str, object]:
            return {keyword: arguments.pop(name) for keyword, name in names.items() if name in arguments}

        training = taken(
            learning_rate="learning_rate",
            batch_size="per_device_train_batch_size",
            weight_decay="weight_decay",
            num_epochs="num_train_epochs",
            max_steps="max_steps",
            gradient_accumulation_steps="gradient_accumulation_steps",
            seed="seed",
        )
        loading = taken(drop_last="dataloader_drop_last")
        made = super().training_arguments(workdir, arguments)
        # It sets the batch size too, so it comes first.
        return made.set_dataloader(sampler_seed=self._data_seed, **loading).set_training(**training)

    def trainer(
        self, model: pytorch.Model, until_step: int | None, on_given_batches: bool, **options: object
    ) -> Trainer:
        initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}

        def fresh() -> pytorch.Model:
            model.load_state_dict(initial)  # The same object, since it holds the recorder.
            return model

        return super().trainer(model, until_step, on_given_batches, model_init=fresh, **options)


class Defaults(Fit):
    """A plain `Trainer` with its own optimizer, schedule, clipping and shuffle, so it is held against itself."""

    own_model = True
    features = Fit.features - {"save_events"}
    requirements = [
        *("ACCUM-00[12]", "DATA-00[1678]", "DATA-015", "RESUME-00[678]", "RESUME-01[0126]", "RESUME-02[46]"),
        *("VALID-00[12]", "REPLICA-00[127]"),
    ]

    def recipe(self, scenario: Scenario) -> dict[str, object]:
        # At its default of 5e-5, a wrong update would be within the tolerance on the weights.
        return {"learning_rate": 2.0**-6}

    def trainer(
        self, model: pytorch.Model, until_step: int | None, on_given_batches: bool, **options: object
    ) -> Trainer:
        return Trainer(model, **options)


_OF_ANY_MODEL = {"label_smoothing": LabelSmoothing(), "boundaries": WithBoundaries()}


class TransformersTrainer(Fit):
    preload = CausalLM.preload
    variants = {
        "counted": CountedTokens(),
        "causal_lm": CausalLanguageModel(),
        "unfused": Unfused(),
        "setters": Setters(),
        "defaults": Defaults(),
        "llama": CausalLM(),
        **_OF_ANY_MODEL,
    }

    def for_model(self, name: str, trust_remote_code: bool) -> CausalLM:
        adapter = CausalLM()
        adapter.variants = _OF_ANY_MODEL
        return adapter.for_model(name, trust_remote_code)
