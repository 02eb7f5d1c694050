"""The evaluation loops, of `tf.contrib.training` and of `slim.evaluation`."""

import glob
import os
import time

import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import (
    EveryStep,
    caught_warnings,
    initialized_session,
    no_warning,
    stop_at,
    summaries_in,
    variable,
    warning_from,
)


@pytest.fixture
def save(tmp_path):
    """Saves a weight of ten times the step, with an average of minus the step."""

    def write(step):
        with tf.Graph().as_default():
            variable("weight", 10 * step), variable("weight/average", -step)
            variable("global_step", step, dtype="int64")
            with initialized_session() as session:
                return tf.train.Saver().save(session, str(tmp_path / "model"), step, write_meta_graph=False)

    return write


class Model:
    """`total` is the weight times the sum of the batches so far, which count up from 1."""

    def __init__(self, batches=100):
        tf.train.get_or_create_global_step()
        self.weight, self.factor = variable("weight", 0), tf.placeholder_with_default(1.0, [])
        batch = tf.data.make_one_shot_iterator(tf.data.Dataset.range(1, batches + 1)).get_next()
        total = tf.get_variable("total", initializer=0.0, collections=[tf.GraphKeys.LOCAL_VARIABLES])
        self.update = tf.assign_add(total, self.factor * self.weight * tf.cast(batch, tf.float32))
        self.total = self.factor * total
        tf.summary.scalar("score", self.total)


@pytest.fixture(params=["once", "repeatedly"])
def evaluate(request, api, save, tmp_path):
    """Evaluates the checkpoint of step 1."""
    function, path = getattr(api, f"evaluate_{request.param}"), save(1)
    if request.param == "once":
        return lambda **options: function(path, **options)
    return lambda **options: function(str(tmp_path), max_number_of_evaluations=1, **options)


@pytest.fixture(params=["evaluate_once", "evaluation_loop"])
def slim_evaluate(request, api, save, tmp_path, logdir):
    function, path = getattr(api.slim.evaluation, request.param), save(1)
    if request.param == "evaluate_once":
        return lambda master="", **options: function(master, path, logdir, **options)
    return lambda master="", **more: function(master, str(tmp_path), logdir, max_number_of_evaluations=1, **more)


class Ends(tf.train.SessionRunHook):
    def __init__(self, action):
        self.end = action


