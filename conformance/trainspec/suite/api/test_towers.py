"""Towers and `ModelTrainer`, on logical CPU devices."""

import logging
import os
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.spec.scenario import Optimizer
from trainspec.spec.tolerances import EXACT, TOLERANCES
from trainspec.suite.api.applications import PowerCut, Watcher, at, cut_power, saved_steps, stop
from trainspec.suite.api.helpers import pause, sgd, stored_in, summaries_in
from trainspec.suite.api.tables import table
from trainspec.suite.api.towered import (
    RATE,
    START,
    TowerRun,
    descend,
    examples,
    gradients_of,
    mean_over,
    penalty,
    regression,
    scores_of,
    weight,
)

PAIR = [regression] * 2
FLOAT64 = TOLERANCES["float64"]


def assert_weights(run, expected, names=("kernel", "table"), tolerance=FLOAT64):
    """Compare how far the weights have moved, which is stricter than comparing where they are."""
    __tracebackhide__ = True
    for name in names:
        assert_close(run.state[name] - START[name], expected[name] - START[name], f"the change in {name}", tolerance)


def on_whole_batches(run, data, penalized=False, **options):
    return descend(run.batches, lambda weights, rows: gradients_of(weights, data, rows, penalized), **options)


def logged(logdir, folder):
    return summaries_in(os.path.join(logdir, folder))


def traces_in(logdir):
    files = Path(logdir, "training").glob("*tfevents*")
    events = [event for file in files for event in tf.train.summary_iterator(str(file))]
    traces = [event for event in events if event.HasField("tagged_run_metadata")]
    return {event.step: tf.RunMetadata.FromString(event.tagged_run_metadata.run_metadata) for event in traces}


def track_mean(batch, resource, delay=0.0):
    """An update op that moves a statistic halfway to the batch's mean y, and depends on the order of the towers."""
    mean = tf.get_variable("mean", [], tf.float64, tf.zeros_initializer(), trainable=False, use_resource=resource)
    with tf.control_dependencies([pause(delay)]):
        update = tf.assign(mean, (tf.identity(mean) + tf.reduce_mean(batch["y"])) / 2)
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)


@requirement("TOWER-001", SAFETY, sources.OURS)
def test_placement(api, logdir):
    """Each tower's forward and backward ops run on its own device, under its own name."""

    def model(batch, is_training):
        # No other op here is a Sin, and a Cos is part of its gradient.
        return regression(batch, is_training, tf.sin(weight("offset") * batch["y"]))

    TowerRun(api, [model] * 3, examples(6), batch_size=6, model_dir=logdir, trace_every_n=1)
    traces, found = traces_in(logdir), set()
    assert list(traces) == [1]
    for device in traces[1].step_stats.dev_stats:
        for node in device.node_stats:
            named = re.search(r"copy(\d)/(?:.*/)?(Sin|Cos)$", node.node_name)
            if named:
                found.add((int(named[1]), named[2], device.device.partition("device:")[2]))
    assert found == {(number, op, f"CPU:{number}") for number in range(3) for op in ("Sin", "Cos")}


@requirement("TOWER-002", SAFETY, sources.OURS, quick=None)
def test_shares_and_epochs(api):
    """Each epoch holds every example once, in a new order that `seed` decides. The towers share each batch evenly."""
    run = TowerRun(api, PAIR, examples(13), batch_size=5, epochs=3)
    assert [sorted(map(len, shares)) for shares in run.shares] == [[2, 3], [2, 3], [1, 2]] * 3
    order = np.concatenate(run.batches).reshape(3, 13).tolist()
    assert all(sorted(epoch) == list(range(13)) for epoch in order)
    assert len({*map(tuple, order), tuple(range(13))}) == 4, f"The epochs are not shuffled anew: {order}."
    alone = partial(TowerRun, api, [regression], examples(13), batch_size=13)
    assert alone(seed=0).batches == [order[0]] != alone(seed=1).batches


