"""Whatever happens to the process or its output, status 0 means a pass and 1 a verdict. No process is left behind."""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import ROOT, TESTS, adapter, environment, python, trainspec

from trainspec.cli import main
from trainspec.harness.results import Results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the supervisor needs Linux")

ONE_CASE = ["--case", "STEP-001[sgd-mlp]"]
WITHOUT_XDIST = "import sys; sys.modules['xdist'] = None; from trainspec.cli import main; sys.exit(main())"
EXITS = ["os._exit(0)", "sys.exit(0)", "pytest.exit('bye', returncode=0)"]


def write_target(folder, in_case="pass", on_import="pass", on_setup="pass"):
    (folder / "mine.py").write_text(
        f"import atexit, ctypes, os, pytest, sys\n{on_import}\nclass Mine:\n"
        f"    def __init__(self):\n        {on_setup}\n    def run(self, *_):\n        {in_case}\n"
    )


def run_mine(folder, how):
    if how == "no_xdist":
        options = ["run", "--target", "mine.py", "--", *ONE_CASE]
        return python("-c", WITHOUT_XDIST, *options, cwd=folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    if how == "pytest":
        return python("-m", "pytest", "-p", "no:cacheprovider", f"--target={folder / 'mine.py'}", *ONE_CASE, cwd=ROOT)
    return trainspec("run", "--target", "mine.py", "--", how, *ONE_CASE, cwd=folder)


@pytest.mark.parametrize(
    ("ending", "how"),
    [
        *((ending, how) for ending in EXITS for how in ("-n0", "-n1")),
        ("os._exit(0)", "no_xdist"),
        ("os._exit(0)", "pytest"),
        ("ctypes.CDLL(None).exit(0)", "-n0"),
        ("os.execvp('true', ['true'])", "-n0"),
        ("atexit.register(os._exit, 0)", "-n0"),
    ],
)
def test_a_target_that_exits_in_a_case_fails(tmp_path, ending, how):
    write_target(tmp_path, in_case=ending)
    done = run_mine(tmp_path, how)
    assert done.returncode == 1 and done.stdout.splitlines()[-1].startswith("FAIL "), done.stdout + done.stderr


@pytest.mark.parametrize("when", ["on_import", "on_setup"])
@pytest.mark.parametrize("ending", [*EXITS, "pytest.skip('bye', allow_module_level=True)"])
def test_a_target_that_exits_as_it_loads_gets_one_line(tmp_path, ending, when):
    write_target(tmp_path, **{when: ending})
    done = run_mine(tmp_path, "-n0")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "mine.py" in done.stderr


def test_a_model_that_ends_the_process_is_no_pass(tmp_path):
    (tmp_path / "model.py").write_text("import os; os._exit(0)")
    done = trainspec("audit", "model.py:build", cwd=tmp_path)
    assert done.returncode == 3 and "before there was a verdict (status 0)" in done.stderr


def test_a_script_that_calls_the_command_keeps_its_own_status(tmp_path):
    script = "import sys; from trainspec.cli import main; print('gave', main()); sys.exit(7)"
    done = python("-c", script, "report", "absent.json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "gave 2\n")


def with_output(stream, *arguments, cwd):
    command = [sys.executable, "-m", "trainspec", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment(), stdout=stream, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(("name", "status"), [("Correct", 0), ("LateSchedule", 1)])
def test_a_closed_pipe_changes_neither_the_status_nor_the_files(tmp_path, closed_pipe, name, status):
    run = ["run", "--target", adapter(name), "--json", "r.json", "--", "--case", "SCHEDULE-001"]
    for arguments in (run, ["report", "r.json"]):
        done = with_output(closed_pipe, *arguments, cwd=tmp_path)
        assert (done.returncode, done.stderr) == (status, "")
    assert len(Results.read(tmp_path / "r.json").cases) == 6


def test_output_that_is_lost_otherwise_gets_one_line(tmp_path):
    with open("/dev/full", "w") as full:
        done = with_output(full, "list", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "Cannot write to standard output" in done.stderr


def test_a_crash_of_a_command_exits_3(monkeypatch, capsys):
    monkeypatch.setattr("trainspec.commands.list.catalogue", lambda: 1 / 0)
    assert main(["list"]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "workers"),
    [
        ("def pytest_runtest_logstart(): 1 / 0", "-n0"),
        ("def pytest_runtest_makereport(): 1 / 0", "-n1"),
        ("def pytest_sessionfinish(): 1 / 0", "-n0"),
        ("def pytest_generate_tests(): 1 / 0", "-n0"),
        ("def pytest_generate_tests(): 1 / 0", "-n1"),
    ],
)
def test_a_crash_inside_pytest_exits_3(tmp_path, fault, workers):
    (tmp_path / "faulty.py").write_text(fault)
    options = ["--target", adapter("Correct"), "--", "-p", "faulty", workers, *ONE_CASE]
    done = trainspec("run", *options, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert done.returncode == 3 and "PASS" not in done.stdout


STARTS_PROCESSES = """
import os, subprocess, sys, threading, time
from pathlib import Path
from numpy_adapters import Correct
from trainspec.harness.processes import in_new_process

def note(*pids):
    with open("pids", "a") as file:
        print(*pids, file=file)

def alive():
    return [pid for pid in Path("pids").read_text().split() if Path("/proc", pid).exists()]

class Mine(Correct):
    def run(self, scenario, *arguments):
        if scenario.schedule.staircase:
            # The case after the one that hung. The time limit ends this wait if the processes stay.
            while alive():
                time.sleep(0.05)
            return super().run(scenario, *arguments)
        daemon = "sleep 600 >/dev/null 2>&1 & echo $!"
        note(int(subprocess.check_output(daemon, shell=True, start_new_session=True, env={"PATH": os.defpath})))
        note(subprocess.Popen(["sleep", "600"]).pid)
        note(in_new_process(os.getppid))  # The fork server.
        fork = os.fork()  # It holds the worker's pipes open.
        if not fork:
            time.sleep(600)
            os._exit(0)
        note(fork)
        time.sleep(1.5)  # Past a sweep, which must spare what a running case has started.
        assert len(alive()) == 4
        Path("started").touch()
        threading.Event().wait()
"""


@pytest.fixture
def leftovers(tmp_path):
    (tmp_path / "mine.py").write_text(STARTS_PROCESSES)

    def find():
        pids = (tmp_path / "pids").read_text().split()
        return [int(pid) for pid in pids if Path("/proc", pid, "cwd").resolve() == tmp_path.resolve()]

    yield find
    for pid in find():
        os.kill(pid, signal.SIGKILL)


def start_mine(folder, *options):
    command = [sys.executable, "-m", "trainspec", "run", "--target", "mine.py", "--", "--case", "SCHEDULE-001[exp*]"]
    with (folder / "log").open("w") as log:
        variables = environment(PYTHONPATH=str(TESTS))
        # A job that a shell runs in the background ignores SIGINT, and so would its children.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.default_int_handler)
        return subprocess.Popen(
            [*command, *options], cwd=folder, env=variables, stdout=log, stderr=log, preexec_fn=heed
        )


@pytest.mark.parametrize(
    ("workers", "verdict"), [("-n0", "cut short"), ("-n1", "core: 1 passed, 1 failed | requirements checked: 1 of 1")]
)
def test_a_timed_out_case_leaves_no_process(tmp_path, leftovers, workers, verdict):
    assert start_mine(tmp_path, workers, "--time-limit=12").wait(90) == 1
    assert (tmp_path / "started").exists() and leftovers() == []
    assert (tmp_path / "log").read_text().splitlines()[-1].startswith(f"FAIL mine.py | {verdict}")


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 2)])
def test_a_signal_ends_the_run_and_all_that_it_started(tmp_path, leftovers, sent, status):
    run = start_mine(tmp_path, "-n0")
    while not (tmp_path / "started").exists():
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(0.1)
    run.send_signal(sent)
    assert run.wait(90) == status and leftovers() == []


def test_a_process_that_the_shell_left_to_the_command_is_spared(tmp_path):
    script = '{ read -r _ < go; echo spared; } & exec "$0" -m trainspec list > /dev/null'
    os.mkfifo(tmp_path / "go")
    shell = subprocess.Popen(["sh", "-c", script, sys.executable], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert shell.wait(90) == 0
    with open(os.open(tmp_path / "go", os.O_WRONLY | os.O_NONBLOCK), "w") as go:
        print(file=go)
    assert shell.stdout.read() == "spared\n"


# Ctrl-C comes as the command imports the module that it is given.
INTERRUPTED = """
import os, signal, sys
from trainspec.cli import main

class Interrupting:
    def find_spec(name, *_):
        if name == os.environ["INTERRUPT_AT"]:
            os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupting)
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("command", "module"), [("list", "numpy"), ("audit model:build", "model"), ("record model:build -o r", "model")]
)
def test_ctrl_c_gets_one_line(tmp_path, command, module):
    done = python("-c", INTERRUPTED, *command.split(), cwd=tmp_path, INTERRUPT_AT=module)
    assert done.stderr == "trainspec: Interrupted, so there is no verdict.\n"
    assert done.returncode in (130, -signal.SIGINT)
