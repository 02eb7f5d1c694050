"""The driver's training, validation and inference loops."""

import logging
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.spec.tolerances import EXACT
from trainspec.suite.api.applications import (
    Chaser,
    PowerCut,
    Run,
    Watcher,
    at,
    chased,
    cut_power,
    label,
    saved_steps,
    stop,
)
from trainspec.suite.api.helpers import (
    caught_warnings,
    initialized_session,
    start_marks_in,
    state_of,
    stored_in,
    summaries_in,
)
from trainspec.suite.api.tables import table


def message_for(api, phase, iteration=1):
    message = api.IterationMessage()
    message.current_iter, message.phase = iteration, getattr(api, phase)
    return message


def counting_input(length):
    """A tensor that gives 0, 1, and so on, and then ends."""
    return tf.data.make_one_shot_iterator(tf.data.Dataset.range(length)).get_next()


@requirement("DRIVER-001", SAFETY, sources.OURS)
@pytest.mark.parametrize("phase", ["TRAIN", "VALID", "INFER"])
def test_run_vars_trains_in_training_only(api, phase):
    """`run_vars` puts the application's outputs in the message, and runs the train op in the training phase only."""
    application, message = Chaser(api), message_for(api, phase)
    with initialized_session() as session:
        before = state_of(session)
        api.ApplicationDriver(application).run_vars(session, message)
        after = state_of(session)
    goal, output = -1 if phase == "VALID" else 1, message.current_iter_output
    assert output[api.NETWORK_OUTPUT]["goal"] == goal
    assert output[api.CONSOLE]["loss"] == (0.5 - goal) ** 2
    assert (api.TF_SUMMARIES in output) == (phase != "INFER")
    trained = {"weight": 0.625, "weight/Momentum": -1, "updates": 1, "global_step": 1}
    assert_close(after, trained if phase == "TRAIN" else before, "the variables", EXACT)


@requirement("DRIVER-002", SAFETY, sources.OURS)
@pytest.mark.parametrize("key", ["extra", "gradients"])
def test_application_adds_ops_and_feeds(api, key):
    """The application may add ops and feeds before an iteration, and none linger for the next, even after an error."""
    fed = tf.placeholder_with_default(0.0, [])
    extra = tf.check_numerics(fed * 2, "fed")

    def add(message):
        if message.current_iter != 2:
            message.ops_to_run[key] = extra
        if message.current_iter in (1, 3):
            message.data_feed_dict[fed] = 4 if message.current_iter == 1 else np.nan

    driver, message = api.ApplicationDriver(Chaser(api, add)), api.IterationMessage()
    with initialized_session() as session:

        def output_of(iteration):
            message.current_iter = iteration
            driver.run_vars(session, message)
            return message.current_iter_output.get(key)

        assert [output_of(1), output_of(2)] == [8, None]
        assert state_of(session)["updates"] == 2
        with pytest.raises(tf.errors.InvalidArgumentError):
            output_of(3)
        assert output_of(4) == 0


@requirement("DRIVER-003", SAFETY, sources.OURS)
@table(
    "options iterations last",
    [
        ("default", {}, "", 0),
        ("from_0", {"final_iter": 3}, "T1 T2 T3", 3),
        ("from_5", {"initial_iter": 5, "final_iter": 7}, "T6 T7", 7),
        ("past_the_end", {"initial_iter": 5, "final_iter": 2}, "", 5),
    ],
)
def test_range_of_training(api, options, iterations, last):
    """Training covers `initial_iter + 1` to `final_iter`, with one update each, and returns the last iteration."""
    run = Run(api, **options)
    assert (run.iterations, run.last, run.state["updates"]) == (iterations, last, len(iterations.split()))


@requirement("DRIVER-004", SAFETY, sources.OURS)
def test_output_is_interpreted(api):
    """Each iteration's network output goes to `interpret_output`, whose answer does not end training."""
    application = Chaser(api, outputs_wanted=1)
    api.ApplicationDriver(application, final_iter=3, validation_every_n=2).train()
    assert [output["goal"] for output in application.interpreted] == [1, 2, -2, 3]


