"""Hooks in `train`. The long runs matter, because a loop may change how it runs steps once they repeat."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import (
    NO_FILES,
    EveryStep,
    FinalState,
    initialized_session,
    sgd,
    stop_at,
    stored_in,
    variable,
)
from trainspec.suite.api.tables import table

LONG = 80
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def increment():
    return tf.identity(tf.assign_add(tf.train.get_or_create_global_step(), 1))


class Diary(tf.train.SessionRunHook):
    def __init__(self, name, entries):
        self.note = lambda event: entries.append(f"{name}.{event}")

    def begin(self):
        tf.no_op()  # The graph is still open.
        self.note("begin")

    def after_create_session(self, session, coord):
        assert session.graph.finalized and not coord.should_stop()
        self.note("session")

    def before_run(self, run_context):
        self.note("before")

    def after_run(self, run_context, run_values):
        self.note("after")

    def end(self, session):
        session.run(tf.train.get_global_step())  # The session is still open.
        self.note("end")


class Asking(EveryStep):
    """Asks for `request(n)` at its nth step, and keeps all that comes back."""

    def __init__(self, request):
        super().__init__()
        self._request, self.values = request, []

    def before_run(self, run_context):
        return self._request(len(self.values) + 1)

    def after_run(self, run_context, run_values):
        super().after_run(run_context, run_values)
        self.values.append(run_values)


@requirement("HOOK-001", CORE, sources.TF_CONTRIB)
def test_callback_order(api, increment):
    """Hooks get `begin`, `after_create_session`, `before_run` and `after_run` at every step, and `end`, in order."""
    entries = []
    hooks = [Diary("a", entries), stop_at(LONG), Diary("b", entries)]
    api.train(increment, hooks=hooks, chief_only_hooks=[Diary("chief", entries)], **NO_FILES)
    events = ["begin", "session", *["before", "after"] * LONG, "end"]
    assert entries == [f"{name}.{event}" for event in events for name in ("chief", "a", "b")]


@requirement("HOOK-002", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("form", ["tensor", "name", "nested", "sparse", "changing"])
def test_fetches(api, increment, form):
    """A hook's fetches run in the same step as the train op, and come back in the form that it asked for."""
    doubled, nothing = tf.multiply(increment, 2, name="doubled"), tf.no_op()
    sparse = tf.SparseTensor([[0]], [increment], [1])
    fetch, expect = {
        "tensor": (lambda n: doubled, lambda n: 2 * n),
        "name": (lambda n: "doubled:0", lambda n: 2 * n),
        "nested": (
            lambda n: {"pair": Pair(increment, [doubled, nothing]), "again": (doubled,)},
            lambda n: {"pair": Pair(n, [2 * n, None]), "again": (2 * n,)},
        ),
        "sparse": (lambda n: sparse, lambda n: tf.SparseTensorValue([[0]], [n], [1])),
        "changing": (lambda n: [None, doubled][n % 2], lambda n: [None, 2 * n][n % 2]),
    }[form]
    hook, silent = Asking(lambda n: tf.train.SessionRunArgs(fetch(n))), EveryStep()
    assert api.train(increment, hooks=[silent, hook, stop_at(LONG)], **NO_FILES) == LONG
    assert hook.results == [expect(n) for n in range(1, LONG + 1)]
    assert type(hook.results[-2]) is type(hook.results[0]) and silent.results == [None] * LONG


@requirement("HOOK-003", CORE, sources.TF_CONTRIB)
def test_feeds(api, increment):
    """The feeds of all hooks reach the step, whatever their type and shape at each step."""
    rows, factor = tf.placeholder(tf.float32, [None]), tf.placeholder_with_default(1, [], name="factor")
    forms = [lambda n: [1.0] * n, lambda n: np.ones(n), lambda n: np.ones(2 * n, np.float32)[::2], lambda n: (1,) * n]
    feed_rows = Asking(lambda n: tf.train.SessionRunArgs(None, {rows: forms[n % 4](n)}))
    feed_factor = Asking(lambda n: tf.train.SessionRunArgs(None, {"factor:0": n}) if n % 10 else None)
    watch = EveryStep(tf.cast(tf.reduce_sum(rows), tf.int32) * factor)
    api.train(increment, hooks=[feed_rows, watch, feed_factor, stop_at(LONG)], **NO_FILES)
    assert watch.results == [n * n if n % 10 else n for n in range(1, LONG + 1)]


