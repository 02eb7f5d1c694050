"""Towers: replicas of one model on several devices, and the train op that joins them."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib.core import _tf, gradients
from trainlib.core.arguments import as_dtype, graph_mode_only
from trainlib.core.gradients import Pairs
from trainlib.graph.structure import done_or_skipped
from trainlib.graph.train_op import check_optimizer, create_train_op


class _Forward(NamedTuple):
    metrics: dict[str, tf.Tensor]
    update_ops: list[Any]
    ops: list[tf.Operation]


class Tower:
    """One replica of a model on one device.

    Args:
        model_fn: `model_fn(batch, is_training)` gets a dict of tensors, and returns the batch's mean loss, or
            that and a dict of other per-example means, such as accuracy. It is called once for training and once
            for evaluation. It shares variables through `tf.compat.v1.get_variable`, or by using ones made
            outside. The loss leaves out the REGULARIZATION_LOSSES collection, which the trainer adds.
        like: A dict of arrays, such as the training data, that gives the inputs' names, types and shapes.
        device: Such as "/gpu:1".
        name: The name scope.
    """

    @graph_mode_only
    def __init__(
        self, model_fn: Callable[..., Any], like: Mapping[str, Any], device: str | None = None, name: str = "tower"
    ) -> None:
        if not isinstance(like, Mapping) or not like:
            raise ValueError("like must be a dict with at least one array, such as the training data.")
        self.graph = tf.get_default_graph()
        self.device = device or ""
        with tf.name_scope(name):
            arrays = {key: np.asarray(value) for key, value in like.items()}
            self.inputs = {key: tf.placeholder(array.dtype, (None, *array.shape[1:])) for key, array in arrays.items()}
            self.size = tf.shape(next(iter(self.inputs.values())))[0]
            self.training = self._call(model_fn, True)
            known = len(tf.trainable_variables())
            with tf.name_scope("evaluation"):
                self.evaluation = self._call(model_fn, False)
        unshared = [variable.name for variable in tf.trainable_variables()[known:]]
        if unshared:
            raise ValueError(
                f"model_fn makes new variables at every call ({unshared}), so towers would not share them. "
                "Use tf.compat.v1.get_variable, or create the variables outside model_fn."
            )

    def _call(self, model_fn: Callable[..., Any], is_training: bool) -> _Forward:
        update_ops = tf.get_collection_ref(tf.GraphKeys.UPDATE_OPS)
        regularizers = tf.get_collection_ref(tf.GraphKeys.REGULARIZATION_LOSSES)
        first_update, first_regularizer = len(update_ops), len(regularizers)
        first_op, first_variable = len(self.graph.get_operations()), len(tf.global_variables())
        sharing = tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, auxiliary_name_scope=False)
        with sharing, tf.device(self.device):
            result = model_fn(dict(self.inputs), is_training)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        metrics = {name: tf.convert_to_tensor(value) for name, value in {**metrics, "loss": loss}.items()}
        for name, metric in metrics.items():
            if not metric.shape.is_compatible_with([]):
                raise ValueError(f"model_fn must return means over the batch, but {name} has shape {metric.shape}.")
        # The tower takes what is its own out of the collections. What stays there is shared, and counts once.
        added = regularizers[first_regularizer:]
        del regularizers[first_regularizer:]
        for regularizer in map(tf.convert_to_tensor, added):
            if _came_with_variable(regularizer, tf.global_variables()[first_variable:]):
                regularizers.append(regularizer)
            else:
                metrics["loss"] += tf.cast(regularizer, metrics["loss"].dtype)
        own_update_ops = update_ops[first_update:]
        del update_ops[first_update:]
        return _Forward(metrics, own_update_ops, self.graph.get_operations()[first_op:])


def _came_with_variable(regularizer: tf.Tensor, variables: Sequence[tf.Variable]) -> bool:
    """`get_variable` and layers add a regularizer once, as they create the variable, in a scope of this name."""
    return bool(variables) and "/Regularizer" in f"/{regularizer.name}"


def check_towers(towers: Sequence[Tower]) -> None:
    if not towers:
        raise ValueError("There must be at least one tower.")
    if any(tower.graph is not towers[0].graph for tower in towers):
        raise ValueError("The towers come from different graphs. Build them all in one.")
    if len(set(towers)) < len(towers):
        raise ValueError("A tower is listed twice. Build one for each share of the batch.")
    names = [
        (sorted(tower.inputs), sorted(tower.training.metrics), sorted(tower.evaluation.metrics)) for tower in towers
    ]
    if any(other != names[0] for other in names):
        raise ValueError(f"The towers must have the same inputs and metrics, but have {names}.")


def order_update_ops(towers: Sequence[Tower]) -> None:
    """Make each tower read moving statistics after the towers before it have updated them, not in a race."""
    statistics = [variable for variable in tf.global_variables() if not variable.trainable]
    state = {variable.op for variable in statistics}
    # A ref variable is also read through one snapshot, which shares its buffer.
    state |= {variable.value().op for variable in statistics if variable.op.type == "VariableV2"}
    initializers = tuple(f"{variable.op.name}/" for variable in statistics)
    earlier: list[tf.Operation] = []
    for tower in towers:
        for op in tower.training.ops:
            if any(tensor.op in state for tensor in op.inputs) and not op.name.startswith(initializers):
                _tf.run_after(op, earlier)
        updates = map(done_or_skipped, tower.training.update_ops)
        earlier = [getattr(update, "op", update) for update in updates] or earlier


class Team:
    """The towers that share one batch, each weighted by the size of its share."""

    def __init__(self, towers: Sequence[Tower]) -> None:
        self.towers = towers
        self.examples = tf.add_n([tower.size for tower in towers])
        self._weights = [tf.cast(tower.size, tf.float64) / tf.cast(self.examples, tf.float64) for tower in towers]
        self._regularizers = [tf.convert_to_tensor(loss) for loss in tf.losses.get_regularization_losses()]

    def feeds(self, batch: Mapping[str, Any]) -> dict[tf.Tensor, Any]:
        shares = {key: np.array_split(values, len(self.towers)) for key, values in batch.items()}
        return {tensor: shares[key][i] for i, tower in enumerate(self.towers) for key, tensor in tower.inputs.items()}

    def scores(self, is_training: bool) -> dict[str, tf.Tensor]:
        """The loss, with the regularization losses, and the metrics, as means over the whole batch."""
        each = [self.metrics_of(tower, is_training) for tower in self.towers]
        return {name: self.mean([tf.cast(metrics[name], tf.float64) for metrics in each]) for name in each[0]}

    def mean(self, by_tower: Sequence[tf.Tensor]) -> tf.Tensor:
        return gradients.weighted_sum(by_tower, self._weights)

    def train_op(
        self, metrics: Mapping[str, tf.Tensor], optimizer: tf.train.Optimizer, clip_value: float | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The train op, and a summary of its gradients. `metrics` are taken before any variable changes."""
        check_optimizer(optimizer)
        update_ops = [op for tower in self.towers for op in tower.training.update_ops]
        per_tower = _PerTowerGradients(optimizer, self, clip_value)
        update_ops += [*tf.get_collection(tf.GraphKeys.UPDATE_OPS), *metrics.values()]
        train_op = create_train_op(metrics["loss"], per_tower, update_ops=update_ops)
        # After the train op, whose guard names a bad gradient better than a histogram does.
        with tf.control_dependencies([train_op]):
            return train_op, _summarize(per_tower.averaged)

    def metrics_of(self, tower: Tower, is_training: bool) -> dict[str, tf.Tensor]:
        metrics = dict((tower.training if is_training else tower.evaluation).metrics)
        for regularizer in self._regularizers:
            metrics["loss"] += as_dtype(regularizer, metrics["loss"].dtype)
        return metrics