@requirement("TOWER-003", SAFETY, sources.OURS, quick="uneven")
@table(
    "towers count resource",
    [
        ("single", 1, 7, True),
        ("even", 2, 8, False),
        ("uneven", 2, 7, True),
        ("last_batch_of_2_on_3", 3, 6, False),
        ("last_batch_of_1_on_3", 3, 9, True),
    ],
)
def test_towers_equal_one_on_the_whole_batch(api, towers, count, resource):
    """Without clipping, any number of towers train as one would on the whole batch, however unevenly it divides.

    That holds for dense and sparse gradients, and for the loss and metrics that each step shows.
    """
    data = examples(count)
    run = TowerRun(
        api,
        [regression] * towers,
        data,
        epochs=2,
        setup=lambda: tf.get_variable_scope().set_use_resource(resource),
        optimizer=lambda rate: tf.train.AdamOptimizer(rate, 0.75, 0.9375, 0.125),
    )
    course = on_whole_batches(run, data, optimizer=Optimizer("adam", epsilon=0.125))
    assert_weights(run, course[-1])
    assert run.state["global_step"] == len(run.batches) == 2 * -(-count // 4)
    for message, weights, rows in zip(run.messages, course, run.batches):
        shown = message.current_iter_output[api.CONSOLE]
        assert_close(shown, scores_of(weights, data, rows), f"step {message.current_iter}", FLOAT64)


def penalized_on_every_call(batch, is_training):
    tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, penalty(weight("kernel")))
    return regression(batch, is_training)


def penalize_outside():
    tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, penalty(weight("kernel")))


@requirement("TOWER-004", SAFETY, sources.OURS)
@table(
    "model setup",
    [
        ("with_the_variable", partial(regression, regularizer=penalty), dict),
        ("on_every_call", penalized_on_every_call, dict),
        ("outside", regression, penalize_outside),
    ],
)
def test_regularizer_counts_once(api, model, setup):
    """A regularizer counts once, in the gradient and in the loss, however many towers there are."""
    data, held_out = examples(5), examples(3, seed=1)
    run = TowerRun(api, [model] * 2, data, held_out, setup=setup)
    final = on_whole_batches(run, data, penalized=True)[-1]
    assert_weights(run, final)
    assert_close(run.results["validation"], scores_of(final, held_out, penalized=True), "validation", FLOAT64)


@requirement("TOWER-005", SAFETY, sources.OURS, quick=None)
def test_variable_on_some_towers(api):
    """A variable with a gradient on only some towers counts as zero on the others. One with none stays as it is."""

    def with_offset(batch, is_training):
        tf.get_variable("unused", initializer=3.0)
        return regression(batch, is_training, weight("offset"))

    data = examples(7)
    run = TowerRun(api, [regression, with_offset], data, batch_size=3, epochs=2)

    def gradient(weights, shares):
        return mean_over(shares, lambda tower, rows: gradients_of(weights, data, rows, with_offset=tower == 1))

    assert_weights(run, descend(run.shares, gradient)[-1], START)
    assert run.state["unused"] == 3


@requirement("TOWER-006", SAFETY, sources.OURS)
@table("options limit", [("default", {}, 5), ("2", {"clip_value": 2}, 2), ("none", {"clip_value": None}, np.inf)])
def test_clipping_per_tower(api, options, limit):
    """Each tower's gradient is clipped by value, to ±5 by default, before the average. Sparse is clipped as dense."""
    data = examples(14)
    data["y"] *= 20
    plain = {"optimizer": tf.train.GradientDescentOptimizer, "learning_rate": RATE, "batch_size": 7}
    run = TowerRun(api, PAIR, data, defaults=True, epochs=2, **plain, **options)

    def gradient(weights, shares):
        def clipped(_, rows):
            return {name: np.clip(value, -limit, limit) for name, value in gradients_of(weights, data, rows).items()}

        return mean_over(shares, clipped)

    assert_weights(run, descend(run.shares, gradient)[-1])


@requirement("TOWER-007", SAFETY, sources.OURS, quick=None)
def test_update_ops_precede_the_update(api, resource):
    """Every tower's update ops, and any made outside the towers, run once a step, before a weight changes."""

    def add_up_kernel(name):
        total = tf.get_variable(name, [2], tf.float64, tf.zeros_initializer(), trainable=False, use_resource=resource)
        with tf.control_dependencies([pause()]):
            update = tf.assign_add(total, weight("kernel", use_resource=resource).read_value())
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)

    def model(name, batch, is_training):
        add_up_kernel(name)
        return regression(batch, is_training)

    data = examples(8)
    run = TowerRun(
        api, [partial(model, "first"), partial(model, "second")], data, setup=partial(add_up_kernel, "outer")
    )
    expected = sum(weights["kernel"] for weights in on_whole_batches(run, data)[:-1])
    for name in ("first", "second", "outer"):
        assert_close(run.state[name], expected, f"the kernels that the {name} update op saw", FLOAT64)


