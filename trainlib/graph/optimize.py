"""`optimize_loss`: a train op from an optimizer's name, with noise, multipliers, clipping, decay and summaries."""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any, Callable, Iterable, Mapping

import tensorflow.compat.v1 as tf

from trainlib.core import gradients
from trainlib.core.arguments import Scalar, as_dtype, check_clip_limit, check_non_negative, graph_mode_only, is_number
from trainlib.core.gradients import Pairs
from trainlib.graph.keras_checks import refuse_keras_optimizer
from trainlib.graph.train_op import assemble_update, distinct_variables

OPTIMIZER_CLS_NAMES: dict[str, Callable[..., Any]] = {
    "Adagrad": tf.train.AdagradOptimizer,
    "Adam": tf.train.AdamOptimizer,
    "Ftrl": tf.train.FtrlOptimizer,
    "Momentum": functools.partial(tf.train.MomentumOptimizer, momentum=0.9),
    "RMSProp": tf.train.RMSPropOptimizer,
    "SGD": tf.train.GradientDescentOptimizer,
}
OPTIMIZER_SUMMARIES = ["learning_rate", "loss", "gradients", "gradient_norm", "global_gradient_norm"]
_DEFAULT_SUMMARIES = ["learning_rate", "loss", "global_gradient_norm"]


@graph_mode_only
def optimize_loss(
    loss: tf.Tensor,
    global_step: tf.Variable,
    learning_rate: Scalar,
    optimizer: Any,
    gradient_noise_scale: Scalar | None = None,
    gradient_multipliers: Mapping[Any, Any] | None = None,
    clip_gradients: Any = None,
    learning_rate_decay_fn: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None,
    update_ops: Iterable[tf.Operation] | None = None,
    variables: Iterable[tf.Variable] | None = None,
    name: str | None = None,
    summaries: Iterable[str] | None = None,
    colocate_gradients_with_ops: bool = False,
    increment_global_step: bool = True,
    *,
    check_numerics: bool = True,
) -> tf.Tensor:
    """Return a train op that adds noise, multiplies, clips and applies the gradients, in that order.

    Example:
        train_op = optimize_loss(loss, global_step, 1e-3, "Adam", clip_gradients=5.0)

    Args:
        loss: A scalar tensor.
        global_step: The step variable. None means the graph's, if it has one.
        learning_rate: A number, a scalar tensor or a variable. None if `optimizer` brings its own.
        optimizer: A key of `OPTIMIZER_CLS_NAMES`, an optimizer class or instance, or a function that returns one.
            The function gets the learning rate, unless that is None.
        gradient_noise_scale: The scale of truncated normal noise to add.
        gradient_multipliers: Factors, by variable or variable name.
        clip_gradients: The largest global norm, or a function on the (gradient, variable) pairs.
        learning_rate_decay_fn: Maps (learning_rate, global_step) to the learning rate to use.
        update_ops: As in `create_train_op`, as is `check_numerics`.
        variables: The variables to train. None means all trainable ones.
        name: The variable scope, "OptimizeLoss" by default.
        summaries: Some of `OPTIMIZER_SUMMARIES`. By default the loss, the decayed learning rate and the global norm.
        colocate_gradients_with_ops: Place each gradient with its forward op.
        increment_global_step: Whether the op adds one to `global_step`.
    """
    loss = tf.convert_to_tensor(loss)
    if not loss.shape.is_compatible_with([]):
        raise ValueError(f"loss must be a scalar, but has shape {loss.shape}.")
    if global_step is None:
        global_step = tf.train.get_global_step()
    else:
        tf.train.assert_global_step(global_step)
    if clip_gradients is not None and not callable(clip_gradients):
        check_clip_limit("clip_gradients", clip_gradients)
    wanted = _DEFAULT_SUMMARIES if summaries is None else list(summaries)
    unknown = [summary for summary in wanted if summary not in OPTIMIZER_SUMMARIES]
    if unknown:
        raise ValueError(f"Unknown summaries {unknown}. Choose from {OPTIMIZER_SUMMARIES}.")
    if learning_rate_decay_fn is not None and (learning_rate is None or isinstance(optimizer, tf.train.Optimizer)):
        warnings.warn(
            "learning_rate_decay_fn has no effect, because the optimizer brings its own learning rate. To apply the "
            "decay, pass learning_rate, and the optimizer as a name, a class or a function of the learning rate.",
            stacklevel=3,
        )

    with tf.variable_scope(name, "OptimizeLoss"):
        learning_rate = _as_tensor(learning_rate)
        if learning_rate is not None and learning_rate_decay_fn is not None:
            if global_step is None:
                raise ValueError("learning_rate_decay_fn needs a global_step, and the graph has none.")
            learning_rate = learning_rate_decay_fn(learning_rate, global_step)
            if "learning_rate" in wanted:
                tf.summary.scalar("learning_rate", learning_rate)
        optimizer = _make_optimizer(optimizer, learning_rate)

        pairs = optimizer.compute_gradients(
            loss, distinct_variables(variables), colocate_gradients_with_ops=colocate_gradients_with_ops
        )
        if all(gradient is None for gradient, _ in pairs):
            raise ValueError(f"The loss depends on none of {[variable.name for _, variable in pairs]}.")
        if gradient_noise_scale is not None:
            pairs = [(gradients.add_noise(gradient, gradient_noise_scale), variable) for gradient, variable in pairs]
        if gradient_multipliers is not None:
            factors = gradients.multipliers_for([variable for _, variable in pairs], gradient_multipliers)
            pairs = gradients.apply_multipliers(pairs, factors)
        pairs = _clip(pairs, clip_gradients, summarize=bool({"global_gradient_norm", "gradient_norm"} & set(wanted)))
        _summarize_step(loss, pairs, wanted)
        counter = global_step if increment_global_step else None
        return assemble_update(loss, pairs, optimizer, counter, update_ops, check_numerics, name="train")