@requirement("DRIVER-005", SAFETY, sources.OURS)
@table(
    "options calls",
    [
        (
            "rounds_of_2",
            {"validation_every_n": 2, "validation_max_iter": 2},
            "begin0 T1 T2 V2 V2 validated2 T3 T4 V4 V4 validated4",
        ),
        ("late_start", {"validation_every_n": 3, "initial_iter": 1}, "begin1 T2 T3 V3 validated3 T4"),
        ("empty_rounds", {"validation_every_n": 2, "validation_max_iter": 0}, "begin0 T1 T2 T3 T4"),
        ("never", {"validation_max_iter": 2}, "begin0 T1 T2 T3 T4"),
    ],
)
def test_validation_schedule(api, options, calls):
    """`validation_max_iter` validation iterations follow every multiple of `validation_every_n`. Handlers hear of the
    beginning, each iteration, each round of validation and the end, in that order.
    """
    assert " ".join(Run(api, final_iter=4, **options).calls) == f"{calls} end4"


@requirement("DRIVER-006", SAFETY, sources.OURS)
def test_validation_changes_nothing(api):
    """Validation changes no weight, statistic, optimizer state or step: training is the same with it on or off."""
    plain = Run(api, final_iter=5)
    validated = Run(api, final_iter=5, validation_every_n=1, validation_max_iter=2)
    assert_close(validated.state, plain.state, "with validation", EXACT)
    assert_close(plain.state["weight"], chased(5)[0], "the weight")


@requirement("DRIVER-007", SAFETY, sources.OURS)
@pytest.mark.parametrize("route", ["outputs", "ops_to_run"])
def test_validation_cannot_reach_the_train_op(api, route):
    """A validation output that would run the train op is a `ValueError`, raised before anything changes."""
    application, message = Chaser(api), message_for(api, "VALID")
    driver = api.ApplicationDriver(application)
    with tf.control_dependencies([application.train_op]):
        loss = tf.identity(application.loss)
    with initialized_session() as session:
        driver.run_vars(session, message)
        (application.outputs if route == "outputs" else message.ops_to_run)[api.CONSOLE] = {"loss": loss}
        with pytest.raises(ValueError):
            driver.run_vars(session, message)
        assert state_of(session)["updates"] == 0


@requirement("DRIVER-008", SAFETY, sources.OURS)
def test_validation_scores_are_weighted_means(api):
    """A round's metrics are the means of its own numeric console values, weighted by any "examples" output."""
    value, size = tf.placeholder(tf.float64), tf.placeholder(tf.int32)
    shown = {api.CONSOLE: {"value": value * 1, "note": tf.constant("text")}}
    weighted = {**shown, "examples": size * 1}
    script = iter([(weighted, 1, 3), (weighted, 5, 1), (shown, [10, 30], 0), (weighted, 50, 2)])

    def show(message):
        if message.is_validation:
            fetches, *values = next(script)
            message.ops_to_run.update(fetches)
            message.data_feed_dict.update(zip([value, size], values))

    watcher = Watcher()
    options = {"final_iter": 2, "validation_every_n": 1, "validation_max_iter": 2}
    api.ApplicationDriver(Chaser(api, show), handlers=[watcher], **options).train()
    assert watcher.validations == {1: {"value": 2}, 2: {"value": 40}}


@requirement("DRIVER-009", SAFETY, sources.OURS, quick=None)
@table("options steps", [("1", {}, [1, 2, 3, 4]), ("2", {"tensorboard_every_n": 2}, [2, 4])])
def test_summaries_have_separate_folders(api, logdir, options, steps):
    """Training's summaries go to "training" every `tensorboard_every_n`, and validation's to "validation"."""
    Run(api, logdir, final_iter=4, validation_every_n=3, **options)
    training, validation = (summaries_in(os.path.join(logdir, name)) for name in ("training", "validation"))
    assert_close(training, {"loss": {step: chased(step)[1][-1] for step in steps}}, "training")
    assert_close(validation, {"loss": {3: (chased(3)[0] + 3) ** 2}}, "validation")


@requirement("DRIVER-010", SAFETY, sources.OURS)
def test_console_agrees_with_summaries(api, logdir, caplog):
    """Each iteration is logged, and the loss on the console is the one in its summary."""
    caplog.set_level(logging.INFO)
    Run(api, logdir, final_iter=3, validation_every_n=2)
    lines = re.findall(r"(training|validation) iter (\d+), .*?loss=([-+.e\d]+)", caplog.text)
    assert [f"{phase[0]}{step}" for phase, step, _ in lines] == ["t1", "t2", "v2", "t3"]
    for phase, step, loss in lines:
        logged = summaries_in(os.path.join(logdir, phase))["loss"][int(step)]
        assert_close(float(loss), logged, f"the console's loss at {phase} iteration {step}")


