"""Whole runs of the behaviour tier on small trainers. Slow, so they are in the tox environment `example`."""

import re

import pytest
from command_line import ROOT, trainspec
from project import TARGET, copy_project, pytest_in
from test_causes import STATE
from test_pytest_routes import NO_CLIPPING, ROUTES
from test_quick import cases_of, run

from trainspec.harness.results import Results
from trainspec.spec.features import FEATURES

# It notes what each scenario asks for, and each feature that a case demands.
NOTING = """
from trainspec.harness.checker import Checker
from faulty_trainer import Faulty

def note(*names):
    with open("used", "a") as file:
        print(*names, file=file)

needs = Checker.needs
Checker.needs = lambda self, *names, **dialect: (needs(self, *names, **dialect), type(self) is Checker and note(*names))

class Mine(Faulty):
    variants = {}
    def __init__(self):
        super().__init__("")
        self.features = self.features - {"batch_norm", "linear", "warmup", "no_decay", "adamax"}
"""
FAULTS = [
    (STATE, '("first_moments", "second_moments")', "step count restarted at the resume"),
    (
        "        vars(self.optimizer).update(optimizer_state)",
        "        if self.optimizer.name != 'adagrad': vars(self.optimizer).update(optimizer_state)",
        "optimizer's state was not restored at the resume",
    ),
    ("self.model.weights, optimizer_state, self", "_, optimizer_state, self", "weights were not restored"),
    (
        "settings, step = self.settings, self.progress.step",
        "settings, step = self.settings, self.progress.step + 1",
        "ahead",
    ),
    ('len(batch["inputs"]) / examples', "1.0", "accumulated gradients are summed"),
    ("gradients[name] += share", "gradients[name] = share", "only the last micro-batch"),
    ("max(norm, self.settings.max_norm)", "norm", "rescales every gradient to the limit"),
    (
        "(direction + self.weight_decay * weights[name])",
        "direction - self.weight_decay * weights[name]",
        "not multiplied",
    ),
    ("self.settings.seed, self.progress.epoch]", "self.settings.seed]", "gave two epochs one order"),
    ("slope = slope / len(inputs)", "pass", "summed over the batch"),
]


@pytest.mark.parametrize(("old", "new", "said"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_quick_run_names_a_fault_in_the_example(tmp_path, old, new, said):
    done = trainspec("run", "--target", TARGET, "--quick", "--", "-n0", cwd=copy_project(tmp_path, old, new))
    printed = done.stdout.partition("= FAILURES =")[2].partition("Not run:")[0]
    blocks = re.split(r"\n_+ \S+ _+\n", printed.rpartition("\n")[0].rpartition("\n")[0])[1:]
    assert done.returncode == 1 and any(said in block for block in blocks), done.stdout
    assert all(block.splitlines()[-1].startswith("Rerun: ") for block in blocks)
    assert not re.search(r"assert |site-packages|trainspec/", printed)


def outcomes(path):
    return {(case.requirement, case.case): (case.outcome, case.message) for case in Results.read(path).cases}


@pytest.mark.parametrize("quick", [[], ["--quick"]], ids=["full", "quick"])
def test_each_route_gives_the_same_results(tmp_path, quick):
    copy_project(tmp_path, *NO_CLIPPING)
    assert trainspec("run", "--target", TARGET, *quick, "--json", "run.json", cwd=tmp_path).returncode == 1
    for (route, options), workers in zip(ROUTES.items(), ["-n0", "-n2"]):
        outputs = [f"--trainspec-json={route}.json", f"--trainspec-html={route}.html", "-rp"]
        done = pytest_in(tmp_path, workers, *options, *quick, *outputs, PYTHONPATH="tests")
        assert done.returncode == 1 and "PASSED tests/test_trainer.py::test_it_learns" in done.stdout
        assert done.stdout.splitlines()[-1].startswith("FAIL adapter:Adapter |") and "1 known deviation" in done.stdout
        assert outcomes(tmp_path / f"{route}.json") == outcomes(tmp_path / "run.json")
        assert "not clipped" in (tmp_path / f"{route}.html").read_text("utf-8")


def test_it_checks_each_requirement_and_feature_that_a_full_run_does(tmp_path):
    (tmp_path / "mine.py").write_text(NOTING)
    done, full = run(tmp_path, "mine.py:Mine", "--", "-n0", PYTHONPATH=str(ROOT / "ci"))
    assert done.returncode == 0, done.stdout
    used = set((tmp_path / "used").read_text().split())
    (tmp_path / "used").unlink()
    done, quick = run(tmp_path, "mine.py:Mine", "--quick", "--", "-n0", "--with-slow", PYTHONPATH=str(ROOT / "ci"))
    assert done.returncode == 0 and quick.checked == full.checked
    assert set((tmp_path / "used").read_text().split()) == used and len(used) > len(FEATURES) - 15
    assert cases_of(quick, "unsupported") == cases_of(full, "unsupported")
    assert cases_of(quick, "passed") < cases_of(full, "passed")
