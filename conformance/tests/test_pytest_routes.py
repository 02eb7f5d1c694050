"""pytest is a full way in: beside a project's own tests, each route gives what `trainspec run` gives."""

import json
import shlex
import shutil
from xml.etree import ElementTree

import pytest
from command_line import TESTS, adapter, python, trainspec
from project import copy_project, pytest_in

from trainspec.harness.results import Results

NO_CLIPPING = "if self.settings.max_norm:", "if False:"
ROUTES = {
    "option": ["--target=adapter:Adapter", "--ignore=tests/test_conformance.py"],
    "checks": [],
}
ONE_CASE = "--case=STEP-001[sgd-mlp]"


def with_checks(folder, fixture, decorator="@pytest.fixture"):
    (folder / "test_mine.py").write_text(
        f"import numpy_adapters, pytest, trainspec\nfrom trainspec.checks import *\n"
        f"{decorator}\n{fixture}\ndef test_own(): pass\n"
    )
    return {"cwd": folder, "PYTHONPATH": str(TESTS)}


@pytest.mark.parametrize("route", ROUTES)
def test_a_failure_prints_once_and_its_command_repeats_it(tmp_path, route):
    copy_project(tmp_path, *NO_CLIPPING)
    done = pytest_in(tmp_path, *ROUTES[route], "-k", "CLIP", PYTHONPATH="tests", CI="1")
    assert done.stdout.count("First difference") == done.stdout.count("Rerun: ") == 1
    command = next(line for line in done.stdout.splitlines() if line.startswith("Rerun: pytest "))
    again = python("-m", *shlex.split(command)[1:], cwd=tmp_path, PYTHONPATH="tests")
    assert again.returncode == 1 and "| core: 1 failed |" in again.stdout and "not clipped" in again.stdout


@pytest.mark.parametrize(("options", "variables"), [(["-n2"], {}), ([], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})])
def test_checks_that_all_skip_fail_the_run_with_no_option(tmp_path, options, variables):
    fixture = "def implementation(): return Idle\nclass Idle:\n  def run(self, *_): raise trainspec.Unsupported('it')"
    done = python("-m", "pytest", *options, **with_checks(tmp_path, fixture), **variables)
    assert done.returncode == 1 and "Nothing was checked" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("selection", ["test_own", "test_own or CLIP"])
def test_a_run_of_the_projects_own_tests_gets_no_verdict(tmp_path, selection):
    where = with_checks(tmp_path, "def implementation(): return numpy_adapters.Correct()")
    done = python("-m", "pytest", "-q", "-k", selection, **where)
    assert done.returncode == 0 and done.stdout.splitlines()[-1].startswith("1 passed")


def test_a_target_whose_cases_are_all_deselected_fails(tmp_path):
    (tmp_path / "test_mine.py").write_text("def test_own(): pass")
    done = pytest_in(tmp_path, f"--target={adapter('Correct')}", "-k", "test_own")
    assert done.returncode == 1 and "Nothing was checked" in done.stdout


def test_checks_whose_target_ends_the_process_fail_with_no_option(tmp_path):
    fixture = "def implementation(): return Ends\nimport os\nclass Ends:\n  def run(self, *_): os._exit(0)"
    done = python("-m", "pytest", **with_checks(tmp_path, fixture))
    assert done.returncode == 1 and "FAIL test_mine:Ends | cut short" in done.stderr


def test_an_adapter_that_pytest_loaded_from_its_file_reaches_a_new_process(tmp_path):
    (tmp_path / "deep").mkdir()
    where = with_checks(
        tmp_path / "deep", "def implementation(): return Mine\nclass Mine(numpy_adapters.Correct): pass"
    )
    with (tmp_path / "deep/test_mine.py").open("a") as module:
        module.write(
            "def test_resume(checker):\n  from trainspec_fixtures.problems import mlp\n"
            "  scenario = trainspec.Scenario(mlp())\n  checker.run((scenario, 1), (scenario, 2), new_process=True)"
        )
    options = ["--import-mode=importlib", f"--rootdir={tmp_path}", "test_mine.py::test_resume"]
    done = python("-m", "pytest", *options, **where)
    assert done.returncode == 0, done.stdout


