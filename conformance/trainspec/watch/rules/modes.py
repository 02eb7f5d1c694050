"""Whether dropout and batch norm work in training, and are off in validation."""

from __future__ import annotations

from typing import Iterator

from trainspec.watch.events import Forward, Parameter, Probed, Statistic, Update
from trainspec.watch.findings import listed
from trainspec.watch.rules.registry import NO_VALIDATION, Reach, Seen, require, rule, some
from trainspec.watch.run import Run, distinct_batches, examples_of, grouped

_ENOUGH_STEPS = 10
_NO_MODES = "no dropout or batch norm was seen"
IN_A_GRAPH = "In a graph, call a Keras 3 layer as `tf.function(lambda x: layer(x, training=True))(x)`."
UNDER_UPDATE_OPS = "under tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS))"


def _with_modes(run: Run, calls: list[Forward]) -> Iterator[Forward]:
    """A dropout that is a function, and no layer, shows only to a probe."""
    with_dropout = {probe.model for probe in run.all(Probed) if probe.on == "mode"}
    with_dropout -= {one.entry for one in run.forwards.values() if one.layers_on}
    for one in calls:
        if one.layers_off or one.entry not in with_dropout:
            yield one
        elif one.training:
            yield one._replace(layers_on=["its dropout"])
        else:
            yield one._replace(layers_off=["its dropout"])


@rule(
    "mode",
    [Forward, Update],
    "Call model.train() at the start of each epoch, or pass training=True to the model.",
    Reach.ALL,
)
def training_in_inference_mode(run: Run) -> Iterator[Seen]:
    """Training in inference mode.

    Not: Single frozen layers. An RL policy that is in it from the start.

    Example:
          for epoch in range(epochs):
        +     model.train()
              train_one_epoch(model)
              validate(model.eval())
    """
    require(any(one.layers_on or one.layers_off for one in _with_modes(run, run.trained)), _NO_MODES)
    for model, calls in grouped(_with_modes(run, run.trained), lambda one: one.model).items():
        off = [one for one in calls if one.layers_off]
        # Single layers may be switched off on purpose, but then the model is in training mode.
        wrong = [one for one in off if not one.training and not one.layers_on]
        steps = {run.step_of[one.number] for one in wrong} - {run.step_of[one.number] for one in calls if one.layers_on}
        # With dropout, a policy would be trained on other probabilities than it samples by.
        if run.is_policy and len(wrong) == len(calls):
            continue
        if len(steps) >= 2:
            layers = listed(wrong[0].layers_off, 3)
            yield Seen(
                model, f"is trained in inference mode from step {min(steps)} on, with {layers} off.", wrong[0].where
            )
        elif off and not any(one.layers_on for one in calls):
            problem = f"is trained with all of its dropout and batch norm off: {listed(off[0].layers_off, 3)}."
            yield Seen(model, f"{problem} A loaded model starts in inference mode.", off[0].where, sure=False)


@rule(
    "mode",
    [Forward, Update],
    "Validate after model.eval(), or with training=False. Hand the mode to each dropout.",
    Reach.ALL,
)
def validating_in_training_mode(run: Run) -> Iterator[Seen]:
    """Validating with dropout or batch norm on.

    Not: Monte Carlo dropout.

    Example:
        + model.eval()
          with torch.no_grad():
              validate(model)
    """
    always_on = {probe.model: probe.where for probe in run.all(Probed) if probe.on == "dropout"}
    for calls in some(run.validations() or _on_the_one_batch(run), NO_VALIDATION):
        wrong = [one for one in _with_modes(run, calls) if one.layers_on]
        batches = [(run.step_of[one.number], tuple(examples_of([one]))) for one in wrong or calls]
        if len(set(batches)) <= len(batches) / 3:  # Monte Carlo dropout predicts each batch several times.
            continue
        if wrong:
            step = run.step_of[wrong[0].number] - 1
            problem = f"is validated in training mode after step {step}, with {listed(wrong[0].layers_on, 3)} on."
            yield Seen(wrong[0].model, problem, wrong[0].where)
        elif calls[0].entry in always_on:
            yield Seen(calls[0].model, "has a dropout that stays on in inference mode.", always_on[calls[0].entry])


def _on_the_one_batch(run: Run) -> list[list[Forward]]:
    """Where all the data is one batch, as a graph's nodes are, masks split it into training and validation."""
    batches = distinct_batches(run.trained)
    calls = [one for one in run.untrained if len(batches) == 1 and distinct_batches([one]) == batches]
    # Beside a call in inference mode, one in training mode is for something else.
    return [calls] if calls and len({one.training for one in calls}) == 1 and len(run.updates_by) == 1 else []


@rule("mode", [Forward, Update], "Call eval() on it, and again after each train() of a module that holds it.")
def frozen_model_in_training_mode(run: Run) -> Iterator[Seen]:
    """A teacher or a reference whose weights are fixed runs with dropout or batch norm on.

    Not: Momentum encoders.

    Example:
        - teacher = load_teacher().requires_grad_(False)
        + teacher = load_teacher().requires_grad_(False).eval()
    """
    last_trained = {one.model: one.number for one in run.trained}
    fixed = [one for one in run.forwards.values() if one.fingerprint and one.number > last_trained.get(one.model, 0)]
    waiting = [one.name for one in run.all(Parameter) if one.optimizer and one.optimizer not in run.updates_by]
    sources = [calls for calls in grouped(fixed, lambda one: one.entry).values() if calls[0].architecture != hash(())]
    steady = [calls for calls in sources if len({run.step_of[one.number] for one in calls}) >= _ENOUGH_STEPS]
    for calls in some(steady, "no frozen model takes part in the steps"):
        model, wrong = calls[0].model, [one for one in calls if one.layers_on]
        is_fixed = len({one.fingerprint for one in calls}) == 1 and not any(
            name.startswith(f"{model}.") for name in waiting
        )
        if is_fixed and len(wrong) > len(calls) / 2:
            problem = f"is not trained, yet runs in training mode, with {listed(wrong[0].layers_on, 3)} on."
            yield Seen(calls[0].entry, problem, wrong[0].where)


@rule("statistics", [Statistic], f"Use a momentum that moves them. {IN_A_GRAPH} Train {UNDER_UPDATE_OPS}.")
def still_statistics(run: Run) -> Iterator[Seen]:
    """Moving statistics that never move.

    Not: A layer in inference mode.

    Example:
        - self.norm = nn.BatchNorm1d(width, momentum=0.0)
        + self.norm = nn.BatchNorm1d(width, momentum=0.1)
    """
    for name, where, moved, cause in run.all(Statistic):
        if not moved and (cause or run.steps >= 3):
            why = f": {cause}" if cause else " of training its layer"
            yield Seen(name, f"did not move in {run.steps} steps{why}.", where)
