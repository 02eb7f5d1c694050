"""What a search draws, and how it shrinks."""

import itertools
import random

import pytest
from bigram_adapters import Bigram

import trainlib
from faulty_trainer import Faulty
from trainspec.checker import Checker, GanChecker, GanRun
from trainspec.harness.loading import as_target
from trainspec.searching import shrinking
from trainspec.searching.options import Option, Options
from trainspec.searching.spaces.behaviour import OnGivenBatches
from trainspec.searching.spaces.gans import Gans
from trainspec.searching.spaces.loops import Loops
from trainspec.searching.spaces.recipes import Recipes
from trainspec.searching.spaces.space import module_source
from trainspec.spec import recipes


class EveryRecipe(Bigram):
    features = set(recipes.FEATURES)


SPACES = {
    "loops": lambda: Loops(as_target(Faulty), "cpu"),
    "given_batches": lambda: OnGivenBatches(as_target(Faulty), "cpu"),
    "recipes": lambda: Recipes(as_target(EveryRecipe), "cpu"),
    "gans": lambda: Gans(as_target(trainlib), "cpu"),
}


@pytest.mark.parametrize("kind", SPACES)
def test_every_option_is_drawn_and_shows_in_its_job(kind):
    space, drawn = SPACES[kind](), set()
    for seed in range(600):
        plan = space.options.draw(random.Random(seed))
        names = set(space.options.names_in(plan))
        assert names <= space.job(plan).traits, plan
        drawn |= names
    assert drawn == set(space.options.by_name)


@pytest.mark.parametrize("kind", SPACES)
def test_the_printed_case_is_the_job(kind, monkeypatch):
    space, calls = SPACES[kind](), []

    class Spy:
        def __init__(self, target):
            pass

        def conforms(self, *args, **kwargs):
            calls.append((args, kwargs))

    for name in ("Checker", "Parity", "GanChecker"):
        monkeypatch.setattr(f"trainspec.checker.{name}", Spy)
    for seed in range(40):
        plan, module = space.options.draw(random.Random(seed)), {}
        exec(module_source("it", space.statements(plan, "'target'", "")), module)
        module["test_it"]()
        (args, kwargs), job = calls[-1], space.job(plan)
        if kind in ("recipes", "gans"):
            assert list(args) == list(getattr(job, "segments", [job]))
        else:
            assert repr(args[0]) == repr(job.scenario)
            assert repr(args[0].problem.table) == repr(job.scenario.problem.table)
            assert (kwargs.get("until_step"), kwargs.get("cuts", [])) == (job.until_step, job.cuts)


def options_of(*options, features=()):
    return Options(options, {"size": (1, 2, 3)}, features, lambda plan: "absent" not in plan)


def test_only_what_can_meet_is_counted_or_drawn():
    options = options_of(
        Option("a", group="g"),
        Option("b", group="g"),
        Option("c", needs="g"),
        Option("d", apart="a", unless={"promise": "c"}),
        Option("absent"),
        Option("e", needs="absent"),
    )
    possible = {("a", "c"), ("b", "c"), ("b", "d")}
    assert set(options.pairs_and_triples()) == possible
    plans = (options.draw(random.Random(seed)) for seed in range(500))
    assert {pair for plan in plans for pair in itertools.combinations(options.names_in(plan), 2)} == possible


def shrunk(options, plan, fails):
    for stage in shrinking.stages(lambda: 2):
        plan = [plan, *stage(options, plan, fails)][-1]
    return plan


def test_an_option_that_only_makes_the_run_longer_is_not_needed():
    options = options_of(Option("fault", (1, 2)), Option("longer"), Option("other"))
    plan = {"fault": 2, "longer": 1, "other": 1, "size": 1}

    def fails(plan):
        return "fault" in plan and plan["size"] + plan.get("longer", 0) >= 2

    assert shrunk(options, plan, fails) == {"fault": 1, "size": 2}


def test_an_option_that_only_moves_a_place_is_not_needed():
    options = options_of(Option("crash", range(50)), Option("overflow", range(50)), Option("shift"))

    def fails(plan):
        return {"crash", "overflow"} <= set(plan) and plan["crash"] * (1 + ("shift" in plan)) == plan["overflow"]

    plan = {"crash": 20, "overflow": 40, "shift": 1, "size": 1}
    assert shrunk(options, plan, fails) == {"crash": 0, "overflow": 0, "size": 1}


def test_a_run_that_keeps_its_best_weights_sees_a_metric_that_is_a_number():
    space = SPACES["loops"]()
    plan = {**space.options.smallest, "validate_by_epoch": 1, "stopping": 1, "nan_metric": 1, "first_nan_metric": 1}
    trace = Checker(Faulty).conforms(space.job({**plan, "keep_best": 1}).scenario, to="STOP-010")
    assert len(trace.rounds) > 1


def test_a_gan_is_held_to_its_schedule_and_its_update_ops(monkeypatch):
    job = GanRun("cyclegan", steps=(1, 2), stops=(1, 2), update_ops=True)
    GanChecker(trainlib).conforms(job)
    right = trainlib.get_sequential_train_hooks
    monkeypatch.setattr(trainlib, "get_sequential_train_hooks", lambda steps: right(trainlib.GANTrainSteps(1, 1)))
    assert [id for id, error in GanChecker(trainlib).verdicts(job) if error] == ["GANTRAIN-001", "GANOPS-002"]
