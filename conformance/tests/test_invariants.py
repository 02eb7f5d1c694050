"""Every run is held to each invariant that applies. `test_trainer_faults.py` sees each one fail."""

from math import nan

import pytest
from command_line import ROOT, TESTS, trainspec
from parameterized import parameterized
from search_adapters import IgnoresDropLast, SlowAverage, Sound

from faulty_trainer import Faulty
from faulty_trainer.loop import Loop
from trainspec import Data, Every, Optimizer, Scenario, Stopping
from trainspec.checker import Checker, NotRun
from trainspec.harness.dry_runs import cases_of
from trainspec.harness.invariants import behaviour, recipes
from trainspec.harness.invariants.registry import IllConditioned
from trainspec.harness.results import Results
from trainspec.oracle.metrics import best_round, stopping_round
from trainspec.spec.jobs import Job
from trainspec.spec.requirement import catalogue
from trainspec.suite.behaviour.jobs import job
from trainspec_fixtures import tables

PATHS = f"{ROOT / 'ci'}:{TESTS}"


@parameterized.expand(
    [
        ("patience", [3, 2, 5, 4, 3, 6], Stopping(3), "last_improvement", 4),
        ("improvement", [5, 6, 4, 6, 3, 6, 2], Stopping(2), "last_improvement", None),
        ("tie", [3, 2, 2, 2, 1], Stopping(2), "last_improvement", 3),
        ("later_nan", [3, nan, 2, nan, nan, 1], Stopping(2), "last_improvement", 4),
        ("first_nan", [nan, 3, 2, 1, 4, 4, 0], Stopping(2), "last_improvement", 5),
        ("gains_add_up", [9, 8.375, 7.75, 7.625, 7.5, 0], Stopping(2, 1.0), "last_improvement", 4),
        ("gains_do_not", [9, 8.375, 7.75, 7.625, 7.5, 0], Stopping(2, 1.0), "best_score", 2),
    ]
)
def test_patience_runs_out(name, costs, stopping, dialect, index):
    assert stopping_round(costs, stopping, dialect) == index


@parameterized.expand(
    [
        ("first", [3, 1, 2, 1], "first", 1),
        ("last", [3, 1, 2, 1], "last", 3),
        ("nan", [nan, 3, 2, nan], "last", 2),
        ("only_nan", [nan], "first", None),
    ]
)
def test_the_best_metric(name, costs, dialect, index):
    assert best_round(costs, dialect) == index


def test_each_is_under_a_requirement():
    assert {*behaviour.invariants.ids, *recipes.invariant.ids} <= set(catalogue())


@pytest.mark.parametrize(
    ("trainer", "case", "words"),
    [(IgnoresDropLast, "partial-drop_last", "The batches held"), (SlowAverage, "average", "the averages")],
)
def test_fits_oracle_looks_past_the_weights(trainer, case, words):
    Checker(Sound).fits_oracle(job(case))
    Checker(trainer).fit(job(case))
    with pytest.raises(AssertionError, match=words):
        Checker(trainer).fits_oracle(job(case))


def test_an_invariant_that_is_asked_for_must_apply():
    with pytest.raises(AssertionError, match="cannot be held to MODEL-008, which needs a moving average"):
        Checker(Sound).conforms(job("plain"), to="MODEL-008")
    with pytest.raises(ValueError, match="Did you mean 'MODEL-008'"):
        Checker(Sound).conforms(job("plain"), to="MODEL-8")


def test_a_crash_before_the_first_checkpoint_starts_the_same_run_again():
    assert len(Checker(Sound).conforms(job("momentum", saving=Every(2)), cuts=[3, 7], to="RESUME-006").steps) == 12


class Float32Inputs(Faulty):
    """Right but for one rounding of its inputs."""

    def run(self, scenario, until_step, workdir):
        scenario.problem.batches[0]["inputs"] *= 1 + 2.0**-23
        return super().run(scenario, until_step, workdir)


def verdict_on_the_weights(trainer, scenario):
    return dict(Checker(trainer).verdicts(Job(scenario)))[behaviour.ORACLE]


def test_a_chaotic_run_is_discarded_and_a_fault_in_it_is_not():
    chaotic = Scenario(tables.mlp(), Optimizer("momentum", 8.0), data=Data(epochs=8))
    assert isinstance(verdict_on_the_weights(Float32Inputs, chaotic), IllConditioned)
    assert verdict_on_the_weights(Float32Inputs, chaotic.but(optimizer=Optimizer())) is None
    assert isinstance(verdict_on_the_weights(Faulty("unscaled_twice"), chaotic.but(loss_scale=2.0)), AssertionError)


