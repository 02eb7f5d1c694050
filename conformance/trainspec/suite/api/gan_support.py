"""Builds the fixture GANs with a target's functions."""

from __future__ import annotations

import collections
import inspect
import itertools
from typing import Any, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.oracle import gans as oracle
from trainspec.spec.comparison import assert_close
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.tolerances import TOLERANCES, Tolerance
from trainspec.suite.api.helpers import sgd, variable
from trainspec_fixtures import gans
from trainspec_fixtures.gans import Batch

FLOAT32 = TOLERANCES["float32"]
# For each kind, the options that bring every output of its discriminator into the losses.
FULL_LOSS: dict[str, dict[str, Any]] = {
    "gan": {"family": "least_squares"},
    "infogan": {"mutual_information_penalty_weight": 0.7},
    "acgan": {"aux_cond_generator_weight": 0.6, "aux_cond_discriminator_weight": 0.8},
    "cyclegan": {"cycle_consistency_loss_weight": 2.0},
    "stargan": {"gradient_penalty_weight": 0.5, "reconstruction_loss_weight": 2.0},
}


class Gaussian:
    """All that an InfoGAN may ask of a distribution."""

    def __init__(self, mean: Any) -> None:
        self.mean = mean

    def log_prob(self, value: Any) -> Any:
        return -tf.square(value - self.mean) / 2


