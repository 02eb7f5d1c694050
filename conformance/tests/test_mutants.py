"""ci/run_mutants.py: a mutant is caught or missed, and a crash or bad usage is neither."""

import pytest
from command_line import ROOT, python

pytest.importorskip("tensorflow")

MUTANT = "subset_ignored"
REPLANT = "from mutants.registry import planted_mutants; m = planted_mutants(); m[name] = m[name]._replace(plant={})"


def run_after(statement, folder):
    script = f"import sys, run_mutants\nname = sys.argv[-1]\n{statement}\nsys.exit(run_mutants.main())"
    return python("-c", script, "--skip-classic", MUTANT, cwd=folder, PYTHONPATH=str(ROOT / "ci"))


def test_a_planted_fault_is_caught(tmp_path):
    done = python(ROOT / "ci/run_mutants.py", "--skip-classic", MUTANT, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and "catches 1 of 1" in done.stdout


def test_a_mutant_that_changes_nothing_is_missed(tmp_path):
    done = run_after(REPLANT.format("lambda: None"), tmp_path)
    assert done.returncode == 1 and "MISSED" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "fault",
    [
        REPLANT.format("lambda: sys.absent"),
        "from trainspec.harness.selection import Selection; Selection.takes = lambda *_: 1 / 0",
    ],
    ids=["planting", "harness"],
)
def test_a_crash_in_a_trial_exits_3(tmp_path, fault):
    done = run_after(fault, tmp_path)
    assert done.returncode == 3 and "MISSED" not in done.stdout, done.stderr


def test_an_unknown_mutant_is_bad_usage(tmp_path):
    done = python(ROOT / "ci/run_mutants.py", "absent", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "'absent'" in done.stderr
