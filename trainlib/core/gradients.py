"""Transforms on lists of (gradient, variable) pairs. Sparse gradients behave as their dense equivalent would."""

from __future__ import annotations

import collections
import difflib
import functools
from typing import Any, Callable, Iterable, List, Mapping, Sequence, Tuple

import tensorflow.compat.v1 as tf

from trainlib.core._tf import as_variable
from trainlib.core.arguments import Gradient, Scalar, as_dtype, check_clip_limit, distinct, graph_mode_only

Pair = Tuple[Gradient, tf.Variable]
Pairs = List[Pair]
Transform = Callable[[Pairs], Pairs]


def as_pairs(grads_and_vars: Iterable[Pair]) -> Pairs:
    pairs = list(grads_and_vars) if isinstance(grads_and_vars, Iterable) else [grads_and_vars]
    if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"Expected a list of (gradient, variable) pairs, not {grads_and_vars!r}.")
    return [(gradient, as_variable(variable)) for gradient, variable in pairs]


def values_of(gradient: Gradient) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else tf.convert_to_tensor(gradient)


def map_values(function: Callable[[tf.Tensor], tf.Tensor], gradient: Gradient) -> Gradient:
    """Apply an elementwise function that maps 0 to 0, keeping a sparse gradient sparse and None as None."""
    if gradient is None:
        return None
    values = function(values_of(gradient))
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


def merge_rows(gradient: Gradient) -> Gradient:
    """Sum the repeated rows of a sparse gradient. Anything non-linear needs this first."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, positions = tf.unique(gradient.indices)
    values = tf.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def scale(gradient: Gradient, factor: Scalar) -> Gradient:
    return map_values(lambda values: values * as_dtype(factor, values.dtype.base_dtype), gradient)


def global_norm(gradients: Iterable[Gradient]) -> tf.Tensor:
    """The L2 norm of all the gradients together, in float64, where no narrower type's square can overflow."""
    arrays = [values_of(merge_rows(gradient)) for gradient in gradients if gradient is not None]

    def norm_of(terms: Iterable[tf.Tensor]) -> tf.Tensor:
        return tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(term) for term in terms]))

    wide = [tf.cast(array, tf.float64) for array in arrays]
    norm = norm_of(wide)
    if all(array.dtype.base_dtype != tf.float64 for array in arrays):
        return norm
    small = tf.constant(2.0**-600, tf.float64)
    return tf.where(tf.is_finite(norm), norm, norm_of(tf.multiply(array, small) for array in wide) / small)


def _shrink(pairs: Pairs, factor: tf.Tensor) -> Pairs:
    # In two halves, because a factor such as 1e-40 is zero in float32.
    root = functools.lru_cache(maxsize=None)(functools.partial(tf.cast, tf.sqrt(factor)))

    def shrunk(values: tf.Tensor) -> tf.Tensor:
        half = root(values.dtype.base_dtype)
        return tf.raw_ops.Mul(x=tf.raw_ops.Mul(x=values, y=half), y=half)

    return [(map_values(shrunk, gradient), variable) for gradient, variable in pairs]


def _factor_to_fit(norm: tf.Tensor, max_norm: Scalar) -> tf.Tensor:
    limit = as_dtype(max_norm, tf.float64)
    if tf.is_tensor(max_norm):
        with tf.control_dependencies([tf.Assert(limit > 0, ["A clipping limit must be above 0, and is", limit])]):
            limit = tf.identity(limit)
    # A NaN norm gives 1, so that the bad gradient is still the only bad one when the guard names it.
    return tf.where(norm > limit, limit / norm, tf.ones_like(norm))


def clip_by_global_norm(pairs: Pairs, max_norm: Scalar, norm: tf.Tensor | None = None) -> Pairs:
    """g * min(1, max_norm / norm), where the norm is taken over all gradients together, unless it is given."""
    norm = global_norm(gradient for gradient, _ in pairs) if norm is None else norm
    return _shrink(pairs, _factor_to_fit(norm, max_norm))


def clip_gradient_norms(gradients_to_variables: Iterable[Pair], max_norm: Scalar) -> Pairs:
    """Clip each gradient on its own to an L2 norm of at most `max_norm`."""
    check_clip_limit("max_norm", max_norm)
    pairs = as_pairs(gradients_to_variables)
    return [pair if pair[0] is None else clip_by_global_norm([pair], max_norm)[0] for pair in pairs]