@requirement("HOOK-004", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("fault", ["fed_twice", "wrong_shape"])
def test_bad_feeds(api, increment, fault):
    """A tensor fed by two hooks is a `RuntimeError`, and a feed of the wrong shape a `ValueError`, at any step."""
    train, fed = api.train, tf.placeholder(tf.float32, [1])
    doubled = 2 * fed
    late = fault == "wrong_shape"
    hooks = [Asking(lambda n: tf.train.SessionRunArgs(doubled, {fed: [1.0] * (1 + (late and n == LONG))}))]
    if not late:
        hooks.append(tf.train.FeedFnHook(lambda: {fed: [2.0]}))
    with pytest.raises(ValueError if late else RuntimeError):
        train(increment, hooks=[*hooks, stop_at(LONG)], **NO_FILES)


@requirement("HOOK-005", CORE, sources.TF_CONTRIB)
def test_run_options(api, increment):
    """Hooks' run options are merged, the stronger winning, and hold for that step alone."""
    strong = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE, timeout_in_ms=90_000)
    weak = tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE, timeout_in_ms=80_000, output_partition_graphs=True)
    hooks = [
        Asking(lambda n, o=o: tf.train.SessionRunArgs(None, options=o) if n == LONG - 1 else None)
        for o in (strong, weak)
    ]
    api.train(increment, hooks=[*hooks, stop_at(LONG)], **NO_FILES)
    traced, after = hooks[0].values[-2:]
    assert (traced.options.trace_level, traced.options.timeout_in_ms) == (strong.FULL_TRACE, 90_000)
    assert traced.run_metadata.step_stats.dev_stats and traced.run_metadata.partition_graphs
    assert not after.options.trace_level and not after.run_metadata.step_stats.dev_stats


