"""Deviations files: how they are read, and how strictly they are held."""

import sys
import tempfile
from pathlib import Path

import pytest
from command_line import ROOT, TESTS, adapter, trainspec
from parameterized import parameterized

from trainspec import targets
from trainspec.harness.deviations import load_deviations
from trainspec.harness.results import Results
from trainspec.spec.errors import UsageError

BUILT_IN = Path(targets.__file__).with_name("torch.toml")
VALID = """version = 1

[[deviation]]
requirement = ["STEP-001", "STEP-002"]
cases = "adam-*"
versions = { python = ">=3" }
kind = "errored"
match = 'KeyError'
reason = '''It has no Adam,
nor β₂.'''
"""


def loaded(content):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "known.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_deviations(path)


class TestReading:
    def test_an_entry_holds_for_each_of_its_requirements(self):
        first, second = loaded(VALID)
        assert (str(first), str(second)) == ("STEP-001[adam-*]", "STEP-002[adam-*]")
        assert first.reason == "It has no Adam,\nnor β₂."
        assert first.holds_for({"python": "3.13.0rc1"})
        assert not any(map(first.holds_for, [{"python": "2.7"}, {"python": "unknown"}, {}]))

    @parameterized.expand([("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
    def test_as_windows_saves_it(self, encoding, newline):
        assert loaded(VALID.replace("\n", newline).encode(encoding)) == loaded(VALID)

    @parameterized.expand(
        [
            ("version = 1", "", "must begin with `version = 1`"),
            ("version = 1", "version = 2", "Upgrade trainspec"),
            ("[[deviation]]", "[deviation]", "double brackets"),
            ("[[deviation]]", "[[deviations]]", "Did you mean 'deviation'"),
            ("cases", "case", "deviation/0/case is unknown. Did you mean 'cases'"),
            ('"adam-*"', "[]", "cases is .*, but must be a string or a list"),
            ('"adam-*"', "adam", "line 5"),
            ("STEP-002", "STEP-999", "no requirement 'STEP-999'"),
            ('"errored"', '"error"', "Did you mean 'errored'"),
            ("'KeyError'", "'('", "in entry 1, `match` is no regular"),
            ("'KeyError'", "3", "regular expression"),
            ('">=3"', '"3"', "`versions` must look like"),
            ('{ python = ">=3" }', '">=3"', "versions is '>=3', but must be like"),
            ('kind = "errored"', 'kind = "errored"\ndevice = "cuda"', "device is 'cuda'"),
            ("python", "tensorfow", "Did you mean 'tensorflow'"),
            ("It has no Adam,\nnor β₂.", " ", "reason is .*, but must be why"),
        ]
    )
    def test_a_mistake_is_named(self, old, new, message):
        with pytest.raises(UsageError, match=message):
            loaded(VALID.replace(old, new))

    def test_another_encoding_is_named(self):
        with pytest.raises(UsageError, match="not UTF-8"):
            loaded(VALID.replace("β₂", "é").encode("cp1252"))

    def test_the_built_in_files_are_well_formed(self):
        # As copies, since a run takes the originals on trust.
        assert {"keras", "tf_slim"} <= {
            path.stem for path in BUILT_IN.parent.glob("*.toml") if loaded(path.read_bytes())
        }


def entry(requirement, cases, kind, more=""):
    return (
        f'[[deviation]]\nrequirement = "{requirement}"\ncases = "{cases}"\nkind = "{kind}"\nreason = "Why."\n{more}\n'
    )


def run(folder, name, entries, *cases):
    (folder / "known.toml").write_text("".join(["version = 1\n", *entries]))
    options = ["--target", adapter(name), "--deviations", "known.toml", "--json", "r.json", "--"]
    done = trainspec("run", *options, *(f"--case={case}" for case in cases), cwd=folder)
    return done, Results.read(folder / "r.json")


def test_listed_failures_of_each_kind_pass_the_run(tmp_path):
    entries = [
        entry("SCHEDULE-001", "exponential_decay-smooth", "crashed"),
        entry("SCHEDULE-001", "exponential_decay-staircase", "errored", "match = 'RuntimeError'"),
        entry("SCHEDULE-001", "natural_exp_decay-smooth", "failed"),
        entry("SCHEDULE-001", "natural_exp_decay-staircase", "errored", "versions = { python = '>=3' }"),
        entry("SCHEDULE-001", "inverse*", "failed", "versions = { python = '<3' }"),
        entry("STEP-001", "*", "failed"),  # Not selected, so not judged.
    ]
    done, results = run(tmp_path, "Unruly", entries, "SCHEDULE-001")
    assert done.returncode == 0, done.stdout
    assert results.counts("core") == {"passed": 2, "known deviation": 4}
    assert {case.reason for case in results.cases} == {"Why.", ""}


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_known_deviation_does_not_stop_a_run_at_its_first_failure(tmp_path, workers):
    (tmp_path / "known.toml").write_text("version = 1\n" + entry("SCHEDULE-001", "*", "failed"))
    options = ["--target", adapter("LateSchedule"), "--deviations", "known.toml"]
    done = trainspec("run", *options, "--", "-x", workers, "--case=SCHEDULE-001", cwd=tmp_path)
    assert done.returncode == 0 and "6 known deviation" in done.stdout, done.stdout


def test_an_entry_that_passes_or_fails_another_way_fails_the_run(tmp_path):
    entries = [
        entry("STEP-001", "sgd-mlp", "failed"),
        entry("STEP-001", "adam-mlp", "failed"),
        entry("STEP-001", "momentum-mlp", "errored", "match = 'ValueError'"),
    ]
    done, results = run(tmp_path, "Correct", entries, "STEP-001[*-mlp]")
    messages = {case.case: case.message for case in results.cases}
    assert done.returncode == 1 and "known deviation" not in results.counts("core")
    assert "It passes, but is listed" in messages["sgd-mlp"]
    assert "expects the kind failed, but this is errored" in messages["adam-mlp"]
    assert "expects the kind errored matching 'ValueError'" in messages["momentum-mlp"]


def test_an_entry_that_matches_nothing_fails_the_run(tmp_path):
    entries = [
        entry("STEP-001", "sdg-*", "failed"),
        entry("CLIP-001", "*", "failed"),
        entry("DECAY-001", "*", "failed"),
    ]
    done, results = run(tmp_path, "Correct", entries, "STEP-001[sgd-mlp]", "CLIP-001", "DECAY-001")
    assert done.returncode == 1 and done.stdout.count("matches no case") == len(results.problems) == 3


@pytest.mark.parametrize(("device", "status"), [("cpu", 0), ("gpu", 1)])
def test_an_entry_holds_on_its_device_alone(tmp_path, device, status):
    done, _ = run(
        tmp_path, "LateSchedule", [entry("SCHEDULE-001", "*", "failed", f"device = '{device}'")], "SCHEDULE-001"
    )
    assert done.returncode == status


def test_a_match_may_quote_pytests_account_of_an_assert(tmp_path):
    listed = entry("CONVERGE-001", "*", "failed", "match = 'assert .* < 0.015'")
    (tmp_path / "known.toml").write_text(f"version = 1\n{listed}")
    (tmp_path / "mine.py").write_text(
        "class Mine:\n def run(self, s, last, _): return [(n + 1, 1.0, s.problem.initial) for n in range(last)]"
    )
    options = ["--target", "mine.py", "--deviations", "known.toml", "--", "-n0", "--case", "CONVERGE-001"]
    assert "1 known deviation" in trainspec("run", *options, cwd=tmp_path).stdout


MINE = "from numpy_adapters import LateSchedule\nclass Mine(LateSchedule): pass\n"


@pytest.mark.parametrize("target", ["mine/adapter.py", "mine.adapter", "mine.adapter:Mine", "mine:Mine"])
def test_the_file_beside_a_target_is_read(tmp_path, target):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("from mine.adapter import Mine")
    (tmp_path / "mine/adapter.py").write_text(MINE)
    (tmp_path / "mine/adapter.toml").write_text("version = 1\n" + entry("SCHEDULE-001", "*", "failed"), "utf-16")
    done = trainspec("run", "--target", target, "--", "-n0", "--case=SCHEDULE-001", cwd=tmp_path, PYTHONPATH=str(TESTS))
    assert done.returncode == 0 and "6 known deviation" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("content", "status", "said"),
    [("standard_deviation = 2\n[model]\nwidth = 3", 0, "PASS"), ("version = 1\n[[deviations]]", 2, "mine.toml")],
)
def test_a_modules_own_settings_are_no_deviations_file(tmp_path, content, status, said):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "mine.toml").write_text(content)
    done = trainspec(
        "run", "--target", "mine.py", "--", "--case=STEP-001[sgd-mlp]", cwd=tmp_path, PYTHONPATH=str(TESTS)
    )
    assert done.returncode == status and said in done.stdout + done.stderr


@pytest.mark.parametrize(("strict", "status"), [([], 0), (["--strict-deviations"], 1)])
def test_a_built_in_deviation_that_was_mended_fails_only_a_strict_run(tmp_path, strict, status):
    # The file lists PRECISION-006 for some releases of PyTorch, and this trainer has no such fault.
    (listed,) = [each for each in load_deviations(BUILT_IN) if each.requirement == "PRECISION-006"]
    version = next(f"2.{minor}" for minor in range(99) if listed.holds_for({"torch": f"2.{minor}"}))
    (tmp_path / "mine.py").write_text(
        "from faulty_trainer import Faulty\n"
        "mine, fused = Faulty(), Faulty()\nfused.requirements = '*'\n"
        f"mine.variants, mine.versions = {{'fused': fused}}, {{'torch': '{version}'}}"
    )
    options = ["--target", "mine.py:mine", "--deviations", BUILT_IN, *strict, "--", "-n0", "--case=PRECISION-006"]
    done = trainspec("run", *options, cwd=tmp_path, PYTHONPATH=str(ROOT / "ci"))
    said = "It passes, but is listed" if strict else "Fixed in this release"
    assert done.returncode == status and said in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "status", "outcome", "said"),
    [
        ("RestoresItsRate", 0, "passed", "can go: the target declares restored_settings"),
        ("RestoresItsRateUndeclared", 0, "known deviation", "PASS"),
        ("Correct", 1, "failed", "It passes, but is listed"),
    ],
)
def test_an_entry_for_a_restored_rate_keeps_its_verdict(tmp_path, name, status, outcome, said):
    listed = entry("RESUME-005", "sgd-mlp", "failed", "match = 'First difference at step 4,'")
    done, results = run(tmp_path, name, [listed], "RESUME-005[sgd-mlp]")
    assert (done.returncode, results.counts("safety")) == (status, {outcome: 1})
    assert said in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the limit needs Linux")
@pytest.mark.parametrize("pattern", ["(.*.*)*never", "(?:(){60000}){60000}never"], ids=["time", "memory"])
def test_a_pattern_that_never_ends_gets_one_line(tmp_path, pattern):
    (tmp_path / "known.toml").write_text("version = 1\n" + entry("SCHEDULE-001", "*", "failed", f"match = '{pattern}'"))
    options = ["--deviations", "known.toml", "--json", "r.json", "--", "--case", "SCHEDULE-001"]
    done = trainspec("run", "--target", adapter("LateSchedule"), *options, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "known.toml is past a limit: matching" in done.stderr and not (tmp_path / "r.json").exists()