@requirement("TOWER-008", SAFETY, sources.OURS)
def test_shared_statistics_repeat_exactly(api, resource):
    """Towers update a shared statistic one after another, in their order, so that no update is lost and runs repeat."""

    def model(delay, batch, is_training):
        if delay is not None:
            track_mean(batch, resource, delay)
        return regression(batch, is_training)

    # Left to race, the last tower would be first. The one in the middle has no update op.
    data, expected = examples(7), 0.0
    run = TowerRun(api, [partial(model, delay) for delay in (0.05, None, 0.0)], data, batch_size=3)
    for shares in run.shares:
        for rows in filter(None, shares[::2]):
            expected = (expected + data["y"][rows].mean()) / 2
    assert_close(run.state["mean"], expected, "the statistic", FLOAT64)


@requirement("TOWER-009", SAFETY, sources.OURS, quick=None)
def test_metrics_precede_the_update(api):
    """A step's metrics are those of the weights before its update, even if the loss does not depend on them."""

    def model(batch, is_training):
        kernel = weight("kernel")
        with tf.control_dependencies([pause()]):
            total = tf.reduce_sum(kernel.read_value())
        return regression(batch, is_training)[0], {"total": total}

    assert_close(TowerRun(api, [model], examples(4)).results["training"]["total"], START["kernel"].sum())


@requirement("TOWER-010", SAFETY, sources.OURS, quick=None)
def test_default_optimizer(api):
    """By default a run is one epoch of Adam at learning rate 0.001, in batches of 32."""
    data = examples(70)
    run = TowerRun(api, [regression], data, defaults=True)
    assert list(map(len, run.batches)) == [32, 32, 6]
    adam = Optimizer("adam", beta1=0.9, beta2=0.999, epsilon=1e-8)
    # TensorFlow holds the powers of these betas in float32, where they are not exact.
    assert_weights(run, on_whole_batches(run, data, optimizer=adam, rates=1e-3)[-1], tolerance=TOLERANCES["float32"])


@requirement("TOWER-011", SAFETY, sources.OURS, quick=None)
@table(
    "options by_epoch",
    [
        ("default", {}, [1e-3] * 10 + [1e-4] * 10 + [1e-5] * 11),
        (
            "floor",
            {"decay_every_epochs": 2, "learning_rate": 0.5, "min_learning_rate": 0.02},
            [0.5, 0.5, 0.05, 0.05, 0.02],
        ),
        ("each_epoch", {"decay_every_epochs": 1}, [1e-3, 1e-4, 1e-5, 1e-5]),
        ("never", {"decay_every_epochs": 0}, [1e-3] * 11),
    ],
)
def test_schedule(api, options, by_epoch):
    """The learning rate is cut to a tenth every `decay_every_epochs` (default 10), down to a floor (1e-5)."""
    data, kernels = examples(3), [START["kernel"]]
    watcher = Watcher(lambda _: kernels.append(watcher.driver.session.run("kernel_now:0")))

    def model(batch, is_training):
        return tf.reduce_sum(weight("kernel")) + 0 * tf.reduce_mean(batch["y"])

    def setup():
        tf.identity(weight("kernel"), name="kernel_now")

    plain = {"optimizer": tf.train.GradientDescentOptimizer, "batch_size": 2, "epochs": len(by_epoch)}
    run = TowerRun(api, [model], data, defaults=True, setup=setup, handlers=[watcher], **plain, **options)
    # The gradient is 1, so each step moves the kernel by the learning rate.
    rates = -np.diff(np.array(kernels)[:, 0])
    assert_close(rates / np.repeat(by_epoch, 2), np.ones(2 * len(by_epoch)), "the rate, over that expected, by step")
    assert_close(run.results["training"]["learning_rate"], by_epoch[-1], "the reported rate")