def test_both_ways_in_at_once_are_two_targets(tmp_path):
    options = ["--target=adapter:Adapter", "-k", "STOP_007", "--trainspec-json=r.json"]
    done = pytest_in(copy_project(tmp_path), *options, PYTHONPATH="tests")
    names = [line.partition(" |")[0] for line in done.stdout.splitlines()[-2:]]
    assert names == ["PASS adapter:Adapter", "PASS adapter:Adapter of tests/test_conformance.py"]
    assert done.returncode == 0 and Results.read(tmp_path / "r.json").target == "adapter:Adapter"


def test_a_printed_node_id_selects_its_case(tmp_path):
    done = pytest_in(tmp_path, f"--target={adapter('Correct')}", "trainspec/behaviour/test_resume.py::RESUME-001[sgd]")
    assert done.returncode == 0 and "| core: 1 passed | requirements checked: 1 of 1" in done.stdout


def test_an_option_without_a_target_checks_no_other(tmp_path):
    (tmp_path / "test_mine.py").write_text("def test_own(): pass")
    done = pytest_in(tmp_path, "--quick")
    assert done.returncode == 1 and "no --target is given" in done.stdout and "trainlib" not in done.stdout


@pytest.mark.parametrize("route", ROUTES)
def test_a_projects_parameters_rename_no_case(tmp_path, route):
    conftest = "import pytest\n@pytest.fixture(autouse=True, params='ab')\ndef backend(): pass"
    (copy_project(tmp_path) / "conftest.py").write_text(conftest)
    done = pytest_in(tmp_path, *ROUTES[route], "--case=STOP-007", PYTHONPATH="tests")
    assert (
        done.returncode == 0 and "2 passed" in done.stdout and "| safety: 1 passed, 1 known deviation |" in done.stdout
    )


def test_the_last_failures_make_no_deviation_stale(tmp_path):
    cache = copy_project(tmp_path) / ".pytest_cache/v/cache"
    cache.mkdir(parents=True)
    node = "tests/test_conformance.py::test_STOP_007_nan_is_no_improvement[later]"
    (cache / "lastfailed").write_text(json.dumps({node: True}))
    shutil.copy(tmp_path / "tests/test_conformance.py", tmp_path / "tests/test_left_out.py")
    done = pytest_in(tmp_path, "--lf")
    assert done.returncode == 0 and "| safety: 1 passed |" in done.stdout, done.stdout


def test_an_xfail_mark_is_a_known_deviation(tmp_path):
    fixture = (
        "def implementation(): return numpy_adapters.LateSchedule()\npytestmark = pytest.mark.xfail(reason='late')"
    )
    done = python("-m", "pytest", "-k", "SCHEDULE_001", **with_checks(tmp_path, fixture))
    assert done.returncode == 0 and "| core: 6 known deviation |" in done.stdout


def test_a_failing_test_of_the_project_is_not_the_targets_fault(tmp_path):
    (tmp_path / "test_mine.py").write_text("def test_own(): assert 1 == 2")
    done = pytest_in(tmp_path, f"--target={adapter('Correct')}", "-k", "SCHEDULE-001 or test_own")
    assert done.returncode == 1 and "assert 1 == 2" in done.stdout and "Tests outside the suite failed" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("PASS ")


def test_checks_have_variants_and_a_time_limit(tmp_path):
    fixture = (
        "def implementation():\n  made = numpy_adapters.Correct()\n"
        "  made.variants = {'stuck': numpy_adapters.Hangs()}\n  yield made"
    )
    where = with_checks(tmp_path, fixture)
    options = ["-n1", "--case=SCHEDULE-001[exp*smooth*]", "--time-limit=2", "--trainspec-json=r.json"]
    done = python("-m", "pytest", *options, **where)
    found = {case.case: case.kind for case in Results.read(tmp_path / "r.json").cases}
    assert (done.returncode, found) == (
        1,
        {"exponential_decay-smooth": "", "exponential_decay-smooth@stuck": "timeout"},
    )


