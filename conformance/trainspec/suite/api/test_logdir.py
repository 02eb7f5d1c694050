"""A logdir in the world: other processes read it, write to it and remove it, and its files may be out of reach."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.helpers import caught_warnings, no_warning, stop_at, summaries_in, variable
from trainspec.suite.api.interruptions import in_child
from trainspec.suite.api.runs import Run, contents_of, each_entry, each_variant, part_of, prefix_of, saved_steps
from trainspec.suite.api.tables import table

REFUSALS = (OSError, RuntimeError, ValueError, tf.errors.OpError)


@pytest.fixture
def run(run, entry):  # pytest 7 does not see that the fixture it overrides takes `entry`.
    return run.but(saver={"max_to_keep": 2})


@requirement("CHECKPOINT-039", SAFETY, sources.OURS, quick=None)
@each_variant("part", ["index", "data", "state"])
def test_unreadable_is_not_damaged(run, part, tmp_path):
    """A file that cannot be read just now is an error that changes nothing, and the run resumes once it can be."""
    run.to(4)
    path, away = Path(run.logdir, "checkpoint") if part == "state" else part_of(run.logdir, 4, part), tmp_path / "away"
    # Permissions would not stop root, but a link into a volume that is not mounted does.
    path.rename(away)
    path.symlink_to(tmp_path / "unmounted" / path.name)
    before, steps = contents_of(run.logdir), []
    with caught_warnings(), contextlib.suppress(*REFUSALS):
        run.but(save_often=True).to(6, steps.append)
    assert not steps, f"Step 4 is whole but out of reach, and the run took the steps {steps}."
    assert contents_of(run.logdir) == before
    away.rename(path)
    assert run.to(6) == [5, 6]


@requirement("CHECKPOINT-040", SAFETY, sources.OURS, quick=None)
@each_variant("part", ["data", "index", "state"])
def test_damaged_files_are_kept(run, part):
    """Damaged files stay somewhere in the logdir, for whoever may mend them, however long the run goes on."""
    run.to(4)
    path = Path(run.logdir, "checkpoint") if part == "state" else part_of(run.logdir, 4, part)
    path.write_bytes(path.read_bytes()[:-3] + b"\xff\xfe")
    kept = {path.read_bytes()} | (set() if part == "state" else {part_of(run.logdir, 4, "data").read_bytes()})
    with caught_warnings(), contextlib.suppress(*REFUSALS):
        run.but(save_often=True).to(8)
    assert kept <= set(contents_of(run.logdir).values()), "A damaged file has been deleted or overwritten."


def second_run(run, last_step):
    try:
        return run.to(last_step)
    except REFUSALS as error:
        return str(error)


@requirement("CHECKPOINT-041", SAFETY, sources.OURS, quick=None)
@each_entry
def test_one_writer(run):
    """A second run in a logdir that is being trained in is refused, by an error that names it, until the first ends."""
    endings, spellings = [], {2: run, 3: run.but(logdir=f"file://{run.logdir}")}

    def intrude(step):
        if step in spellings:
            endings.append(in_child(second_run, spellings[step], 8)[1])

    run.but(save_often=True).to(4, intrude)
    assert [run.logdir in str(each) for each in endings] == [True, True], f"The second run took the steps {endings}."
    run.assert_unbroken_at(4)
    assert in_child(second_run, run, 6)[1] == [5, 6]


def intruder(run, tmp_path):
    """After step 2, it adds a checkpoint of step 20 to the logdir and its state file."""
    other = run.but(logdir=str(tmp_path / "other"))
    other.to(20)

    def intrude(step):
        if step == 2:
            for part in ("data", "meta", "index"):
                shutil.copy(part_of(other.logdir, 20, part), run.logdir)
            tf.train.update_checkpoint_state(run.logdir, prefix_of(run.logdir, 20))

    return intrude


@requirement("CHECKPOINT-042", SAFETY, sources.OURS, quick=None)
@each_entry
def test_other_writers_checkpoint_survives(run, tmp_path):
    """A checkpoint that another program adds to the logdir during a run is not deleted, nor by a later start."""
    with caught_warnings():
        run.but(save_often=True).to(6, intruder(run, tmp_path))
        run.but(save_often=True).to(10)
    assert saved_steps(run.logdir) == [9, 10, 20]


@requirement("CHECKPOINT-043", SAFETY, sources.OURS, quick=None)
@each_variant("saves", ["at_the_end", "every_step"])
def test_removed_logdir_is_made_again(run, saves):
    """A logdir that is removed during a run is made again, and the run is saved in it."""
    run.but(save_often=saves == "every_step").to(6, lambda step: step == 3 and shutil.rmtree(run.logdir))
    run.assert_unbroken_at(6)


@requirement("CHECKPOINT-044", SAFETY, sources.OURS, quick=None)
def test_summaries_go_on_in_a_removed_logdir(target, logdir):
    """Once a removed logdir has been saved in again, summaries are written there too."""

    def options():
        tf.summary.scalar("seven", tf.constant(7.0))
        return {"save_summaries_steps": 1}

    run = Run(target, "train", logdir, save_often=True, options=options)
    run.to(8, lambda step: step == 3 and shutil.rmtree(logdir))
    assert {6, 7, 8} <= set(summaries_in(logdir).get("seven", {}))


@requirement("CHECKPOINT-045", SAFETY, sources.OURS)
def test_watchers_see_only_lasting_checkpoints(api, logdir):
    """While a checkpoint is replaced by one of the same step, an evaluator is offered no other in its place."""
    offered = set()

    def look():
        offered.update(tf.io.gfile.glob(f"{logdir}/*.index"), [f"{tf.train.latest_checkpoint(logdir)}.index"])

    class Watched(tf.train.Saver):
        def save(self, *args, **kwargs):
            look()
            path = super().save(*args, **kwargs)
            look()
            return path

    tf.train.get_or_create_global_step()
    thrice = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices([1.0] * 3)).get_next()
    work = tf.assign_add(variable("count", 0.0, trainable=False), thrice)
    with caught_warnings():
        api.train(work, logdir, scaffold=tf.train.Scaffold(saver=Watched()), hooks=[stop_at(9)])
    assert offered - {"None.index"} == {f"{prefix_of(logdir, 0)}.index"}


@requirement("CHECKPOINT-050", SAFETY, sources.OURS, quick=None)
@each_entry
def test_sound_run_is_silent(run, tmp_path, monkeypatch):
    """A sound run starts, resumes and finds itself finished with no warning of its logdir, and writes nowhere else."""
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)
    with caught_warnings() as warnings:
        for last_step in (4, 8, 8):
            run.but(save_often=True).to(last_step)
    assert not [warning for warning in warnings if run.logdir in warning]
    assert not list(elsewhere.iterdir()), "It wrote into the working directory."


@requirement("CHECKPOINT-051", SAFETY, sources.OURS, quick=None)
def test_garbled_state_file_alone(run):
    """A state file that does not parse draws a warning even where no checkpoint is left to resume from."""
    Path(run.logdir).mkdir()
    Path(run.logdir, "checkpoint").write_text("model_checkpoint_path: {")
    with caught_warnings() as warnings:
        assert run.to(2) == [1, 2]
    assert any(run.logdir in warning for warning in warnings), f"No warning names the logdir: {warnings}."


@requirement("CHECKPOINT-052", SAFETY, sources.OURS, quick=None)
def test_strangers_checkpoint_is_not_resumed(run, tmp_path):
    """A checkpoint under a name that neither the run nor its state file uses is not resumed, listed or deleted."""
    other = run.but(logdir=str(tmp_path / "other"))
    other.to(2)
    Path(run.logdir).mkdir()
    for part in (part_of(other.logdir, 2, name) for name in ("data", "meta", "index")):
        shutil.copy(part, Path(run.logdir, part.name.replace("model.ckpt", "pretrained")))
    assert run.but(save_often=True).to(4) == [1, 2, 3, 4]
    assert saved_steps(run.logdir, "pretrained") == [2]
    assert "pretrained" not in Path(run.logdir, "checkpoint").read_text()


@requirement("CHECKPOINT-053", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("entry", ["train", "ApplicationDriver"])
def test_a_logdir_does_not_grow(run, api):
    """Once its limit of checkpoints is reached, a logdir gains no files but event files, even with handlers' states."""
    handler = api.Handler()
    handler.state_to_save = lambda: 1
    counts = []
    for last_step in (4, 8):
        run.but(save_often=True, options=lambda: {"handlers": [handler]}).to(last_step)
        counts.append(len(contents_of(run.logdir)))
    assert counts[0] == counts[1]


