"""Options in pairs, in TensorFlow 2 mode."""

import itertools
import sys

import numpy as np
import pytest
import tensorflow as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.spec.tolerances import TOLERANCES
from trainspec.suite.api.eager.models import descent, each, flat, ones, saved_steps, sgd
from trainspec.suite.api.helpers import Terminal
from trainspec.suite.pairs import in_pairs

FLOAT32 = TOLERANCES["float32"]


@requirement("PAIR-034", SAFETY, sources.OURS, quick=None)
@in_pairs(
    "transform_grads_fn accumulate gradient_multipliers clip_gradients gradient_noise_scale learning_rate_decay_fn "
    "decay_by skip_overflows jit_compile",
    needs={"decay_by": "learning_rate_decay_fn"},
)
def test_create_train_step(api, given):
    """Each option of `create_train_step` has its effect, with and without each other one."""
    a, b, idle = (tf.Variable(0.0, name=name) for name in ("a", "b", "idle"))
    compiled = set()

    def loss_fn(batch):
        compiled.add(tf.__internal__.get_enclosing_xla_context() is not None)
        return batch * (3 * a + 4 * b) + 0 * idle

    options = given.pick(
        api.create_train_step,
        transform_grads_fn=lambda pairs: [(gradient / 2, weight) for gradient, weight in pairs],
        accumulate=2,
        gradient_multipliers={"a": 0.25},
        clip_gradients=6.0,
        gradient_noise_scale=1e-8,
        learning_rate_decay_fn=lambda rate, step: rate / tf.cast(1 + step, tf.float32),
        decay_by="epoch",
        skip_overflows=True,
        jit_compile=True,
    )
    step, batches = api.create_train_step(loss_fn, sgd(1.0), [a, b, idle], **options), np.float32([1, 2, 3, 4])
    api.fit(step, tf.data.Dataset.from_tensor_slices(batches), None, epochs=2)
    windows, expected = batches.reshape(-1, options.get("accumulate", 1)).mean(1), np.zeros(2)
    for update, (epoch, mean) in enumerate(itertools.product(range(2), windows)):
        gradient = mean * np.array([0.75 if "gradient_multipliers" in given else 3, 4])
        gradient *= min(1, options.get("clip_gradients", np.inf) / np.linalg.norm(gradient))
        count = (epoch if "decay_by" in given else update) * ("learning_rate_decay_fn" in given)
        expected -= gradient / (1 + ("transform_grads_fn" in given)) / (1 + count)
    assert_close(np.array([a, b]), expected, "the weights", FLOAT32)
    assert (idle.numpy() != 0, compiled) == ("gradient_noise_scale" in given, {"jit_compile" in given})
    try:
        step(tf.constant(np.inf))
    except tf.errors.InvalidArgumentError:
        assert "skip_overflows" not in given
    else:
        assert "skip_overflows" in given


@requirement("PAIR-035", SAFETY, sources.OURS, quick=None)
@in_pairs(
    "steps epochs validation handlers metrics_fn validate_every save_every log_every keep_checkpoints restore_best "
    "progress",
    needs={
        "metrics_fn": "validation",
        "validate_every": "validation",
        "keep_checkpoints": "save_every",
        "restore_best": "validation handlers epochs",
    },
)
def test_fit(api, given, tmp_path, monkeypatch):
    """Each option of `fit` has its effect, with and without each other one."""
    (step, weight), seen = descent(api), []
    options = given.pick(
        api.fit,
        steps=5,
        epochs=2,
        validation=ones(1),
        handlers=[each(api, seen.append), api.BestCheckpoint()] if "validation" in given else [each(api, seen.append)],
        metrics_fn=lambda batch: {"seven": 7 * batch},
        validate_every=2,
        save_every=1,
        log_every=2,
        keep_checkpoints=3,
        restore_best=True,
        progress=False,
    )
    monkeypatch.setattr(sys, "stderr", Terminal())
    history = api.fit(step, ones(3), tmp_path, **options)
    steps = list(range(1, 6 if "steps" in given else 7 if "epochs" in given else 4))
    validated = [at for at in steps if "validation" in given and at % options.get("validate_every", 3) == 0]
    assert history["step"] == [at for at in steps if at % options.get("log_every", 100) == 0 or at == steps[-1]]
    assert history.get("val_step", []) == validated
    assert history.get("val_seven", []) == [7] * len(validated) * ("metrics_fn" in given)
    assert seen == steps * ("handlers" in given)
    saved = [0, *steps] if "save_every" in given else [0, steps[-1]]
    assert saved_steps(tmp_path) == saved[-options.get("keep_checkpoints", 5) :]
    assert weight.numpy() == -(validated[0] if "restore_best" in given else steps[-1])
    assert ("step/s" in sys.stderr.getvalue()) == ("progress" not in given)
    if {"steps", "epochs"} <= given:
        assert api.fit(step, ones(3), tmp_path, **{**options, "steps": 9})["step"] == [6]


