"""A quick run: its cases are supported, use all that the target declares, and are always the same."""

import json

import pytest
from command_line import TESTS, adapter, trainspec
from project import TARGET, copy_project

from trainspec.harness.results import Results
from trainspec.spec.features import OPTIMIZERS

SHUFFLING = """
import pytest, random

@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    random.Random(1).shuffle(items)
    yield
"""


def run(folder, target, *options, **variables):
    done = trainspec("run", "--target", target, "--json", "r.json", *options, cwd=folder, **variables)
    return done, Results.read(folder / "r.json")


def cases_of(results, outcome):
    return {(case.requirement, case.case) for case in results.cases if case.outcome == outcome}


def test_a_small_trainer_resumes_each_of_its_optimizers(tmp_path):
    _, results = run(copy_project(tmp_path), TARGET, "--quick", "--", "-n0", "--case=RESUME-001")
    assert cases_of(results, "passed") == {("RESUME-001", name) for name in OPTIMIZERS if name != "ftrl"}


def test_a_resume_is_checked_with_the_schedule_that_the_trainer_has(tmp_path):
    copy_project(tmp_path, "self.settings, self.progress.step", "self.settings, self.optimizer.updates")
    with (tmp_path / "tinytrainer.py").open("a") as source:
        source.write("Optimizer.updates = 0\nstep = Optimizer.step\n")
        source.write("Optimizer.step = lambda o, *a: (step(o, *a), setattr(o, 'updates', o.updates + 1))\n")
    done, _ = run(tmp_path, TARGET, "--", "-n0", "--case=RESUME-001[sgd]")
    assert "Cause: the learning rate schedule restarted at the resume." in done.stdout


def test_the_order_of_the_tests_changes_no_pick(tmp_path):
    (copy_project(tmp_path) / "shuffling.py").write_text(SHUFFLING)
    _, plain = run(tmp_path, TARGET, "--quick", "--", "-n0")
    _, shuffled = run(tmp_path, TARGET, "--quick", "--", "-n2", "-p", "shuffling", PYTHONPATH=str(tmp_path))
    assert shuffled.cases == plain.cases and plain.ok


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_case_that_the_adapter_refuses_hands_over_to_the_next(tmp_path, workers):
    (tmp_path / "mine.py").write_text(
        "import numpy_adapters, os, trainspec\nclass Mine(numpy_adapters.Correct):\n  def run(self, scenario, *rest):\n"
        "    if scenario.schedule.kind[0] != 'e' or not scenario.schedule.staircase:\n"
        "      raise trainspec.Unsupported('it')\n"
        "    return super().run(scenario, *rest)"
    )
    options = [workers, "--case=SCHEDULE-001", "--junitxml=junit.xml"]
    done, results = run(tmp_path, "mine.py", "--quick", "--", *options, PYTHONPATH=str(TESTS))
    assert done.returncode == 0 and cases_of(results, "passed") == {("SCHEDULE-001", "exponential_decay-staircase")}
    assert "SCHEDULE-001[exponential_decay-staircase]" in (tmp_path / "junit.xml").read_text("utf-8")


def test_a_variant_checks_what_the_adapter_itself_cannot(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from numpy_adapters import *\nclass Mine(Correct):\n  features = set()\n  variants = {'late': LateSchedule()}"
    )
    cases = ["--case=SCHEDULE-001", "--case=STEP-001[sgd-mlp*]"]
    _, results = run(tmp_path, "mine.py:Mine", "--quick", "--", "-n0", *cases, PYTHONPATH=str(TESTS))
    assert cases_of(results, "passed") == {("STEP-001", "sgd-mlp")}
    assert ("SCHEDULE-001", "exponential_decay-smooth@late") in cases_of(results, "failed")


def test_it_says_that_it_was_quick_and_what_it_left_out(tmp_path):
    done, _ = run(tmp_path, adapter("Correct"), "--quick", "--", "-n0", "--case=SCHEDULE-001", "--case=RESUME-002")
    assert done.returncode == 0 and done.stdout.splitlines()[-2] == "Not run: what a quick run leaves out"
    assert done.stdout.endswith("| quick run | core: 3 passed, 1 not run | requirements checked: 1 of 2\n")
    assert json.loads((tmp_path / "r.json").read_text("utf-8"))["quick"] is True
    assert "PASS (quick)" in trainspec("report", "r.json", "--html", "r.html", cwd=tmp_path).stdout