def test_a_fixture_with_parameters_gives_a_verdict_for_each_target(tmp_path):
    fixture = "def implementation(request): return getattr(numpy_adapters, request.param)()"
    where = with_checks(tmp_path, fixture, "@pytest.fixture(params=['Correct', 'LateSchedule'])")
    done = python("-m", "pytest", "-n1", "--quick", "--case=SCHEDULE-001[exp*]", **where)
    verdicts = [line.partition(" | requirements")[0] for line in done.stdout.splitlines()[-2:]]
    assert done.returncode == 1 and verdicts == [
        "PASS numpy_adapters:Correct | quick run | core: 2 passed",
        "FAIL numpy_adapters:LateSchedule | quick run | core: 2 failed",
    ]
    done = python("-m", "pytest", ONE_CASE, "--trainspec-json=r.json", **where)
    assert done.returncode == 2 and "holds one target" in done.stderr


def test_checks_without_a_fixture_need_a_target(tmp_path):
    where = with_checks(tmp_path, "def other(): pass")
    done = python("-m", "pytest", "-k", "STEP_001", **where)
    assert done.returncode == 2 and "Give it an `implementation` fixture, or a --target" in done.stderr
    done = python("-m", "pytest", "--target=numpy_adapters:Correct", ONE_CASE, **where)
    assert done.returncode == 0 and "| core: 1 passed |" in done.stdout and " 1 passed," in done.stdout


def test_settings_that_hide_the_checks_are_an_error(tmp_path):
    where = with_checks(tmp_path, "def implementation(): return numpy_adapters.Correct()")
    done = python("-m", "pytest", "-o", "python_functions=test_own", **where)
    assert done.returncode == 2 and "`python_functions`" in done.stdout


def test_a_projects_settings_and_fixtures_do_not_reach_the_suite(tmp_path):
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nfilterwarnings = error\npython_files = check_*.py\npython_functions = check_*\n"
        "addopts = --import-mode=importlib --strict-markers --doctest-modules"
    )
    (tmp_path / "conftest.py").write_text(
        "import pytest\n@pytest.fixture\ndef implementation(): 1 / 0\n@pytest.fixture\ndef target(): return 'mine'"
    )
    (tmp_path / "check_mine.py").write_text("def check_own(target): assert target == 'mine'")
    (tmp_path / "noisy.py").write_text(
        "import numpy_adapters, warnings\nwarnings.warn('old')\nclass Mine(numpy_adapters.Correct):\n"
        "  def step(self, step):\n    warnings.warn('slow')\n    return step"
    )
    done = pytest_in(
        tmp_path, "--target=noisy.py", "--ignore=noisy.py", "-k", "SCHEDULE-001 or check_own", PYTHONPATH=str(TESTS)
    )
    assert done.returncode == 0 and "7 passed" in done.stdout, done.stdout + done.stderr


ENVIRONMENT = (
    "import os\ndef test_own(): assert (os.getenv('CUDA_VISIBLE_DEVICES'), os.getenv('OMP_NUM_THREADS')) == {}"
)


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ([], ("0", None)),
        ([f"--target={adapter('Correct')}", "-n1"], ("0", None)),
        (["-o", "trainspec_owns_process=true"], ("-1", "1")),
    ],
    ids=["idle", "beside_the_suite", "asked_to"],
)
def test_the_projects_tests_keep_their_gpu_and_threads(tmp_path, monkeypatch, options, seen):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "test_mine.py").write_text(ENVIRONMENT.format(seen))
    done = pytest_in(tmp_path, *options, "-k", "SCHEDULE-001 or test_own", CUDA_VISIBLE_DEVICES="0")
    assert done.returncode == 0, done.stdout


def test_a_file_that_does_not_import_is_blamed_for_checking_nothing(tmp_path):
    (tmp_path / "test_mine.py").write_text("import my_trainer\nfrom trainspec.checks import *")
    done = pytest_in(tmp_path, "--quick", "-n1")
    assert done.returncode and "Nothing was checked: a test file failed to load" in done.stdout, done.stdout


