"""Options in pairs: iteration messages, the driver and the trainer of towers."""

import itertools
import os
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.scenario import Optimizer
from trainspec.spec.tolerances import TOLERANCES
from trainspec.suite.api.applications import Chaser, Watcher, label, saved_steps
from trainspec.suite.api.helpers import summaries_in, variable
from trainspec.suite.api.pairs.serving import ABSENT_DEVICE, SOFT_PLACEMENT
from trainspec.suite.api.towered import descend, examples, gradients_of, regression, weight
from trainspec.suite.pairs import in_pairs

VALIDATION = {"validation_every_n": "final_iter", "validation_max_iter": "validation_every_n"}


def labels_of(options, last, rounds):
    every, rounds = options.get("validation_every_n"), options.get("validation_max_iter", rounds)
    steps = range(options.get("initial_iter", 0) + 1, last + 1)
    return [each for step in steps for each in [f"T{step}"] + [f"V{step}"] * rounds * bool(every and not step % every)]


@requirement("PAIR-019", CORE, sources.NIFTYNET)
@in_pairs(
    "initial_iter final_iter validation_every_n validation_max_iter is_training_action",
    needs={**VALIDATION, "initial_iter": "final_iter", "validation_every_n": "final_iter validation_max_iter"},
)
def test_message_generator(api, given):
    """Each option of `IterationMessageGenerator` has its effect, with and without each other one."""
    values = {"initial_iter": 2, "final_iter": 7, "validation_every_n": 3, "validation_max_iter": 2}
    options = given.pick(api.IterationMessageGenerator, **values)
    labels = [label(message) for message in api.IterationMessageGenerator(**options)()]
    assert labels == labels_of(options, options.get("final_iter", 0), 0)
    if "is_training_action" in given:
        messages = api.IterationMessageGenerator(is_training_action=False, **options)()
        assert [label(message) for message in itertools.islice(messages, 9)] == [f"I{step}" for step in range(9)]


DRIVER = "initial_iter validation_every_n validation_max_iter handlers coordinator scaffold config"


@requirement("PAIR-020", SAFETY, sources.OURS, quick=None)
@in_pairs(
    f"final_iter model_dir save_every_n tensorboard_every_n {DRIVER}",
    needs={
        **dict.fromkeys([*DRIVER.split(), "model_dir"], "final_iter"),
        **dict.fromkeys(["save_every_n", "tensorboard_every_n"], "model_dir"),
        **VALIDATION,
    },
)
def test_driver(api, logdir, given):
    """Each option of `ApplicationDriver` has its effect, with and without each other one."""
    labels, watcher, coordinator, started = [], Watcher(), tf.train.Coordinator(), []

    def before(message):
        labels.append(label(message))
        if labels[-1] == "T7":
            coordinator.request_stop()

    with tf.device(ABSENT_DEVICE if "config" in given else ""):
        variable("pinned", 0, trainable=False)
    options = given.pick(
        api.ApplicationDriver,
        model_dir=logdir,
        initial_iter=2,
        final_iter=9,
        validation_every_n=3,
        validation_max_iter=2,
        save_every_n=4,
        tensorboard_every_n=2,
        handlers=[watcher],
        coordinator=coordinator,
        scaffold=tf.train.Scaffold(init_fn=lambda *_: started.append(1)),
        config=SOFT_PLACEMENT,
    )
    api.ApplicationDriver(Chaser(api, before), **options).train()
    last = 7 if "coordinator" in given else options.get("final_iter", 0)
    assert labels == labels_of(options, last, 1)
    assert watcher.iterations.split() == labels * ("handlers" in given) and len(started) == ("scaffold" in given)
    steps = range(options.get("initial_iter", 0) + 1, last + 1) if "model_dir" in given else []
    saved = [step for step in steps if step == last or not step % options.get("save_every_n", last + 1)]
    assert [step for step in saved_steps(logdir) if step != 2] == saved
    written = summaries_in(os.path.join(logdir, "training")).get("loss", {})
    assert list(written) == [step for step in steps if not step % options.get("tensorboard_every_n", 1)]


INTERVALS = {"validation": 2, "metrics": 3, "gradient_summaries": 4, "trace": 5, "save": 5}


