"""What `train` tells its handlers, and the mistakes that it refuses in them and in validation."""

import json
import os
import shutil
import time
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.applications import Run, Watcher, at, saved_steps, tally_class
from trainspec.suite.api.helpers import EveryStep, no_warning, sgd, stop_at, stored_in, variable, warning_from


@pytest.fixture(autouse=True)
def has_handlers(api):
    if "Handler" not in api:
        raise Unsupported("Handler")


@pytest.fixture
def train_op(api):
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(1.0).repeat()).get_next(name="batch")
    return api.create_train_op(tf.identity(batch * variable("w", 10), "loss"), sgd())


@requirement("HANDLER-001", SAFETY, sources.OURS)
def test_handlers_see_the_loss_and_can_stop_the_run(api, train_op):
    """`train` shows handlers each step's loss and the last step, and one can stop the run."""
    watcher = Watcher(lambda message: setattr(message, "should_stop", message.current_iter == 3))
    assert api.train(train_op, "", handlers=[watcher], hooks=[stop_at(9)]) == 8
    assert [message.output_for(api.CONSOLE) for message in watcher.messages] == [{"loss": n} for n in (10, 9, 8)]
    assert watcher.driver.final_iter == 9


@requirement("HANDLER-002", SAFETY, sources.OURS)
def test_a_step_that_jumps_over_a_multiple_is_still_validated(api):
    """A step that jumps over a multiple of `validation_every_n` is still validated."""
    with tf.Graph().as_default():
        watcher, jump = Watcher(), tf.assign_add(tf.train.get_or_create_global_step(), 3)
        api.train(jump, "", hooks=[stop_at(12)], handlers=[watcher], validation={}, validation_every_n=5)
    assert watcher.iterations == "T3 T6 V6 T9 T12 V12"


@requirement("HANDLER-003", SAFETY, sources.OURS)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda api, op: {"handlers": [api.EarlyStopping()]}, ValueError, "need scores"),
        (lambda api, op: {"hooks": [api.EarlyStopping()]}, TypeError, "goes in `handlers`"),
        (lambda api, op: {"handlers": [api.ProgressHook()]}, TypeError, "instances of trainlib.Handler"),
        (lambda api, op: {"validation": op}, TypeError, "a dict of tensors"),
        (lambda api, op: {"validation": {"loss": op}}, ValueError, "would run the train op"),
        (lambda api, op: {"validation": {}, "validation_every_n": 0}, ValueError, "validation_every_n"),
        (lambda api, op: {"validation": lambda session: 1.0}, TypeError, "must return a dict"),
    ],
    ids=["no_scores", "handler_as_hook", "hook_as_handler", "no_dict", "train_op", "interval", "function"],
)
def test_a_mistake_is_named(api, train_op, options, error, message):
    """`train` refuses misplaced handlers and bad validation with an error that names the cause."""
    with pytest.raises(error, match=message):
        api.train(train_op, "", **{"hooks": [stop_at(100)], **options(api, train_op)})


@requirement("HANDLER-004", SAFETY, sources.OURS)
def test_validation_on_the_training_input_draws_a_warning(api, train_op):
    """Validation that reads the training input draws a warning."""
    with pytest.warns(UserWarning, match="uses up its batches"):
        api.train(train_op, "", hooks=[stop_at(1)], validation={"loss": train_op.graph.get_tensor_by_name("loss:0")})


def run_to(api, logdir, last_step, handlers, **options):
    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()
        scores = {"loss": tf.abs(step - 2), "other": tf.identity(step)}
        options.update(handlers=handlers, validation=scores, validation_every_n=1, hooks=[stop_at(last_step)])
        return api.train(tf.assign_add(step, 1), logdir, **options)


@requirement("HANDLER-005", SAFETY, sources.OURS, quick=None)
def test_a_run_goes_back_to_its_best_checkpoint(api, tmp_path):
    """A run can go on from its best checkpoint, if the state file names that."""
    run_to(api, tmp_path, 6, api.BestCheckpoint())
    tf.train.update_checkpoint_state(str(tmp_path), str(tmp_path / "best" / "model.ckpt-2"))
    assert [run_to(api, tmp_path, 4, ()), run_to(api, tmp_path, 5, ())] == [4, 5]


