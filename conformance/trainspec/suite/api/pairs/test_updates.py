"""Options in pairs: train ops, decay, adaptive clipping and warm starts."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, requirement
from trainspec.spec.tolerances import TOLERANCES
from trainspec.suite.api.helpers import initialized_session, state_of, summary_values, variable
from trainspec.suite.api.updates import RecordingOptimizer
from trainspec.suite.pairs import in_pairs

FLOAT32 = TOLERANCES["float32"]
FOR_GRADIENTS = {
    "gate_gradients": tf.train.Optimizer.GATE_GRAPH,
    "aggregation_method": tf.AggregationMethod.EXPERIMENTAL_TREE,
    "colocate_gradients_with_ops": True,
}
COMMON = f"global_step update_ops variables_to_train summarize_gradients check_numerics {' '.join(FOR_GRADIENTS)}"


class Slopes:
    """A loss with constant gradients, and two counters: one update op is in the collection, and one is `listed`."""

    def __init__(self):
        self.step = tf.train.get_or_create_global_step()
        self.gradients = {"a": np.array([3.0, 4.0, 0.0]), "b": np.array([0.0, 12.0, 0.0])}
        self.weights = {name: variable(name, [0, 0, 0]) for name in self.gradients}
        self.offset = tf.placeholder_with_default(0.0, [])
        self.loss = self.offset + sum(tf.reduce_sum(self.weights[name] * self.gradients[name]) for name in "ab")
        collected, self.listed = (variable(name, 0, trainable=False).assign_add(1) for name in ("collected", "listed"))
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, collected)

    def after_a_step(self, train_op, options):
        """Without the check, the step has an infinite loss."""
        with initialized_session() as session:
            session.run(train_op, {self.offset: np.inf} if "check_numerics" in options else None)
            state = state_of(session)
        assert (state["collected"], state["listed"]) == ((0, 1) if "update_ops" in options else (1, 0))
        return state


def assert_train_op(create, given):
    model, optimizer = Slopes(), RecordingOptimizer(1.0)
    options = given.pick(
        create,
        global_step=variable("own_step", 0, trainable=False, dtype="int64"),
        update_ops=[model.listed],
        variables_to_train=[model.weights["a"]],
        transform_grads_fn=lambda pairs: [(gradient / 2, weight) for gradient, weight in pairs],
        gradient_multipliers={"a": -0.25},
        clip_gradient_norm=2.0 if "variables_to_train" not in given else 1.0,
        summarize_gradients=True,
        check_numerics=False,
        **FOR_GRADIENTS,
    )
    train_op = create(model.loss, optimizer, **options)
    # Clipping hides a multiplier's size, but not its sign.
    state, trained = model.after_a_step(train_op, options), "a" if "variables_to_train" in options else "ab"
    for name, gradient in model.gradients.items():
        gradient = (
            gradient * options.get("gradient_multipliers", {}).get(name, 1) / (1 + ("transform_grads_fn" in given))
        )
        gradient *= min(1, options.get("clip_gradient_norm", np.inf) / np.linalg.norm(gradient))
        assert_close(state[name], -gradient * (name in trained), name, FLOAT32)
    assert (state["global_step"], state["own_step"]) == ((0, 1) if "global_step" in options else (1, 0))
    assert len(tf.get_collection(tf.GraphKeys.SUMMARIES)) == 2 * len(trained) * ("summarize_gradients" in options)
    assert {name for name, value in FOR_GRADIENTS.items() if optimizer.options[name] == value} == given & {
        *FOR_GRADIENTS
    }
    if "check_numerics" not in options:
        with initialized_session() as session, pytest.raises(tf.errors.OpError):
            session.run(train_op, {model.offset: np.inf})


@requirement("PAIR-001", CORE, sources.TF_CONTRIB)
@in_pairs(f"{COMMON} transform_grads_fn")
def test_create_train_op(api, given):
    """Each option of `create_train_op` has its effect, with and without each other one."""
    assert_train_op(api.create_train_op, given)


@requirement("PAIR-002", CORE, sources.TF_CONTRIB)
@in_pairs(f"{COMMON} gradient_multipliers clip_gradient_norm")
def test_slim_create_train_op(api, given):
    """Each option of `slim.learning.create_train_op` has its effect, with and without each other one."""
    assert_train_op(api.slim.learning.create_train_op, given)


@requirement("PAIR-003", CORE, sources.TF_CONTRIB)
@in_pairs(
    "gradient_noise_scale gradient_multipliers clip_gradients learning_rate_decay_fn update_ops variables name "
    "summaries colocate_gradients_with_ops increment_global_step check_numerics"
)
def test_optimize_loss(api, given):
    """Each option of `optimize_loss` has its effect, with and without each other one."""
    model, made = Slopes(), []
    options = given.pick(
        api.optimize_loss,
        gradient_noise_scale=1e-9,
        gradient_multipliers={"a:0": -2.0},
        clip_gradients=2.5,
        learning_rate_decay_fn=lambda rate, step: rate / 4,
        update_ops=[model.listed],
        variables=[model.weights["a"]],
        name="own",
        summaries=["gradients"],
        colocate_gradients_with_ops=True,
        increment_global_step=False,
        check_numerics=False,
    )

    def optimizer(rate):
        made.append(RecordingOptimizer(rate))
        return made[0]

    state = model.after_a_step(api.optimize_loss(model.loss, model.step, 0.5, optimizer, **options), options)
    gradients = np.array(list(model.gradients.values()))
    gradients *= [[-2 if "gradient_multipliers" in given else 1], ["variables" not in given]]
    gradients *= min(1, options.get("clip_gradients", np.inf) / np.linalg.norm(gradients))
    rate = 0.125 if "learning_rate_decay_fn" in given else 0.5
    # The last entry has no gradient but the noise.
    assert bool(state["a"][2]) == ("gradient_noise_scale" in given)
    assert_close(np.round([state["a"], state["b"]], 7), -rate * gradients, "the weights", FLOAT32)
    assert state["global_step"] == ("increment_global_step" not in given)
    assert f"{options.get('name', 'OptimizeLoss')}/learning_rate" in state
    assert made[0].options["colocate_gradients_with_ops"] == ("colocate_gradients_with_ops" in given)
    kinds = {summary.op.type for summary in tf.get_collection(tf.GraphKeys.SUMMARIES)}
    assert kinds == {"HistogramSummary" if "summaries" in given else "ScalarSummary"}


@requirement("PAIR-004", CORE, sources.SEQ2SEQ, quick=None)
@in_pairs("start_decay_at stop_decay_at min_learning_rate staircase")
def test_decay(api, evaluate, given):
    """Each option of `create_learning_rate_decay_fn` has its effect, with and without each other one."""
    create, steps = api.create_learning_rate_decay_fn, np.arange(0, 40, 3)
    options = given.pick(create, start_decay_at=5, stop_decay_at=22, min_learning_rate=0.1, staircase=True)
    # A floor would hide the stop of a falling learning rate, so there is a rising one too.
    for first, factor in [(1.0, 0.5), (0.01, 2.0)]:
        start = options.get("start_decay_at", 0)
        periods = (np.clip(steps, start, options.get("stop_decay_at")) - start) / 4
        rates = first * factor ** (np.floor(periods) if "staircase" in given else periods)
        decay = create("exponential_decay", 4, factor, **options)
        found = evaluate([decay(first, tf.constant(int(step))) for step in steps])
        assert_close(found, np.maximum(rates, options.get("min_learning_rate", 0)), "the rates", FLOAT32)


@requirement("PAIR-005", CORE, sources.TF_CONTRIB)
@in_pairs("std_factor decay static_max_norm global_step report_summary epsilon name")
def test_adaptive_clipping(api, given):
    """Each option of `adaptive_clipping_fn` has its effect, with and without each other one."""
    gradient, step = tf.placeholder(tf.float32, [1]), tf.placeholder(tf.int64, [])
    values = {"std_factor": 0.5, "decay": 0.6, "static_max_norm": 4.0, "epsilon": 0.25, "name": "own"}
    options = given.pick(api.adaptive_clipping_fn, global_step=step, report_summary=True, **values)
    ((clipped, _),) = api.adaptive_clipping_fn(**options)([(gradient, variable("weight", [0]))])
    summaries, epsilon = tf.get_collection(tf.GraphKeys.SUMMARIES), options.get("epsilon", 1e-8)
    assert len(summaries) == ("report_summary" in given)
    averages = np.zeros(2)
    with initialized_session() as session:
        for count, norm in enumerate([0.5, 1.5, 0.25, 3.0, 0.5, 40.0, 30.0, 50.0, 6.0, 5.0], 1):
            keep = min(options.get("decay", 0.95), count / (count + 1) if "global_step" in given else 1)
            averages = keep * averages + (1 - keep) * np.log(norm + epsilon) ** np.array([1, 2])
            mean, deviation = averages[0], np.sqrt(max(averages[1] - averages[0] ** 2, epsilon))
            limit = np.exp(mean + options.get("std_factor", 2) * deviation)
            found, reported = session.run([clipped, summaries], {gradient: [norm], step: count})
            expected = min(np.exp(mean) if norm >= limit else norm, options.get("static_max_norm", np.inf))
            assert_close(found, [expected], f"gradient {count}", FLOAT32)
            for summary in reported:
                assert_close(list(summary_values(summary).values()), [limit], f"limit {count}", FLOAT32)
        assert f"{options.get('name', 'AdaptiveMaxNorm')}/mean" in state_of(session)


@requirement("PAIR-006", CORE, sources.TF_CONTRIB)
@in_pairs("ignore_missing_vars reshape_variables")
def test_warm_start(api, tmp_path, given):
    """`assign_from_checkpoint_fn` can leave out missing variables and reshape others, in one call too."""
    with tf.Graph().as_default():
        variable("table", [[1, 2], [3, 4]])
        with initialized_session() as session:
            path = tf.train.Saver().save(session, str(tmp_path / "model"))
    options = given.pick(api.assign_from_checkpoint_fn, ignore_missing_vars=True, reshape_variables=True)
    variables = [variable("table", np.zeros([4] if "reshape_variables" in given else [2, 2]), resource=False)]
    variables += [variable("new", 7)] if "ignore_missing_vars" in given else []
    assign = api.assign_from_checkpoint_fn(path, variables, **options)
    with initialized_session() as session:
        assign(session)
        table, *others = session.run(variables)
    assert_close(table, np.reshape([1, 2, 3, 4], variables[0].shape.as_list()), "the table")
    assert set(others) <= {7}
