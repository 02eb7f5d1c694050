"""What `train` tells its handlers, and the mistakes that it refuses in them and in validation."""

from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.applications import Run, Watcher, saved_steps, tally_class
from trainspec.suite.api.helpers import sgd, stop_at, variable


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
    """The best checkpoint of a graph leaves out a saved iterator, whose buffers hold examples. The others keep it."""
    examples = tf.data.Dataset.range(8).map(lambda number: tf.strings.join(["secret ", tf.as_string(number)]))
    iterator = tf.data.make_one_shot_iterator(examples.shuffle(8))
    tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, tf.data.experimental.make_saveable_from_iterator(iterator))
    fetches = iterator.get_next(), tf.assign_add(tf.train.get_or_create_global_step(), 1)
    options = {"handlers": [api.BestCheckpoint()], "validation": lambda _: {"loss": 1}, "validation_every_n": 1}
    api.train(fetches, tmp_path, hooks=[stop_at(2)], **options)
    last, best = (b"".join(map(Path.read_bytes, top.glob("*.data-*"))) for top in (tmp_path, tmp_path / "best"))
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