def _summarize(pairs: Pairs) -> tf.Tensor:
    """With raw ops, because `tf.summary` would give the train op for a small last batch other tags."""
    summaries = []
    for gradient, variable in pairs:
        if gradient is not None:
            tag = f"summarize_grads/{variable.op.name}_gradient"
            values = gradients.values_of(gradients.merge_rows(gradient))
            summaries.append(tf.raw_ops.HistogramSummary(tag=tag, values=values))
            summaries.append(tf.raw_ops.ScalarSummary(tags=f"{tag}_norm", values=gradients.global_norm([gradient])))
    return tf.summary.merge(summaries)


class _PerTowerGradients:
    """An optimizer whose gradient is the weighted mean of the towers' own, each clipped first."""

    def __init__(self, optimizer: tf.train.Optimizer, team: Team, clip_value: float | None) -> None:
        self._optimizer, self._team, self._clip_value = optimizer, team, clip_value
        self.apply_gradients = optimizer.apply_gradients

    def compute_gradients(self, _mean_loss: tf.Tensor, variables: list[tf.Variable], **options: Any) -> Pairs:
        by_tower = []
        for tower in self._team.towers:
            loss = self._team.metrics_of(tower, is_training=True)["loss"]
            # Not `colocate_gradients_with_ops`, which cannot place the gradient of a lookup on another device.
            with tf.device(tower.device):
                own = [gradient for gradient, _ in self._optimizer.compute_gradients(loss, variables, **options)]
            limit = self._clip_value
            by_tower.append(own if limit is None else [gradients.clip_by_value(gradient, limit) for gradient in own])
        self.averaged = list(zip(map(self._team.mean, zip(*by_tower)), variables))
        return self.averaged
