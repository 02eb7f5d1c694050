"""An audit finds a fault however the script runs, or says what it could not check. It never passes with a gap."""

import json
from pathlib import Path

import pytest
from watched import audited, in_empty_folder, script  # noqa: F401

import trainspec
from trainspec.cli import main
from trainspec.spec.errors import UsageError
from trainspec.watch.audit import audit


@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("bfloat16 stuck mixing exit", {"same-batch", "mixing"}),
        ("sparse stuck mixing fork head_only", {"same-batch", "mixing", "untrained"}),
        ("array stuck mixing thread", {"same-batch", "mixing"}),
        ("record mixing short_faulty_run_first", {"mixing", "untrained"}),
        ("faulty_second_stage", {"broadcast"}),
        ("bfloat16 sparse fork", set()),
    ],
)
def test_faults_are_found_however_it_runs(line, kinds):
    report = audited(f"torch_unusual {line}")
    assert {finding.kind for finding in report.findings} == kinds and report.steps == 24, str(report)


@pytest.mark.parametrize(
    ("line", "causes"),
    [
        ("thread crash opaque", ["A thread crashed", "ValueError: bad batch", "no tensor was found"]),
        ("pool crash torchscript", ["A thread crashed", "is TorchScript"]),
        ("fork crash training_only", ["A process crashed", "`mixing` was not checked: NotImplementedError"]),
        ("fork killed", ["was killed"]),
        ("daemon in_backward", ["was still running", "steps inside backward"]),
        ("caught crash", ["crashed", "ValueError: bad batch"]),
    ],
)
def test_gap_is_no_pass(line, causes):
    report = audit(script(f"torch_unusual {line}"))
    assert not report.passed and not report.findings and "No findings" not in str(report), str(report)
    assert all(cause in str(report) for cause in causes), str(report)


def test_threads_that_train_side_by_side_are_told_apart():
    report = audited("torch_unusual side_by_side")
    assert report.passed and report.steps == 16, str(report)


def test_keras_model_of_a_second_stage_is_looked_into():
    assert [finding.kind for finding in audited("keras_model second_stage").findings] == ["broadcast"]


def test_failed_watch_through_each_interface(capsys):
    path = script("torch_unusual").target
    assert main(["audit", path, "--json", "out.json", "--html", "out.html", "--allow", "*", "--", "broken_watch"]) == 2
    outcome = json.loads(Path("out.json").read_text())
    assert not outcome["passed"] and outcome["unchecked"][0]["subject"] == "The watch"
    assert "watch failed" in capsys.readouterr().out and "Could not be checked" in Path("out.html").read_text()
    assert trainspec.audit(path, args="broken_watch", allow="unchecked:The watch").allowed
    with pytest.raises(UsageError, match="could not be watched in full"):
        trainspec.record(path, "before.npz", args="broken_watch")
