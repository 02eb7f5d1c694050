"""`trainspec diff`."""

import pytest
from command_line import TESTS, trainspec
from project import TARGET, copy_project

from trainspec.cli import main
from trainspec.harness.results import CaseResult, Results

STATES = {
    "passed": {"outcome": "passed"},
    "failed": {"outcome": "failed", "kind": "failed", "message": "It differs.\x1b[2J\nCause: a slip."},
    "errored": {"outcome": "errored", "kind": "crashed", "message": "It crashed.\x1b[2J"},
    "listed": {"outcome": "known deviation", "kind": "failed", "reason": "Known."},
    "stale": {"outcome": "failed", "message": "It passes, but is listed."},
    "unsupported": {"outcome": "unsupported", "message": "the target has no Adam"},
    "not run": {"outcome": "not run", "message": "no Hypothesis"},
}


@pytest.fixture
def diff(tmp_path, capsys):
    def run(old, new, quick=(False, False)):
        for name, state, is_quick in zip(["old", "new"], [old, new], quick):
            cases = [CaseResult("STEP-001", "sgd", "passed")]
            cases += [CaseResult("STEP-001", "adam", **STATES[state])] if state else []
            requirements = {"STEP-001": {"level": "core", "statement": "It steps."}}
            Results("mine", "cpu", {"torch": name}, requirements, cases, quick=is_quick).write(tmp_path / name)
        return main(["diff", str(tmp_path / "old"), str(tmp_path / "new")]), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("old", "new", "status", "said"),
    [
        ("passed", "passed", 0, "PASS | broke: 0 | no longer checked: 0 | fixed: 0\n"),
        ("passed", "failed", 1, "Broke:\n  STEP-001[adam]\n      Cause: a slip.\n"),
        ("passed", "errored", 1, "Broke:\n  STEP-001[adam]\n      It crashed. [2J\n"),
        ("passed", "listed", 1, "It is now a known deviation: Known."),
        ("listed", "failed", 1, "broke: 1"),
        ("unsupported", "failed", 1, "broke: 1"),
        ("passed", "unsupported", 1, "No longer checked:\n  STEP-001[adam]\n      the target has no Adam\n"),
        ("failed", "not run", 1, "no longer checked: 1"),
        ("listed", None, 1, "the new run does not have it"),
        ("failed", "passed", 0, "Fixed:\n  STEP-001[adam]\n"),
        ("listed", "stale", 0, "fixed: 1"),
        ("failed", "errored", 0, "still failing: 1"),
        ("failed", "listed", 0, "fixed: 0\n"),
        (None, "passed", 0, "newly checked: 1"),
        ("unsupported", None, 0, "no longer checked: 0"),
    ],
)
def test_each_change_of_a_case(diff, old, new, status, said):
    found, output = diff(old, new)
    assert found == status and said in output and output.startswith("torch: old -> new\n")


def test_two_quick_runs_may_pick_other_cases_but_a_quick_run_checks_less_than_a_full_one(diff):
    assert diff("passed", None, quick=(True, True))[0] == 0
    assert diff("passed", "unsupported", quick=(True, True))[0] == 1
    assert diff("passed", None, quick=(False, True))[0] == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"shuffle", "accumulate"', '"shuffle"'),
        (
            "        problem, hyper",
            "        if scenario.data.accumulate > 1: raise Unsupported('it')\n        problem, hyper",
        ),
    ],
    ids=["undeclared", "refused"],
)
def test_an_adapter_that_starts_to_refuse_passes_its_run_and_fails_the_diff(tmp_path, old, new):
    source = copy_project(tmp_path) / TARGET
    for name in ("old.json", "new.json"):
        options = ["--target", TARGET, "--quick", "--json", name, "--", "-n0", "--case=ACCUM-*", "--case=STEP-001"]
        assert trainspec("run", *options, cwd=tmp_path).returncode == 0
        source.write_text("from trainspec import Unsupported\n" + source.read_text("utf-8").replace(old, new), "utf-8")
    done = trainspec("diff", "old.json", "new.json", cwd=tmp_path)
    assert done.returncode == 1 and done.stdout.startswith("No longer checked:\n  ACCUM-001[2]"), done.stdout


def test_it_reads_every_release():
    assert main(["diff", *[str(TESTS / "released/results.json")] * 2]) == 0
    assert main(["diff", str(TESTS / "released/results.json"), str(TESTS / "released/results-0.2.0.json")]) == 1


def test_bad_input_gets_one_line(tmp_path, capsys):
    Results("mine").write(tmp_path / "empty.json")
    for name, said in [("empty.json", "checked nothing"), ("absent.json", "Cannot read")]:
        assert main(["diff", str(tmp_path / name), str(tmp_path / "empty.json")]) == 2
        assert said in capsys.readouterr().err
