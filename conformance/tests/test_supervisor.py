"""The supervisor ends every process of a script, however the work ends. No sandbox or framework is needed."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from trainspec.harness import supervisor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Its config is a folder. Its arguments are the platform to imitate, and a shell command for each rank.
PROGRAM = """
import os, pathlib, subprocess, sys
from trainspec.harness import supervisor

os.chdir(input())
sys.platform, *commands = sys.argv[1:]

def start():
    return [subprocess.Popen(each, shell=True, stdin=subprocess.DEVNULL, start_new_session=True) for each in commands]

sys.exit(supervisor.supervise_ranks(start, pathlib.Path("cleaned").touch))
"""
CHILD = "sleep 600 & echo $! > pid; wait"
DAEMON = "(setsid sleep 600 & echo $! > pid); sleep 600"
ON_EACH_PLATFORM = pytest.mark.parametrize(("platform", "rank"), [("linux", DAEMON), ("darwin", CHILD)])


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stray_runs(folder):
    pid = (folder / "pid").read_text().strip()
    return os.path.exists(f"/proc/{pid}/cwd") and Path(f"/proc/{pid}/cwd").resolve() == folder.resolve()


def wait_for_stray(folder):
    wait_for(lambda: (folder / "pid").exists() and (folder / "pid").read_text())


@contextlib.contextmanager
def supervised(folder, *arguments):
    with (folder / "log").open("wb") as log:
        with supervisor.started([sys.executable, "-c", PROGRAM, *arguments], str(folder), log) as process:
            wait_for_stray(folder)
            yield process


@ON_EACH_PLATFORM
def test_a_stray_lives_as_long_as_the_block(tmp_path, platform, rank):
    with supervised(tmp_path, platform, rank, "true") as process:
        time.sleep(1.2)  # Past a sweep, and the end of the other rank.
        assert stray_runs(tmp_path) and process.poll() is None
    wait_for(lambda: not stray_runs(tmp_path))
    assert process.returncode == 0 and not (tmp_path / "cleaned").exists()


@ON_EACH_PLATFORM
@pytest.mark.parametrize(("failure", "status"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_a_rank_that_fails_ends_the_others(tmp_path, platform, rank, failure, status):
    with supervised(tmp_path, platform, rank, f"until [ -s pid ]; do sleep 0.02; done; {failure}") as process:
        assert process.wait(30) == status
    wait_for(lambda: not stray_runs(tmp_path))


@ON_EACH_PLATFORM
def test_it_cleans_up_for_a_caller_that_has_died(tmp_path, platform, rank):
    with subprocess.Popen([sys.executable, "-c", PROGRAM, platform, rank], stdin=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), f"{tmp_path}\n".encode())
        wait_for_stray(tmp_path)
    wait_for(lambda: not stray_runs(tmp_path))
    assert (tmp_path / "cleaned").exists()


def test_a_signal_to_the_supervisor_ends_the_tree(tmp_path):
    with supervised(tmp_path, "linux", DAEMON) as process:
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM and not stray_runs(tmp_path)


def test_a_cleaner_of_shared_memory_gets_time_to_finish(tmp_path):
    (tmp_path / "torch_shm_manager").write_text("echo $$ > pid; read _; sleep 0.3; echo > freed")
    # By a pattern, so that only the cleaner has that name. It reads until the rank has been killed.
    rank = "sleep 600 | sh torch_*"
    with supervised(tmp_path, "linux", rank):
        assert not (tmp_path / "freed").exists()
    assert (tmp_path / "freed").exists()