@requirement("HANDLER-006", SAFETY, sources.OURS, quick=None)
def test_a_best_checkpoint_of_another_run_or_score_is_named(api, tmp_path):
    """A best checkpoint of an earlier run, or by another metric, draws a warning."""
    run_to(api, tmp_path, 3, api.BestCheckpoint(), save_checkpoint_secs=None)
    with pytest.warns(UserWarning, match="an earlier run's best"):
        run_to(api, tmp_path, 3, api.BestCheckpoint())
    with pytest.warns(UserWarning, match="by another score"):
        run_to(api, tmp_path, 4, api.BestCheckpoint("other", mode="min"))


@requirement("HANDLER-007", SAFETY, sources.OURS)
def test_a_misspelt_score_is_refused_before_anything_is_written(api, tmp_path):
    """A misspelt metric is refused before anything is written."""
    with pytest.raises(ValueError, match="no score called 'los'"):
        run_to(api, tmp_path, 3, api.EarlyStopping("los", mode="min"))
    assert not list(tmp_path.iterdir())


@requirement("HANDLER-008", SAFETY, sources.OURS)
def test_a_state_that_cannot_be_saved_costs_no_checkpoint(api, tmp_path):
    """A handler's state that cannot be saved costs a warning, and no checkpoint."""
    handler = api.Handler()
    handler.state_to_save = set
    with pytest.warns(UserWarning, match="handler Handler.1 is not saved"):
        run_to(api, tmp_path, 3, handler)
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("-3")


@requirement("HANDLER-009", SAFETY, sources.OURS)
def test_a_run_that_saves_only_scores_keeps_another_out(api, tmp_path):
    """A run that saves only a handler's metrics still keeps a second run out."""

    def second(message):
        run_to(api, tmp_path, 1, api.EarlyStopping(), save_checkpoint_secs=None)

    with pytest.raises(BlockingIOError):
        run_to(api, tmp_path, 3, [api.EarlyStopping(), Watcher(second)], save_checkpoint_secs=None)


@requirement("HANDLER-010", SAFETY, sources.OURS, quick=None)
def test_states_go_back_to_their_own_handlers(api, tmp_path):
    """On a resume, handlers of one class get their states back in order, and one that is new draws a warning."""
    Tally = tally_class(api)
    run_to(api, tmp_path, 2, [Tally(0.5), Tally([1])])
    tallies = [Tally(0), Tally(0), Tally(7)]
    with pytest.warns(UserWarning, match="no state for the handler Tally.3"):
        run_to(api, tmp_path, 3, [api.Handler(), *tallies])
    assert [tally.state for tally in tallies] == [0.5, [1], 7]


@requirement("HANDLER-011", SAFETY, sources.OURS)
def test_plateau_is_refused_in_a_graph(api, train_op):
    """`train` refuses `ReduceRateOnPlateau`, which could not change a graph's learning rate."""
    options = {"handlers": [api.ReduceRateOnPlateau()], "validation": lambda _: {"loss": 1.0}, "validation_every_n": 1}
    with pytest.raises(TypeError, match="fit"):
        api.train(train_op, "", hooks=[stop_at(1)], **options)


@requirement("HANDLER-012", SAFETY, sources.OURS, quick=None)
def test_defaults_of_validation_and_early_stopping(api, train_op):
    """By default `train` validates once every 100 steps, and `EarlyStopping` ends after five with no gain at all."""
    scores, watcher = iter([2, 2, 2 - 1e-6, 2, 2, 2, 2, 2]), Watcher()
    options = {"validation": lambda _: {"loss": next(scores)}, "handlers": [api.EarlyStopping(), watcher]}
    api.train(train_op, "", hooks=[stop_at(1000)], **options)
    assert [one.current_iter for one in watcher.messages if one.is_validation] == list(range(100, 801, 100))
    assert watcher.driver.iteration == 800


@requirement("HANDLER-013", SAFETY, sources.OURS)
def test_a_rounds_scores_are_weighted_means(api, train_op):
    """A round's metric is the mean of any numbers or booleans, weighted by `examples`. Text is no metric."""
    batches = iter(
        [
            {"right": [True, False], "count": 1, "note": "first", "examples": 1},
            {"right": [True, True], "count": 5, "note": "second", "examples": 3},
        ]
    )
    watcher = Watcher()
    options = {"validation": lambda _: next(batches), "validation_every_n": 1, "validation_max_iter": 2}
    api.train(train_op, "", hooks=[stop_at(1)], handlers=[watcher], **options)
    assert watcher.validations == {1: {"right": 0.875, "count": 4}}