@requirement("CHECKPOINT-054", SAFETY, sources.OURS, quick=None)
def test_other_writer_is_named(run, tmp_path):
    """A checkpoint that another program adds during a run draws a warning. Those of the run's own hooks draw none."""

    def options():
        saver = tf.train.Saver(max_to_keep=None)  # With no limit, it keeps no list of what it has written.
        hook = tf.train.CheckpointSaverHook(run.logdir, save_steps=2, saver=saver)
        return {"hooks": [hook], "save_checkpoint_secs": 0.5}

    with caught_warnings() as warnings:
        run.but(save_often=True).to(4, intruder(run, tmp_path))
        # The loop's clock makes it save step 7, when the newest checkpoint is the hook's.
        run.but(options=options).to(8, lambda step: step == 7 and time.sleep(0.5))
    named = [warning for warning in warnings if run.logdir in warning and "model.ckpt-" in warning]
    assert len(named) == 1 and prefix_of(run.logdir, 20) in named[0], f"The warnings are {warnings}."


@requirement("CHECKPOINT-055", SAFETY, sources.OURS)
def test_a_saver_may_serve_two_logdirs(api, tmp_path):
    """A saver that goes on to another logdir lists that one's checkpoints, and deletes none of the first's."""
    count = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    scaffold = tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=2))
    for name, last_step in [("first", 2), ("second", 3)]:
        api.train(count, str(tmp_path / name), scaffold=scaffold, hooks=[stop_at(last_step)])
    assert saved_steps(tmp_path / "first") == [0, 2], "The second run has deleted checkpoints of the first."
    assert scaffold.saver.last_checkpoints == [prefix_of(tmp_path / "second", step) for step in (0, 3)]