@requirement("TOWER-012", SAFETY, sources.OURS, quick=None)
def test_streaming_metrics(api, logdir, caplog):
    """Training, validation and test metrics are means per example, reset at each evaluation, in separate folders.

    Validation and test cover their whole set, and the test pass comes at the end. The console shows the same values.
    """
    caplog.set_level(logging.INFO)
    data, validation, test = examples(7), examples(5, seed=1), examples(7, seed=2)
    run = TowerRun(api, PAIR, data, validation, test, model_dir=logdir, epochs=2, metrics_every_n=3)
    course = on_whole_batches(run, data)

    def mean_of_steps(steps):
        each = [scores_of(course[step], data, run.batches[step]) for step in steps]
        sizes = [len(run.batches[step]) for step in steps]
        return {name: np.average([scores[name] for scores in each], weights=sizes) for name in each[0]}

    expected = {
        "training": {3: mean_of_steps([0, 1, 2]), 4: mean_of_steps([3])},
        "validation": {step: scores_of(course[step], validation) for step in (2, 4)},
        "test": {4: scores_of(course[4], test)},
    }
    assert set(run.results) == set(expected)
    for folder, by_step in expected.items():
        for name in ("loss", "error"):
            assert_close(logged(logdir, folder).get(name, {}), {s: by_step[s][name] for s in by_step}, folder)
            assert_close(run.results[folder][name], by_step[4][name], f"the returned {folder} {name}")
        for step, scores in by_step.items():
            assert re.search(rf"{folder} at step {step}: .*loss={scores['loss']:.4g}\b", caplog.text), caplog.text
    assert sorted(run.evaluated) == sorted([*range(5), *range(5), *range(7)])


@requirement("TOWER-013", SAFETY, sources.OURS, quick=None)
def test_intervals(api, logdir):
    """Validation, metrics, gradient summaries, traces and checkpoints each come at their own interval."""
    data = examples(5)
    every = {"validation": 5, "metrics": 4, "gradient_summaries": 3, "trace": 7, "save": 9}
    options = {f"{name}_every_n": steps for name, steps in every.items()}
    run = TowerRun(api, PAIR, data, examples(2), model_dir=logdir, epochs=7, **options)
    training = logged(logdir, "training")
    assert list(run.validations) == list(logged(logdir, "validation")["loss"]) == [5, 10]
    assert list(training["loss"]) == [4, 8, 12, 14]
    assert list(traces_in(logdir)) == [7, 14]
    assert saved_steps(logdir) == [9, 14]
    # Steps 6 and 12 have a batch too small for both towers.
    course = on_whole_batches(run, data)
    gradients = {step: gradients_of(course[step - 1], data, run.batches[step - 1]) for step in (3, 6, 9, 12)}
    for name in ("kernel", "table"):
        for suffix, reduce in [("gradient", np.sum), ("gradient_norm", np.linalg.norm)]:
            found = [values for tag, values in training.items() if tag.endswith(f"{name}_{suffix}")]
            assert len(found) == 1, f"Expected one {name}_{suffix} among {sorted(training)}."
            assert_close(found[0], {step: reduce(gradients[step][name]) for step in gradients}, f"{name}_{suffix}")


@requirement("TOWER-014", SAFETY, sources.OURS, quick=None)
def test_default_intervals(api, logdir):
    """By default it validates and saves after each epoch, reports every 100 steps, and writes no gradient or trace."""
    run = TowerRun(api, [regression], examples(51), examples(1), model_dir=logdir, batch_size=1, epochs=2)
    assert list(run.validations) == saved_steps(logdir) == [51, 102]
    training = logged(logdir, "training")
    assert list(training["loss"]) == [100, 102]
    assert not [tag for tag in training if "gradient" in tag] and not traces_in(logdir)


@requirement("TOWER-015", SAFETY, sources.OURS, quick=None)
def test_examples_per_second(api):
    """Examples per second counts the examples of all towers, since the last report."""
    ends = []

    def slow(batch, is_training):
        with tf.control_dependencies([pause(0.05)]):
            return tf.identity(regression(batch, is_training)[0])

    options = {"batch_size": 8, "metrics_every_n": 2, "after": lambda _: ends.append(time.perf_counter())}
    run = TowerRun(api, [slow] * 2, examples(32), **options)
    # The last report covers steps 3 and 4, which lie between the ends of steps 1 and 4.
    assert 16 / (ends[3] - ends[0]) <= run.results["training"]["examples_per_second"] <= 8 / 0.05


