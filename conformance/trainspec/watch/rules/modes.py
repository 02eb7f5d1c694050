"""Whether dropout and batch norm work in training, and are off in validation."""

from __future__ import annotations

from typing import Iterator

from trainspec.watch.events import Forward, Probed, Statistic, Update
from trainspec.watch.findings import listed
from trainspec.watch.rules.registry import Seen, rule
from trainspec.watch.run import Run, examples_of, grouped

IN_A_GRAPH = "In a graph, call a Keras 3 layer as `tf.function(lambda x: layer(x, training=True))(x)`."
UNDER_UPDATE_OPS = "under tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS))"


def _with_modes(run: Run, calls: list[Forward]) -> Iterator[Forward]:
    """A dropout that is a function, and no layer, shows only to a probe."""
    with_dropout = {probe.model for probe in run.all(Probed) if probe.on == "mode"}
    for one in calls:
        if one.layers_on or one.layers_off or one.entry not in with_dropout:
            yield one
        elif one.training:
            yield one._replace(layers_on=["its dropout"])
        else:
            yield one._replace(layers_off=["its dropout"])


@rule("mode", [Forward, Update], "Call model.train() at the start of each epoch, or pass training=True to the model.")
def training_in_inference_mode(run: Run) -> Iterator[Seen]:
    """Training in inference mode. Not: Single frozen layers."""
    for model, calls in grouped(_with_modes(run, run.trained), lambda one: one.model).items():
        off = [one for one in calls if one.layers_off]
        # Single layers may be switched off on purpose, but then the model is in training mode.
        wrong = [one for one in off if not one.training and not one.layers_on]
        steps = {run.step_of[one.number] for one in wrong} - {run.step_of[one.number] for one in calls if one.layers_on}
        if len(steps) >= 2:
            layers = listed(wrong[0].layers_off, 3)
            yield Seen(
                model, f"is trained in inference mode from step {min(steps)} on, with {layers} off.", wrong[0].where
            )
        elif off and not any(one.layers_on for one in calls):
            problem = f"is trained with all of its dropout and batch norm off: {listed(off[0].layers_off, 3)}."
            yield Seen(model, f"{problem} A loaded model starts in inference mode.", off[0].where, sure=False)


@rule("mode", [Forward, Update], "Validate after model.eval(), or with training=False. Hand the mode to each dropout.")
def validating_in_training_mode(run: Run) -> Iterator[Seen]:
    """Validating with dropout or batch norm on. Not: Monte Carlo dropout."""
    always_on = {probe.model: probe.where for probe in run.all(Probed) if probe.on == "dropout"}
    for calls in run.validations():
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


@rule("statistics", [Statistic], f"Use a momentum that moves them. {IN_A_GRAPH} Train {UNDER_UPDATE_OPS}.")
def still_statistics(run: Run) -> Iterator[Seen]:
    """Moving statistics that never move. Not: A layer in inference mode."""
    for name, where, moved, cause in run.all(Statistic):
        if not moved and (cause or run.steps >= 3):
            why = f": {cause}" if cause else " of training its layer"
            yield Seen(name, f"did not move in {run.steps} steps{why}.", where)
