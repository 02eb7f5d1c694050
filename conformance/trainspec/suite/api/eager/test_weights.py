"""Which weights are validated, what a checkpoint holds, and which variable gets what from it."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.eager.models import X, Y, descent, flat, ones, rows, sgd, step_for


@requirement("FIT-045", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("by_function", [False, True])
def test_the_average_is_validated_and_handed_on(api, by_function, tmp_path):
    """With an EMA, validation, `restore_best` and `warm_start` all use the average, and training its own weights."""
    step, weight = descent(api, sgd(1.0, use_ema=True, ema_momentum=0.5))
    validation = (lambda: {"loss": float(weight + 2) ** 2}) if by_function else ones(1)
    history = api.fit(step, ones(1), tmp_path, 4, None, validation, [api.BestCheckpoint()], restore_best=True)
    averages = np.array([-1, -1.5, -2.25, -3.125])
    assert history["val_loss"] == pytest.approx((averages + 2) ** 2) and history["loss"] == [-1.5]
    assert weight.numpy() == averages[2]
    for folder, expected in [(tmp_path, averages[3]), (tmp_path / "best", averages[2])]:
        api.warm_start([weight], folder)
        assert weight.numpy() == expected


@requirement("FIT-046", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("where", ["loss_fn", "nested", "call"])
def test_a_tf_function_has_both_modes(api, where):
    """Under `tf.function`, a model trains in training mode, is validated in inference mode, and is left as it was."""

    class Mode(tf.keras.layers.Layer):
        def build(self, shape):
            self.weight = self.add_weight(shape=(), initializer="zeros")

        def call(self, inputs, training=False):
            return tf.reduce_mean(inputs) * self.weight * 0 + (1.0 if training else 2.0)

    class Traced(tf.keras.Model):
        @tf.function
        def call(self, inputs):
            return layer(inputs, training=True)

    layer = Mode()
    layer.build(None)
    layer.built, inner = True, tf.function(lambda batch: layer(batch, training=True))
    loss_fn = {"loss_fn": inner, "nested": tf.function(lambda batch: inner(batch)), "call": Traced()}[where]
    if where == "nested":
        loss_fn(tf.ones([1]))
    step = api.create_train_step(loss_fn if where != "call" else lambda batch: loss_fn(batch), sgd(), layer)
    history = api.fit(step, ones(1), None, validation=ones(1), metrics_fn=lambda batch: {"mode": loss_fn(batch)})
    assert [history[name] for name in ("loss", "val_loss", "val_mode")] == [[1], [2], [2]]
    assert loss_fn(tf.ones([1])).numpy() == 1


@requirement("FIT-047", SAFETY, sources.OURS, quick=None)
def test_a_loss_that_is_added_inside_a_tf_function_is_refused(api):
    """A loss that a layer adds inside a `tf.function` is refused by that name, also if it was traced before."""
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1, activity_regularizer="l2")])
    loss_fn = tf.function(lambda batch: tf.reduce_mean(model(batch)))
    loss_fn(X)
    with pytest.raises(ValueError, match=r"inside a tf\.function"):
        api.create_train_step(loss_fn, sgd(), model)(X)


def pair(kind, order):
    """A model of two parts with one shape, which are made in that order."""
    keras = tf.keras
    if kind == "functional":
        inputs = keras.Input((4,))
        terms = [keras.layers.Dense(1, name=name)(inputs) * (1 if name == "a" else -2) for name in order]
        return keras.Model(inputs, keras.layers.Add()(terms))

    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            if kind == "dict":
                self.parts = {name: keras.layers.Dense(1) for name in order}
            for name in order:
                if kind == "weights":
                    setattr(self, name, self.add_weight(shape=(4, 1)))
                elif kind == "lists":
                    setattr(self, name, [keras.layers.Dense(1)])
                elif kind == "gathered":
                    setattr(self, f"_self_{name}_nodes", keras.layers.Dense(1))
            if kind == "gathered":
                self._all = [getattr(self, f"_self_{name}_nodes") for name in order]

        def part(self, name, x):
            if kind == "gathered":
                return getattr(self, f"_self_{name}_nodes")(x)
            if kind == "weights":
                return x @ getattr(self, name)
            return self.parts[name](x) if kind == "dict" else getattr(self, name)[0](x)

        def call(self, x):
            return self.part("a", x) - 2 * self.part("b", x)

    model = Pair()
    model(X)
    return model


@requirement("FIT-048", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("kind", ["lists", "dict", "weights", "functional", "gathered"])
def test_the_order_of_a_models_lines_does_not_matter(api, kind, tmp_path):
    """A model whose parts are made in another order gets the same weights, and resumes with their optimizer state."""

    def run(order, steps, **options):
        model = pair(kind, order)
        step = step_for(api, model, sgd(0.05, momentum=0.9), accumulate=2)
        api.fit(step, rows().batch(4), tmp_path, steps, **options)
        return model(X)

    uninterrupted, served = run("ab", 3, save_every="3 batches"), pair(kind, "ba")
    api.warm_start(served, tmp_path)
    np.testing.assert_allclose(served(X), uninterrupted, atol=1e-6)
    # Back to a checkpoint with half an accumulation cycle in it.
    (tmp_path / "checkpoint").write_text(
        'model_checkpoint_path: "model.ckpt-1"\nall_model_checkpoint_paths: "model.ckpt-1"'
    )
    for path in tmp_path.glob("model.ckpt-3.*"):
        path.unlink()
    np.testing.assert_allclose(run("ba", 3), uninterrupted, atol=1e-6)


@requirement("FIT-049", SAFETY, sources.OURS, quick=None)
def test_what_warm_start_tells_apart(api, tmp_path):
    """`warm_start` takes a model's bare weights and other layer names, and refuses parts that it cannot tell apart."""

    def stack(*names):
        return tf.keras.Sequential([tf.keras.Input((4,)), *(tf.keras.layers.Dense(4, name=name) for name in names)])

    trained = stack("a", "b")
    api.fit(step_for(api, trained, sgd()), rows().batch(4), tmp_path, 0)
    renamed, bare = stack("c", None), stack("a", "b")
    api.warm_start(renamed, tmp_path)
    api.warm_start(bare.weights, tmp_path)
    assert flat(renamed).tolist() == flat(bare).tolist() == flat(trained).tolist()
    with pytest.raises(ValueError, match="does not fit"):
        api.warm_start(stack("b", "c"), tmp_path)