@requirement("HANDLER-014", SAFETY, sources.OURS, quick=None)
def test_a_large_state_comes_back(api, tmp_path):
    """A handler's state of up to 8 MB comes back on a resume. A larger one draws a warning, and is left out."""
    Tally, large = tally_class(api), ["x" * 7_900_000]
    with pytest.warns(UserWarning, match="larger than 8 MB"):
        run_to(api, tmp_path, 1, [Tally(large), Tally(["x" * 8_000_000])])
    tallies = [Tally(0), Tally(0)]
    with pytest.warns(UserWarning, match="starts afresh"):
        run_to(api, tmp_path, 1, tallies)
    assert [tally.state_to_save() == large for tally in tallies] == [True, False]


HIGHER = "accuracy val_acc top5_accuracy precision recall@10 val/f1_score AUC mean_io_u mIoU mAP50 dice r2 valAccuracy"
HIGHER += " f1_macro acc/val accuracy_top_5 precision_at_recall"
LOWER = (
    "loss val_loss loss/total dice_loss error_rate top1_error mae perplexity binary_crossentropy WER jaccard_distance"
)


@requirement("HANDLER-015", SAFETY, sources.OURS)
def test_a_metrics_name_says_which_way_is_better(api, tmp_path):
    """Without `mode`, handlers follow the highest accuracy, F1 or IoU, and the lowest loss, error or perplexity."""
    signs = {**dict.fromkeys(HIGHER.split(), 1), **dict.fromkeys(LOWER.split(), -1)}
    step = tf.train.get_or_create_global_step()

    def validation(session):
        quality = -abs(session.run(step) - 3)
        return {name: sign * quality for name, sign in signs.items()}

    # One that went the wrong way would stop at step 2.
    handlers = [*(api.EarlyStopping(name, patience=1) for name in signs), api.BestCheckpoint("accuracy")]
    options = {"handlers": handlers, "validation": validation, "validation_every_n": 1}
    assert api.train(tf.assign_add(step, 1), tmp_path, hooks=[stop_at(9)], **options) == 4
    assert saved_steps(tmp_path / "best") == [3]


@requirement("HANDLER-016", SAFETY, sources.OURS)
@pytest.mark.parametrize("handler", ["EarlyStopping", "BestCheckpoint"])
def test_a_name_that_leaves_doubt_needs_a_mode(api, handler):
    """A metric whose name does not say which way is better is refused without `mode`, and taken with it."""
    derived = "neg_loss -loss 1-accuracy accuracy_drop loss/dice depth_map_l1 fpr_at_95_recall time_to_accuracy"
    for name in ["score", "hits", "glossary", *derived.split()]:
        with pytest.raises(ValueError, match='mode="max" or mode="min"'):
            getattr(api, handler)(name)
        getattr(api, handler)(name, mode="max")


@requirement("HANDLER-017", SAFETY, sources.OURS)
def test_a_method_that_would_never_be_called_is_refused(api, train_op):
    """A handler's method with Keras' name, a hook's or a misspelt one is a `TypeError`. A helper of its own is not."""

    def train_with(**methods):
        api.train(train_op, "", hooks=[stop_at(1)], handlers=[type("Mine", (api.Handler,), methods)()])

    for name, nearest in [
        ("on_epoch_end", "after_epoch"),
        ("on_epoch_begin", "after_epoch"),
        ("on_train_batch_end", "after_iteration"),
        ("on_train_begin", "begin"),
        ("on_train_end", "end"),
        ("on_test_end", "after_validation"),
        ("after_run", "after_iteration"),
        ("after_step", "after_iteration"),
        ("after_itteration", "after_iteration"),
        ("afterValidation", "after_validation"),
        ("state_dict", "state_to_save"),
        ("end_epoch", "after_epoch"),
        ("on_log", "after_iteration"),
    ]:
        with pytest.raises(TypeError, match=f"Mine.{name} .* {nearest}"):
            train_with(**{name: lambda *_: None})
    called = []
    train_with(end=lambda self, _: self.on_batch_end(), on_batch_end=lambda _: called.append(1), send=lambda _: None)
    train_with(reset_state=lambda _: None, restore_best=lambda _: None)
    assert called == [1]


