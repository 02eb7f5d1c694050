"""Runs the scripts of `scripts/` under watch."""

import importlib.util
import os
from pathlib import Path

import pytest

from trainspec.watch.audit import audit
from trainspec.watch.runners.job import Job

SCRIPTS = Path(__file__).resolve().parent / "scripts"
_FRAMEWORKS = {"tf": "tensorflow"}


def script(line):
    """As in "torch_classifier uncleared". The name begins with the framework that it needs."""
    name, *args = line.split()
    framework = name.partition("_")[0]
    is_on_tensorflow = {"tape", "trainlib_fit", "second_stage"} & set(args)
    more = ["tensorflow"] if is_on_tensorflow else ["trl", "peft"] if name.endswith("trl") else []
    for needed in [_FRAMEWORKS.get(framework, framework), *more]:
        if not importlib.util.find_spec(needed):
            pytest.skip(f"needs {needed}")
    if framework == "keras" and not importlib.util.find_spec("namex"):
        pytest.skip("needs Keras 3")
    return Job(str(SCRIPTS / f"{name}.py"), args)


def audited(line):
    report = audit(script(line))
    assert not report.unchecked, str(report)
    return report


def assert_finds(report, expected):
    """Each of the findings, given as its start and some later words, and no other."""
    texts = [f"{one.kind}: {one.subject} {one.problem}" for one in report.findings]
    matches = [[text.startswith(start) and words in text for start, words in expected] for text in texts]
    assert matches and all(map(any, matches)) and all(map(any, zip(*matches))), str(report)
    assert all(finding.where.startswith(str(SCRIPTS)) and finding.remedy for finding in report.findings), str(report)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "KERAS_BACKEND" not in os.environ:
        monkeypatch.setenv("KERAS_BACKEND", next(filter(importlib.util.find_spec, ["tensorflow", "jax", "torch"]), ""))
