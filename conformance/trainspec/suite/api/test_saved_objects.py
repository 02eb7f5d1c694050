"""The user's saver, and what it saves besides variables."""

import glob
import os

import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import caught_warnings, stored_in
from trainspec.suite.api.runs import Run, each_entry, each_variant


@requirement("CHECKPOINT-036", CORE, sources.TF_CONTRIB, quick=None)
@each_entry
def test_saver_names_and_knows_the_checkpoints(target, entry, logdir):
    """The scaffold's saver is asked to save each step, names the files, and lists them in `last_checkpoints`."""
    asked = {}

    class Own(tf.train.Saver):
        def save(self, sess, save_path, global_step=None, **options):
            asked[global_step] = self
            return super().save(sess, save_path, global_step, **options)

    run = Run(target, entry, logdir, saver={"pad_step_number": True, "max_to_keep": 2}, saver_class=Own)
    run.to(2)
    assert run.to(4) == [3, 4]
    assert list(asked) == [0, 2, 4]
    assert asked[4].last_checkpoints == [os.path.join(logdir, f"model.ckpt-0000000{step}") for step in (2, 4)]
    assert sorted(glob.glob(f"{logdir}/*.meta")) == [f"{path}.meta" for path in asked[4].last_checkpoints]


@requirement("CHECKPOINT-037", CORE, sources.TF_CONTRIB, quick=None)
@each_variant("files", ["single", "sharded"])
def test_format_version_1(target, entry, logdir, files):
    """Checkpoints of format version 1 are resumed, and kept to the saver's limit."""
    saver = {"write_version": tf.train.SaverDef.V1, "max_to_keep": 2, "sharded": files == "sharded"}
    run = Run(target, entry, logdir, save_often=True, saver=saver)
    run.to(4)
    assert run.to(6) == [5, 6]
    shard = "-00000-of-00001" if files == "sharded" else ""
    kept = [f"model.ckpt-{step}{suffix}" for step in (5, 6) for suffix in (shard, ".meta")]
    assert sorted(name for name in os.listdir(logdir) if name.startswith("model")) == kept
    run.assert_unbroken_at(6)


@requirement("CHECKPOINT-038", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("entry", ["train", "gan_train"])
def test_ready_op_may_leave_a_variable_out(target, entry, logdir):
    """A variable that the scaffold neither initialises, waits for nor saves does not stop a run."""

    def options():
        used = tf.global_variables()
        tf.get_variable("left_out", [2], trainable=False)
        ready = tf.report_uninitialized_variables(used)
        initialise, saver = tf.variables_initializer(used), tf.train.Saver(used)
        return {"scaffold": tf.train.Scaffold(initialise, ready_op=ready, ready_for_local_init_op=ready, saver=saver)}

    run = Run(target, entry, logdir, options=options)
    run.to(2)
    assert run.to(4) == [3, 4]
    run.assert_unbroken_at(4)


def saved_input(start):
    """Adds up 0, 1, 2 and so on in the variable "read", from an iterator that is saved."""
    dataset = tf.data.Dataset.range(100)
    iterator = (tf.data.make_one_shot_iterator if start == "one_shot" else tf.data.make_initializable_iterator)(dataset)
    tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, tf.data.experimental.make_saveable_from_iterator(iterator))
    if start != "one_shot":
        tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS if start == "local_init" else "late", iterator.initializer)
    read = tf.get_variable("read", [], tf.int64, tf.zeros_initializer(), trainable=False, use_resource=True)
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_add(read, iterator.get_next()))
    return 0.0


class Initialiser(tf.train.SessionRunHook):
    def after_create_session(self, session, coord):
        session.run(tf.get_collection("late"))


@requirement("CHECKPOINT-046", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(
    ("entry", "start"),
    [
        *(("train", start) for start in ("local_init", "one_shot", "hook", "hook_and_own_saver")),
        *((entry, "local_init") for entry in ("gan_train", "ApplicationDriver")),
    ],
)
def test_saved_iterator_resumes(target, entry, logdir, start):
    """An input iterator that the saver saves goes on where it stopped, whatever initialises it at each start."""

    def options():
        if start == "hook_and_own_saver":
            own = tf.train.CheckpointSaverHook(logdir, save_steps=100, saver=tf.train.Saver())
            return {"hooks": [Initialiser(), own], "save_checkpoint_secs": None}
        return {"hooks": [Initialiser()]} if start == "hook" else {}

    run = Run(target, entry, logdir, extra=lambda: saved_input(start), options=options)
    for last_step in (2, 4, 6):
        run.to(last_step)
    assert tf.train.load_variable(logdir, "Generator/read" if entry == "gan_train" else "read") == sum(range(6))


@requirement("CHECKPOINT-047", SAFETY, sources.OURS, quick=None)
@each_variant("names", ["same", "distinct"])
def test_tables_under_one_name(target, entry, logdir, names):
    """Of two mutable tables with one name, both are saved or the run says that they are not."""

    def tables():
        for number in range(0 if tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS) else 2):
            name = "vocabulary" if names == "same" else f"vocabulary{number}"
            tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2, 8, name=name)
        return 0.0

    with caught_warnings() as complaints:
        try:
            Run(target, entry, logdir, extra=tables).to(2)
        except ValueError as error:
            complaints.append(str(error))
    told = any("vocabulary" in text for text in complaints)
    assert not (told and names == "distinct"), complaints
    assert told or sum(key.endswith("-keys") for key in stored_in(logdir)) == 2, "A table is left out without a word."
