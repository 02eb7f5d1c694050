"""Towers: replicas of one model on several devices, and the train op that joins them."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib import _tf, gradients
from trainlib.arguments import as_dtype, graph_mode_only
from trainlib.gradients import Pairs
from trainlib.train_op import check_optimizer, create_train_op


class _Pass(NamedTuple):
    scores: dict[str, _tf.Tensor]
    update_ops: list[Any]
    ops: list[_tf.Operation]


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
        self.graph = tf.get_default_graph()
        self.device = device or ""
        with tf.name_scope(name) as self._scope:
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

    def _call(self, model_fn: Callable[..., Any], is_training: bool) -> _Pass:
        update_ops = tf.get_collection_ref(tf.GraphKeys.UPDATE_OPS)
        regularizers = tf.get_collection_ref(tf.GraphKeys.REGULARIZATION_LOSSES)
        first_update, first_op = len(update_ops), len(self.graph.get_operations())
        sharing = tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, auxiliary_name_scope=False)
        with sharing, tf.device(self.device):
            result = model_fn(dict(self.inputs), is_training)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        scores = {name: tf.convert_to_tensor(value) for name, value in {**metrics, "loss": loss}.items()}
        for name, score in scores.items():
            if not score.shape.is_compatible_with([]):
                raise ValueError(f"model_fn must return means over the batch, but {name} has shape {score.shape}.")
        # The tower takes what is its own out of the collections. What stays there is shared, and counts once.
        for regularizer in regularizers:
            if regularizer.name.startswith(self._scope):
                scores["loss"] += tf.cast(tf.convert_to_tensor(regularizer), scores["loss"].dtype)
        regularizers[:] = [regularizer for regularizer in regularizers if not regularizer.name.startswith(self._scope)]
        own_update_ops = update_ops[first_update:]
        del update_ops[first_update:]
        return _Pass(scores, own_update_ops, self.graph.get_operations()[first_op:])


def order_update_ops(towers: Sequence[Tower]) -> None:
    """Make each tower read moving statistics after the towers before it have updated them, not in a race."""
    state = {variable.op for variable in tf.global_variables() if not variable.trainable}
    state |= {
        variable.value().op
        for variable in tf.global_variables()
        if variable.op in state and variable.op.type == "VariableV2"
    }
    earlier: list[_tf.Operation] = []
    for tower in towers:
        for op in tower.training.ops:
            if earlier and op not in state and any(tensor.op in state for tensor in op.inputs):
                if not any(op.name.startswith(f"{variable.name}/") for variable in state):  # Initializers.
                    _tf.run_after(op, earlier)
        earlier = [getattr(update, "op", update) for update in tower.training.update_ops] or earlier


class Team:
    """The towers that share one batch, each weighted by the size of its share."""

    def __init__(self, towers: Sequence[Tower]) -> None:
        self.towers = towers
        self.examples = tf.add_n([tower.size for tower in towers])
        self._weights = [tf.cast(tower.size, tf.float64) / tf.cast(self.examples, tf.float64) for tower in towers]
        self._regularizers = [tf.convert_to_tensor(loss) for loss in tf.losses.get_regularization_losses()]

    def feeds(self, batch: Mapping[str, Any]) -> dict[_tf.Tensor, Any]:
        shares = {key: np.array_split(values, len(self.towers)) for key, values in batch.items()}
        return {tensor: shares[key][i] for i, tower in enumerate(self.towers) for key, tensor in tower.inputs.items()}

    def scores(self, is_training: bool) -> dict[str, _tf.Tensor]:
        """The loss, regularisers included, and the metrics, as means over the whole batch."""
        each = [self._scores_of(tower, is_training) for tower in self.towers]
        return {
            name: gradients.weighted_sum([tf.cast(scores[name], tf.float64) for scores in each], self._weights)
            for name in each[0]
        }

    def train_op(self, loss: _tf.Tensor, optimizer: Any, clip_value: float | None) -> _tf.Tensor:
        check_optimizer(optimizer)
        losses = [self._scores_of(tower, True)["loss"] for tower in self.towers]
        update_ops = [op for tower in self.towers for op in tower.training.update_ops]
        return create_train_op(
            loss,
            _PerTowerGradients(optimizer, losses, self._weights, clip_value),
            update_ops=update_ops + tf.get_collection(tf.GraphKeys.UPDATE_OPS),
            summarize_gradients=True,
            colocate_gradients_with_ops=True,
        )

    def _scores_of(self, tower: Tower, is_training: bool) -> dict[str, _tf.Tensor]:
        scores = dict((tower.training if is_training else tower.evaluation).scores)
        for regularizer in self._regularizers:
            scores["loss"] += as_dtype(regularizer, scores["loss"].dtype)
        return scores


class _PerTowerGradients:
    """An optimizer whose gradient is the weighted mean of the towers' own, each clipped first."""

    def __init__(self, optimizer: Any, losses: list[_tf.Tensor], weights: list[_tf.Tensor], clip_value: float | None):
        self.apply_gradients = optimizer.apply_gradients
        self._optimizer = optimizer
        self._losses = losses
        self._weights = weights
        self._clip_value = clip_value

    def compute_gradients(self, _mean_loss: _tf.Tensor, variables: list[_tf.Variable], **options: Any) -> Pairs:
        by_tower = []
        for loss in self._losses:
            own = [gradient for gradient, _ in self._optimizer.compute_gradients(loss, variables, **options)]
            limit = self._clip_value
            by_tower.append(own if limit is None else [gradients.clip_by_value(gradient, limit) for gradient in own])
        return [
            (gradients.weighted_sum(terms, self._weights), variable) for *terms, variable in zip(*by_tower, variables)
        ]