@requirement("CHECKPOINT-056", SAFETY, sources.OURS, quick=None)
def test_a_start_mends_a_missing_meta_graph(run):
    """If a kill has left the newest checkpoint without its meta graph, the newest has one after the next start."""
    run = run.but(saver={"max_to_keep": 1})
    run.to(2)
    part_of(run.logdir, 2, "meta").unlink()
    run.to(2)
    newest = saved_steps(run.logdir)[-1]
    with tf.Session() as session:
        saver = tf.train.import_meta_graph(str(part_of(run.logdir, newest, "meta")))
        saver.restore(session, prefix_of(run.logdir, newest))


by_driver = pytest.mark.parametrize("entry", ["ApplicationDriver"])


@requirement("CHECKPOINT-057", SAFETY, sources.OURS, quick=None)
@by_driver
def test_damage_twice_at_one_step_keeps_both(run):
    """Damaged files go to `damaged/NAME.N/`, with a new number each time. A checkpoint that is gone gets no folder."""
    for text in (b"first", b"second", None):
        run.to(2)
        if text:
            part_of(run.logdir, 2, "index").write_bytes(text)
        else:
            for part in ("index", "data", "meta"):
                part_of(run.logdir, 2, part).unlink()
        with pytest.warns(UserWarning, match=r"Damaged: model\.ckpt-2 \(.+\)$"):
            assert run.to(2) == [1, 2]
    kept = {path.name: (path / "model.ckpt-2.index").read_bytes() for path in Path(run.logdir, "damaged").iterdir()}
    assert kept == {"model.ckpt-2.1": b"first", "model.ckpt-2.2": b"second"}