@requirement("HOOK-006", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("when", ["before_run", "after_run", "coordinator"])
def test_stop_requests(api, increment, when):
    """A stop that is asked for during a step lets that step finish, with every hook's `after_run`."""

    class Stopper(tf.train.SessionRunHook):
        calls = 0

        def after_create_session(self, session, coord):
            self.coordinator = coord

        def before_run(self, run_context):
            self.calls += 1
            if self.calls == 3 and when == "before_run":
                run_context.request_stop()

        def after_run(self, run_context, run_values):
            if self.calls == 3 and when != "before_run":
                (self.coordinator if when == "coordinator" else run_context).request_stop()

    later = EveryStep(increment)
    assert api.train(increment, hooks=[Stopper(), later, stop_at(9)], **NO_FILES) == 3
    assert later.results == [1, 2, 3]


@requirement("HOOK-007", CORE, sources.TF_CONTRIB)
def test_subclassed_stop_hook(api, increment):
    """A subclass of a stock hook gets all its callbacks."""

    class Lenient(tf.train.StopAtStepHook):
        def after_run(self, run_context, run_values):
            if run_context.session.run(tf.train.get_global_step()) == 5:
                run_context.request_stop()

    assert api.train(increment, hooks=[Lenient(last_step=2), stop_at(9)], **NO_FILES) == 5


@requirement("HOOK-008", CORE, sources.TF_CONTRIB)
def test_stock_hooks(api, increment):
    """TensorFlow's own logging, NaN and final-ops hooks work."""
    loss, logged = tf.sqrt(tf.cast(LONG - increment, tf.float32)), []
    logging = tf.train.LoggingTensorHook(
        {"step": increment}, every_n_iter=40, formatter=lambda v: logged.append(v["step"])
    )
    final = tf.train.FinalOpsHook(tf.train.get_global_step())
    hooks = [logging, tf.train.NanTensorHook(loss, fail_on_nan_loss=False), final, stop_at(2 * LONG)]
    api.train(increment, hooks=hooks, **NO_FILES)
    assert logged == [1, 41, 81] and final.final_ops_values == LONG + 1


@requirement("HOOK-009", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize(("form", "steps"), [("one_op", 1), ("list", 3), ("one_op", 0)])
def test_run_train_ops_hook(api, increment, form, steps):
    """A `RunTrainOpsHook` runs its ops `train_steps` times in each step, so the train op may be a bare increment."""
    a, b = variable("a", 0), variable("b", 0)
    ops = [api.create_train_op(2 * a, sgd(), global_step=None, variables_to_train=[a]), tf.assign_add(b, 1.0)]
    hook, final = api.RunTrainOpsHook(ops if form == "list" else ops[0], steps), FinalState()
    assert api.train(increment, hooks=[hook, stop_at(4), final], **NO_FILES) == 4
    assert_close(final.values, {"a": -8 * steps, "b": 4 * steps * (form == "list"), "global_step": 4}, "the variables")


@requirement("HOOK-010", CORE, sources.TF_CONTRIB)
def test_run_train_ops_hook_elsewhere(api, increment):
    """A `RunTrainOpsHook` works in TensorFlow's own `MonitoredSession` too."""
    count = variable("count", 0)
    with tf.train.MonitoredSession(hooks=[api.RunTrainOpsHook([tf.assign_add(count, 1.0)], 2)]) as session:
        session.run(increment)
        assert session.run(count) == 4


@requirement("HOOK-011", CORE, sources.TF_CONTRIB, quick=None)
@table("error", [("aborted", tf.errors.AbortedError), ("unavailable", tf.errors.UnavailableError)])
def test_new_session_after_preemption(api, increment, logdir, error):
    """After a preemption error the run goes on from its checkpoint in a new session, which the hooks are told of."""
    entries = []

    def preempt_once(context):
        if len(steps.results) == 3:
            raise error(None, None, "preempted")

    steps = EveryStep(increment, preempt_once)
    api.train(increment, logdir, hooks=[Diary("a", entries), steps, stop_at(4)])
    assert steps.results == [1, 2, 3, 1, 2, 3, 4] and stored_in(logdir)["global_step"] == 4
    assert [entry for entry in entries if entry not in ("a.before", "a.after")] == [
        "a.begin",
        "a.session",
        "a.session",
        "a.end",
    ]


@requirement("HOOK-012", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("form", ["fetched_too", "string", "sparse"])
def test_unusual_feeds(api, increment, form):
    """A hook may feed strings and sparse tensors, and may fetch what it feeds."""
    number, text, sparse = tf.placeholder(tf.int32, []), tf.placeholder(tf.string), tf.sparse_placeholder(tf.int32)
    fetch, feeds = {
        "fetched_too": (number, lambda n: {number: n}),
        "string": (tf.strings.length(text), lambda n: {text: [b"\0" * n]}),
        "sparse": (2 * sparse.values - sparse.values, lambda n: {sparse: tf.SparseTensorValue([[0]], [n], [1])}),
    }[form]
    hook = Asking(lambda n: tf.train.SessionRunArgs(fetch, feeds(n)))
    api.train(increment, hooks=[hook, stop_at(LONG)], **NO_FILES)
    assert np.ravel(hook.results).tolist() == list(range(1, LONG + 1))


@requirement("HOOK-013", CORE, sources.TF_CONTRIB)
def test_fetched_arrays_are_the_hooks_own(api, increment):
    """An array that a hook has fetched is not changed by later steps, even if it is the value of a ref variable."""
    hook = EveryStep(tf.assign_add(variable("counts", np.zeros(64), resource=False), tf.ones(64)))
    api.train(increment, hooks=[hook, stop_at(LONG)], **NO_FILES)
    assert [counts[0] for counts in hook.results] == list(range(1, LONG + 1))


@requirement("HOOK-014", CORE, sources.TF_CONTRIB, quick=None)
def test_train_ops_beside_other_ops(api, increment):
    """A `RunTrainOpsHook` may hold several train ops and other ops, and runs each of them once."""
    a, b, count = variable("a", 0), variable("b", 0), variable("count", 0)
    ops = [api.create_train_op(2 * w, sgd(), global_step=None, variables_to_train=[w]) for w in (a, b)]
    hook, final = api.RunTrainOpsHook([*ops, tf.assign_add(count, 1.0)], 1), FinalState()
    api.train(increment, hooks=[hook, stop_at(2), final], **NO_FILES)
    assert_close(final.values, {"a": -4, "b": -4, "count": 2, "global_step": 2}, "the variables")


@requirement("HOOK-015", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("state", ["iterator", "seeded_draw", "nested_draw"])
def test_state_inside_ops_goes_on(api, increment, state):
    """State that is not in a variable, such as an iterator's inside a `tf.function`, goes on for the whole run."""

    def in_function(body):
        return tf.function(body, autograph=False)()

    def draw():
        return tf.random_uniform([], seed=1)

    fetch = {
        "iterator": lambda: in_function(lambda: tf.data.make_one_shot_iterator(tf.data.Dataset.range(999)).get_next()),
        "seeded_draw": lambda: in_function(draw),
        "nested_draw": lambda: in_function(lambda: in_function(draw)),
    }[state]()
    fetch = tf.cast(fetch, tf.float64)  # TensorFlow inlines a function only if another op uses its result.
    with initialized_session() as session:
        expected = [session.run(fetch) for _ in range(LONG)]
    hook = EveryStep(fetch)
    api.train(increment, hooks=[hook, stop_at(LONG)], **NO_FILES)
    assert_close(hook.results, expected, "the value in each step")


@requirement("HOOK-016", CORE, sources.TF_CONTRIB)
@table(
    "late error",
    [
        ("too_large", lambda: 2**40, (TypeError, OverflowError)),
        ("not_a_number", lambda: ["x"], ValueError),
        ("tensor", lambda: tf.constant(1), TypeError),
    ],
)
def test_feed_that_does_not_fit(api, increment, late, error):
    """A feed that its tensor's type cannot hold raises as in `Session.run`, however many good ones came before."""
    train, fed, value = api.train, tf.placeholder(tf.int32), late()
    doubled = 2 * fed
    hook = Asking(lambda n: tf.train.SessionRunArgs(doubled, {fed: value if n == LONG else n}))
    with pytest.raises(error):
        train(increment, hooks=[hook, stop_at(LONG)], **NO_FILES)
    assert hook.results == list(range(2, 2 * LONG, 2))


@requirement("HOOK-017", CORE, sources.TF_CONTRIB, quick=None)
def test_long_run_of_a_heavier_step(api, increment):
    """A step that takes milliseconds gets its own feed and gives its own result, throughout a long run."""
    fed = tf.placeholder(tf.float32, [])
    total = tf.reduce_max(tf.cumsum(tf.fill([400_000], fed)))
    hook = Asking(lambda n: tf.train.SessionRunArgs(total, {fed: n % 7}))
    assert api.train(increment, hooks=[hook, stop_at(LONG)], **NO_FILES) == LONG
    assert hook.results == [400_000 * (n % 7) for n in range(1, LONG + 1)]


@requirement("HOOK-018", CORE, sources.TF_CONTRIB, quick=None)
def test_other_fetches_in_each_step(api, increment):
    """A hook may ask for another combination of fetches in each of hundreds of steps."""
    powers = [tf.constant(2**bit) for bit in range(9)]
    hook = Asking(lambda n: tf.train.SessionRunArgs([power for bit, power in enumerate(powers) if n >> bit & 1]))
    api.train(increment, hooks=[hook, stop_at(300)], **NO_FILES)
    assert list(map(sum, hook.results)) == list(range(1, 301))


@requirement("HOOK-019", CORE, sources.TF_CONTRIB, quick=None)
def test_op_that_waits_for_train_ops(api, increment):
    """An op of a `RunTrainOpsHook` that depends on its train ops runs after them, and none of them runs twice."""
    a, b, total = variable("a", 0), variable("b", 0), variable("total", 0)
    ops = [api.create_train_op(2 * w, sgd(), global_step=None, variables_to_train=[w]) for w in (a, b)]
    with tf.control_dependencies(ops):
        afterwards = tf.assign_add(total, a.read_value() + b.read_value())
    hook, final = api.RunTrainOpsHook([*ops, afterwards], 1), FinalState()
    api.train(increment, hooks=[hook, stop_at(2), final], **NO_FILES)
    assert_close(final.values, {"a": -4, "b": -4, "total": -12, "global_step": 2}, "the variables")


@requirement("HOOK-020", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_feeds_reach_every_hook_that_trains(api, increment, place):
    """What a `FeedFnHook` feeds reaches the ops of each `RunTrainOpsHook`, wherever it is listed among them."""
    fed, final = tf.placeholder(tf.float32, []), FinalState()
    hooks = [api.RunTrainOpsHook(tf.assign_add(variable(name, 0), fed), 1) for name in "ab"]
    hooks.insert(place, tf.train.FeedFnHook(lambda: {fed: 3}))
    api.train(increment, hooks=[*hooks, stop_at(2), final], **NO_FILES)
    assert final.values == {"a": 6, "b": 6, "global_step": 2}
