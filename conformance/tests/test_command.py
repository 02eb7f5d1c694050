"""`trainspec run`, on adapters that are wrong on purpose and on bad input."""

import shlex
import sys
from xml.etree import ElementTree

import pytest
from command_line import ROOT, adapter, python, trainspec

from trainspec.cli import main
from trainspec.harness.loading import load_object, load_target
from trainspec.harness.results import Results
from trainspec.spec.errors import UsageError


@pytest.fixture(scope="module")
def unruly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unruly")
    outputs = ["--json", "new/results.json", "--html", "new/report.html", "--", "--junitxml", "junit.xml"]
    cases = ["--case", "SCHEDULE-001", "--case", "CLIP-001", "--case", "DECAY-001"]
    return folder, trainspec("run", "--target", adapter("Unruly"), *outputs, *cases, cwd=folder)


def test_a_crash_costs_one_case_and_outcomes_stay_apart(unruly):
    folder, done = unruly
    results = Results.read(folder / "new/results.json")
    assert {case.case: (case.outcome, case.kind) for case in results.cases} == {
        "exponential_decay-smooth": ("errored", "crashed"),
        "exponential_decay-staircase": ("errored", "errored"),
        "natural_exp_decay-smooth": ("failed", "failed"),
        "natural_exp_decay-staircase": ("errored", "errored"),
        "inverse_time_decay-smooth": ("passed", ""),
        "inverse_time_decay-staircase": ("passed", ""),
        **dict.fromkeys(["mlp", "sparse", ""], ("unsupported", "")),
    }
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].endswith(
        "Unruly | core: 2 passed, 1 failed, 3 errored, 2 unsupported | requirements checked: 1 of 2"
    )
    assert "tensorflow" not in results.versions


def test_run_writes_the_report(unruly):
    page = (unruly[0] / "new/report.html").read_text(encoding="utf-8")
    assert "First difference at step 5" in page and "<polyline" in page
    assert "&lt;script&gt;document.title" in page and "<script>document.title" not in page


def test_junit_xml_names_each_case_and_its_level(unruly):
    root = ElementTree.parse(unruly[0] / "junit.xml")
    names = sorted(test.get("name").partition("[")[0] for test in root.iter("testcase"))
    assert names == ["CLIP-001"] * 2 + ["SCHEDULE-001"] * 6
    assert {entry.get("name"): entry.get("value") for entry in root.iter("property")}["CLIP-001"] == "core"


def test_a_hang_costs_one_case(tmp_path):
    options = ["--case", "SCHEDULE-001[exponential*]", "--time-limit", "3"]
    done = trainspec("run", "--target", adapter("Hangs"), "--json", "r.json", "--", *options, cwd=tmp_path)
    hung, later = Results.read(tmp_path / "r.json").cases
    assert (done.returncode, hung.outcome, hung.kind, later.outcome) == (1, "failed", "timeout", "passed")
    assert "numpy_adapters.py" in hung.message
    assert hung.rerun.endswith("--time-limit=3")


def test_a_failure_says_where_and_its_command_reruns_it(tmp_path):
    (tmp_path / "my trainer.py").write_text("from numpy_adapters import LateSchedule\nclass Mine(LateSchedule): pass")
    where = {"cwd": tmp_path, "PYTHONPATH": str(ROOT / "conformance/tests")}
    first = trainspec("run", "--target", "my trainer.py", "--", "-n0", "--case", "SCHEDULE-001[exp*]", **where)
    assert "SCHEDULE-001" in first.stdout and "First difference at step 2, in hidden/kernel[" in first.stdout
    command = next(line for line in first.stdout.splitlines() if line.startswith("Rerun: trainspec "))
    again = trainspec(*shlex.split(command)[2:], **where)
    assert (again.returncode, again.stdout.splitlines()[-1]) == (
        1,
        "FAIL my trainer.py | core: 1 failed | requirements checked: 1 of 1 | "
        f"numpy_adapters (no version) in {ROOT / 'conformance/tests/numpy_adapters.py'}",
    )
    assert sorted(path.name for path in tmp_path.iterdir() if path.name != "__pycache__") == ["my trainer.py"]


