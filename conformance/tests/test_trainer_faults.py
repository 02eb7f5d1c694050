"""Every requirement on a trainer's machinery passes a trainer that is right, and fails one that is wrong on purpose."""

import collections

import pytest
from command_line import ROOT, TESTS, trainspec

from faulty_trainer.faults import FAULTS
from trainspec.harness.results import Results
from trainspec.spec.requirement import catalogue

# The requirements of these files hand the trainer each batch. The faulty trainer has no faults for them.
ON_GIVEN_BATCHES = {f"test_{name}.py" for name in ("convergence", "gradients", "optimizers", "resume", "schedules")}


def run_faulty_trainer(folder, *options):
    return trainspec("run", "--target", "faulty_trainer", *options, cwd=folder, PYTHONPATH=str(ROOT / "ci"))


def test_each_fault_is_caught_and_the_right_trainer_passes(tmp_path):
    done = run_faulty_trainer(tmp_path, "--json", "r.json", "--", "-n0")
    assert done.returncode == 1, done.stderr
    outcomes = collections.defaultdict(set)
    for case in Results.read(tmp_path / "r.json").cases:
        outcomes[case.requirement, case.case.partition("@")[2]].add(case.outcome)
    neutral = {id: entry for id, entry in catalogue().items() if entry.tier == "behaviour"}
    new = {id for id, entry in neutral.items() if entry.path.name not in ON_GIVEN_BATCHES}
    assert {id: outcomes[id, ""] for id in new if outcomes[id, ""] != {"passed"}} == {}
    assert [key for key, found in outcomes.items() if "errored" in found or ("failed" in found) != bool(key[1])] == []
    assert {id for ids in FAULTS.values() for id in ids.split()} == new


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("ACCUM-001[2@accumulation_cycle_is_summed]", "The update is 2.00 times the expected."),
        ("RESUME-006[momentum@optimizer_state_not_saved]", "This is the first step after the resume."),
        ("RESUME-010[plain-8@position_not_saved]", "In epoch 2, examples 0-7 were trained twice."),
        ("DATA-001[last_1@partial_batch_dropped]", "example 20 was never trained"),
        ("PRECISION-006[sgd@vector_tail_alone_is_updated]", "entries did not move"),
        ("ACCUM-006[4@short_cycle_divided_as_full]", "would match with the dialect"),
    ],
)
def test_a_failure_says_what_kind_it_is(tmp_path, case, words):
    done = run_faulty_trainer(tmp_path, "--", "-n0", "--case", case)
    assert done.returncode == 1 and words in done.stdout


def test_an_adapter_of_the_first_release_gets_none_of_them(tmp_path):
    trainspec("run", "--target", TESTS / "released/adapter.py", "--json", "r.json", "--", "-n0", cwd=tmp_path)
    cases = Results.read(tmp_path / "r.json").cases
    checked = {catalogue()[case.requirement].path.name for case in cases if case.outcome != "unsupported"}
    assert checked == ON_GIVEN_BATCHES
