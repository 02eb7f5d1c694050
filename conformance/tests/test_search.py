"""`trainspec search`, as a command and in a test."""

import json
import re

import pytest
import search_adapters
from bigram_adapters import MeanOfMeans
from command_line import ROOT, TESTS, python, trainspec

import trainspec as package
from trainspec.checker import UsageError
from trainspec.harness.results import CaseResult, Results, SearchSummary
from trainspec.report.changes import changes

PATHS = f"{ROOT / 'ci'}:{TESTS}"
BOTH = {("COMBINE-007", "clip_norm-loss_scale"), ("REPLICA-002", "accumulate-short_cycle-replicas")}


def search(folder, target, *options, scenarios=60):
    words = ["--target", f"search_adapters:{target}", "--scenarios", scenarios, "--workers=1", "--json=r.json"]
    return trainspec("search", *words, *options, cwd=folder, PYTHONPATH=PATHS)


def cases_in(folder, *outcomes):
    cases = Results.read(folder / "r.json").cases
    return {(case.requirement, case.case): case for case in cases if case.outcome in outcomes}


def deviations(folder, requirement, kind="failed", **keys):
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    entry = f'requirement = {json.dumps(requirement)}\nkind = "{kind}"\nreason = "We know."\n{lines}'
    (folder / "known.toml").write_text(f"version = 1\n[[deviation]]\n{entry}")
    return "--deviations=known.toml"


@pytest.fixture(scope="module")
def two_faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    return folder, search(folder, "TwoFaults", "--html=r.html")


@pytest.mark.xdist_group("two_faults")
def test_each_cause_is_reported_once_with_only_what_it_needs(two_faults):
    folder, done = two_faults
    assert done.returncode == 1 and set(cases_in(folder, "failed", "errored")) == BOTH
    assert "It needs: accumulate, short_cycle, replicas." in done.stdout
    assert "COMBINE-007 fails with clip_norm, loss_scale" in done.stderr
    verdict = done.stdout.splitlines()[-1]
    assert re.match(r"FAIL \S+ \| causes found: 2, known: 0 \| search with seed 0: 60 scenarios, 0 discarded", verdict)
    assert re.search(r"covered: \d+% of \d+ pairs, \d+% of [\d,]+ triples", verdict)
    page = (folder / "r.html").read_text()
    assert "COMBINE-007[clip_norm-loss_scale]" in page and "60 scenarios" in page


@pytest.mark.xdist_group("two_faults")
def test_the_printed_cases_fail_until_the_faults_are_mended(two_faults):
    folder, _ = two_faults
    source = "\n".join(case.message.partition("\n\n")[2] for case in cases_in(folder, "failed").values())
    (folder / "test_faulty.py").write_text(source)
    (folder / "test_mended.py").write_text(source.replace("TwoFaults", "Sound"))
    done = python("-m", "pytest", "-q", "-rfp", "-p", "no:cacheprovider", cwd=folder, PYTHONPATH=PATHS)
    assert done.stdout.count("FAILED test_faulty.py") == done.stdout.count("PASSED test_mended.py") == 2


def test_a_sound_trainer_passes_and_its_seed_repeats(tmp_path):
    verdicts = [search(tmp_path, "Sound", f"--seed={seed}", scenarios=12).stdout for seed in (1, 1, 2)]
    assert verdicts[0].startswith("PASS") and verdicts[0] == verdicts[1]
    assert verdicts[0].partition("covered")[2] != verdicts[2].partition("covered")[2]


@pytest.mark.parametrize(
    ("requirement", "keys"),
    [
        ("COMBINE-007", {"cases": "clip_each-loss_scale-accumulate"}),
        ("COMBINE-007", {"features": ["clip_norm", "loss_scale"]}),
    ],
    ids=["by_case", "by_features"],
)
def test_a_known_deviation_hides_no_other_fault(tmp_path, requirement, keys):
    done = search(tmp_path, "TwoFaults", deviations(tmp_path, requirement, **keys))
    assert set(cases_in(tmp_path, "known deviation")) == {("COMBINE-007", "clip_norm-loss_scale")}
    assert done.returncode == 1 and set(cases_in(tmp_path, "failed")) == {max(BOTH)}