def test_the_suite_alone_hides_the_gpu_from_the_target(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nfrom numpy_adapters import Correct\nassert os.environ['CUDA_VISIBLE_DEVICES'] == '-1'"
    )
    done = pytest_in(tmp_path, "--target=mine.py:Correct", ONE_CASE, CUDA_VISIBLE_DEVICES="0", PYTHONPATH=str(TESTS))
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_idle_plugin_imports_little_and_takes_no_option(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/er/conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--device')")
    (tmp_path / "deep/er/test_mine.py").write_text(
        "import sys\ndef test_own(): assert {'numpy', 'trainspec.harness.worker'}.isdisjoint(sys.modules)"
    )
    done = pytest_in(tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_server_that_the_project_starts_is_spared(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import subprocess\ndef pytest_sessionstart(session):\n  if not hasattr(session.config, 'workerinput'):\n"
        "    subprocess.run('sleep 30 >log 2>&1 & echo $! >pid', shell=True)"
    )
    (tmp_path / "test_mine.py").write_text(
        "import os, pathlib, time\ndef test_own():\n  time.sleep(1.2)\n"
        "  os.kill(int(pathlib.Path('pid').read_text()), 0)"
    )
    done = pytest_in(tmp_path, "-n1", f"--target={adapter('Correct')}", "-k", "SCHEDULE-001 or test_own")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("words", "variables"), [(["-p", "no:xdist"], {}), ([], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})]
)
def test_the_command_runs_where_xdist_is_not_loaded(tmp_path, words, variables):
    done = trainspec("run", "--target", adapter("Correct"), "--", ONE_CASE, *words, cwd=tmp_path, **variables)
    assert done.returncode == 0, done.stderr


# What the schema of Jenkins' xUnit plugin allows inside each element.
CHILDREN = {
    "testsuites": {"testsuite"},
    "testsuite": {"properties", "testcase", "system-out", "system-err"},
    "properties": {"property"},
    "testcase": {"skipped", "error", "failure", "system-out", "system-err"},
}
STALE = 'version = 1\n[[deviation]]\nrequirement = "STEP-001"\ncases = "gone"\nkind = "failed"\nreason = "Old."'


@pytest.mark.parametrize(
    ("target", "options", "said"),
    [
        (adapter("Correct"), [ONE_CASE, "--trainspec-deviations=stale.toml"], "matches no case"),
        (adapter("Correct"), ["--case=CLIP-001"], "Nothing was checked"),
        (adapter("Correct"), [ONE_CASE, "--trainspec-deviations=absent.toml"], "ended before there was a verdict"),
        (adapter("Unruly"), ["--case=SCHEDULE-001", "-n0"], "ended before there was a verdict"),
        ("json", [], "none of the names"),
    ],
    ids=["stale", "nothing", "bad_option", "process_ends", "no_target"],
)
def test_a_run_that_fails_leaves_no_green_junit_file(tmp_path, target, options, said):
    (tmp_path / "stale.toml").write_text(STALE)
    (tmp_path / "junit.xml").write_text('<testsuites><testsuite tests="1"><testcase/></testsuite></testsuites>')
    assert trainspec("run", "--target", target, "--", "--junitxml=junit.xml", *options, cwd=tmp_path).returncode
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert said in root.find(".//failure").get("message") and root[0].get("failures") == "1"
    assert int(root[0].get("tests")) == len(root.findall(".//testcase"))
    assert all({child.tag for child in element} <= CHILDREN.get(element.tag, set()) for element in root.iter())


def test_results_name_the_adapter_of_the_checks(tmp_path):
    where = with_checks(tmp_path, "def implementation(): return numpy_adapters.Correct")
    python("-m", "pytest", ONE_CASE, "--trainspec-json=r.json", **where)
    assert json.loads((tmp_path / "r.json").read_text("utf-8"))["target"] == "numpy_adapters:Correct"