def _as_tensor(learning_rate: Scalar) -> tf.Tensor:
    if learning_rate is None:
        return None
    check_non_negative("learning_rate", learning_rate)
    if not is_number(learning_rate):
        value = tf.convert_to_tensor(learning_rate)
        return value if value.dtype.is_floating else tf.cast(value, tf.float32)
    if math.isinf(learning_rate):
        raise ValueError("learning_rate must be finite.")
    # Checkpoints keep this variable so that the originals can load them. Training does not read it:
    # a restore would bring back the old value.
    initializer = tf.constant_initializer(float(learning_rate))
    saved = tf.get_variable("learning_rate", [], initializer=initializer, trainable=False)
    return tf.constant(float(learning_rate), saved.dtype.base_dtype, name="initial_rate")


def _make_optimizer(optimizer: Any, learning_rate: tf.Tensor) -> Any:
    refuse_keras_optimizer(optimizer)
    if learning_rate is None and isinstance(optimizer, (str, type)):
        raise ValueError(f"The optimizer {optimizer!r} needs a learning_rate.")
    if isinstance(optimizer, str):
        if optimizer not in OPTIMIZER_CLS_NAMES:
            raise ValueError(f"Unknown optimizer {optimizer!r}. Choose from {sorted(OPTIMIZER_CLS_NAMES)}.")
        optimizer = OPTIMIZER_CLS_NAMES[optimizer](learning_rate=learning_rate)
    elif isinstance(optimizer, type) and issubclass(optimizer, tf.train.Optimizer):
        optimizer = optimizer(learning_rate=learning_rate)
    elif callable(optimizer):
        optimizer = optimizer() if learning_rate is None else optimizer(learning_rate)
    refuse_keras_optimizer(optimizer)
    if not isinstance(optimizer, tf.train.Optimizer):
        raise ValueError(
            "optimizer must be a name, a tf.compat.v1.train.Optimizer class or instance, or a function that "
            f"returns an instance. Got {optimizer!r}."
        )
    return optimizer


def _clip(pairs: Pairs, clip: Any, summarize: bool) -> Pairs:
    """The summaries and the clipping share one norm: each further one costs as much as the rest of the train op."""
    by_norm = clip is not None and not callable(clip)
    norm = gradients.global_norm(gradient for gradient, _ in pairs) if summarize or by_norm else None
    if summarize:
        tf.summary.scalar("global_norm/gradient_norm", norm)
    if clip is None:
        return pairs
    pairs = gradients.clip_by_global_norm(pairs, clip, norm) if by_norm else gradients.as_pairs(clip(pairs))
    if summarize:
        after = tf.minimum(norm, as_dtype(clip, tf.float64)) if by_norm else gradients.global_norm(g for g, _ in pairs)
        tf.summary.scalar("global_norm/clipped_gradient_norm", after)
    return pairs


def _summarize_step(loss: tf.Tensor, pairs: Pairs, wanted: list[str]) -> None:
    if "loss" in wanted:
        tf.summary.scalar("loss", loss)
    for gradient, variable in pairs:
        name = variable.name.replace(":", "_")
        if gradient is not None and "gradients" in wanted:
            gradients.gradient_histogram(f"gradients/{name}", gradient)
        if gradient is not None and "gradient_norm" in wanted:
            tf.summary.scalar(f"gradient_norm/{name}", gradients.global_norm([gradient]))