def test_a_run_that_checks_nothing_fails(tmp_path):
    done = trainspec("run", "--target", adapter("Correct"), "--", "-n0", "--case", "CLIP-001", cwd=tmp_path)
    assert done.returncode == 1 and "Nothing was checked" in done.stdout


def test_a_misspelt_case_fails_the_run(tmp_path):
    cases = ["--case", "STEP-001[sgd-mlp]", "--case", "STEP-001[adm-mlp]"]
    done = trainspec("run", "--target", adapter("Correct"), "--", "-n0", *cases, cwd=tmp_path)
    assert done.returncode == 1 and "matches no case. Did you mean 'STEP-001[adam-mlp]'?" in done.stdout


def test_pytest_options_before_the_dashes_get_a_hint(capsys):
    with pytest.raises(SystemExit):
        main(["run", "-n", "1"])
    assert "Options for pytest go after --" in capsys.readouterr().err


def test_a_built_in_target_says_what_it_needs(monkeypatch):
    monkeypatch.delitem(sys.modules, "trainspec.targets.torch", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match="This target needs PyTorch"):
        load_object("torch")


def test_a_run_that_is_cut_short_says_so(tmp_path):
    options = ["--", "-n0", "-x", "--case", "SCHEDULE-001"]
    done = trainspec("run", "--target", adapter("LateSchedule"), *options, cwd=tmp_path)
    assert done.returncode == 1 and "cut short: 5 of its tests did not finish" in done.stdout


def test_level_core_leaves_safety_out(tmp_path):
    cases = ["--case", "RESUME-005", "--case", "STEP-001[sgd-mlp]"]
    done = trainspec("run", "--target", adapter("Correct"), "--level", "core", "--", "-n0", *cases, cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.endswith("Correct | core: 1 passed | requirements checked: 1 of 1\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "tf-slim"], "Did you mean 'tf_slim'?"),
        (["--target", ""], "Unknown target"),
        (["--target", "absent.py"], "There is no file absent.py"),
        (["--deviations", "absent.toml"], "Cannot read the deviations file absent.toml"),
        (["--deviations", "broken.toml"], "broken.toml is malformed"),
        (["--json", "."], "it is a folder"),
        (["--json", "broken.toml"], "Will not overwrite broken.toml"),
        (["--html", "broken.toml"], "Will not overwrite broken.toml"),
        (["--json", "both", "--html", "./both"], "both name"),
        (["--html", "broken.toml/report.html"], "broken.toml is not a folder"),
    ],
)
def test_bad_options_get_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.toml").write_text("[[deviation]")
    assert main(["run", *arguments]) == 2
    out, error = capsys.readouterr()
    assert not out and error.count("\n") == 1 and message in error


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import numpy; numpy.linalg.inv([1])", r"mine.py, line 1; raised in numpy.linalg.*, line \d+\)"),
        ("from . import sibling", "as in package.module:name"),
        ("class Mine:\n  feature = {'resume'}\n  def run(self, a, b, c): pass", "has `feature` but no `features`"),
        ("import absent_module", r"fails on import: ModuleNotFoundError.*mine.py, line 1"),
        ("def broken(:", "fails on import: SyntaxError"),
        ("raise SystemExit(0)", "fails on import: SystemExit"),
        ("x = 1", "none of the names"),
        ("def run(scenario): pass", r"needs run\(scenario, until_step, workdir\)"),
        ("class A:\n def run(s, a, b, c): pass\nclass B(A): pass", r"several adapters.*mine.py:A"),
        ("class A:\n def __init__(s, size): pass\n def run(s, a, b, c): pass", "cannot be set up: TypeError"),
    ],
)
def test_files_that_are_no_target(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UsageError, match=message):
        load_target(str(tmp_path / "mine.py"))