class CallableObject:
    """A network with no `__name__`."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *inputs: Any) -> Any:
        return self._function(*inputs)


def constant_batch(data: Batch, dtype: Any = np.float32) -> Batch:
    return Batch(*(tf.constant(part.astype(dtype)) for part in data))


def numbered_batches(first: int = 0) -> Iterator[Batch]:
    return map(gans.batch, itertools.count(first))


def streamed(batches: Iterator[Batch], dtype: Any = np.float32) -> Batch:
    """Tensors that take the next batch in every run that reads them."""
    parts = tf.py_func(lambda: [part.astype(dtype) for part in next(batches)], [], [dtype] * len(Batch._fields))
    for part, example in zip(parts, gans.batch()):
        part.set_shape(example.shape)
    return Batch(*parts)


class Gan:
    """A fixture GAN of any kind. `model` is what the target made of it.

    Args:
        api: The target's names.
        kind: One of `KINDS`.
        data: A batch of tensors.
        resource: The kind of variable.
        regularized: Give each network's `w` a regularizer.
        counted: Make each call of a network add an update op, which adds one to its variable `updates`.
        patches: Spread each logit over a grid.
        wrap: Applied to both network functions.
        **model_options: For the target's model function.
    """

    def __init__(
        self,
        api: Any,
        kind: str = "gan",
        data: Batch | None = None,
        *,
        resource: bool = True,
        regularized: bool = False,
        counted: bool = False,
        patches: bool = False,
        wrap: Any = lambda function: function,
        **model_options: Any,
    ) -> None:
        self.api, self.kind = api, kind
        self.data = data = data or constant_batch(gans.batch())
        self.calls: collections.Counter[str] = collections.Counter()
        self._resource, self._regularized, self._counted, self._patches = resource, regularized, counted, patches
        inputs = {
            "gan": (data.real, data.noise),
            "infogan": (data.real, [data.noise], [data.code]),
            "acgan": (data.real, data.noise, data.labels),
            "cyclegan": (data.noise, data.real),
            "stargan": (data.real, data.labels),
        }[kind]
        build = getattr(api, f"{kind}_model")
        self.model = build(wrap(self._generator), wrap(self._discriminator), *inputs, **model_options)
        if kind == "stargan":
            self.model = self.model._replace(generated_data_domain_target=data.targets)
        self.halves = [self.model.model_x2y, self.model.model_y2x] if kind == "cyclegan" else [self.model]

    def _layer(self, inputs: Any, width: int) -> tuple[Any, Any]:
        scope = tf.get_variable_scope().name
        self.calls[scope] += 1

        def weight(name: str, shape: tuple[int, ...], regularizer: Any = None) -> Any:
            value = tf.constant_initializer(gans.initial_weight(f"{scope}/{name}", shape))
            return tf.get_variable(name, shape, inputs.dtype, value, regularizer, use_resource=self._resource)

        def l2(value: Any) -> Any:
            return gans.REGULARIZATION * tf.reduce_sum(tf.square(value))

        if self._counted:
            updates = variable("updates", 0, self._resource, trainable=False)
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, updates.assign_add(1, use_locking=True, read_value=False))
        w = weight("w", (inputs.shape.as_list()[1], width), l2 if self._regularized else None)
        return tf.matmul(inputs, w), weight("b", (width,))

    def _generator(self, inputs: Any, domains: Any = None) -> Any:
        if domains is not None:
            # The first call gets random domains. Fixed ones stand in for them, so that the oracle can follow.
            inputs = [inputs, domains if self.calls else self.data.targets]
        product, bias = self._layer(tf.concat(inputs, 1) if isinstance(inputs, list) else inputs, gans.WIDTH)
        return tf.tanh(product + bias)

    def _discriminator(self, data: Any, condition: Any) -> Any:
        product, bias = self._layer(data, 1 + gans.CLASSES)
        if self.kind != "stargan":
            product *= 1 + (condition[0] if self.kind == "infogan" else condition)[:, :1] / 2
        logits, extra = tf.split(product + bias, [1, gans.CLASSES], 1)
        if self._patches:
            logits = tf.tile(logits[:, :, None, None], [1, 2, 2, 1])
        if self.kind in ("gan", "cyclegan"):
            return logits
        return logits, [Gaussian(extra)] if self.kind == "infogan" else extra

    def loss(self, family: str | None = None, **options: Any) -> Any:
        build = getattr(self.api, f"{self.kind}_loss" if self.kind in ("cyclegan", "stargan") else "gan_loss")
        if family:
            for role in ("generator", "discriminator"):
                name = f"{family}_{role}_loss"
                if self.kind == "stargan":
                    wrapper = getattr(self.api.losses, f"stargan_{role}_loss_wrapper")
                    options[f"{role}_loss_fn"] = wrapper(getattr(self.api.losses.wargs, name))
                else:
                    options[f"{role}_loss_fn"] = getattr(self.api.losses, name)
        if "reduction" in options:
            need_parameter(self.api.gan_loss, "reduction")
        return build(self.model, **options)

    def by_scope(self, loss: Any) -> dict[str, Any]:
        """The tensors of a `GANLoss` or a `CycleGANLoss`, by their network's scope."""
        return {
            getattr(half, f"{role}_scope").name: getattr(half_loss, f"{role}_loss")
            for half, half_loss in zip(self.halves, loss if self.kind == "cyclegan" else [loss])
            for role in ("generator", "discriminator")
        }

    def train_ops(self, optimizers: Any = None, loss: Any = None, **options: Any) -> Any:
        """Train ops for the full loss, by default with the oracle's optimizers."""
        optimizers = optimizers or [sgd(rate) for rate in oracle.RATES.values()]
        return self.api.gan_train_ops(self.model, loss or self.loss(**FULL_LOSS[self.kind]), *optimizers, **options)

    def race_free_train_ops(self, **loss_options: Any) -> Any:
        """Train ops that read every resource variable before they write any, so that ops run together cannot race."""
        loss = self.loss(**{**FULL_LOSS[self.kind], **loss_options})

        def after_losses(pairs: Any) -> Any:
            with tf.control_dependencies(list(self.by_scope(loss).values())):
                return [(tf.identity(gradient), variable) for gradient, variable in pairs]

        return self.train_ops(loss=loss, transform_grads_fn=after_losses)


def need_parameter(function: Any, name: str) -> None:
    """tf.contrib.gan lacks some options that TF-GAN added later."""
    parameters = inspect.signature(function).parameters
    if name not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        raise Unsupported(f"option {name}")


def hooks_fn(api: Any, schedule: str, steps: tuple[int, int]) -> Any:
    return getattr(api, f"get_{schedule}_train_hooks")(api.GANTrainSteps(*steps))


def assert_trained(
    state: dict[str, Any], kind: str, steps: Any, batches: Any = None, tolerance: Tolerance = FLOAT32, **options: Any
) -> None:
    """The weights in `state` are the oracle's after `steps` on the full loss."""
    __tracebackhide__ = True
    expected = oracle.trained(kind, steps, batches or itertools.repeat(gans.batch()), **FULL_LOSS[kind], **options)
    assert state, "The run did not reach its end."
    assert_close({name: state[name] for name in expected}, expected, "the weights", tolerance)


def changed(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    return {name for name in before if not np.array_equal(before[name], after[name])}


def summary_tags() -> set[str]:
    return {summary.op.name for summary in tf.get_collection(tf.GraphKeys.SUMMARIES)}