@requirement("HANDLER-018", SAFETY, sources.OURS)
def test_a_handler_that_the_run_cannot_serve_is_named(api, train_op):
    """A driver that never validates refuses `EarlyStopping`, and a run without epochs warns of `after_epoch`."""
    with pytest.raises(ValueError, match="never validates"):
        Run(api, final_iter=1, handlers=[api.EarlyStopping()])
    handler = api.Handler()
    handler.after_epoch = lambda message: None
    with pytest.warns(UserWarning, match="after_epoch is called by fit alone"):
        api.train(train_op, "", hooks=[stop_at(1)], handlers=[handler])


@requirement("HANDLER-020", SAFETY, sources.OURS, quick=None)
def test_the_best_checkpoint_holds_no_input(api, tmp_path):
    """The best checkpoint of a graph holds no examples, from an iterator's buffers or from the graph's constants."""
    examples = tf.data.Dataset.range(8).map(lambda number: tf.strings.join(["secret ", tf.as_string(number)]))
    iterator = tf.data.make_one_shot_iterator(examples.shuffle(8))
    tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, tf.data.experimental.make_saveable_from_iterator(iterator))
    fetches = iterator.get_next(), tf.assign_add(tf.train.get_or_create_global_step(), 1)
    options = {"handlers": [api.BestCheckpoint()], "validation": lambda _: {"loss": 1}, "validation_every_n": 1}
    api.train(fetches, tmp_path, hooks=[stop_at(2)], **options)
    last = b"".join(map(Path.read_bytes, tmp_path.glob("*.data-*")))
    best = b"".join(path.read_bytes() for path in (tmp_path / "best").rglob("*") if path.is_file())
    assert b"secret" in last and b"secret" not in best and saved_steps(tmp_path / "best") == [1]


@requirement("HANDLER-019", SAFETY, sources.OURS)
def test_a_validation_does_not_rewrite_earlier_scores(api, tmp_path):
    """A validation adds its metric to the file, and leaves the rest. A kill during that costs no resume."""
    path, contents = tmp_path / "early_stopping.loss.json", []
    watcher = Watcher(lambda _: contents.append(path.read_bytes() if path.exists() else b""))
    run_to(api, tmp_path, 4, [api.EarlyStopping(patience=4), watcher])
    assert all(later.startswith(earlier) for earlier, later in zip(contents, contents[1:]))
    path.write_bytes(path.read_bytes() + b'[5, "3')
    # The loss is lowest at step 2.
    assert run_to(api, tmp_path, 5, api.EarlyStopping(patience=4)) == 5
    assert run_to(api, tmp_path, 9, api.EarlyStopping(patience=4)) == 6


@requirement("HANDLER-021", SAFETY, sources.OURS, quick=None)
def test_a_batch_of_no_known_size_counts_once(api, train_op):
    """An iteration of validation whose `examples` is missing, no number or not above 0 counts as one example."""
    sizes = [None, "many", 0, -2, 0.5, np.array(3)]
    batches = iter({"size": float(place), "examples": size} for place, size in enumerate(sizes))
    watcher, options = Watcher(), {"validation_every_n": 1, "validation_max_iter": len(sizes)}
    api.train(train_op, "", hooks=[stop_at(1)], handlers=[watcher], validation=lambda _: next(batches), **options)
    assert watcher.validations == {1: {"size": pytest.approx(np.average(range(6), weights=[1, 1, 1, 1, 0.5, 3]))}}


@requirement("HANDLER-022", SAFETY, sources.OURS, quick=None)
def test_what_handlers_are_shown_of_a_train_op(api):
    """Handlers get the train op's whole value, and as the loss its one floating scalar, or a list of several."""
    count = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    for floats, shown in [([], {}), ([2.0], {"loss": 2}), ([2.0, 3.0], {"loss": [2, 3]})]:
        watcher = Watcher()
        api.train([count, *map(tf.constant, floats)], "", hooks=[stop_at(1)], handlers=[watcher])
        assert watcher.messages[0].current_iter_output == {api.CONSOLE: shown, api.NETWORK_OUTPUT: [1, *floats]}