@requirement("EVAL-001", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("form", ["op", "list", "dict"])
def test_runs_so_many_batches(api, evaluate, form):
    """On the restored weights, `eval_ops` run as often as `StopAfterNEvalsHook` says, and then `final_ops` do."""
    model = Model()
    ops = {"op": model.update, "list": [model.update], "dict": {"total": model.update}}[form]
    final = [model.total, api.get_or_create_eval_step()]
    assert evaluate(eval_ops=ops, final_ops=final, hooks=[api.StopAfterNEvalsHook(3)]) == [60, 3]


@requirement("EVAL-002", CORE, sources.TF_CONTRIB, quick=None)
def test_ends_with_the_input(api, evaluate):
    """The end of the input ends an evaluation, and `final_ops` still run."""
    model = Model(batches=4)
    assert evaluate(eval_ops=model.update, final_ops=model.total, hooks=[api.StopAfterNEvalsHook(None)]) == 100


@requirement("EVAL-003", CORE, sources.TF_CONTRIB, quick=None)
def test_feeds_scaffold_and_config(api, evaluate):
    """Each feed reaches its own ops, the scaffold's saver restores, and the config is the session's."""
    model, devices = Model(), []
    total = evaluate(
        scaffold=tf.train.Scaffold(
            saver=tf.train.Saver({"weight/average": model.weight, "global_step": tf.train.get_global_step()})
        ),
        eval_ops=model.update,
        feed_dict={model.factor: 2},
        final_ops=model.total,
        final_ops_feed_dict={model.factor: 100},
        hooks=[api.StopAfterNEvalsHook(2), Ends(lambda session: devices.extend(session.list_devices()))],
        config=tf.ConfigProto(device_count={"CPU": 3, "GPU": 0}),
    )
    assert total == -600 and sum(device.device_type == "CPU" for device in devices) == 3


@requirement("EVAL-004", CORE, sources.TF_CONTRIB)
def test_master(evaluate):
    """`master` is where the session is opened."""
    with pytest.raises(tf.errors.NotFoundError, match="nowhere"):
        evaluate(master="nowhere", final_ops=Model().total)


@requirement("EVAL-005", CORE, sources.TF_CONTRIB, quick=None)
def test_each_new_checkpoint(api, save, tmp_path, logdir):
    """Each new checkpoint is evaluated from fresh local variables, and its summaries are written at its step."""
    model, steps = Model(), [2, 5]
    save(1)
    hooks = [api.StopAfterNEvalsHook(2), api.SummaryAtEndHook(logdir), Ends(lambda _: steps and save(steps.pop(0)))]
    options = {"eval_ops": model.update, "final_ops": model.total, "hooks": hooks}
    assert api.evaluate_repeatedly(str(tmp_path), eval_interval_secs=0, timeout=0, **options) == 150
    assert summaries_in(logdir)["score"] == {1: 30, 2: 60, 5: 150}


@requirement("EVAL-006", CORE, sources.TF_CONTRIB)
def test_timeout(api, save, tmp_path):
    """After each `timeout`, `timeout_fn` says whether to give up. With no checkpoint the result is None."""
    options = {"final_ops": Model().weight.read_value(), "timeout": 0, "eval_interval_secs": 0}
    assert api.evaluate_repeatedly(str(tmp_path), **options) is None
    answers = iter([lambda: False, lambda: save(3) and False, lambda: True])
    assert api.evaluate_repeatedly(str(tmp_path), timeout_fn=lambda: next(answers)(), **options) == 30


@requirement("EVAL-007", CORE, sources.TF_CONTRIB, quick=None)
def test_waiting(api, save, tmp_path):
    """Waiting gives the newest checkpoint unless that is the last one, and the iterator keeps to its interval."""
    folder = str(tmp_path)
    first, second = save(1), save(2)
    assert [api.wait_for_new_checkpoint(folder, last, timeout=0) for last in (None, first, second)] == [
        second,
        second,
        None,
    ]
    paths = api.checkpoints_iterator(folder, min_interval_secs=0.3, timeout=0)
    started = time.monotonic()
    assert next(paths) == second
    third = save(3)
    assert next(paths) == third and time.monotonic() - started >= 0.29
    assert list(paths) == []


@requirement("EVAL-008", CORE, sources.TF_CONTRIB, quick=None)
def test_summary_hook_options(api, evaluate, logdir):
    """`SummaryAtEndHook` takes its own writer, op and feeds, and needs a writer or a directory."""
    model = Model()
    own = tf.summary.scalar("own", model.factor * model.weight, collections=[])
    with tf.summary.FileWriter(logdir) as writer:
        evaluate(hooks=[api.SummaryAtEndHook(summary_writer=writer, summary_op=own, feed_dict={model.factor: 3})])
        assert summaries_in(logdir) == {"own": {1: 30}}
    with pytest.raises(ValueError):
        api.SummaryAtEndHook()


@requirement("EVAL-009", SAFETY, sources.OURS, quick=None)
def test_arguments_are_left_alone(api, evaluate):
    """The caller's list of hooks and dict of ops are not changed."""
    ops, hooks = {"total": Model().update}, [api.StopAfterNEvalsHook(1)]
    evaluate(eval_ops=ops, hooks=hooks)
    assert (len(ops), len(hooks)) == (1, 1)


@requirement("EVAL-010", SAFETY, sources.OURS, quick=None)
def test_pruned_checkpoint_is_passed_over(api, save, tmp_path, logdir):
    """A checkpoint that training prunes just before it is restored is passed over for the next."""
    pruned = save(1)

    class Trainer(tf.train.SessionRunHook):
        def begin(self):
            for path in glob.glob(f"{pruned}.*"):
                os.remove(path)
            save(2)

    model, hooks = Model(), [Trainer(), api.StopAfterNEvalsHook(1), api.SummaryAtEndHook(logdir)]
    options = {"eval_interval_secs": 0, "max_number_of_evaluations": 1, "timeout": 0, "hooks": hooks}
    assert api.evaluate_repeatedly(str(tmp_path), eval_ops=model.update, final_ops=model.total, **options) == 20


@requirement("EVAL-011", CORE, sources.TF_CONTRIB, quick=None)
def test_slim_counts_and_summarises(slim_evaluate, logdir):
    """slim's loops run `eval_op` `num_evals` times among the hooks, and write all summaries, each with its feeds."""
    model, hook = Model(), EveryStep()
    feeds = {
        f"{name}_op_feed_dict": {model.factor: value} for name, value in [("eval", 2), ("final", 3), ("summary", 5)]
    }
    assert slim_evaluate(num_evals=3, eval_op=model.update, final_op=model.total, hooks=[hook], **feeds) == 360
    assert summaries_in(logdir) == {"score": {1: 600}} and len(hook.results) == 3


@requirement("EVAL-012", CORE, sources.TF_CONTRIB, quick=None)
def test_slim_restores_chosen_variables(slim_evaluate, logdir):
    """`variables_to_restore` may rename, `summary_op=None` writes nothing, and `initial_op` undoes no restore."""
    model = Model()
    chosen = {"weight/average": model.weight, "global_step": tf.train.get_global_step()}
    options = {"variables_to_restore": chosen, "summary_op": None, "initial_op": tf.global_variables_initializer()}
    assert slim_evaluate(eval_op=model.update, final_op=model.total, **options) == -1
    assert summaries_in(logdir) == {}


@pytest.fixture(params=["evaluate_repeatedly", "evaluation_loop"])
def repeatedly(request, api, tmp_path, logdir):
    """A loop over checkpoints, given what to run, what to return, and its options."""
    folder = str(tmp_path)
    if request.param == "evaluate_repeatedly":
        function, stop = api.evaluate_repeatedly, api.StopAfterNEvalsHook(1)
        return lambda ops, final, **options: function(folder, eval_ops=ops, final_ops=final, hooks=[stop], **options)
    loop = api.slim.evaluation.evaluation_loop
    return lambda ops, final, **options: loop("", folder, logdir, eval_op=ops, final_op=final, **options)


@requirement("EVAL-013", CORE, sources.TF_CONTRIB, quick=None)
def test_nested_ops(repeatedly, save):
    """The loops run ops that are nested, as a dict of metrics' pairs is."""
    save(1)
    model = Model()
    assert repeatedly({"total": (model.weight, model.update)}, model.total, max_number_of_evaluations=1) == 10


@requirement("EVAL-014", CORE, sources.TF_CONTRIB, time_limit=30, quick=None)
def test_loops_keep_their_interval(repeatedly, save):
    """The loops start evaluations `eval_interval_secs` apart, and ask `timeout_fn` when `timeout` has passed."""
    save(1)
    model, asked = Model(), []

    def gives_up():
        asked.append(time.monotonic())
        return len(asked) > 1 or not save(2)

    started = time.monotonic()
    assert repeatedly(model.update, model.total, eval_interval_secs=1, timeout=0, timeout_fn=gives_up) == 20
    assert asked[0] - started >= 0.99 and asked[1] - asked[0] >= 0.99


@requirement("EVAL-015", CORE, sources.TF_CONTRIB, quick=None)
def test_slim_connects(slim_evaluate):
    """slim's loops open their session at `master`, with `session_config`."""
    total, devices = Model().total, []
    hooks, config = (
        [Ends(lambda session: devices.extend(session.list_devices()))],
        tf.ConfigProto(device_count={"CPU": 3}),
    )
    slim_evaluate(final_op=total, hooks=hooks, session_config=config)
    assert sum(device.device_type == "CPU" for device in devices) == 3
    with pytest.raises(tf.errors.NotFoundError, match="nowhere"):
        slim_evaluate("nowhere", final_op=total)


@requirement("EVAL-016", SAFETY, sources.OURS)
@pytest.mark.parametrize("has_init_fn", [False, True])
def test_no_checkpoint(api, has_init_fn):
    """Evaluating None, which `latest_checkpoint` gives if there is none, warns, unless an `init_fn` loads weights."""
    evaluate_once, model = api.evaluate_once, Model()
    load = model.weight.assign(4)
    scaffold = tf.train.Scaffold(init_fn=(lambda _, session: session.run(load)) if has_init_fn else None)
    with caught_warnings() as complaints:
        assert evaluate_once(None, scaffold=scaffold, final_ops=model.weight) == 4 * has_init_fn
    assert any("checkpoint" in text for text in complaints) != has_init_fn, f"The warnings are {complaints}."


@requirement("EVAL-017", CORE, sources.TF_CONTRIB)
def test_graph_without_summaries(api, save, logdir):
    """`SummaryAtEndHook` lets a graph with no summary be evaluated."""
    hooks, weight = [api.SummaryAtEndHook(logdir)], variable("weight", 0)
    assert api.evaluate_once(save(1), final_ops=weight, hooks=hooks) == 10 and not summaries_in(logdir)


@requirement("EVAL-018", SAFETY, sources.OURS, quick=None)
def test_in_the_graph_that_was_trained(api, logdir):
    """A graph that was trained or evaluated can be evaluated with new metrics."""
    evaluate_once, step = api.evaluate_once, tf.train.get_or_create_global_step()
    api.train(tf.assign_add(step, 1), logdir, hooks=[stop_at(3)])
    for factor in (1, 2):
        mean, update = tf.metrics.mean(factor * step)
        options = {"eval_ops": update, "final_ops": mean, "hooks": [api.StopAfterNEvalsHook(1)]}
        assert evaluate_once(tf.train.latest_checkpoint(logdir), **options) == 3 * factor


@requirement("EVAL-019", CORE, sources.TF_CONTRIB, quick=None)
def test_timeout_fn_waits_for_a_timeout(repeatedly, save):
    """`timeout_fn` is not asked while a checkpoint is waiting, so a run's last one is evaluated."""
    save(1)
    model, saved = Model(), []
    training_ends = tf.py_func(lambda: bool(saved or saved.append(save(2))), [], tf.bool)
    assert (
        repeatedly([model.update, training_ends], model.total, eval_interval_secs=0, timeout=0, timeout_fn=lambda: True)
        == 20
    )


@requirement("EVAL-020", CORE, sources.TF_CONTRIB, quick=None)
def test_counts_its_evaluations(api, save, tmp_path):
    """A loop ends after `max_number_of_evaluations`, though more checkpoints keep coming."""
    steps, weight = [1], variable("weight", 0)
    save(1)
    hooks = [Ends(lambda _: steps.append(len(steps) + 1) or (len(steps) < 6 and save(steps[-1])))]
    options = {"eval_interval_secs": 0, "max_number_of_evaluations": 3, "timeout": 0, "hooks": hooks}
    assert api.evaluate_repeatedly(str(tmp_path), final_ops=weight, **options) == 30


@requirement("EVAL-021", CORE, sources.TF_CONTRIB, quick=None)
def test_a_misfit_is_no_pruned_checkpoint(api, save, tmp_path):
    """A checkpoint that lacks a variable is an error, also when a newer one has come since."""
    save(1)
    newcomer, newer = variable("newcomer", 0), tf.train.SessionRunHook()
    begun = []
    newer.begin = lambda: begun.append(save(2))
    with pytest.raises(tf.errors.NotFoundError, match="newcomer"):
        api.evaluate_repeatedly(str(tmp_path), final_ops=newcomer, hooks=[newer], eval_interval_secs=0, timeout=0)
    assert len(begun) == 1, "It went on to the newer checkpoint."


@requirement("EVAL-022", CORE, sources.TF_CONTRIB)
def test_the_iterator_waits_no_longer_than_it_must(api, save, tmp_path, monkeypatch):
    """By default the iterator does not wait between checkpoints, and the time that one takes counts as waiting."""
    waits, sleep = [], time.sleep
    save(1)
    monkeypatch.setattr(time, "sleep", waits.append)
    assert len(list(api.checkpoints_iterator(str(tmp_path), timeout=0))) == 1 and not any(waits)
    for _ in api.checkpoints_iterator(str(tmp_path), min_interval_secs=60, timeout=0):
        sleep(0.05)
    assert 30 < sum(waits) < 59.96


@requirement("EVAL-023", SAFETY, sources.OURS, quick=None)
def test_what_is_not_evaluated_is_named(api, save, tmp_path):
    """No checkpoint at all, or one that is removed, draws a warning that blames the call. A sound loop draws none."""
    options = {"final_ops": variable("weight", 0), "eval_interval_secs": 0, "timeout": 0}
    with warning_from(__file__, "Nothing was evaluated"):
        api.evaluate_repeatedly(str(tmp_path), **options)
    with warning_from(__file__, "initial weights"):
        api.evaluate_once(None)
    path, pruner = save(1), tf.train.SessionRunHook()
    with no_warning("evaluated"):
        api.evaluate_repeatedly(str(tmp_path), **options)
    pruner.begin = lambda: list(map(os.remove, glob.glob(f"{path}.*")))
    with warning_from(__file__, "model-1 was removed"):
        assert api.evaluate_repeatedly(str(tmp_path), hooks=[pruner], **options) is None


@requirement("EVAL-024", SAFETY, sources.OURS)
def test_mistakes_are_named(api, save, tmp_path):
    """A folder or a file in place of a checkpoint, or a negative number of evaluations, is refused as such."""
    path, weight = save(1), variable("weight", 0)
    with pytest.raises(ValueError, match="max_number_of_evaluations"):
        api.evaluate_repeatedly(str(tmp_path), max_number_of_evaluations=-1, eval_interval_secs=0, timeout=0)
    for given, remedy in [(str(tmp_path), "is a directory"), (f"{path}.data-00000-of-00001", r"Pass .*model-1\.$")]:
        with pytest.raises(ValueError, match=remedy):
            api.evaluate_once(given, final_ops=weight)