def test_a_fault_that_is_wider_than_the_listed_case_is_reported(tmp_path):
    known = deviations(tmp_path, "COMBINE-007", cases="clip_each-loss_scale-accumulate")
    assert search(tmp_path, "WrongClipping", known, scenarios=12).returncode == 1
    assert set(cases_in(tmp_path, "failed")) == {("COMBINE-007", "clip_norm")}


@pytest.mark.parametrize(("target", "kind"), [("Raises", "errored"), ("Dies", "crashed"), ("Hangs", "timeout")])
def test_an_error_a_crash_or_a_hang_is_shrunk_too(tmp_path, target, kind):
    done = search(tmp_path, target, "--time-limit=1", scenarios=8)
    found = cases_in(tmp_path, "failed", "errored")
    assert done.returncode == 1 and {key: case.kind for key, case in found.items()} == {
        ("COMBINE-007", "average"): kind
    }


def test_a_search_that_checks_nothing_fails(tmp_path):
    done = search(tmp_path, "Refuses", scenarios=3)
    assert done.returncode == 1 and "Nothing was checked" in done.stdout
    assert "3 unsupported: the target has no loop" in done.stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--seconds=0"], "--seconds must be above 0"),
        (["--seconds=nan"], "--seconds must be above 0"),
        (["--target=search_adapters:Absent"], "has no attribute 'Absent'"),
        (["--target=bigram_adapters:Loader"], "there is nothing to draw"),
        (["--deviations=absent.toml"], "absent.toml"),
    ],
    ids=["zero", "nan", "attribute", "loader", "deviations"],
)
def test_bad_input_gets_one_line(tmp_path, options, words):
    done = search(tmp_path, "Sound", *options)
    assert done.returncode == 2 and words in done.stderr and len(done.stderr.splitlines()) == 1


def test_it_is_a_call_in_a_test():
    assert package.search(search_adapters.Sound, scenarios=3, workers=1).search.scenarios == 3
    with pytest.raises(AssertionError, match=r"It needs: unequal_lengths, accumulate\."):
        package.search(MeanOfMeans(), scenarios=10, workers=1)


def test_an_adapter_that_cannot_go_to_a_worker_is_bad_input():
    class Local(search_adapters.Sound):
        pass

    with pytest.raises(UsageError, match="top level of a module"):
        package.search(Local, scenarios=1)


def test_a_worker_that_is_lost_takes_its_forks_with_it():
    with pytest.raises(AssertionError, match="The process crashed"):
        package.search(search_adapters.ForksAndDies, scenarios=8, workers=1)


def test_a_known_fault_in_the_batches_hides_none_in_the_weights(tmp_path):
    search(
        tmp_path,
        "DropsNothingAndSlows",
        deviations(tmp_path, ["DATA-003", "STOP-001"], features="drop_last"),
        scenarios=40,
    )
    assert set(cases_in(tmp_path, "failed")) == {("COMBINE-007", "drop_last-partial_batch")}
    assert "DATA-003" not in {id for id, _ in cases_in(tmp_path, "passed")}


def test_a_misspelt_feature_of_a_deviation_is_bad_input(tmp_path):
    done = search(tmp_path, "Sound", deviations(tmp_path, "COMBINE-007", features="acumulate"))
    assert done.returncode == 2 and "Did you mean 'accumulate'?" in done.stderr


def test_two_searches_are_compared_by_invariant():
    def results(*case):
        return Results("t", cases=[CaseResult("DATA-001", *case)], search=SearchSummary(*[1] * 8))

    sound, known = results("", "passed"), results("shuffle", "known deviation", "failed")
    assert sound.coverage == "1"
    assert [(change.kind, change.case) for change in changes(sound, known)] == [("Broke", "DATA-001[shuffle]")]
    assert [(change.kind, change.case) for change in changes(known, sound)] == [("Fixed", "DATA-001[shuffle]")]