@requirement("CHECKPOINT-058", SAFETY, sources.OURS, quick=None)
@by_driver
def test_a_removed_logdir_still_has_one_writer(run):
    """Once a removed logdir has been saved in again, a second run is kept out of it as before."""
    endings = []

    def interfere(step):
        if step == 1:
            shutil.rmtree(run.logdir)
        if step == 2:
            endings.append(second_run(run, 4))

    run.but(save_often=True).to(2, interfere)
    assert "Another run is writing" in str(endings[0]) and not list(Path(run.logdir).glob(".*"))


@requirement("CHECKPOINT-059", SAFETY, sources.OURS, quick=None)
@by_driver
def test_a_saver_that_also_saves_elsewhere(run):
    """A saver that the user also saves with, in another folder, keeps its limit in each place."""
    best = os.path.join(run.logdir, "best")

    class Keeper(run.target.api.Handler):
        def begin(self, driver):
            self.driver = driver

        def after_iteration(self, message):
            self.driver.scaffold.saver.save(self.driver.session, os.path.join(best, "own"), message.current_iter)

    run.but(save_often=True, options=lambda: {"handlers": [Keeper()]}).to(6)
    assert saved_steps(run.logdir) == saved_steps(best, "own") == [5, 6]


@requirement("CHECKPOINT-060", SAFETY, sources.OURS, quick=None)
@by_driver
def test_what_an_unfinished_save_leaves(run):
    """Data or a graph without the rest of its checkpoint is cleared without a word. A folder of that name stays."""
    run.to(2)
    leftovers = ["model.ckpt-3.data-00000-of-00001", "model.ckpt-4.meta", f"checkpoint.tmp{'0' * 32}"]
    others = ["own-3.data-00000-of-00001", f"own-3.index.tmp{'0' * 32}", "model.ckpt.meta", "model.ckpt-5/notes"]
    for path in (Path(run.logdir, name) for name in leftovers + others):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    with no_warning("model.ckpt"):
        assert run.to(2) == []
    assert [name for name in leftovers + others if Path(run.logdir, name).exists()] == others


@requirement("CHECKPOINT-061", SAFETY, sources.OURS, quick=None)
@by_driver
def test_a_passing_read_error_is_no_damage(run, monkeypatch):
    """A checkpoint that fails to be read once, or for lack of memory or of a server, is not set aside as damaged."""
    run.to(2)
    errors, read, before = [], tf.train.NewCheckpointReader, contents_of(run.logdir)

    def flaky(prefix):
        if errors:
            raise errors.pop()
        return read(prefix)

    monkeypatch.setattr(tf.train, "NewCheckpointReader", flaky)
    tf_errors = (kind(None, None, "not now") for kind in (tf.errors.ResourceExhaustedError, tf.errors.UnavailableError))
    for error in (MemoryError(), OSError(), *tf_errors):
        errors[:] = [error] * 2
        with pytest.raises(type(error)):
            run.to(2)
    errors[:] = [tf.errors.UnknownError(None, None, "Input/output error")]
    assert run.to(2) == [] and contents_of(run.logdir).keys() == before.keys()


@requirement("CHECKPOINT-062", SAFETY, sources.OURS, quick=None)
@by_driver
def test_the_kind_of_a_misfit(run):
    """A missing variable is a `NotFoundError`, as in TensorFlow, and another shape an `InvalidArgumentError`."""
    run.but(extra=lambda: 0 * tf.reduce_sum(variable("table", [0, 0]))).to(2)
    with pytest.raises(tf.errors.NotFoundError, match=r"model: other is missing\. Train"):
        run.but(extra=lambda: variable("other", 0, trainable=False) * 0).to(4)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"table is float32\[2\] there, float32\(3,\) here"):
        run.but(extra=lambda: 0 * tf.reduce_sum(variable("table", [0, 0, 0]))).to(4)


@requirement("CHECKPOINT-063", SAFETY, sources.OURS, quick=None)
@by_driver
def test_a_trained_scalar_may_not_be_infinite(run):
    """A trainable scalar that has turned infinite is not saved, unlike an untrained one."""

    def spoilt():
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign(variable("temperature", 0.0), np.inf))
        return 0.0

    with pytest.warns(UserWarning, match="inf or nan in temperature"):
        run.but(extra=spoilt).to(2)
    assert saved_steps(run.logdir) == [0]