@requirement("PAIR-036", SAFETY, sources.OURS, quick=None)
@in_pairs("generator_loss_fn discriminator_loss_fn train_steps joint gradient_penalty_weight noise_dims")
def test_create_gan_step(api, given):
    """Each option of `create_gan_step` has its effect, with and without each other one.

    G(z) = g for any z, D(x) = d * x, and the real data is 5.
    """
    keras, rate, g, d = tf.keras, 0.0625, 2.0, 3.0
    units = [keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(n)) for n in (g, d)]
    deaf = keras.layers.Lambda(lambda noise: 0 * noise[:, :1] + 1)
    networks = keras.Sequential([keras.Input((3,)), deaf, units[0]]), keras.Sequential([keras.Input((1,)), units[1]])
    options = given.pick(
        api.create_gan_step,
        generator_loss_fn=lambda gan: 2 * api.losses.wasserstein_generator_loss(gan),
        discriminator_loss_fn=lambda gan: api.losses.wasserstein_discriminator_loss(gan) / 2,
        train_steps=(2, 3),
        joint=True,
        gradient_penalty_weight=0.25,
        noise_dims=3,
    )
    step, real = api.create_gan_step(*networks, sgd(rate), sgd(rate), **options), tf.fill([2, 1], 5.0)
    cycles = {(False, False): "d g", (False, True): "dg", (True, False): "d d d g g", (True, True): "dg dg d"}
    for turn in cycles["train_steps" in given, "joint" in given].split() * 2:
        step(real if "noise_dims" in given else (tf.zeros([2, 3]), real))
        by_g = -d * (1 + ("generator_loss_fn" in given))
        by_d = (g - 5) / (1 + ("discriminator_loss_fn" in given)) + (d - 1) / 2 * ("gradient_penalty_weight" in given)
        g, d = g - rate * by_g * ("g" in turn), d - rate * by_d * ("d" in turn)
        assert_close(flat(*networks), np.array([g, d]), "the weights", FLOAT32)


@requirement("PAIR-037", SAFETY, sources.OURS, quick=None)
@in_pairs("score factor patience min_delta mode")
def test_plateau(api, given):
    """Each option of `ReduceRateOnPlateau` has its effect, with and without each other one."""
    options = given.pick(api.ReduceRateOnPlateau, score="error", factor=0.25, patience=2, min_delta=1.0, mode="max")
    wave = [5, 4.75, 4.5, 4.25, 4, 5, 5.25, 5.5, 5.75, 6, 6, 6, 6, 2, 2, 2, 2]
    scores = {"loss": wave, "error": [4, 4, *wave[:-2]]}
    rounds = (dict(zip(scores, values)) for values in zip(*scores.values()))
    handlers = [api.ReduceRateOnPlateau(**options)]
    history = api.fit(descent(api)[0], ones(1), None, len(wave), None, lambda: next(rounds), handlers, log_every=1)
    rate, best, waited, rates = 1.0, np.inf, 0, []
    for score in scores[options.get("score", "loss")]:
        rates.append(rate)
        cost = -score if "mode" in given else score
        best, waited = (cost, 0) if cost < best - options.get("min_delta", 0) else (best, waited + 1)
        if waited == options.get("patience", 3):
            rate, waited = rate * options.get("factor", 0.5), 0
    assert history["learning_rate"] == pytest.approx(rates)