@requirement("TOWER-016", SAFETY, sources.OURS)
def test_validation_leaves_training_alone(api):
    """Validation and test change no weight, optimizer state or statistic, and leave training's dropout alone."""

    def model(batch, is_training):
        track_mean(batch, resource=True)
        return regression({**batch, "x": tf.nn.dropout(batch["x"], rate=0.5)} if is_training else batch, is_training)

    data, held_out = examples(8), examples(4, seed=1)
    train = partial(TowerRun, api, [model] * 2, epochs=2, optimizer=partial(tf.train.MomentumOptimizer, momentum=0.5))
    plain, validated = train(data), train(data, held_out, held_out, validation_every_n=1)
    assert_close(validated.state, plain.state, "with validation", EXACT)
    assert validated.shares == plain.shares
    assert_close(validated.results["test"], scores_of(plain.state, held_out), "the test scores", FLOAT64)
    assert set(plain.results) == {"training"}


@requirement("TOWER-017", SAFETY, sources.OURS, quick="mid_epoch epoch_end")
@table("step", [("mid_epoch", 4), ("epoch_end", 3)])
def test_resume(api, logdir, step):
    """A resume continues the step, the schedule, the optimizer and the order of the data, mid-epoch too."""

    def model(batch, is_training):
        track_mean(batch, resource=True)
        return regression(batch, is_training)

    options = {"epochs": 3, "decay_every_epochs": 2, "seed": 5, "optimizer": tf.train.AdamOptimizer}
    train = partial(TowerRun, api, [model] * 2, examples(11), **options)
    whole = train()
    with pytest.raises(PowerCut):
        train(model_dir=logdir, save_every_n=step, after=at(f"T{step + 1}", cut_power))
    resumed = train(model_dir=logdir, save_every_n=0)
    assert resumed.shares == whole.shares[step:], (
        f"The batches after step {step} are not those of an uninterrupted run."
    )
    assert_close(stored_in(logdir), whole.state, "after a resume", EXACT)


@requirement("TOWER-018", SAFETY, sources.OURS, quick=None)
def test_test_pass_after_a_stop(api, logdir):
    """A run that a handler stops is saved and tested there. Rerunning a finished one only tests it."""
    data, test = examples(8), examples(3, seed=1)
    train = partial(TowerRun, api, [regression], data, None, test, model_dir=logdir)
    stopped = train(epochs=5, after=at("T3", stop), metrics_every_n=3)
    expected = scores_of(on_whole_batches(stopped, data)[3], test)
    assert_close(stopped.results["test"], expected, "the test scores", FLOAT64)
    again = train(epochs=1)
    assert again.batches == []
    assert_close(again.results, {"test": expected}, "the scores of a rerun", FLOAT64)


@requirement("TOWER-019", SAFETY, sources.OURS, quick=None)
def test_scaffold(api):
    """The trainer starts from what its scaffold's `init_fn` sets."""

    def setup():
        warm_start = tf.assign(weight("kernel"), [3, 4])
        return {"scaffold": tf.train.Scaffold(init_fn=lambda _, session: session.run(warm_start))}

    run = TowerRun(api, [regression], examples(4), setup=setup, epochs=0)
    assert run.state["kernel"].tolist() == [3, 4]


@requirement("TOWER-020", SAFETY, sources.OURS, quick=None)
def test_non_finite_gradient(api, logdir):
    """Clipping does not hide one tower's infinite gradient: the run raises, naming the variable, and saves nothing."""

    def steep(batch, is_training):
        return regression(batch, is_training, tf.sqrt(weight("offset") - START["offset"]))

    options = {"clip_value": 5, "model_dir": logdir, "gradient_summaries_every_n": 1}
    with pytest.raises(tf.errors.InvalidArgumentError, match="offset"):
        TowerRun(api, [regression, steep], examples(4), **options)
    assert saved_steps(logdir) == []