@requirement("CHECKPOINT-064", SAFETY, sources.OURS, quick=None)
def test_the_most_generous_limit_holds(api, logdir):
    """Where a `CheckpointSaverHook` writes under the loop's own name, the more generous of the two limits holds."""
    count = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    for ours, theirs, kept in [(1, 3, [2, 3, 4]), (1, None, [0, 1, 2, 3, 4])]:
        folder = f"{logdir}-{theirs}"
        hooks = [tf.train.CheckpointSaverHook(folder, save_steps=1, saver=tf.train.Saver(max_to_keep=theirs))]
        scaffold = tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=ours))
        api.train(count, folder, scaffold=scaffold, hooks=[*hooks, stop_at(4)], save_checkpoint_secs=1e-9)
        assert saved_steps(folder) == kept


@requirement("CHECKPOINT-065", SAFETY, sources.OURS, quick=None)
@by_driver
@table(
    "lead steps", [("state_file_is_older", -0.25, []), ("same_moment", 0, []), ("state_file_is_newer", 0.25, [3, 4])]
)
def test_a_fraction_of_a_second_tells_a_kill_from_a_choice(run, lead, steps):
    """A checkpoint that the state file leaves out is resumed unless that file is newer, by however little."""
    run.to(2)
    run.to(4)
    tf.train.update_checkpoint_state(run.logdir, prefix_of(run.logdir, 2))
    moment = int(time.time()) + 0.5
    os.utime(part_of(run.logdir, 4, "index"), (moment, moment))
    os.utime(Path(run.logdir, "checkpoint"), (moment + lead, moment + lead))
    assert run.to(4) == steps


@requirement("CHECKPOINT-066", SAFETY, sources.OURS, quick=None)
@by_driver
def test_each_state_is_saved_once(run):
    """A step that has been saved is not saved again when the run ends, nor when it resumes or is found finished."""
    saves = []

    class Counting(tf.train.Saver):
        def save(self, sess, save_path, global_step=None, **options):
            saves.append(global_step)
            return super().save(sess, save_path, global_step, **options)

    for last_step in (2, 4, 4):
        run.but(save_often=True, saver_class=Counting).to(last_step)
    assert saves == [0, 1, 2, 3, 4]


@requirement("CHECKPOINT-067", SAFETY, sources.OURS, quick=None)
@by_driver
def test_an_older_checkpoint_that_comes_back(run):
    """An older checkpoint that is copied back into the logdir is kept, and the run resumes from the newest."""
    run = run.but(saver={"max_to_keep": None})
    run.but(save_often=True).to(4)
    files = [part_of(run.logdir, 3, part) for part in ("index", "data", "meta")]
    listed = [prefix_of(run.logdir, step) for step in (2, 4)]
    tf.train.update_checkpoint_state(run.logdir, listed[-1], listed)
    for path in files:
        os.utime(path, (time.time() + 2,) * 2)
    with caught_warnings():
        assert run.to(6) == [5, 6]
    assert all(path.exists() for path in files)


@requirement("CHECKPOINT-068", SAFETY, sources.OURS, quick=None)
@by_driver
@pytest.mark.parametrize("lost", ["index", "data", "meta"])
def test_a_start_leaves_older_checkpoints_alone(run, lost):
    """A start neither deletes nor mends an older checkpoint that has lost a file, listed in the state file or not."""
    run = run.but(saver={"max_to_keep": None})
    run.but(save_often=True).to(4)
    listed = [prefix_of(run.logdir, step) for step in (3, 4)]
    tf.train.update_checkpoint_state(run.logdir, listed[-1], listed)
    for step in (1, 3):
        part_of(run.logdir, step, lost).unlink()

    def older_files():
        return {name: data for name, data in contents_of(run.logdir).items() if re.match(r"model.ckpt-[13]\.", name)}

    before = older_files()
    with caught_warnings():
        assert run.to(5) == [5]
    assert older_files() == before