@requirement("PAIR-021", SAFETY, sources.OURS, quick=None)
@in_pairs(
    "validation_data test_data model_dir batch_size epochs optimizer learning_rate decay_every_epochs "
    f"min_learning_rate clip_value seed handlers scaffold config {' '.join(f'{name}_every_n' for name in INTERVALS)}",
    needs={
        **{f"{name}_every_n": "model_dir epochs" for name in INTERVALS},
        "validation_every_n": "validation_data model_dir epochs",
        "decay_every_epochs": "epochs",
        "min_learning_rate": "decay_every_epochs",
    },
)
def test_trainer(api, logdir, given):
    """Each option of `ModelTrainer` has its effect, with and without each other one."""
    data, watcher, started, batches, kernels = examples(40), Watcher(), [], [], []

    def model(batch, is_training):
        noted = tf.py_func(
            lambda rows, kernel: batches.append(list(rows)) or kernels.append(kernel.copy()),
            [batch["id"], weight("kernel")],
            [],
        )
        with tf.control_dependencies([noted] if is_training else []):
            return regression({name: tf.identity(values) for name, values in batch.items()}, is_training)

    options = given.pick(
        api.ModelTrainer,
        validation_data=examples(3, seed=1),
        test_data=examples(3, seed=2),
        model_dir=logdir,
        batch_size=16,
        epochs=3,
        optimizer=tf.train.GradientDescentOptimizer,
        learning_rate=0.02,
        decay_every_epochs=1,
        min_learning_rate=5e-4,
        clip_value=0.05,
        seed=3,
        handlers=[watcher],
        scaffold=tf.train.Scaffold(init_fn=lambda *_: started.append(1)),
        config=SOFT_PLACEMENT,
        **{f"{name}_every_n": steps for name, steps in INTERVALS.items()},
    )
    results = api.ModelTrainer(
        [api.Tower(model, data, ABSENT_DEVICE if "config" in given else "")], data, **options
    ).train()
    sizes, epochs = [16, 16, 8] if "batch_size" in given else [32, 8], options.get("epochs", 1)
    assert list(map(len, batches)) == sizes * epochs and len(started) == ("scaffold" in given)
    assert sum(message.is_training for message in watcher.messages) == len(batches) * ("handlers" in given)
    assert set(results) == {"training", *(name for name in ("validation", "test") if f"{name}_data" in given)}
    assert_trained(kernels, batches, data, options, len(sizes))
    assert_written(logdir, options, len(sizes), len(batches))

    # The default seed is 0, and it alone decides the first order.
    first, batches[:] = batches[0][:8], []
    with tf.Graph().as_default():
        api.ModelTrainer([api.Tower(model, data)], data, seed=options.get("seed", 0)).train()
    assert first == batches[0][:8]


def assert_trained(kernels, batches, data, options, per_epoch):
    def clipped(weights, rows):
        limit = options.get("clip_value", 5)
        return {name: np.clip(gradient, -limit, limit) for name, gradient in gradients_of(weights, data, rows).items()}

    cuts = np.arange(len(batches)) // (per_epoch * options.get("decay_every_epochs", 10))
    rates = np.maximum(options.get("learning_rate", 1e-3) * 0.1**cuts, options.get("min_learning_rate", 1e-5))
    optimizer = Optimizer("sgd") if "optimizer" in options else Optimizer("adam", beta1=0.9, beta2=0.999, epsilon=1e-8)
    course = [weights["kernel"] for weights in descend(batches, clipped, optimizer, rates)[:-1]]
    assert_close(np.diff(kernels, axis=0), np.diff(course, axis=0), "the kernel's moves", TOLERANCES["float32"])


def assert_written(logdir, options, per_epoch, last):
    def due(name, default, *also):
        every = options.get(f"{name}_every_n", default)
        return sorted({*range(every, last + 1, every or 1), *also}) if every and "model_dir" in options else []

    training = summaries_in(os.path.join(logdir, "training"))
    assert list(training.get("loss", ())) == due("metrics", 100, last)
    assert sorted({step for tag in training if "gradient" in tag for step in training[tag]}) == due(
        "gradient_summaries", 0
    )
    validated = summaries_in(os.path.join(logdir, "validation")).get("loss", ())
    assert list(validated) == due("validation", per_epoch * ("validation_data" in options))
    assert saved_steps(logdir) == due("save", per_epoch, last)
    events = [e for file in Path(logdir, "training").glob("*tfevents*") for e in tf.train.summary_iterator(str(file))]
    assert [event.step for event in events if event.HasField("tagged_run_metadata")] == due("trace", 0)
