"""Targets that other packages register, their versions, and a machine that lacks a framework."""

import json

import pytest
from command_line import TESTS, python, trainspec

from trainspec.loading import load_target

PLUGIN = """
from numpy_adapters import LateSchedule

needs = "the package sparkle"
packages = ["sparkle"]


class Mine(LateSchedule):
    pass
"""
DEVIATIONS = """
version = 1
[[deviation]]
requirement = "SCHEDULE-001"
versions = { sparkle = ">=2" }
kind = "failed"
reason = "It is a step late."
"""


def install(folder, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


@pytest.mark.parametrize(("version", "status"), [("2.1", 0), ("1.9", 1)])
def test_a_registered_target_has_its_deviations_and_versions(tmp_path, version, status):
    (tmp_path / "sparkle_target.py").write_text(PLUGIN)
    (tmp_path / "sparkle_target.toml").write_text(DEVIATIONS)
    install(tmp_path, "sparkle", version, "[trainspec.targets]\nsparkly = sparkle_target:Mine\n")
    arguments = ["--target", "sparkly", "--json", "r.json", "--", "-n0", "--case", "SCHEDULE-001"]
    done = trainspec("run", *arguments, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{TESTS}")
    assert done.returncode == status, done.stdout + done.stderr
    assert json.loads((tmp_path / "r.json").read_text())["versions"]["sparkle"] == version


def without_tensorflow(folder):
    (folder / "tensorflow.py").write_text(
        "raise ModuleNotFoundError(\"No module named 'tensorflow'\", name='tensorflow')"
    )
    (folder / "model.py").write_text("def build():\n    pass\n")
    return {"cwd": folder, "PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    "command", ["run --target trainlib -- -n0", "audit model.py:build", "record model.py:build -o r.npz"]
)
def test_what_needs_an_absent_framework_says_so(tmp_path, command):
    done = trainspec(*command.split(), **without_tensorflow(tmp_path))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "tensorflow" in done.stderr.lower()


def test_a_checker_in_a_script_raises_ordinary_exceptions(tmp_path):
    script = """if True:
        from numpy_adapters import Correct
        from trainspec import Scenario
        from trainspec.checker import Checker, Unsupported
        from trainspec_fixtures import problems
        print(len(Checker(Correct).follows_oracle((Scenario(problems.mlp()), 3))))
        try:
            Checker(Correct).run((Scenario(problems.mlp(), clip_norm=1.0), 3))
        except Exception as error:
            print(type(error) is Unsupported, error)
    """
    done = python("-c", script, cwd=tmp_path, PYTHONPATH=str(TESTS))
    assert done.stdout.splitlines() == ["3", "True unsupported: the target has no clip_norm"], done.stderr


def test_a_loop_called_train_does_not_hide_the_adapter_beside_it(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN + "def train(model, rows): ...\n")
    arguments = ["--target", "mine.py", "--", "-n0", "--case", "STEP-001[sgd-mlp]"]
    done = trainspec("run", *arguments, cwd=tmp_path, PYTHONPATH=str(TESTS))
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


def test_another_packages_missing_plugin_does_not_stop_a_run(tmp_path):
    install(tmp_path, "sparkle", "1.0", "[pytest11]\nsparkle = json.not_there\n")
    arguments = ["--target", TESTS / "numpy_adapters.py:Correct", "--", "--case", "STEP-001[sgd-mlp]"]
    assert trainspec("run", *arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path)).returncode == 0


@pytest.mark.parametrize("source", ["", "from numpy_adapters import LateSchedule\nclass Mine(LateSchedule): pass\n"])
def test_hparams_alone_make_a_target_and_do_not_hide_an_adapter(tmp_path, source):
    (tmp_path / "mine.py").write_text(f"from trainlib import HParams\n{source}")
    assert load_target(str(tmp_path / "mine.py")).is_api == (not source)
