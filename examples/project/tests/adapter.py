"""Translates trainspec's scenarios into the trainer's settings, and its callbacks into events."""

import tinytrainer

from trainspec import Curve, Ended, EpochEnded, Logged, Recorder, Saved, Validated


class Watched(tinytrainer.Trainer):
    recorder: Recorder

    def on_start(self):
        self.recorder.finished = self.progress.step

    def on_batch(self, batch, training):
        self.recorder.batch(batch["row"], training)

    def on_update(self, loss):
        self.recorder.step(loss, self.model.weights)

    def on_log(self, step, loss):
        self.recorder.add(Logged(step, loss))

    def on_epoch_end(self):
        self.recorder.add(EpochEnded())

    def save(self):
        super().save()
        self.recorder.add(Saved())

    def on_validation(self, loss):
        self.recorder.add(Validated(loss))
        return self.recorder.score()


def settings_for(scenario, until_step):
    data, curve = scenario.data, scenario.curve or Curve("constant")
    settings = tinytrainer.Settings(
        learning_rate=scenario.optimizer.rate,
        warmup_steps=curve.warmup,
        decay_steps=curve.length if curve.kind == "cosine" else None,
        final_fraction=curve.end,
        max_norm=scenario.clip_global_norm,
        batch_size=data.batch_size,
        accumulation_steps=data.accumulate,
        shuffle=data.shuffle,
        seed=data.seed,
        epochs=data.epochs,
        max_steps=until_step,
        log_every_steps=scenario.log_every,
    )
    if scenario.saving and scenario.saving.unit == "epoch":
        settings.save_every_epochs = scenario.saving.n
    elif scenario.saving:
        settings.save_every_steps = scenario.saving.n
    if scenario.validation:
        settings.validate_every_epochs = scenario.validation.every.n
        settings.validation_batch_size = scenario.validation.batch_size
        settings.higher_is_better = scenario.validation.mode == "max"
    if scenario.stopping:
        settings.patience, settings.min_delta = scenario.stopping
    return settings


class Adapter:
    features = {
        *("adamw", "curve", "warmup", "cosine", "cosine_holds", "clip_global_norm"),
        *("data", "shuffle", "accumulate", "step_limit", "validate_by_epoch", "stopping", "log_every"),
        *("resume", "save_by_epoch", "save_by_update", "save_events"),
        *("resume_position", "resume_shuffle", "resume_scores", "resume_finished"),
    }
    dialect = {
        "adam_correction": "power",
        "adam_epsilon": "after_correction",
        "logged_loss": "last_update",
        "rmsprop_epsilon": "outside",
        "rmsprop_initial_accumulator": 0.0,
    }
    packages = ["tinytrainer", "numpy"]

    def run(self, scenario, until_step, workdir):
        scenario = scenario.in_epochs(until_step)
        problem, hyperparameters = scenario.problem, scenario.optimizer._asdict()
        del hyperparameters["rate"]
        trainer = Watched(
            tinytrainer.Model(problem.layers, problem.initial, problem.loss),
            tinytrainer.Optimizer(**hyperparameters, weight_decay=scenario.weight_decay),
            settings_for(scenario, until_step),
            workdir / "checkpoint.pickle",
        )
        trainer.recorder = Recorder(scenario)
        trainer.fit(problem.table, problem.held_out if scenario.validation else None)
        return [*trainer.recorder.events, Ended(trainer.model.weights)]