def clip_gradient_norms_fn(max_norm: Scalar) -> Transform:
    """`clip_gradient_norms` as a `transform_grads_fn`."""
    check_clip_limit("max_norm", max_norm)
    return functools.partial(clip_gradient_norms, max_norm=max_norm)


def clip_by_value(gradient: Gradient, limit: float) -> Gradient:
    """Clip entries to ±limit. Non-finite entries stay, for the guard to find."""
    return map_values(
        lambda values: tf.where(tf.is_finite(values), tf.clip_by_value(values, -limit, limit), values),
        merge_rows(gradient),
    )


def weighted_sum(gradients: Sequence[Gradient], weights: Sequence[Scalar]) -> Gradient:
    """Combine one variable's gradients from several replicas. A missing gradient counts as zero."""
    terms: list[Any] = [scale(gradient, weight) for gradient, weight in zip(gradients, weights) if gradient is not None]
    if not terms:
        return None
    if all(isinstance(term, tf.IndexedSlices) for term in terms):
        values = tf.concat([term.values for term in terms], 0)
        rows = tf.concat([tf.cast(term.indices, tf.int64) for term in terms], 0)
        return tf.IndexedSlices(values, rows, terms[0].dense_shape)
    return tf.add_n([tf.convert_to_tensor(term) for term in terms])


def add_noise(gradient: Gradient, noise_scale: Scalar, seed: Any = None) -> Gradient:
    """Add truncated normal noise to every entry, which makes a sparse gradient dense. A pair as `seed` fixes it."""
    if gradient is None:
        return None
    dense = tf.convert_to_tensor(gradient)
    sample = tf.truncated_normal if seed is None else functools.partial(tf.random.stateless_truncated_normal, seed=seed)
    return dense + scale(sample(tf.shape(dense), dtype=dense.dtype), noise_scale)


def _bare_name(key: Any) -> str:
    name = key if isinstance(key, str) else getattr(as_variable(key), "name", repr(key))
    return name[:-2] if name.endswith(":0") else name


def multipliers_for(
    trained: Sequence[tf.Variable], gradient_multipliers: Mapping[Any, Any], others: Iterable[tf.Variable] = ()
) -> list[Any]:
    """Each variable's multiplier, or None. A key may also name an untrained one, of the graph or of `others`."""
    if not isinstance(gradient_multipliers, Mapping):
        raise ValueError(f"gradient_multipliers must be a dict, not {gradient_multipliers!r}.")
    known = {_bare_name(variable) for variable in [*trained, *others, *tf.global_variables()]}
    # Outside a graph, several variables can have one name.
    name_counts = collections.Counter(map(_bare_name, distinct(trained)))
    found = {}
    for key, multiplier in gradient_multipliers.items():
        name = _bare_name(key)
        if name not in known:
            near = difflib.get_close_matches(name, sorted(known), cutoff=0.3) or sorted(known)[:5]
            raise ValueError(f"The gradient multiplier key {name!r} names no variable. Near matches: {near}.")
        if name_counts[name] > 1 and isinstance(key, str):
            raise ValueError(f"Several variables are called {name!r}. Give the multiplier under its variable's ref().")
        meant = id(as_variable(key)) if name_counts[name] > 1 else name
        if meant in found:
            raise ValueError(f"gradient_multipliers names the variable {name!r} twice.")
        found[meant] = multiplier
    return [found.get(id(variable), found.get(_bare_name(variable))) for variable in trained]


def apply_multipliers(pairs: Pairs, multipliers: Sequence[Any]) -> Pairs:
    return [
        (gradient if multiplier is None else scale(gradient, multiplier), variable)
        for (gradient, variable), multiplier in zip(pairs, multipliers)
    ]


