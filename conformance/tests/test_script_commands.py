"""The commands and calls on a script: their statuses, files and messages."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
from command_line import python
from watched import in_empty_folder, script  # noqa: F401

import trainspec
from trainspec.cli import main
from trainspec.suite.api.isolation import isolated

OUTPUTS = "--json", "out.json", "--html", "out.html"


def command(name, line, *options):
    path, args, *_ = script(line)
    return main([name, path, *options, "--", *args])


def test_audit_writes_json_and_a_page(capsys):
    assert command("audit", "torch_classifier uncleared softmax", "--allow", "softmax:*", *OUTPUTS) == 1
    outcome, page = json.loads(Path("out.json").read_text()), Path("out.html").read_text()
    assert [outcome[key] for key in ("format", "version", "passed", "steps")] == ["trainspec-findings", 1, False, 40]
    assert [[one["kind"] for one in outcome[part]] for part in ("findings", "allowed")] == [["gradients"], ["softmax"]]
    path, _, line = outcome["findings"][0]["where"].rpartition(":")
    assert "step(optimizer)" in Path(path).read_text().splitlines()[int(line) - 1]
    assert page.count("<svg") == 3 and outcome["findings"][0]["problem"] in page
    assert re.search(
        r"1 finding in \d+ checks, 1 allowed; \d+ more did not apply. Watched 40 steps.\n$", capsys.readouterr().out
    )


def test_the_debug_log_has_patches_events_and_rules(monkeypatch, capsys):
    monkeypatch.setenv("TRAINSPEC_DEBUG", "1")
    assert command("audit", "torch_classifier softmax", "--steps", "3") == 1
    log = capsys.readouterr().err
    assert "Patched(function='Module.__call__', exists=True)" in log and log.count(": Update(optimizer='AdamW'") == 3
    assert "rule softmax_twice (softmax): finding" in log and "rule leaking (gradients): not applicable, as" in log


def test_compare_and_resume_write_them_too():
    assert command("record", "torch_resumable", "-o", "before.npz", "--steps", "12") == 0
    assert command("compare", "torch_resumable later_drop", "before.npz", *OUTPUTS) == 1
    difference = json.loads(Path("out.json").read_text())["difference"]
    assert (difference["step"], difference["kind"]) == (9, "rate") and Path("out.html").read_text().count("<svg") == 3
    assert command("resume", "torch_resumable", "--resume-args", "--resume optimizer", *OUTPUTS) == 1
    assert [one["kind"] for one in json.loads(Path("out.json").read_text())["findings"]] == ["optimizer"]
    assert "uninterrupted" in Path("out.html").read_text()


def test_one_call_in_a_test():
    path = Path(script("torch_resumable").target)
    assert trainspec.audit(path, steps=12).steps == 12
    trainspec.record(path, "before.npz", steps=3)
    with pytest.raises(AssertionError, match="First difference at step 1, in the update"):
        trainspec.compare(path, "before.npz", args="more_decay")
    with pytest.raises(AssertionError, match="schedule: StepLR"):
        trainspec.resume(path, args=["schedule"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("audit missing.py", "There is no file missing.py"),
        ("audit train.ipynb", "is no Jupyter notebook"),
        ("audit train.py --steps 1", "at least 2 steps"),
        ("audit train.py --timeout 0", "must be positive"),
        ("audit train.py --allow mdoe:*", "names no kind of finding"),
        ("audit train.py --writable absent", "a folder that exists"),
        ("audit train.py --json train.py", "train.py"),
        ("audit train.py --json out --html out", "both name out"),
        ("record train.py -o train.py", "train.py"),
        ("compare train.py train.ipynb", "train.ipynb"),
        ("resume train.py:build", "takes a script"),
        ('resume train.py --resume-args "', "Cannot split"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(words, cause, capsys):
    for name in ("train.py", "train.ipynb"):
        Path(name).write_text("print('it ran')")
    assert main(words.split()) == 2
    message = capsys.readouterr().err
    assert cause in message and "it ran" not in message and Path("train.py").read_text() == "print('it ran')"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("", "No findings in"),
        ("unsharded", "the very examples of rank 0"),
        ("unwrapped", "other weights than rank 0"),
    ],
)
def test_under_torchrun(fault, words):
    path, args, *_ = script(f"torch_methods replicas {fault}")
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    # Its stores listen on every interface.
    finished = isolated(partial(python, *launch, "-m", "trainspec", "audit", path, "--", *args, cwd=Path.cwd()))
    assert finished.stdout.count(words) == 1 and bool(finished.returncode) == bool(fault), finished