@requirement("DRIVER-011", SAFETY, sources.OURS, quick=None)
@table("options steps", [("never", {}, [5]), ("2", {"save_every_n": 2}, [2, 4, 5])])
def test_saves(api, logdir, options, steps):
    """The driver saves at every multiple of `save_every_n` and at the end."""
    Run(api, Path(logdir), final_iter=5, **options)
    assert saved_steps(logdir) == steps
    for step, path in zip(steps[::-1], tf.train.get_checkpoint_state(logdir).all_model_checkpoint_paths[::-1]):
        assert_close(stored_in(path)["weight"], chased(step)[0], f"the weight saved at {step}")


@requirement("DRIVER-012", SAFETY, sources.OURS)
def test_no_model_dir_writes_nothing(api, tmp_path, monkeypatch):
    """Without a `model_dir` nothing is written."""
    monkeypatch.chdir(tmp_path)
    assert Run(api, final_iter=2, validation_every_n=1, save_every_n=1).last == 2
    assert os.listdir(tmp_path) == []


@requirement("DRIVER-013", SAFETY, sources.OURS, quick=None)
@table(
    "options calls",
    [
        ("application", {"before": at("T1", stop)}, "T1 end1"),
        ("handler", {"after": at("T2", stop)}, "T1 T2 end2"),
        ("in_validation", {"after": at("V2", stop)}, "T1 T2 V2 end2"),
    ],
)
def test_should_stop(api, logdir, options, calls):
    """Training ends after the iteration whose message has `should_stop`, and is saved there."""
    run = Run(api, logdir, final_iter=9, validation_every_n=2, validation_max_iter=2, **options)
    assert " ".join(run.calls[1:]) == calls
    assert saved_steps(logdir) == [run.last] == [int(calls[-1])]