@graph_mode_only
def multiply_gradients(grads_and_vars: Iterable[Pair], gradient_multipliers: Mapping[Any, Any]) -> Pairs:
    """Multiply chosen gradients. A key is a variable, or its name with or without ":0"."""
    pairs = as_pairs(grads_and_vars)
    multipliers = multipliers_for([variable for _, variable in pairs], gradient_multipliers)
    if not gradient_multipliers:
        raise ValueError("gradient_multipliers is empty.")
    for (gradient, variable), multiplier in zip(pairs, multipliers):
        if gradient is None and multiplier is not None:
            raise ValueError(f"{_bare_name(variable)!r} has a multiplier but no gradient: the loss does not use it.")
    return apply_multipliers(pairs, multipliers)


@graph_mode_only
def add_gradients_summaries(grads_and_vars: Iterable[Pair]) -> list[tf.Tensor]:
    """Add a histogram and a norm summary for each gradient, and return them."""
    return gradient_summaries(grads_and_vars, "_")


def gradient_summaries(grads_and_vars: Iterable[Pair], separator: str) -> list[tf.Tensor]:
    summaries = []
    for gradient, variable in as_pairs(grads_and_vars):
        if gradient is not None:
            name = _bare_name(variable)
            summaries.append(gradient_histogram(f"{name}{separator}gradient", gradient))
            summaries.append(tf.summary.scalar(f"{name}{separator}gradient_norm", global_norm([gradient])))
    return summaries


def gradient_histogram(tag: str, gradient: Gradient) -> tf.Tensor:
    # A histogram raises on NaN, and would do so ahead of the guard, or with the guard off.
    values = tf.reshape(values_of(merge_rows(gradient)), [-1])
    return tf.summary.histogram(tag, tf.gather(values, tf.where(tf.is_finite(values))))


def adaptive_clipping_fn(
    std_factor: Scalar = 2.0,
    decay: float = 0.95,
    static_max_norm: Scalar | None = None,
    global_step: tf.Variable | None = None,
    report_summary: bool = False,
    epsilon: float = 1e-8,
    name: str | None = None,
) -> Transform:
    """Clip by a limit that follows the recent gradients (Chorowski et al., arXiv:1412.1602).

    With moving averages of log(norm + epsilon), a global norm of exp(mean + std_factor * std) or more is scaled
    to exp(mean). The result never exceeds `static_max_norm`. With `global_step` n, the averages decay by
    min(decay, n / (n + 1)), so that they settle sooner.
    """
    if static_max_norm is not None:
        check_clip_limit("static_max_norm", static_max_norm)
    averages: dict[str, tf.Variable] = {}

    @graph_mode_only
    def clip_adaptively(grads_and_vars: Pairs) -> Pairs:
        pairs = as_pairs(grads_and_vars)
        norm = global_norm(gradient for gradient, _ in pairs)
        with tf.variable_scope(name, "AdaptiveMaxNorm"):
            keep = tf.cast(decay, tf.float32)
            if global_step is not None:
                steps = tf.cast(global_step, tf.float32)
                keep = tf.minimum(keep, steps / (steps + 1))
            log_norm = tf.cast(tf.log(norm + epsilon), tf.float32)
            mean = _moving_average(_average("mean", averages), log_norm, keep)
            variance = _moving_average(_average("sq_mean", averages), tf.square(log_norm), keep) - tf.square(mean)
            limit = tf.exp(mean + as_dtype(std_factor, tf.float64) * tf.sqrt(tf.maximum(variance, epsilon)))
        if report_summary:
            tf.summary.scalar("global_norm/adaptive_max_gradient_norm", limit)
        factor = tf.where(norm >= limit, tf.exp(mean) / norm, tf.ones_like(norm))
        if static_max_norm is not None:
            factor = tf.minimum(factor, _factor_to_fit(norm, static_max_norm))
        return _shrink(pairs, factor)

    return clip_adaptively


def _average(name: str, kept: dict[str, tf.Variable]) -> tf.Variable:
    with tf.init_scope():
        if tf.executing_eagerly():  # A tf.function may be traced again, and must then find the same variable.
            if name not in kept:
                kept[name] = tf.Variable(0.0, trainable=False, name=name, use_resource=True)
            return kept[name]
    return tf.get_variable(name, [], tf.float32, tf.zeros_initializer(), trainable=False)


def _moving_average(average: tf.Variable, value: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    old = average.read_value()
    new = tf.where(tf.is_finite(value), keep * old + (1 - keep) * value, old)
    return tf.cast(tf.assign(average, new), tf.float64)