def test_a_misspelt_attribute_gets_a_suggestion():
    with pytest.raises(UsageError, match="Did you mean 'Correct'"):
        load_target(adapter("Corect"))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("raise ValueError('no licence')", [], "mine.py fails on import: ValueError: no licence"),
        ("import os; os._exit(0)", [], "mine.py crashes its process on import"),
        ("x = 1", ["-n0"], "none of the names"),
        ("x = 1", ["--case", "RESUMEE-*"], "matches no requirement"),
    ],
)
def test_a_target_that_will_not_load_exits_2(tmp_path, source, options, message):
    (tmp_path / "mine.py").write_text(source)
    done = trainspec("run", "--target", "mine.py", "--json", "r.json", "--", *options, cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1 and message in done.stderr
    assert "Traceback" not in done.stdout and not (tmp_path / "r.json").exists()


@pytest.mark.parametrize(
    ("target", "status", "message"),
    [("absent_module", 2, "Unknown target"), ("json", 2, "none of the names"), (adapter("Correct"), 0, "1 passed")],
    ids=["unknown", "no_names", "correct"],
)
def test_pytest_in_the_checkout_is_the_same_run(target, status, message):
    options = ["-n", "auto", "-p", "no:cacheprovider", f"--target={target}", "--case", "STEP-001[sgd-mlp]"]
    done = python("-m", "pytest", *options, cwd=ROOT)
    assert done.returncode == status and message in (done.stderr if status else done.stdout)


def test_list_keeps_its_columns_apart(capsys):
    assert main(["list"]) == 0
    assert {line.split()[1] for line in capsys.readouterr().out.splitlines()} == {"core", "safety"}


@pytest.mark.parametrize("distribution", ["trainspec", "trainlib_conformance"])
def test_version_is_the_distributions(tmp_path, monkeypatch, capsys, distribution):
    (tmp_path / f"{distribution}-9.8.dist-info").mkdir()
    (tmp_path / f"{distribution}-9.8.dist-info" / "METADATA").write_text(f"Name: {distribution}\nVersion: 9.8\n")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == "trainspec 9.8\n"


def test_help_and_list_need_no_framework_and_no_unicode(tmp_path):
    script = (
        "import contextlib, sys; from trainspec.cli import main; main(['list'])\n"
        "with contextlib.suppress(SystemExit): main(['--help'])\n"
        "sys.exit(sorted({'tensorflow', 'keras', 'torch', 'trainlib'} & set(sys.modules)) or 0)"
    )
    done = python("-c", script, cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "usage: trainspec" in done.stdout and "RESUME-001" in done.stdout


def test_the_behaviour_tier_runs_without_xdist_or_hypothesis(tmp_path):
    # A None in sys.modules makes a package look absent.
    absent = "dict.fromkeys(['xdist', 'hypothesis', 'parameterized', 'tensorflow', 'tqdm'])"
    script = f"import sys; sys.modules.update({absent}); from trainspec.cli import main; sys.exit(main())"
    options = ["--target", adapter("Correct"), "--", "--case", "RESUME-002", "--case", "STEP-001[sgd-mlp]"]
    done = python("-c", script, "run", *options, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Not run: Hypothesis is not installed" in done.stdout
    assert done.stdout.endswith("1 passed, 1 not run | requirements checked: 1 of 2\n")


def test_cases_that_fail_for_one_reason_print_it_once(tmp_path):
    (tmp_path / "mine.py").write_text("class Mine:\n    def run(self, *_):\n        raise OSError('no ' + 'luck')\n")
    done = trainspec("run", "--target", "mine.py", "--html", "r.html", "--", "-n0", cwd=tmp_path)
    errors = int(done.stdout.splitlines()[-1].split("core: ")[1].split()[0])
    assert errors > 5 and f"for the same reason: {errors - 1} more" in done.stdout
    assert done.stdout.count("Rerun:") == 1 and f"{errors} failed" in done.stdout
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "<th>STEP-001</th>" in page and "<th>LOOP-001</th>" not in page and "LOOP-001" in page
