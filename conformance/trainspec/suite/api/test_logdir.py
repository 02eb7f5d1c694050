"""A logdir in the world: other processes read it, write to it and remove it, and its files may be out of reach."""

import contextlib
import shutil
import time
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.helpers import caught_warnings, stop_at, summaries_in, variable
from trainspec.suite.api.interruptions import in_child
from trainspec.suite.api.runs import Run, contents_of, each_entry, each_variant, part_of, prefix_of, saved_steps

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