@requirement("DRIVER-014", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("through", ["coordinator", "driver"])
def test_stop_request(api, logdir, through):
    """Training ends, and is saved, when its coordinator or the driver itself is asked to stop."""
    coordinator = tf.train.Coordinator()
    watcher = Watcher(at("T2", lambda _: (coordinator if through == "coordinator" else watcher.driver).request_stop()))
    run = Run(api, logdir, final_iter=9, coordinator=coordinator, handlers=[watcher])
    assert (run.iterations, run.last, saved_steps(logdir)) == ("T1 T2", 2, [2])


@requirement("DRIVER-015", SAFETY, sources.OURS, quick=None)
def test_resume(api, logdir):
    """A `model_dir` is resumed from its checkpoint, whatever `initial_iter` says; a finished run makes no update."""
    options = {"final_iter": 6, "validation_every_n": 2, "save_every_n": 3}
    with pytest.raises(PowerCut):
        Run(api, logdir, after=at("T5", cut_power), **options)
    resumed = Run(api, logdir, initial_iter=1, **options)
    assert resumed.iterations == "T4 V4 T5 T6 V6"
    assert_close(resumed.state, Run(api, **options).state, "after a resume", EXACT)
    again = Run(api, logdir, **options)
    assert (again.calls, again.last) == (["begin6", "end6"], 6)
    assert_close(stored_in(logdir), resumed.state, "after a rerun", EXACT)
    # TensorBoard drops what was logged from a START marker's step on: here the 4 and 5 that were run twice.
    files = sorted(Path(logdir, "training").glob("*tfevents*"))
    events = [event for file in files for event in tf.train.summary_iterator(str(file))]
    assert [event.step for event in events if event.session_log.status == tf.SessionLog.START] == [1, 4]


@requirement("DRIVER-016", SAFETY, sources.OURS, quick=None)
def test_end_of_training_input(api, logdir):
    """When its input ends, training stops and is saved at the last whole iteration."""
    remaining = iter(range(2))
    run = Run(api, logdir, final_iter=9, validation_every_n=3, before=lambda _: next(remaining))
    assert (run.calls, saved_steps(logdir)) == (["begin0", "T1", "T2", "end2"], [2])


@requirement("DRIVER-017", SAFETY, sources.OURS, quick=None)
def test_end_of_validation_input(api):
    """When validation's input ends, so does its round, with a warning if that is empty. Training goes on."""
    number, watcher = counting_input(3), Watcher()
    application = Chaser(api, lambda message: message.is_validation and message.ops_to_run.update(number=number))
    options = {"final_iter": 4, "validation_every_n": 1, "validation_max_iter": 2}
    with caught_warnings() as warnings:
        api.ApplicationDriver(application, handlers=[watcher], **options).train()
    assert " ".join(watcher.calls) == "begin0 T1 V1 V1 validated1 T2 V2 validated2 T3 T4 end4"
    assert sum("validation" in warning.lower() for warning in warnings) in (1, 2)


@requirement("DRIVER-018", SAFETY, sources.OURS, quick=None)
def test_inference(api, logdir):
    """Inference runs from the newest checkpoint until `interpret_output` returns false, and changes nothing."""
    Run(api, logdir, final_iter=3, save_every_n=2)
    files = {path: path.read_bytes() for path in Path(logdir).rglob("*") if path.is_file()}
    seen = []
    application = Chaser(api, lambda message: seen.append(label(message)), outputs_wanted=3)
    assert api.ApplicationDriver(application, logdir).infer() is True
    assert seen == ["I0", "I1", "I2"]
    losses = [output["loss"] for output in application.interpreted]
    assert_close(losses, [(chased(3)[0] - goal) ** 2 for goal in range(3)], "the losses")
    assert {path: path.read_bytes() for path in Path(logdir).rglob("*") if path.is_file()} == files


@requirement("DRIVER-019", SAFETY, sources.OURS)
@pytest.mark.parametrize("ending", ["should_stop", "coordinator", "driver", "input"])
def test_inference_reports_whether_it_finished(api, ending):
    """`infer()` returns False if it was stopped, and True if it came to the end of its input."""
    coordinator, number = tf.train.Coordinator(), counting_input(2)
    before = {
        "should_stop": at("I1", stop),
        "coordinator": at("I1", lambda _: coordinator.request_stop()),
        "driver": at("I1", lambda _: driver.request_stop()),
        "input": lambda message: message.ops_to_run.update(number=number),
    }
    application = Chaser(api, before[ending], outputs_wanted=9)
    driver = api.ApplicationDriver(application, coordinator=coordinator)
    assert driver.infer() is (ending == "input")
    assert len(application.interpreted) == 2


@requirement("DRIVER-020", SAFETY, sources.OURS)
def test_inference_needs_a_checkpoint(api, logdir):
    """Inference from a `model_dir` with no checkpoint is an error, not a run on untrained weights."""
    driver = api.ApplicationDriver(Chaser(api, outputs_wanted=1), logdir)
    with pytest.raises((OSError, ValueError), match=re.escape(logdir)):
        driver.infer()


@requirement("DRIVER-021", SAFETY, sources.OURS, quick=None)
def test_scaffold_and_config(api, logdir):
    """The scaffold initialises a fresh run and saves it, and `config` configures the session."""
    application, devices = Chaser(api), []
    warm_start = tf.assign(application.weight, 3.0)
    scaffold = tf.train.Scaffold(
        init_fn=lambda _, session: session.run(warm_start), saver=tf.train.Saver(max_to_keep=2)
    )
    config = tf.ConfigProto(device_count={"CPU": 3})
    watcher = Watcher(lambda _: devices.extend(watcher.driver.session.list_devices()))
    options = {"final_iter": 3, "save_every_n": 1, "handlers": [watcher]}
    api.ApplicationDriver(application, logdir, scaffold=scaffold, config=config, **options).train()
    assert application.interpreted[0]["loss"] == (3 - 1) ** 2
    assert saved_steps(logdir) == [2, 3]
    assert len({device.name for device in devices if device.device_type == "CPU"}) == 3


@requirement("DRIVER-022", SAFETY, sources.OURS)
def test_base_classes_need_no_overrides(api):
    """An `Application` and a `Handler` need override nothing, and any output may be None."""
    application, watcher = api.Application(), Watcher()
    tf.train.get_or_create_global_step()
    options = {"final_iter": 1, "validation_every_n": 1, "handlers": [api.Handler(), watcher]}
    assert api.ApplicationDriver(application, **options).train() == 1
    assert watcher.validations == {1: {}}
    assert application.interpret_output(None)
    application.outputs = {api.TF_SUMMARIES: None}
    with tf.Session() as session:
        message = message_for(api, "TRAIN")
        api.ApplicationDriver(application).run_vars(session, message)
    assert message.current_iter_output == {}


@requirement("DRIVER-023", SAFETY, sources.OURS)
@pytest.mark.parametrize(
    "name",
    ["initial_iter", "final_iter", "validation_every_n", "validation_max_iter", "save_every_n", "tensorboard_every_n"],
)
def test_bad_counts(api, name):
    """A negative or fractional count is a `ValueError` that names it."""
    for value in (-1, 1.5):
        with pytest.raises(ValueError, match=name):
            api.ApplicationDriver(api.Application(), **{name: value})


@requirement("DRIVER-024", SAFETY, sources.OURS)
def test_failing_input_thread(api):
    """An error in a queue runner ends training and reaches the caller."""
    queue = tf.FIFOQueue(1, tf.float32, [])
    broken = tf.check_numerics(tf.placeholder_with_default(np.float32("nan"), []), "broken input")
    tf.train.add_queue_runner(tf.train.QueueRunner(queue, [queue.enqueue(broken)]))
    driver = api.ApplicationDriver(Chaser(api), final_iter=10**9)
    with pytest.raises(tf.errors.InvalidArgumentError, match="broken input"):
        driver.train()


@requirement("DRIVER-025", SAFETY, sources.OURS, quick=None)
def test_driver_runs_again(api, logdir):
    """A driver that was stopped can train on from there, and then run inference."""
    watcher, application = Watcher(at("T2", stop)), Chaser(api, outputs_wanted=5)
    driver = api.ApplicationDriver(application, logdir, final_iter=4, handlers=[watcher])
    assert (driver.train(), driver.train(), driver.infer()) == (2, 4, True)
    assert " ".join(watcher.calls) == "begin0 T1 T2 end2 begin2 T3 T4 end4"
    assert_close(application.interpreted[-1]["loss"], chased(4)[0] ** 2, "inference's loss")


@requirement("DRIVER-044", SAFETY, sources.OURS, quick=None)
def test_defaults(api, logdir):
    """By default a driver trains no iteration. Given some, it summarises each, saves the last and never validates."""
    assert Run(api).calls == ["begin0", "end0"]
    assert Run(api, logdir, final_iter=3).iterations == "T1 T2 T3"
    assert saved_steps(logdir) == [3] and list(summaries_in(os.path.join(logdir, "training"))["loss"]) == [1, 2, 3]
    assert Run(api, final_iter=2, validation_every_n=2).iterations == "T1 T2 V2"
    with pytest.raises(ValueError, match="never validates"):
        Run(api, final_iter=2, validation_every_n=1, validation_max_iter=0, handlers=[api.EarlyStopping()])


@requirement("DRIVER-045", SAFETY, sources.OURS, quick=None)
def test_a_resume_marks_where_it_starts(api, logdir):
    """Each folder of summaries gets a mark at a run's first iteration, from which TensorBoard drops older ones."""
    for final_iter in (3, 5):
        Run(api, logdir, final_iter=final_iter, validation_every_n=1)
    for folder in ("training", "validation"):
        assert start_marks_in(os.path.join(logdir, folder)) == [1, 4]


@requirement("DRIVER-046", SAFETY, sources.OURS, quick=None)
def test_inference_reads_its_input_from_the_start(api, logdir):
    """Inference does not go on from training's place in a saved iterator."""
    iterator, application, seen = tf.data.make_one_shot_iterator(tf.data.Dataset.range(3)), api.Application(), []
    tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, tf.data.experimental.make_saveable_from_iterator(iterator))
    application.train_op = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    application.outputs = {api.NETWORK_OUTPUT: iterator.get_next()}
    application.interpret_output = lambda output: seen.append(output) or True
    driver = api.ApplicationDriver(application, logdir, final_iter=2)
    assert driver.train() == 2 and driver.infer()
    assert seen == [0, 1, 0, 1, 2]
