"""The lock, the spare and other things about a logdir that are trainlib's own way of meeting the requirements."""

import errno
import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import portalocker
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.summary.writer import event_file_writer

import trainlib
from trainlib.core.logdir import files, stored
from trainlib.core.logdir.events import EventLog
from trainlib.core.logdir.lock import Lock
from trainspec.harness.processes import Child
from trainspec.suite.api.applications import tally_class
from trainspec.suite.api.helpers import EveryStep, stop_at, stored_in, summaries_in, variable
from trainspec.suite.api.runs import contents_of, saved_steps


def train_to(last_step, logdir, keep=5, each_step=None, **options):
    with tf.Graph().as_default():
        count = tf.assign_add(tf.train.get_or_create_global_step(), 1)
        scaffold = tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=keep))
        hooks = [stop_at(last_step), EveryStep(action=each_step and (lambda context: each_step(scaffold, context)))]
        return trainlib.train(count, logdir, scaffold=scaffold, hooks=hooks, **options)


def die_and_leave_a_child(logdir, child_file):
    lock = Lock(logdir)
    lock.hold()
    child = os.fork()
    if not child:
        time.sleep(60)
        os._exit(0)
    Path(child_file).write_text(str(child))
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_frees_the_lock_though_its_child_lives(tmp_path):
    logdir, child_file = tmp_path / "run", tmp_path / "child"
    with Child(die_and_leave_a_child, str(logdir), child_file) as run:
        while not child_file.exists() or run.process.is_alive():
            time.sleep(0.05)
        try:
            assert train_to(2, logdir) == 2
        finally:
            os.kill(int(child_file.read_text()), signal.SIGKILL)
    assert not list(logdir.glob(".*"))


def test_a_logdir_that_cannot_be_locked_is_trained_in_with_a_warning(tmp_path, monkeypatch):
    def refuse(*_):
        raise portalocker.LockException(OSError(errno.ENOLCK, "No locks available"))

    monkeypatch.setattr(portalocker, "lock", refuse)
    with pytest.warns(UserWarning, match="cannot be locked.*No locks available") as caught:
        train_to(3, tmp_path, save_checkpoint_secs=1e-9)
    assert sum("locked" in str(each.message) for each in caught) == 1
    assert saved_steps(tmp_path) == [0, 1, 2, 3] and not list(tmp_path.glob(".*"))


def test_a_run_that_only_reads_needs_no_lock(tmp_path):
    train_to(2, tmp_path)
    lock = Lock(str(tmp_path))
    lock.hold()
    assert train_to(4, tmp_path, save_checkpoint_secs=None) == 4
    with pytest.raises(BlockingIOError, match="Another run"):
        train_to(4, tmp_path)


@pytest.mark.parametrize("moved", [0, 1, 2])
def test_a_replacement_that_was_cut_off_is_finished(tmp_path, monkeypatch, moved):
    class PowerCut(BaseException):
        pass

    def move_some(directory, paths, move=files.move_into):
        move(directory, list(paths)[:moved])
        raise PowerCut

    def count_without_steps(times):
        with tf.Graph().as_default():
            tf.train.get_or_create_global_step()
            runs = EveryStep(action=lambda context: len(runs.results) == times and context.request_stop())
            return trainlib.train(tf.assign_add(variable("count", 0), 1.0), tmp_path, hooks=[runs])

    with monkeypatch.context() as patch:
        patch.setattr(files, "move_into", move_some)
        with pytest.raises(PowerCut):
            count_without_steps(3)
    assert count_without_steps(1) == 4
    assert not list(tmp_path.glob(".*")) and not (tmp_path / "damaged").exists()


def test_a_spare_that_the_first_release_listed_is_resumed_and_removed(tmp_path):
    train_to(2, tmp_path)
    for path in tmp_path.glob("model.ckpt-2.*"):
        shutil.copy(path, tmp_path / path.name.replace("ckpt", "ckpt.spare"))
    (tmp_path / "model.ckpt-2.index").write_bytes(b"half")
    names = ["model.ckpt-0", "model.ckpt-2", "model.ckpt.spare-2"]
    listed = "".join(f'all_model_checkpoint_paths: "{name}"\n' for name in names)
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{names[-1]}"\n{listed}')
    with tf.Graph().as_default():
        count = tf.assign_add(tf.train.get_or_create_global_step(), 1)
        assert trainlib.train(count, tmp_path, hooks=[tf.train.StopAtStepHook(num_steps=1)]) == 3
    assert not list(tmp_path.glob("*spare*")) and stored_in(tmp_path / "model.ckpt-2")["global_step"] == 2


@pytest.mark.parametrize("name", ["model.ckpt-2.index", "model.ckpt-2.data-00000-of-00001", "checkpoint", "."])
@pytest.mark.parametrize("secs", [600, None])
def test_permissions_are_an_error_that_changes_nothing(tmp_path, name, secs):
    train_to(2, tmp_path / "run")
    before, root = contents_of(tmp_path / "run"), os.geteuid() == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)  # Another user may not pass through the folders above.
        for path, mode in [(".", 0o777), ("run", 0o777), (f"run/{name}", 0)]:
            os.chmod(path, mode)
        os.seteuid(65534 if root else os.geteuid())
        try:
            with pytest.raises((tf.errors.PermissionDeniedError, PermissionError), match="run"):
                train_to(4, "run", save_checkpoint_secs=secs)
        finally:
            os.seteuid(0 if root else os.geteuid())
            os.chmod("run" if name == "." else f"run/{name}", 0o755)
    assert contents_of(tmp_path / "run") == before


def test_keeping_all_does_not_read_the_directory_at_each_save(tmp_path, monkeypatch):
    scans, scan = [], stored.scan
    monkeypatch.setattr(stored, "scan", lambda directory: scans.append(directory) or scan(directory))
    train_to(3, tmp_path / "short", keep=None, save_checkpoint_secs=1e-9)
    short = len(scans)
    train_to(30, tmp_path / "long", keep=None, save_checkpoint_secs=1e-9)
    assert len(scans) == 2 * short


def test_a_removed_logdir_gets_its_graph_again(tmp_path):
    logdir = tmp_path / "run"
    train_to(1, logdir, each_step=lambda *_: shutil.rmtree(logdir))
    assert "global_step" in (logdir / "graph.pbtxt").read_text()


Tally = tally_class(trainlib)


def test_handler_states_have_the_documented_format_and_go_with_their_checkpoints(tmp_path):
    train_to(4, tmp_path, keep=2, handlers=[Tally(np.float32(0.5)), Tally([1])], save_checkpoint_secs=1e-9)
    stored = {path.name: json.loads(path.read_text()) for path in (tmp_path / "handlers").iterdir()}
    assert stored == {f"{step}.json": {"version": 1, "states": {"Tally.1": 0.5, "Tally.2": [1]}} for step in (3, 4)}


def test_summaries_go_on_though_the_writers_thread_starts_late(tmp_path, monkeypatch):
    run = event_file_writer._EventLoggerThread.run
    monkeypatch.setattr(event_file_writer._EventLoggerThread, "run", lambda thread: time.sleep(0.2) or run(thread))
    log = EventLog(str(tmp_path / "run"))
    log.flush()
    shutil.rmtree(tmp_path / "run")
    log.flush()
    log.add_scalars({"seven": 7}, 1)
    log.close()
    assert summaries_in(tmp_path / "run") == {"seven": {1: 7}}