@requirement("FIT-050", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (("Adam", {}), ("AdamW", {}), "state of Adam, and the step has AdamW"),
        (("SGD", {"momentum": 0.9}), ("Lion", {}), "state of SGD, and the step has Lion"),
        (("RMSprop", {"momentum": 0.9}), ("RMSprop", {"centered": True}), "RMSprop/average_gradients"),
    ],
    ids=["adamw", "lion", "option"],
)
def test_another_optimizers_state_is_refused(api, first, second, cause, tmp_path):
    """A resume refuses optimizer state that has the right shapes and another meaning, and changes no weight."""
    (before, _), (after, weight) = (
        descent(api, getattr(tf.keras.optimizers, name)(0.5, **options)) for name, options in (first, second)
    )
    api.fit(before, ones(2), tmp_path, 1)
    with pytest.raises(ValueError, match=cause):
        api.fit(after, ones(2), tmp_path, 2)
    assert weight.numpy() == 0


@requirement("FIT-051", SAFETY, sources.OURS, quick=None)
def test_optimizers_in_another_order_keep_their_state(api, tmp_path):
    """Several optimizers that are listed in another order resume with their own state and learning rates."""

    def run(logdir, steps, order):
        a, b = tf.Variable(0.0, name="a"), tf.Variable(0.0, name="b")
        groups = [(sgd(1.0, momentum=0.5), [a]), (sgd(0.25, momentum=0.5), [b])][::order]
        step = api.create_train_step(lambda _: a + 3 * b, dict(groups), [a, b][::order])
        api.fit(step, ones(1), tmp_path / logdir, steps, None, lambda: {"loss": 1}, [api.ReduceRateOnPlateau()])
        return a.numpy(), b.numpy()

    run("resumed", 4, 1)
    assert run("resumed", 6, -1) == run("uninterrupted", 6, 1)


