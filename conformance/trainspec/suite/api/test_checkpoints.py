"""Checkpoints: what is written, what is kept, and what a start does with a logdir that has come to harm."""

import os
import shutil
import signal
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from google.protobuf import text_format

from trainspec.spec import sources
from trainspec.spec.outcomes import NotRun
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import caught_warnings, stop_at, stored_in, summaries_in, variable
from trainspec.suite.api.interruptions import BALLAST_BYTES, assert_no_leftovers, ballast, in_child, with_full_disk
from trainspec.suite.api.runs import contents_of, each_entry, each_variant, part_of, prefix_of, saved_steps
from trainspec.suite.api.tables import table


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x10
    path.write_bytes(content)


def listed_steps(logdir):
    return [int(path.rpartition("-")[2]) for path in tf.train.get_checkpoint_state(logdir).all_model_checkpoint_paths]


def saver_hook(logdir, keep=5, **arguments):
    return tf.train.CheckpointSaverHook(logdir, saver=tf.train.Saver(max_to_keep=keep), **arguments)


def from_step(step, value):
    """0 in the steps before `step`, then `value`."""
    return tf.where(tf.train.get_global_step() + 1 >= step, value, 0.0)


@requirement("CHECKPOINT-001", CORE, sources.TF_CONTRIB, quick=None)
@each_entry
def test_tensorflow_reads_the_checkpoints(run):
    """A run saves at its start and its end, in checkpoints that TensorFlow's own functions find and read."""
    assert run.to(4) == [1, 2, 3, 4]
    assert saved_steps(run.logdir) == listed_steps(run.logdir) == [0, 4]
    assert tf.train.latest_checkpoint(run.logdir) == prefix_of(run.logdir, 4)
    assert tf.train.load_checkpoint(run.logdir).get_tensor("global_step") == 4
    run.assert_unbroken_at(4)
    graph = text_format.Parse(Path(run.logdir, "graph.pbtxt").read_bytes(), tf.GraphDef())
    assert "global_step" in {node.name for node in graph.node}
    with tf.Session() as session:
        tf.train.import_meta_graph(str(part_of(run.logdir, 4, "meta"))).restore(session, prefix_of(run.logdir, 4))
        assert session.run(tf.train.get_global_step()) == 4
        assert {each.op.name for each in tf.global_variables()} == set(stored_in(run.logdir))


