"""The adapter that gives every graph-mode target the behaviour tier."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any, Callable, List, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.harness import devices
from trainspec.spec.errors import check_name
from trainspec.spec.events import Step
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.scenario import Optimizer, Scenario
from trainspec_fixtures import graph_models

# The ops that must be on the GPU: matrix products and dense updates. TensorFlow has no GPU kernel for some sparse
# updates, nor for Ftrl in older versions, and keeps counters and shapes on the host.
_WORK = re.compile(r"MatMul|^(Resource)?Apply(?!Ftrl)")
_GradientPairs = List[Tuple[tf.Tensor, tf.Variable]]


def make_optimizer(settings: Optimizer, lr: float | tf.Tensor) -> tf.train.Optimizer:
    makers: dict[str, Callable[[], tf.train.Optimizer]] = {
        "sgd": lambda: tf.train.GradientDescentOptimizer(lr),
        "momentum": lambda: tf.train.MomentumOptimizer(lr, settings.momentum),
        "adam": lambda: tf.train.AdamOptimizer(lr, settings.beta1, settings.beta2, settings.epsilon),
        "adagrad": lambda: tf.train.AdagradOptimizer(lr, settings.initial_accumulator),
        "rmsprop": lambda: tf.train.RMSPropOptimizer(lr, settings.rho, epsilon=settings.epsilon),
        "ftrl": lambda: tf.train.FtrlOptimizer(lr, initial_accumulator_value=settings.initial_accumulator),
    }
    check_name("optimizer", settings.name, makers)
    return makers[settings.name]()


class Recorder(tf.train.SessionRunHook):
    """Records each step's number, the train op's value, and the variables afterwards."""

    def __init__(self, variables: dict[str, tf.Variable]) -> None:
        self._state = [tf.train.get_or_create_global_step(), variables]
        self.trace: list[Step] = []

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        return tf.train.SessionRunArgs(run_context.original_args.fetches)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        number, variables = run_context.session.run(self._state)
        self.trace.append(Step(int(number), run_values.results, {name: np.array(v) for name, v in variables.items()}))


class _Placement(tf.train.SessionRunHook):
    """Learns from run metadata where the train op's work ran."""

    def __init__(self) -> None:
        self.devices: set[str] = set()

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        # A session places its graph once.
        if self.devices:
            return None
        return tf.train.SessionRunArgs([], options=tf.RunOptions(output_partition_graphs=True))

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        graphs = run_values.run_metadata.partition_graphs
        self.devices.update(node.device for graph in graphs for node in graph.node if _WORK.search(node.op))


class _Backstop(tf.train.SessionRunHook):
    """Ends a run whose global step does not advance, which a `StopAtStepHook` would never do."""

    def __init__(self, most_runs: int) -> None:
        self._left = most_runs

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        self._left -= 1
        if self._left <= 0:
            run_context.request_stop()


class GraphBridge:
    """Runs a scenario through the target's own functions, and through stock TensorFlow where it has none."""

    features = {"batch_norm", "embedding", "float64", "ftrl", "ref_variables", "schedule", "train_only"}

    def __init__(self, namespace: Any) -> None:
        self._api = namespace
        self.dialect = getattr(namespace, "dialect", {})
        offered = {
            "clip_global_norm": "optimize_loss",
            "clip_norm": "clip_gradient_norms",
            "multipliers": "multiply_gradients" if hasattr(self._api, "multiply_gradients") else "optimize_loss",
            "optimize_loss": "optimize_loss",
            "resume": "train",
            "schedule_window": "create_learning_rate_decay_fn",
        }
        self.features = self.features | {feature for feature, name in offered.items() if hasattr(self._api, name)}

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Step]:
        assert until_step is not None, "Only a scenario with `data` has none, and no graph target has that feature."
        with tf.Graph().as_default():
            with tf.device(f"/device:{devices.TENSORFLOW_NAMES[scenario.device]}"):
                loss, variables = graph_models.build(scenario.problem, scenario.dtype, not scenario.ref_variables)
                subset = [variables[name] for name in scenario.train_only or ()] or None
                train_op = self._train_op(scenario, loss, subset)
            recorder, placement = Recorder(variables), _Placement()
            hooks = [recorder, tf.train.StopAtStepHook(last_step=until_step), _Backstop(until_step + 2)]
            settings = {}
            if scenario.device == devices.GPU:
                hooks.append(placement)
                # The second CPU device is what stands in for a GPU when placement itself is tested.
                settings["config"] = tf.ConfigProto(allow_soft_placement=True, device_count={"CPU": 2})
            if hasattr(self._api, "train"):
                self._api.train(train_op, str(workdir), hooks=hooks, save_summaries_steps=None, **settings)
            else:
                with tf.train.MonitoredSession(tf.train.ChiefSessionCreator(**settings), hooks) as session:
                    while not session.should_stop():
                        session.run(train_op)
        return [step._replace(device=devices.kind_of(placement.devices)) for step in recorder.trace]

    def _train_op(self, scenario: Scenario, loss: tf.Tensor, subset: list[tf.Variable] | None) -> tf.Tensor:
        api, step, decay = self._api, tf.train.get_global_step(), self._decay_fn(scenario)
        uses_optimize_loss = scenario.optimize_loss or scenario.clip_global_norm
        needed = ["optimize_loss" if uses_optimize_loss else "create_train_op"]
        if uses_optimize_loss and scenario.clip_norm:
            needed.append("clip_gradient_norms_fn")
        if not uses_optimize_loss and scenario.multipliers:
            needed.append("multiply_gradients")
        for name in needed:
            if not hasattr(api, name):
                raise Unsupported(name)
        optimizer_at = functools.partial(make_optimizer, scenario.optimizer)
        if uses_optimize_loss:
            # optimize_loss turns a Python number into float32, which TensorFlow 1.14's sparse SGD does not cast back.
            in_float64 = scenario.dtype == "float64"
            return api.optimize_loss(
                loss,
                step,
                tf.constant(scenario.optimizer.rate, tf.float64) if in_float64 else scenario.optimizer.rate,
                optimizer_at,
                gradient_multipliers={f"{name}:0": factor for name, factor in scenario.multipliers.items()} or None,
                clip_gradients=api.clip_gradient_norms_fn(scenario.clip_norm)
                if scenario.clip_norm
                else scenario.clip_global_norm,
                learning_rate_decay_fn=decay,
                variables=subset,
                summaries=[],
            )

        def transform(pairs: _GradientPairs) -> _GradientPairs:
            pairs = api.multiply_gradients(pairs, dict(scenario.multipliers)) if scenario.multipliers else pairs
            return api.clip_gradient_norms(pairs, scenario.clip_norm) if scenario.clip_norm else pairs

        lr = decay(scenario.optimizer.rate, step) if decay else scenario.optimizer.rate
        return api.create_train_op(loss, optimizer_at(lr), variables_to_train=subset, transform_grads_fn=transform)

    def _decay_fn(self, scenario: Scenario) -> Callable[[float, tf.Variable], tf.Tensor] | None:
        if scenario.schedule is None:
            return None
        kind, decay_steps, decay_rate, start, stop, floor, staircase = scenario.schedule
        if hasattr(self._api, "create_learning_rate_decay_fn"):
            return self._api.create_learning_rate_decay_fn(
                kind, decay_steps, decay_rate, start, stop or 1e9, floor, staircase
            )
        return lambda lr, step: getattr(tf.train, kind)(lr, step, decay_steps, decay_rate, staircase)