@requirement("FIT-052", SAFETY, sources.OURS, quick=None)
def test_the_best_checkpoint_holds_no_example(api, tmp_path):
    """The best checkpoint holds no example, from a shuffle or a cache, in training or in validation."""
    texts = tf.data.Dataset.from_tensor_slices([f"secret {number}" for number in range(4)]).cache().shuffle(4)
    weight = tf.Variable(0.0)
    step = api.create_train_step(lambda _: weight + 0, sgd(), [weight])
    api.fit(step, texts, tmp_path, 6, None, texts, [api.BestCheckpoint(folder="kept")], validate_every=6)
    found = [
        any(b"secret" in path.read_bytes() for path in at.glob("*.*") if path.is_file())
        for at in (tmp_path, tmp_path / "kept")
    ]
    assert found == [True, False]


@requirement("FIT-053", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("way", ["warm_start", "names", "resume"])
def test_a_normalization_layer_uses_what_is_loaded(api, way, tmp_path):
    """A layer with copies of its variables, as Normalization, uses those that are loaded, also in a traced step."""

    def build():
        layers = [tf.keras.layers.Normalization(name="scale"), tf.keras.layers.Dense(1, kernel_initializer="ones")]
        model = tf.keras.Sequential([tf.keras.Input((4,)), *layers])
        return model, step_for(api, model, sgd(0.0))

    (trained, first), (loaded, second), batches = build(), build(), rows().batch(len(X))
    trained.layers[0].adapt(5 + 3 * X)
    (loss,) = api.fit(first, batches, tmp_path, 1)["loss"]
    assert second((X, Y)).numpy() != pytest.approx(loss)
    if way == "resume":
        history = api.fit(second, batches, tmp_path, 2, validation=batches)
        assert history["loss"] + history["val_loss"] == pytest.approx([loss, loss])
    else:
        names = {"model/0": "scale/mean", "model/1": "scale/variance"}
        api.warm_start(loaded, tmp_path, names if way == "names" else None)
    assert np.array_equal(loaded(X), trained(X)) and second((X, Y)).numpy() == pytest.approx(loss)


def dense(value, name=None):
    layer = tf.keras.layers.Dense(1, use_bias=False, name=name)
    layer.build((None, 1))
    layer.kernel.assign([[value]])
    return layer


def stacked(*layers):
    return tf.keras.Sequential([tf.keras.Input((1,)), *layers])


def holding(**parts):
    module = tf.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def record(**fields):
    return collections.namedtuple("Record", fields)(**fields)


def scalar(value, name=None):
    return tf.Variable(float(value), name=name)


# From two parts: the model that is saved, and the one that loads it.
REARRANGED = {
    "list_of_one": (dense, lambda a, b: holding(a=a, b=b), lambda a, b: [[holding(a=a, b=b)]]),
    "record": (dense, lambda a, b: holding(p=record(a=a, b=b)), lambda a, b: holding(p=record(b=b, a=a))),
    "tuple_for_list": (dense, lambda a, b: holding(p=[[a], [b]]), lambda a, b: holding(p=((a,), (b,)))),
    "underscores": (dense, lambda a, b: holding(a=a, b=b), lambda a, b: holding(a=a, _b=b)),
    "new_dropout": (dense, stacked, lambda a, b: stacked(a, tf.keras.layers.Dropout(0.0), b)),
    "namesakes": (scalar, lambda a, b: [a, b], lambda a, b: (a, b)),
    "named_layers": (dense, stacked, lambda a, b: stacked(b, a)),
    "named_variables": (scalar, lambda a, b: [a, b], lambda a, b: [b, a]),
}


def save(api, model, first, logdir):
    """A checkpoint of the model as it is. `first` is one of its parts."""
    variable = getattr(first, "kernel", first)
    api.fit(api.create_train_step(lambda _: tf.reduce_sum(variable), sgd(), model), ones(1), logdir, 0)


@requirement("FIT-080", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("change", REARRANGED)
def test_each_part_gets_its_own_weights(api, change, tmp_path):
    """Each part of a model gets its own weights though its containers, its neighbours or its place have changed."""
    make, saved, loading = REARRANGED[change]
    names = ["a", "b"] if change.startswith("named_") else [None, None]
    old, new = ([make(value, name) for value, name in zip(values, names)] for values in ([1, 2], [0, 0]))
    save(api, saved(*old), old[0], tmp_path)
    api.warm_start(loading(*new), tmp_path)
    assert [getattr(part, "kernel", part).numpy().item() for part in new] == [1, 2]


@requirement("FIT-081", SAFETY, sources.OURS, quick=None)
def test_what_warm_start_refuses(api, tmp_path):
    """`warm_start` names both sides of a misfit, eight at most, and refuses a variable that is not the model's."""
    saved, lone = scalar(1), scalar(0)
    save(api, holding(old=saved), saved, tmp_path)
    with pytest.raises(ValueError, match=r"fit: the model has no place for model/0 \('old'\); .* 'new' is missing"):
        api.warm_start(holding(new=lone), tmp_path)
    for count, ending in [(8, r"missing there\. Give"), (9, r"missing there; and 1 more\. Give")]:
        with pytest.raises(ValueError, match=ending) as refusal:
            api.warm_start(holding(old=lone, more=[scalar(0) for _ in range(count)]), tmp_path)
        assert str(refusal.value).count("is missing") == 8
    for meant in (saved, "ariable"):
        with pytest.raises(ValueError, match=r"must name one of the model's variables: \['Variable'\]"):
            api.warm_start(lone, tmp_path, {"model/0": meant})
    for path in (None, tmp_path / "model.ckpt-9"):
        with pytest.raises(FileNotFoundError):
            api.warm_start(lone, path)
    assert lone.numpy() == 0
    api.warm_start(lone, tmp_path)
    assert lone.numpy() == 1


def with_hidden_state():
    class Hidden(tf.keras.optimizers.Optimizer):
        def build(self, variables):
            super().build(variables)
            self.nested = [[self.add_variable_from_reference(one, "sum") for one in variables]]

        def update_step(self, gradient, variable, learning_rate):
            total = self.nested[0][self._get_variable_index(variable)]
            self.assign_add(total, gradient)
            self.assign_sub(variable, learning_rate * total)

    return Hidden(0.01)


def with_state_by_path():
    """As Muon keeps its state in Keras 3.12, where it cannot take a step on TensorFlow."""

    class ByPath(tf.keras.optimizers.Optimizer):
        def build(self, variables):
            super().build(variables)
            self.paths = [one.path for one in variables]
            self.sums = {one.path: self.add_variable_from_reference(one, "sum") for one in variables}
            self.gaps = [None] * len(variables)  # A later Muon has lists with gaps.

        def update_step(self, gradient, variable, learning_rate):
            total = self.sums[self.paths[self._get_variable_index(variable)]]
            self.assign_add(total, gradient)
            self.assign_sub(variable, learning_rate * total)

    return ByPath(0.01)


def optimizer_named(name):
    optimizers = tf.keras.optimizers
    if name == "LossScale":
        return optimizers.LossScaleOptimizer(optimizers.Adam(0.1), 8.0, dynamic_growth_steps=2)
    return with_state_by_path() if name == "ByPath" else optimizers.Nadam(0.1)


def trained_in_order(api, optimizer, order, logdir, steps):
    layers = {name: dense(value, name) for name, value in [("a", 1), ("b", 3)]}

    def loss_fn(batch):
        return tf.reduce_sum(layers["a"].kernel ** 2 - layers["b"].kernel ** 3)

    api.fit(api.create_train_step(loss_fn, optimizer, [layers[name] for name in order]), ones(1), logdir, steps)
    return flat(*layers.values()).tolist()


@requirement("FIT-082", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("name", ["LossScale", "Nadam", "ByPath"])
def test_optimizer_state_follows_its_weight(api, name, tmp_path):
    """An optimizer's state resumes on weights in another order, be it in lists, in dicts or under a loss scale."""
    first, resumed, whole = (optimizer_named(name) for _ in range(3))
    trained_in_order(api, first, "ab", tmp_path, 3)
    assert trained_in_order(api, resumed, "ba", tmp_path, 4) == trained_in_order(api, whole, "ab", None, 4)
    assert name != "LossScale" or resumed.dynamic_scale.numpy() == 32


@requirement("FIT-083", SAFETY, sources.OURS, quick=None)
def test_optimizer_state_of_no_known_weight(api, tmp_path):
    """Optimizer state that cannot be traced to its weight resumes in the same order, and is refused in another."""
    trained_in_order(api, with_hidden_state(), "ab", tmp_path, 2)
    with pytest.raises(ValueError, match="does not fit"):
        trained_in_order(api, with_hidden_state(), "ba", tmp_path, 3)
    resumed, whole = (trained_in_order(api, with_hidden_state(), "ab", logdir, 3) for logdir in (tmp_path, None))
    assert resumed == whole