def test_a_run_that_cannot_be_judged_does_not_conform():
    chaotic = Scenario(tables.mlp(), Optimizer("momentum", 8.0), data=Data(epochs=8))
    with pytest.raises(NotRun, match="COMBINE-007 was not checked: this scenario amplifies"):
        Checker(Float32Inputs).conforms(chaotic)
    assert Checker(Float32Inputs).conforms(chaotic, to="DATA-001").steps


class AveragesTheBusyReplicas(Faulty):
    dialect = {**Faulty.dialect, "window_weighting": "equal", "replica_weighting": "equal"}

    def __init__(self):
        super().__init__("means_are_averaged")


@pytest.mark.parametrize(("examples", "is_judged"), [(7, True), (5, False)])
def test_what_a_replica_without_examples_counts_for_is_the_trainers_choice(examples, is_judged):
    scenario = Scenario(tables.mlp(examples), data=Data(batch_size=4, epochs=1), replicas=2, weight_penalty=0.125)
    verdicts = dict(Checker(AveragesTheBusyReplicas).verdicts(Job(scenario)))
    assert not any(verdicts.values()) and (behaviour.ORACLE in verdicts) == is_judged


@pytest.mark.parametrize(("extra", "is_right"), [(0, True), (1, True), (2, False)])
def test_an_average_may_take_in_a_skipped_update_once(monkeypatch, extra, is_right):
    def update(loop, is_short):
        before = loop._state.updates
        original(loop, is_short)
        for _ in range(extra if loop._state.updates == before else 0):
            loop._average()

    original = Loop._update
    monkeypatch.setattr(Loop, "_update", update)
    scenario = Scenario(tables.overflowing(tables.mlp(6), 3), data=Data(2, epochs=2), loss_scale=2.0, average=0.5)
    assert (dict(Checker(Faulty).verdicts(Job(scenario)))["MODEL-008"] is None) == is_right


@pytest.mark.parametrize(("trained", "is_judged"), [("hidden/kernel", True), ("output/kernel", False)])
def test_whether_a_frozen_gradients_overflow_skips_the_update_is_the_trainers_choice(trained, is_judged):
    scenario = Scenario(tables.overflowing(tables.mlp(6), 3), data=Data(2), loss_scale=2.0, train_only=(trained,))
    verdicts = dict(Checker(Faulty).verdicts(Job(scenario)))
    assert not any(verdicts.values()) and (behaviour.ORACLE in verdicts) == is_judged


def outcomes(folder, *options):
    cases = [word for id in ("MODEL-008", "MODEL-009") for word in ("--case", id)]
    words = ["--target=search_adapters:SlowAverage", "--json=r.json", *options, "--", "-n0", *cases]
    done = trainspec("run", *words, cwd=folder, PYTHONPATH=PATHS)
    cases = Results.read(folder / "r.json").cases
    return {f"{case.requirement} {case.outcome}" for case in cases if case.is_checked}, done.stdout


def test_a_case_breaks_on_another_invariant_unless_that_is_known_or_above_its_level(tmp_path):
    found, printed = outcomes(tmp_path)
    assert found == {"MODEL-008 failed", "MODEL-009 failed"} and "This breaks MODEL-008: A moving average" in printed
    assert outcomes(tmp_path, "--level=core")[0] == {"MODEL-009 passed"}
    entry = '[[deviation]]\nrequirement = "MODEL-008"\nkind = "failed"\nreason = "We know."'
    (tmp_path / "known.toml").write_text(f"version = 1\n{entry}")
    assert outcomes(tmp_path, "--deviations=known.toml")[0] == {"MODEL-008 known deviation", "MODEL-009 passed"}


def test_cases_are_named_as_pytest_names_them(tmp_path):
    methods = ["run(self, scenario, until_step, workdir)", "train_recipe(self, recipe, workdir)"]
    (tmp_path / "both.py").write_text("class Both:" + "".join(f"\n    def {method}: ..." for method in methods))
    listed = trainspec("run", "--target=both.py", "--", "-n0", "--collect-only", cwd=tmp_path).stdout
    collected = {line.partition("::")[2] for line in listed.splitlines() if "::" in line}
    ids = [id for id, entry in catalogue().items() if entry.tier in ("behaviour", "parity")]
    assert {f"{id}[{name}]" if name else id for id in ids for name, _, _ in cases_of(id)} == collected