@requirement("CHECKPOINT-002", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("entry", ["train", "gan_train"])
def test_save_checkpoint_secs(run):
    """A checkpoint is written once `save_checkpoint_secs` have passed, and the next no sooner than as long again."""
    interval, started = 0.2, time.monotonic()
    timed = run.but(saver={"max_to_keep": None}, options=lambda: {"save_checkpoint_secs": interval})
    timed.to(30, lambda step: step == 2 and time.sleep(1.1 * interval))
    periodic = saved_steps(run.logdir)[1:-1]
    assert {2, 3} & set(periodic), f"The interval ran out after step 2, but the steps saved are {periodic}."
    assert len(periodic) <= (time.monotonic() - started) / interval


@requirement("CHECKPOINT-003", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("secs", [None, 0])
def test_saving_turned_off(run, secs):
    """Without `save_checkpoint_secs` a logdir is still resumed, and its checkpoints are left as they are."""
    run.to(2)
    before = contents_of(run.logdir)
    assert run.but(options=lambda: {"save_checkpoint_secs": secs}).to(4) == [3, 4]
    assert contents_of(run.logdir) == before


@requirement("CHECKPOINT-004", CORE, sources.TF_CONTRIB)
@each_variant("keep", ["two", "one", "default", "all"])
def test_limit_holds_across_restarts(run, keep):
    """Only the saver's newest `max_to_keep` checkpoints are kept, five by default, counting those of earlier starts."""
    kept = {"two": 2, "one": 1, "default": 5, "all": 7}[keep]
    saver = None if keep == "default" else {"max_to_keep": None if keep == "all" else kept}
    run = run.but(save_often=True, saver=saver)
    run.to(4)
    assert run.to(6) == [5, 6]
    assert saved_steps(run.logdir) == list(range(7 - kept, 7))
    assert sum(name.startswith("model.ckpt") for name in os.listdir(run.logdir)) == 3 * kept
    if keep != "all":
        assert listed_steps(run.logdir) == saved_steps(run.logdir)


@requirement("CHECKPOINT-005", CORE, sources.TF_CONTRIB, quick=None)
def test_preserved_checkpoints_stay(run):
    """A checkpoint that `keep_checkpoint_every_n_hours` has preserved is never deleted, nor by a later start."""
    # Some TensorFlow versions give file times in whole seconds.
    preserving = run.but(save_often=True, saver={"max_to_keep": 1, "keep_checkpoint_every_n_hours": 0.01 / 3600})
    preserving.to(4, lambda step: step == 1 and time.sleep(1.05))
    preserved = saved_steps(run.logdir)[:-1]
    assert preserved, "The period ran out after step 1, but no checkpoint was preserved."
    run.but(save_often=True, saver={"max_to_keep": 1}).to(6)
    assert saved_steps(run.logdir) == [*preserved, 6]


@requirement("CHECKPOINT-006", SAFETY, sources.OURS, quick=None)
def test_preserving_period_spans_restarts(run):
    """The period of `keep_checkpoint_every_n_hours` runs on across restarts, so short lives preserve some too."""
    run = run.but(saver={"max_to_keep": 1, "keep_checkpoint_every_n_hours": 1})
    run.to(2)
    # As if the first start had taken two hours, and the second ten minutes.
    for step, hours in [(2, 2), (4, 2 + 1 / 6)]:
        later = time.time() + 3600 * hours
        for part in ("index", "data", "meta"):
            os.utime(part_of(run.logdir, step, part), (later, later))
        run.to(step + 2)
    assert saved_steps(run.logdir) == [2, 6]


@requirement("CHECKPOINT-007", SAFETY, sources.OURS, quick=None)
@each_variant("last_step", ["reached", "passed"])
def test_finished_run_stays_finished(run, last_step):
    """Starting a run that has already reached its last step makes no update."""
    run.to(4)
    steps = run.to(4 if last_step == "reached" else 2)
    assert steps == [], f"The finished run took the steps {steps}."
    run.assert_unbroken_at(4)


STATE_DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: truncate(path, 0),
    "truncated": lambda path: truncate(path, 30),
    "binary": lambda path: path.write_bytes(b"\xff\x00\xfe" * 20),
}


@requirement("CHECKPOINT-008", SAFETY, sources.OURS)
@each_variant("damage", list(STATE_DAMAGE))
def test_damaged_state_file(run, damage):
    """Without a readable `checkpoint` state file, a run warns and resumes from the newest checkpoint there is."""
    run = run.but(saver={"max_to_keep": 3})
    run.but(save_often=True).to(10)  # As text, 9 comes after 10.
    STATE_DAMAGE[damage](Path(run.logdir, "checkpoint"))
    with caught_warnings() as warnings:
        steps = run.to(12)
    assert steps == [11, 12], f"Step 10 was saved, but the run took the steps {steps}."
    assert any(run.logdir in warning for warning in warnings), f"No warning names the logdir: {warnings}."
    assert saved_steps(run.logdir) == listed_steps(run.logdir) == [9, 10, 12]


DAMAGE = {
    "data-truncated": lambda part: truncate(part("data"), 5),
    "data-flipped": lambda part: flip_byte(part("data"), -2),
    "data-missing": lambda part: part("data").unlink(),
    "index-empty": lambda part: truncate(part("index"), 0),
    "index-flipped": lambda part: flip_byte(part("index"), 20),
    "index-missing": lambda part: part("index").unlink(),
}


def damage_step(logdir, step, damage="data-truncated"):
    DAMAGE[damage](lambda part: part_of(logdir, step, part))


@requirement("CHECKPOINT-009", SAFETY, sources.OURS)
@each_variant("damage", list(DAMAGE))
def test_damaged_newest_checkpoint(run, damage):
    """If the newest checkpoint is damaged, a run warns and resumes from the one before."""
    run = run.but(saver={"max_to_keep": 3})
    run.but(save_often=True).to(4)
    damage_step(run.logdir, 4, damage)
    with caught_warnings() as warnings:
        try:
            steps = run.to(6)
        except (tf.errors.OpError, ValueError) as error:
            pytest.fail(f"Step 3 is whole, but the run raised {type(error).__name__}: {error}")
    assert steps == [4, 5, 6]
    assert any("model.ckpt-4" in warning for warning in warnings), f"No warning names the checkpoint: {warnings}."
    run.assert_unbroken_at(6)
    assert saved_steps(run.logdir) == [2, 3, 6], "The damaged checkpoint must go before any whole one."


@requirement("CHECKPOINT-010", CORE, sources.TF_CONTRIB, quick=None)
@each_variant("damage", ["data-truncated", "index-missing"])
def test_no_readable_checkpoint(run, damage):
    """If no checkpoint can be read, starting is an error, and nothing in the logdir is overwritten."""
    run.to(2)
    for step in (0, 2):
        damage_step(run.logdir, step, damage)
    before = contents_of(run.logdir)
    with pytest.raises((tf.errors.OpError, OSError, ValueError)):
        run.to(4)
    assert contents_of(run.logdir) == before


@requirement("CHECKPOINT-011", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("harm", ["state-missing", "listed-damaged"])
def test_unlisted_checkpoints_survive_harm(run, harm):
    """Older checkpoints that the state file no longer lists serve as a last resort, and outlast its loss."""
    run.but(save_often=True, saver={"max_to_keep": None}).to(4)
    tf.train.update_checkpoint_state(run.logdir, prefix_of(run.logdir, 4), [prefix_of(run.logdir, 3)])
    if harm == "state-missing":
        os.remove(os.path.join(run.logdir, "checkpoint"))
    else:
        damage_step(run.logdir, 3)
        damage_step(run.logdir, 4)
    with caught_warnings():
        steps = run.but(saver={"max_to_keep": 2}).to(6)
    assert steps == ([5, 6] if harm == "state-missing" else [3, 4, 5, 6])
    assert saved_steps(run.logdir) == ([0, 1, 2, 4, 6] if harm == "state-missing" else [0, 1, 2, 6])


@requirement("CHECKPOINT-012", SAFETY, sources.OURS, quick=None)
def test_state_file_is_mended(run):
    """A start mends a state file that lags behind the checkpoints, even if the run has nothing left to do."""
    run.to(2)
    state = Path(run.logdir, "checkpoint")
    stale, written = state.read_bytes(), state.stat().st_mtime - 2
    run.to(4)
    # What a kill between the save and the state file leaves.
    state.write_bytes(stale)
    os.utime(state, (written, written))
    assert run.to(4) == []
    assert listed_steps(run.logdir) == [0, 2, 4]


@requirement("CHECKPOINT-013", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("where", ["earlier", "elsewhere"])
def test_state_file_set_by_hand(run, where, tmp_path):
    """A state file that the user has pointed at an earlier checkpoint, or at one elsewhere, is obeyed."""
    run.but(save_often=True).to(4)
    before = contents_of(run.logdir)
    second = run if where == "earlier" else run.but(logdir=str(tmp_path / "second"), saver={"max_to_keep": None})
    os.makedirs(second.logdir, exist_ok=True)
    tf.train.update_checkpoint_state(second.logdir, prefix_of(run.logdir, 2))
    later = time.time() + 2
    os.utime(os.path.join(second.logdir, "checkpoint"), (later, later))
    assert second.to(6) == [3, 4, 5, 6]
    second.assert_unbroken_at(6)
    assert where == "earlier" or contents_of(run.logdir) == before


@requirement("CHECKPOINT-014", SAFETY, sources.OURS)
@each_variant("how", ["copied", "moved"])
def test_logdir_copied_or_moved(run, how, tmp_path):
    """A logdir that was copied or moved resumes where it now is, and touches nothing outside itself."""
    run = run.but(saver={"max_to_keep": 2})
    run.to(2)
    # Absolute paths, as TensorFlow's own saver writes them.
    tf.train.update_checkpoint_state(run.logdir, prefix_of(run.logdir, 2), [prefix_of(run.logdir, 0)])
    second = run.but(logdir=str(tmp_path / "second"), save_often=True)
    (shutil.copytree if how == "copied" else shutil.move)(run.logdir, second.logdir)
    before = contents_of(run.logdir) if how == "copied" else None
    assert second.to(4) == [3, 4]
    after = contents_of(run.logdir) if os.path.exists(run.logdir) else None
    assert after == before, f"Training in the new place changed the old one, which now holds {sorted(after or [])}."
    assert saved_steps(second.logdir) == [3, 4]
    second.assert_unbroken_at(4)


@requirement("CHECKPOINT-015", SAFETY, sources.OURS, quick=None)
@each_variant("name", ["lr[0.1]", "Path"])
def test_unusual_logdirs(run, name, tmp_path):
    """A logdir may be a `Path`, and its name may hold the characters of a glob pattern."""
    logdir = tmp_path / name
    run = run.but(logdir=logdir if name == "Path" else str(logdir), saver={"max_to_keep": 2})
    run.to(2)
    assert run.to(4) == [3, 4]
    assert saved_steps(logdir) == [2, 4]
    # TensorFlow's reader takes the name for a pattern.
    run.but(logdir=shutil.move(str(logdir), str(tmp_path / "plain"))).assert_unbroken_at(4)


@requirement("CHECKPOINT-016", CORE, sources.TF_CONTRIB, quick=None)
@table("name", [("nested", "nested/run"), ("dot-space-slash", "./run 1/")])
def test_relative_logdir(run, name, tmp_path, monkeypatch):
    """A relative logdir is created, resumed and kept to its limit."""
    monkeypatch.chdir(tmp_path)
    run = run.but(logdir=name, saver={"max_to_keep": 2})
    run.to(2)
    assert run.to(4) == [3, 4]
    assert saved_steps(tmp_path / name) == [2, 4]
    run.but(logdir=str(tmp_path / name)).assert_unbroken_at(4)


def remote_folder(name):
    folder = f"ram://{uuid.uuid4().hex}/{name}"
    try:
        tf.io.gfile.makedirs(folder)
    except tf.errors.UnimplementedError:
        raise NotRun("this TensorFlow has no ram:// file system") from None
    return folder


@requirement("CHECKPOINT-017", CORE, sources.TF_SLIM, quick=None)
@pytest.mark.parametrize("entry", ["train", "ModelTrainer"])
def test_remote_logdir(run, tmp_path, monkeypatch):
    """A logdir on another of `tf.io.gfile`'s file systems is written, resumed and kept to its limit."""
    monkeypatch.chdir(tmp_path)
    logdir = remote_folder("run")
    run = run.but(logdir=logdir, saver={"max_to_keep": 2})
    run.to(2)
    assert run.to(4) == [3, 4]
    assert saved_steps(logdir) == [2, 4]
    assert tf.train.NewCheckpointReader(prefix_of(logdir, 4)).get_tensor("global_step") == 4
    assert not os.listdir(tmp_path), "The address was taken for a local path."


@requirement("CHECKPOINT-069", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("entry", ["ApplicationDriver"])
def test_remote_logdir_with_glob_characters(run):
    """A logdir on another file system may hold the characters of a glob pattern too."""
    run = run.but(logdir=remote_folder("lr[0.1]"), saver={"max_to_keep": 2})
    run.to(2)
    assert run.to(4) == [3, 4]
    assert saved_steps(run.logdir) == [2, 4]


def crash_while_saving(run):
    """Save up to step 2, then die in the save of step 4."""
    run.to(2)
    ending = in_child(with_full_disk, run, 4, 3, BALLAST_BYTES // 2, True)
    assert ending == ("died", -signal.SIGXFSZ), f"The process was to die while saving, but {ending}."


@requirement("CHECKPOINT-018", CORE, sources.TF_CONTRIB)
def test_crash_while_saving_keeps_the_last_checkpoint(run):
    """A crash in the middle of a save leaves the checkpoint before it whole, even if only one is to be kept."""
    run = run.but(extra=ballast, saver={"max_to_keep": 1})
    crash_while_saving(run)
    assert saved_steps(run.logdir) == [2]
    assert stored_in(run.logdir)["global_step"] == 2
    assert run.to(6) == [3, 4, 5, 6]


@requirement("CHECKPOINT-019", SAFETY, sources.OURS)
@each_variant("saver", ["default", "unsharded"])
def test_crash_leftovers_are_cleared(run, saver, tmp_path):
    """The start after a crash in the middle of a save clears the temporary files, and none of the user's."""
    run = run.but(extra=ballast, saver=None if saver == "default" else {})
    crash_while_saving(run)
    expected = shutil.copytree(run.logdir, tmp_path / "expected", ignore=shutil.ignore_patterns("model.ckpt*"))
    own = ["notes.tmp", "checkpoint_temp", "model.ckpt_temp", "export-4.meta", "model.ckpt-4.txt"]
    for name in own:
        Path(run.logdir, name).touch()
        Path(expected, name).touch()
    assert run.to(6) == [3, 4, 5, 6]
    assert_no_leftovers(run.logdir, expected)
    assert set(own) <= set(os.listdir(run.logdir))


@requirement("CHECKPOINT-020", CORE, sources.TF_CONTRIB, quick=None)
@each_entry
def test_full_disk(run):
    """A full disk is an error that names the path, and leaves the earlier checkpoints whole."""
    run = run.but(extra=ballast, saver={"max_to_keep": 1})
    how, error = in_child(with_full_disk, run, 4, 3, BALLAST_BYTES // 2, False)
    assert how == "returned" and error is not None, f"The run ended without an error: {how}, {error}."
    assert run.logdir in error
    assert saved_steps(run.logdir) == [0]
    assert stored_in(run.logdir)["global_step"] == 0


@requirement("CHECKPOINT-021", CORE, sources.TF_CONTRIB)
@each_variant("when", ["from-the-start", "later"])
def test_unwritable_logdir(run, when, tmp_path):
    """A logdir that cannot be written is an error that names it, before the first step if it is so from the start."""
    steps = []

    def block(step):
        steps.append(step)
        if step == 1:
            os.rename(run.logdir, tmp_path / "earlier")
            Path(run.logdir).touch()

    # Permissions would not stop root, but a file in the directory's place does.
    if when == "from-the-start":
        Path(run.logdir).touch()
    with pytest.raises((OSError, tf.errors.OpError, ValueError)) as raised:
        run.to(2, block)
    assert run.logdir in str(raised.value)
    assert steps == ([] if when == "from-the-start" else [1, 2])


def with_variables(**values):
    def create():
        for name, value in values.items():
            tf.get_variable(name, initializer=value, dtype=value.dtype, trainable=False, use_resource=True)
        return 0.0

    return create


MISFITS = {
    "shapes": {"first": np.zeros(3), "second": np.zeros((1, 2))},
    "types": {"first": np.zeros(2, np.float32), "second": np.zeros(2, np.int64)},
    "missing": {"third": np.zeros(2), "fourth": np.zeros(2)},
}


@requirement("CHECKPOINT-022", SAFETY, sources.OURS, quick=None)
@each_variant("misfit", list(MISFITS))
def test_checkpoint_that_does_not_fit(run, misfit):
    """A checkpoint that does not fit the model is an error that names every such variable, never a fallback."""
    new_model = run.but(extra=with_variables(**MISFITS[misfit]))
    run.but(extra=with_variables(first=np.zeros(2), second=np.zeros(2))).to(2)
    # An older checkpoint that would fit.
    new_model.but(logdir=run.logdir + "-fitting").to(2)
    for part in ("index", "data"):
        shutil.copy(part_of(run.logdir + "-fitting", 0, part), run.logdir)
    before = contents_of(run.logdir)
    with pytest.raises((tf.errors.OpError, ValueError)) as raised:
        new_model.to(4)
    message = getattr(raised.value, "message", str(raised.value))
    unnamed = [name for name in MISFITS[misfit] if name not in message]
    assert not unnamed, f"The error does not name all of {list(MISFITS[misfit])}: {message}"
    assert contents_of(run.logdir) == before


@requirement("CHECKPOINT-023", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("change", ["variable-dropped", "repartitioned"])
def test_checkpoint_that_still_fits(run, change):
    """A checkpoint still fits a model that has dropped a variable, or that splits one into other partitions."""

    def table(parts, value):
        partitioner = tf.fixed_size_partitioner(parts)
        tf.get_variable(
            "table", [6], initializer=tf.constant_initializer(value), partitioner=partitioner, trainable=False
        )
        return 0.0

    run.but(extra=lambda: table(2, 7.0)).to(2)
    assert run.but(extra=None if change == "variable-dropped" else lambda: table(3, 0.0)).to(4) == [3, 4]
    assert change == "variable-dropped" or list(stored_in(run.logdir)["table"]) == [7.0] * 6


@requirement("CHECKPOINT-024", CORE, sources.TF_CONTRIB, quick=None)
@each_entry
def test_nothing_is_saved_after_a_failed_guard(run):
    """When the check of the loss fails, the run ends with that error and saves nothing more."""
    with pytest.raises(tf.errors.InvalidArgumentError):
        run.but(extra=lambda: from_step(3, np.nan)).to(4)
    assert saved_steps(run.logdir) == [0]


@requirement("CHECKPOINT-025", SAFETY, sources.OURS)
@each_variant("value", ["nan", "inf", "scalar-nan"])
def test_non_finite_state_is_not_saved(run, value):
    """A state that turns non-finite while the loss stays finite is not saved, and a warning names the variable."""

    def spoiled_statistic():
        statistic = variable("statistic", 0.0 if value == "scalar-nan" else [0.0, 0.0], trainable=False)
        change = from_step(3, np.inf if value == "inf" else np.nan) * (1.0 if value == "scalar-nan" else [1.0, 1.0])
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_add(statistic, change))
        return 0.0

    with caught_warnings() as warnings:
        run.but(extra=spoiled_statistic, save_often=True, saver={"max_to_keep": 2}).to(4)
    assert saved_steps(run.logdir) == [1, 2], f"Step 3 spoils the state, but {saved_steps(run.logdir)} are saved."
    assert any("statistic" in warning for warning in warnings), f"No warning names the variable: {warnings}."


@requirement("CHECKPOINT-026", CORE, sources.TF_CONTRIB, quick=None)
def test_intended_infinities_are_saved(run):
    """A mask that is infinite from the start, or an untrained scalar that is set to infinity, does not stop saves."""

    def infinities():
        variable("mask", [0.0, -np.inf], trainable=False)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign(variable("best", 0.0, trainable=False), np.inf))
        return 0.0

    run.but(extra=infinities).to(2)
    stored = stored_in(run.logdir)
    assert (stored["global_step"], stored["best"], stored["mask"][1]) == (2, np.inf, -np.inf)


@requirement("CHECKPOINT-027", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("entry", ["train", "gan_train"])
def test_users_saver_hook(run):
    """A user's `CheckpointSaverHook` can stand in for the loop's: it saves, tells its listeners and is resumed from."""
    heard = []

    class Listener(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            heard.append(step)

    def options():
        scaffold = tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=2))
        hook = tf.train.CheckpointSaverHook(
            run.logdir, save_steps=3, scaffold=scaffold, checkpoint_basename="own", listeners=[Listener()]
        )
        return {"scaffold": scaffold, "hooks": [hook], "save_checkpoint_secs": None}

    run.but(options=options).to(4)
    assert heard == [0, 3, 4]
    assert run.but(options=options).to(8) == [5, 6, 7, 8]
    assert (saved_steps(run.logdir, "own"), saved_steps(run.logdir)) == ([7, 8], [])
    run.assert_unbroken_at(8)


@requirement("CHECKPOINT-028", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("writer", ["hook", "hook-elsewhere", "saver"])
def test_users_checkpoints_beside_the_loops(run, writer):
    """Checkpoints that the user saves under another name or in another place keep a limit of their own."""
    folder = run.logdir + "-elsewhere" if writer == "hook-elsewhere" else run.logdir
    basename = "model.ckpt" if writer == "hook-elsewhere" else "own"

    class SaveAtFirst(tf.train.SessionRunHook):
        def begin(self):
            self.saver = tf.train.Saver()

        def after_create_session(self, session, coordinator):
            self.saver.save(session, os.path.join(folder, basename), 0)

    def options():
        hook = SaveAtFirst() if writer == "saver" else saver_hook(folder, 3, save_steps=2, checkpoint_basename=basename)
        return {"hooks": [hook]}

    run.but(save_often=True, saver={"max_to_keep": 2}, options=options).to(8)
    assert saved_steps(run.logdir) == [7, 8]
    assert saved_steps(folder, basename) == ([0] if writer == "saver" else [4, 6, 8])


@requirement("CHECKPOINT-029", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("loop", ["silent", "saving-too"])
def test_users_saver_keeps_its_limit_across_restarts(run, loop):
    """The limit of a `CheckpointSaverHook` with a saver of its own holds across restarts, and so does the loop's."""

    def options():
        hook = saver_hook(run.logdir, 2, save_steps=1, checkpoint_basename="own")
        return {"hooks": [hook], "save_checkpoint_secs": None if loop == "silent" else 600}

    run = run.but(saver={"max_to_keep": 2}, options=options)
    run.to(2)
    if loop == "saving-too":  # As if the hook had been the last to write the state file.
        own = [os.path.join(run.logdir, f"own-{step}") for step in (1, 2)]
        tf.train.update_checkpoint_state(run.logdir, own[-1], own)
    assert run.to(4) == [3, 4]
    assert saved_steps(run.logdir, "own") == [3, 4]
    assert saved_steps(run.logdir) == ([] if loop == "silent" else [2, 4])


@requirement("CHECKPOINT-030", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("given", ["scaffold", "collection"])
def test_users_saver(run, given):
    """The scaffold's saver, or else the one in the SAVERS collection, decides what is saved and under which names."""

    def options():
        saver = tf.train.Saver({f"renamed/{each.op.name}": each for each in tf.global_variables()})
        if given == "collection":
            tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
        return {"scaffold": tf.train.Scaffold(saver=saver if given == "scaffold" else None)}

    run.but(options=options).to(2)
    assert run.but(options=options).to(4) == [3, 4]
    assert stored_in(run.logdir).get("renamed/global_step") == 4


@requirement("CHECKPOINT-031", SAFETY, sources.OURS)
@table("step", [("only_checkpoint", 0), ("after_others", 2)])
def test_work_without_a_new_step_is_saved(api, logdir, step):
    """The last state is saved even if the step has not moved since the last checkpoint, which it then replaces."""
    increment = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    count = variable("count", 0.0, trainable=False)
    three_times = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices([1.0] * 3)).get_next()
    work, kept = tf.assign_add(count, three_times), [prefix_of(logdir, number) for number in sorted({0, step})]
    if step:
        api.train(increment, logdir, hooks=[stop_at(step)])
    api.train(work, logdir, hooks=[stop_at(9)])
    assert stored_in(logdir)["count"] == 3
    assert tf.train.get_checkpoint_state(logdir).all_model_checkpoint_paths == kept
    assert sum(name.startswith("model.ckpt") for name in os.listdir(logdir)) == 3 * len(kept)


@requirement("CHECKPOINT-032", SAFETY, sources.OURS, quick=None)
def test_emptied_logdir(api, logdir):
    """A second run in one process, in a logdir that was deleted in between, starts afresh and writes its summaries."""
    for _ in range(2):
        shutil.rmtree(logdir, ignore_errors=True)
        with tf.Graph().as_default():
            tf.summary.scalar("seven", tf.constant(7.0))
            api.train(tf.assign_add(tf.train.get_or_create_global_step(), 1), logdir, hooks=[stop_at(1)])
    assert saved_steps(logdir) == [0, 1]
    assert list(summaries_in(logdir).get("seven", {}).values()) == [7.0]


@requirement("CHECKPOINT-033", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("room", ["some", "none"])
def test_failed_save_is_an_os_error(run, room):
    """A failed save is an `OSError`, whichever file it stops at, and gives back the room that it took."""
    run = run.but(extra=ballast)
    _, error = in_child(with_full_disk, run, 4, 3, BALLAST_BYTES // 2 if room == "some" else 0, False)
    assert str(error).startswith("OSError") and run.logdir in error, f"The error is {str(error)[:200]}"
    assert {name for name in contents_of(run.logdir) if "model.ckpt-0." not in name} == {"checkpoint", "graph.pbtxt"}


@requirement("CHECKPOINT-034", CORE, sources.TF_CONTRIB, quick=None)
def test_saver_that_reshapes(api, logdir):
    """A checkpoint with other shapes is resumed if the scaffold's saver has been told to reshape."""
    for last_step, value in [(1, [1.0, 2.0]), (2, [[0.0, 0.0]])]:
        with tf.Graph().as_default():
            variable("table", value, resource=False)
            count = tf.assign_add(tf.train.get_or_create_global_step(), 1)
            scaffold = tf.train.Scaffold(saver=tf.train.Saver(reshape=True))
            api.train(count, logdir, scaffold=scaffold, hooks=[stop_at(last_step)])
    assert stored_in(logdir)["table"].tolist() == [[1, 2]]


@requirement("CHECKPOINT-035", SAFETY, sources.OURS, quick=None)
def test_damaged_copy_does_not_borrow(run, tmp_path):
    """A copied logdir whose own checkpoints are all damaged is an error, though its state file names the original."""
    run.to(2)
    tf.train.update_checkpoint_state(run.logdir, prefix_of(run.logdir, 2), [prefix_of(run.logdir, 0)])
    copy = run.but(logdir=shutil.copytree(run.logdir, str(tmp_path / "copy")))
    for step in (0, 2):
        damage_step(copy.logdir, step)
    with pytest.raises((tf.errors.OpError, OSError, ValueError)):
        copy.to(4)


@requirement("CHECKPOINT-049", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("written", [0, 20])
@pytest.mark.parametrize("earlier", [0, 2])
def test_kill_while_shards_are_merged(run, logdir, tmp_path, earlier, written):
    """An index that a kill cut off while shards were merged is cleared away, and not reported as damage."""
    later, folder = run.but(logdir=str(tmp_path / "later")), Path(logdir)
    later.to(3)
    run.to(earlier) if earlier else folder.mkdir()
    (folder / "model.ckpt-3_temp").mkdir()
    shutil.copy(part_of(later.logdir, 3, "data"), folder)
    (folder / "model.ckpt-3.index").write_bytes(part_of(later.logdir, 3, "index").read_bytes()[:written])
    with caught_warnings() as complaints:
        assert run.to(5) == list(range(earlier + 1, 6))
    assert not [text for text in complaints if "ckpt-3" in text]
    assert not [*folder.rglob("model.ckpt-3*")], "Its files are left behind."