@requirement("HANDLER-023", SAFETY, sources.OURS)
def test_handlers_and_validation_need_a_global_step(api):
    """Handlers and validation each need a global step, and the error says so. A run that has neither needs none."""
    once = EveryStep(action=lambda context: context.request_stop())
    for options in ({"handlers": [api.Handler()]}, {"validation": {}}):
        with pytest.raises(RuntimeError, match="get_or_create_global_step"):
            api.train(tf.no_op(), "", hooks=[once], **options)
    assert api.train(tf.constant(7), "", hooks=[once]) == 7


@requirement("HANDLER-024", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("shared", ["weights", "queue"])
def test_validation_may_share_all_but_the_input(api, shared):
    """Validation may share the weights with training. If it shares a queue, a warning blames the call of `train`."""
    weight, batch = variable("w", 1), tf.train.input_producer([1.0], shuffle=False).dequeue()
    train_op, other = api.create_train_op(batch * weight, sgd()), tf.train.input_producer([2.0]).dequeue()
    scores = {"loss": weight * (batch if shared == "queue" else other)}
    with warning_from(__file__, "uses up") if shared == "queue" else no_warning("uses up"):
        api.train(train_op, "", hooks=[stop_at(1)], validation=scores)


@requirement("HANDLER-025", SAFETY, sources.OURS)
def test_what_counts_as_a_helper(api):
    """A method is a helper if it is private, if other code of the handler names it, or if the right one is there."""

    def driver_with(**methods):
        return api.ApplicationDriver(api.Application(), handlers=type("Mine", (api.Handler,), methods)())

    def nothing(*_):
        pass

    helpers = [
        {"_on_epoch_end": nothing, "_after_itteration": nothing},
        {"on_epoch_end": nothing, "after_epoch": nothing},
        {"on_epoch_end": nothing, "end": lambda self, _: lambda: self.on_epoch_end()},
        {"on_epoch_end": 3, "after_allocation": nothing, "rafter_epoch": nothing},
    ]
    assert [len(driver_with(**methods).handlers) for methods in helpers] == [1] * 4
    for method in (lambda self: self.on_epoch_end(), staticmethod(nothing), classmethod(nothing)):
        with pytest.raises(TypeError, match=r"Mine\.on_epoch_end"):
            driver_with(on_epoch_end=method, begin=nothing)
    for wrong, hint in [(api.Handler, False), (3, False), (types.SimpleNamespace(on_epoch_end=nothing), True)]:
        with pytest.raises(TypeError, match="must be instances") as refusal:
            api.ApplicationDriver(api.Application(), handlers=[wrong])
        assert ("Keras callbacks" in str(refusal.value)) == hint


@requirement("HANDLER-026", SAFETY, sources.OURS, quick=None)
def test_scores_after_the_checkpoint_are_forgotten(api, tmp_path):
    """`EarlyStopping` forgets for good the metrics after the checkpoint that it resumes from, and keeps that one's."""

    def run(scores, last_step, **options):
        with tf.Graph().as_default():
            step = tf.train.get_or_create_global_step()
            options.update(validation={"loss": tf.gather([0, *scores], step)}, validation_every_n=1)
            handlers = [api.EarlyStopping(patience=2)]
            return api.train(tf.assign_add(step, 1), tmp_path, hooks=[stop_at(last_step)], handlers=handlers, **options)

    assert run([5, 4], 2) == 2
    assert run([5, 4, 1, 0], 4, save_checkpoint_secs=None) == 4
    assert run([5, 4, 3], 3) == 3
    assert run([5, 4, 3, 3, 3, 0], 6) == 5


@requirement("HANDLER-027", SAFETY, sources.OURS, quick=None)
def test_a_file_of_states_that_cannot_be_read(api, tmp_path):
    """A file of handlers' states that is damaged, or from a later version, is a `ValueError` that names it."""
    Tally, resumed = tally_class(api), tally_class(api)(None)
    run_to(api, tmp_path, 1, [Tally(np.float32([0.5]))])
    run_to(api, tmp_path, 1, [resumed])
    assert resumed.state == [0.5]
    path = tmp_path / "handlers" / "1.json"
    stored = json.loads(path.read_text())
    assert stored["version"] == 1
    for content in ("{", "{}", "[" * 10**5, json.dumps({**stored, "version": 2}), json.dumps({**stored, "states": 3})):
        path.write_text(content)
        with pytest.raises(ValueError, match=r"Cannot read .*1\.json"):
            run_to(api, tmp_path, 2, [resumed])
    os.truncate(path, 64 * 10**6 + 1)
    with pytest.raises(ValueError, match="larger than 64 MB"):
        run_to(api, tmp_path, 2, [resumed])


@requirement("HANDLER-028", SAFETY, sources.OURS, quick=None)
def test_a_state_that_is_gone_does_not_come_back(api, tmp_path):
    """A checkpoint that is saved again without handlers' states does not resume with those of its first save."""
    Tally = tally_class(api)
    run_to(api, tmp_path, 2, [Tally(1)])
    tf.train.update_checkpoint_state(str(tmp_path), str(tmp_path / "model.ckpt-0"))
    os.utime(tmp_path / "checkpoint", (time.time() + 9,) * 2)
    run_to(api, tmp_path, 2, [])
    late, silent = Tally(7), Tally(None)
    with pytest.warns(UserWarning, match="no state for the handler") as caught:
        run_to(api, tmp_path, 2, [late, silent])
    assert late.state == 7 and sum("no state" in str(each.message) for each in caught) == 1


@requirement("HANDLER-029", SAFETY, sources.OURS, quick=None)
def test_the_best_checkpoint_starts_again_when_it_is_removed(api, tmp_path):
    """If the logdir is removed during a run, the next validation is the best that is left, and is kept."""
    logdir = tmp_path / "run"
    remove = Watcher(at("T3", lambda _: shutil.rmtree(logdir)))
    run_to(api, logdir, 5, [remove, api.BestCheckpoint(), api.EarlyStopping(patience=4)])
    assert saved_steps(logdir / "best") == [3] and "global_step" in (logdir / "graph.pbtxt").read_text()
    assert run_to(api, logdir, 9, api.EarlyStopping(patience=4)) == 6


@requirement("HANDLER-030", SAFETY, sources.OURS, quick=None)
def test_the_best_checkpoint_keeps_a_savers_names(api, tmp_path):
    """The best checkpoint has the names of the scaffold's saver, without its iterator, and alone in its folder."""
    iterator, step = tf.data.make_one_shot_iterator(tf.data.Dataset.range(9)), tf.train.get_or_create_global_step()
    place = tf.data.experimental.make_saveable_from_iterator(iterator)
    saver = tf.train.Saver({"renamed": step, "place": place}, max_to_keep=9, keep_checkpoint_every_n_hours=1e-9)
    options = {"handlers": [api.BestCheckpoint()], "validation": {"loss": -step}, "validation_every_n": 1}
    fetches = iterator.get_next(), tf.assign_add(step, 1)
    api.train(fetches, tmp_path, scaffold=tf.train.Scaffold(saver=saver), hooks=[stop_at(3)], **options)
    assert stored_in(tmp_path / "best") == {"renamed": 3} and len(list(tmp_path.glob("best/*.index"))) == 1
    assert saver.last_checkpoints == [str(tmp_path / f"model.ckpt-{number}") for number in (0, 3)]


@requirement("HANDLER-031", SAFETY, sources.OURS, quick=None)
def test_a_gans_defaults_of_validation(api):
    """By default `gan_train` validates once every 100 iterations, as `train` does."""
    ops = api.GANTrainOps(tf.no_op(), tf.no_op(), tf.assign_add(tf.train.get_or_create_global_step(), 1))
    watcher = Watcher()
    api.gan_train(ops, "", hooks=[stop_at(201)], handlers=[watcher], validation={})
    assert [one.current_iter for one in watcher.messages if one.is_validation] == [100, 200]


@requirement("HANDLER-032", SAFETY, sources.OURS, quick=None)
def test_a_sound_run_with_handlers_is_silent(api, tmp_path):
    """A sound `train` with handlers starts, resumes and finds itself finished without a warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for last_step in (2, 3, 3):
            handlers = [api.Handler(), api.BestCheckpoint(), api.EarlyStopping(), tally_class(api)(1)]
            run_to(api, tmp_path, last_step, handlers)
    assert saved_steps(tmp_path) == [2, 3] and saved_steps(tmp_path / "best") == [2]