@requirement("TOWER-021", SAFETY, sources.OURS)
@pytest.mark.parametrize("fault", ["none", "other_graph", "twice", "other_metrics", "other_inputs"])
def test_towers_that_do_not_fit(api, fault):
    """No towers, towers from different graphs, a tower listed twice, or unlike towers, is a `ValueError`."""
    data = examples(4)
    tower = api.Tower(regression, data)
    with tf.Graph().as_default():
        foreign = api.Tower(regression, data)
    towers = {
        "none": lambda: [],
        "other_graph": lambda: [tower, foreign],
        "twice": lambda: [tower, tower],
        "other_metrics": lambda: [tower, api.Tower(lambda *arguments: regression(*arguments)[0], data)],
        "other_inputs": lambda: [tower, api.Tower(regression, {**data, "z": data["y"]})],
    }[fault]()
    for order in (towers, towers[::-1]):
        with pytest.raises(ValueError, match=r"(?i)towers?\b(?![/_])"):
            api.ModelTrainer(order, {**data, "z": data["y"]})


@requirement("TOWER-022", SAFETY, sources.OURS)
@table(
    "model like",
    [
        ("unshared_variables", lambda batch, _: tf.Variable(1.0) * 2, examples(2)),
        ("loss_per_example", lambda batch, _: batch["y"], examples(2)),
        ("metric_per_example", lambda batch, _: (tf.reduce_mean(batch["y"]), {"error": batch["y"]}), examples(2)),
        ("no_inputs", regression, {}),
        ("inputs_in_a_list", regression, [np.ones(2)]),
    ],
)
def test_models_that_cannot_be_towers(api, model, like):
    """A model that does not share its variables, gives no means, or has no named inputs, is a `ValueError`."""
    with pytest.raises(ValueError):
        api.Tower(model, like)


BAD_ARGUMENTS = {
    "no_data": ("train_data", None),
    "missing_input": ("train_data", {"x": np.ones((4, 2))}),
    "ragged": ("validation_data", {**examples(4), "y": np.ones(3)}),
    "scalar": ("validation_data", {**examples(1), "y": 1.0}),
    "empty": ("test_data", examples(0)),
    "batch_size": ("batch_size", 0),
    "epochs": ("epochs", -1),
    "optimizer_instance": ("optimizer", sgd()),
    "optimizer_factory": ("optimizer", lambda rate: "Adam"),
    "learning_rate": ("learning_rate", -1),
    "decay": ("decay_every_epochs", -1),
    "clip_at_0": ("clip_value", 0),
    "clip_text": ("clip_value", "5"),
    "seed": ("seed", None),
    "metrics": ("metrics_every_n", -1),
    "summaries": ("gradient_summaries_every_n", -1),
    "trace": ("trace_every_n", -1),
}


@requirement("TOWER-023", SAFETY, sources.OURS)
@pytest.mark.parametrize(("name", "value"), BAD_ARGUMENTS.values(), ids=list(BAD_ARGUMENTS))
def test_bad_trainer_arguments(api, name, value):
    """A bad data set or setting is refused at once, by name."""
    tower = api.Tower(lambda batch, _: tf.reduce_mean(batch["y"]) * weight("offset"), examples(4))
    with pytest.raises((ValueError, TypeError), match=name):
        api.ModelTrainer([tower], **{"train_data": examples(4), name: value})


@requirement("TOWER-024", SAFETY, sources.OURS, quick=None)
def test_evaluation_keeps_the_order(api):
    """The validation and test sets are read in the order in which they were given."""
    run = TowerRun(api, [regression], examples(4), examples(6), examples(9))
    assert run.evaluated == [*range(6), *range(9)]


@requirement("TOWER-025", SAFETY, sources.OURS)
def test_names_under_an_outer_scope(api):
    """Under an outer variable scope, a tower adds its name to the names of its ops, and nothing to its variables'."""
    made = []

    def model(batch, is_training):
        made.append((weight("offset").op.name, tf.no_op(name="marker").name))
        return regression(batch, is_training)

    with tf.variable_scope("outer"):
        api.Tower(model, examples(2), name="first")
    assert made[0] == ("outer/offset", "outer/first/marker")


@requirement("TOWER-027", SAFETY, sources.OURS, quick=None)
@table("epochs expected", [("first_epoch", 1, 1e-6), ("decayed", 2, 1e-7)])
def test_default_floor_never_raises_the_learning_rate(api, epochs, expected):
    """A `learning_rate` below the default floor is used as given, and decays."""
    options = {"learning_rate": 1e-6, "decay_every_epochs": 1, "epochs": epochs}
    run = TowerRun(api, [regression], examples(3), defaults=True, **options)
    assert run.results["training"]["learning_rate"] == pytest.approx(expected, rel=1e-6, abs=0)
