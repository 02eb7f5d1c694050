"""The parity and stream tiers, through each way to run them."""

import numpy as np
import pytest
from bigram_adapters import Bigram, Changed, Loader
from command_line import TESTS, python, trainspec

from trainspec import Example, LogProbs, Recipe, Stream
from trainspec.checker import AdapterError, NotRun, Parity, StreamReader, Unsupported, UsageError
from trainspec.harness.results import Results
from trainspec.spec.recipes import RecipeJob

RECIPE = Recipe([Example((40,), (41 + number, 50)) for number in range(4)])


def run(name, folder, *options):
    target = f"{TESTS / 'bigram_adapters.py'}:{name}"
    done = trainspec("run", "--target", target, "--json=r.json", *options, "--", "-n0", cwd=folder)
    return done, Results.read(folder / "r.json")


def outcomes(results):
    return {f"{case.requirement}[{case.case}]": case.outcome for case in results.cases}


@pytest.mark.parametrize("options", [[], ["--quick"]])
def test_a_target_gets_the_requirements_of_its_methods(tmp_path, options):
    done, results = run("Both", tmp_path, *options)
    assert done.returncode == 0, done.stdout
    assert results.checked == {"TOKEN-001", "TOKEN-002", "STREAM-001"} and results.coverage == "3 of 6"
    assert outcomes(results)["TOKEN-001[replicas]"] == "unsupported"
    assert outcomes(results)["STREAM-001[alone-ordered@loader]"] == "passed"


def test_they_come_with_the_checks(tmp_path):
    lines = ["import pytest", "from bigram_adapters import Both", "from trainspec.checks import *", "@pytest.fixture"]
    (tmp_path / "test_it.py").write_text("\n".join([*lines, "def implementation(): return Both()"]))
    done = python("-m", "pytest", "-pno:cacheprovider", "--trainspec-json=c.json", cwd=tmp_path, PYTHONPATH=str(TESTS))
    assert done.returncode == 0, done.stdout
    assert outcomes(Results.read(tmp_path / "c.json")) == outcomes(run("Both", tmp_path)[1])


def test_a_recipe_that_no_invariant_applies_to_does_not_conform():
    Parity(Bigram).conforms(RECIPE)
    with pytest.raises(NotRun, match="no invariant applies"):
        Parity(Bigram).conforms(RECIPE.but(updates=0))


def test_the_loss_is_judged_only_where_the_invariants_that_it_builds_on_are():
    class Merging(Bigram):
        features = {*Bigram.features, "lora_linear", "afterwards_merge"}

    merged = RecipeJob([RECIPE.but(lora="linear", afterwards="merge")])
    assert "TOKEN-002" in dict(Parity(Merging).verdicts(RecipeJob([RECIPE])))
    assert "TOKEN-002" not in dict(Parity(Merging).verdicts(merged))


def test_a_mean_of_means_fails_unless_it_is_declared(tmp_path):
    assert outcomes(run("MeanOfMeans", tmp_path)[1])["TOKEN-001[accumulate]"] == "failed"
    assert outcomes(run("DeclaredMeanOfMeans", tmp_path)[1])["TOKEN-001[accumulate]"] == "passed"


def test_a_deviation_holds_for_its_models_alone(tmp_path):
    entry = (
        'requirement = "TOKEN-001"\ncases = "accumulate"\nmodels = ["old"]\nkind = "failed"\nreason = "It averages."'
    )
    (tmp_path / "known.toml").write_text(f"version = 1\n[[deviation]]\n{entry}\n")
    known, results = run("ByModel", tmp_path, "--deviations=known.toml", "--model=old")
    assert known.returncode == 0 and results.target.endswith(":ByModel --model old")
    other, _ = run("ByModel", tmp_path, "--deviations=known.toml", "--model=new")
    assert other.returncode == 1 and "--model=new --deviations=known.toml -- --case" in other.stdout
    assert run("ByModel", tmp_path, "--deviations=known.toml")[0].returncode == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [([], "--model needs a --target"), ([f"--target={TESTS / 'bigram_adapters.py'}:Bigram"], "takes no --model")],
)
def test_a_model_needs_a_target_that_takes_one(tmp_path, options, words):
    done = trainspec("run", "--model=llama", *options, "--", "-n0", cwd=tmp_path)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda outcome: outcome._replace(after=outcome.before), AssertionError, "has moved no weight"),
        (lambda outcome: outcome._replace(after={"table": np.nan * outcome.after["table"]}), AssertionError, "finite"),
        (lambda outcome: outcome._replace(losses=[]), AssertionError, "It made 0 updates"),
        (lambda outcome: outcome._replace(before={}, after={}), AdapterError, "must hold the model's parameters"),
        (lambda outcome: outcome._replace(before={"other": 0}), AdapterError, "other"),
        (lambda outcome: outcome._replace(logits=[]), AdapterError, "Outcome.logits must hold"),
        (lambda outcome: outcome._replace(device="gpu"), AssertionError, "ran on the gpu"),
        (tuple, AdapterError, "must return an Outcome"),
    ],
)
def test_two_runs_do_not_agree_by_both_being_empty(change, error, words):
    with pytest.raises(error, match=words):
        Parity(Changed(change)).same_updates(RECIPE, RECIPE.but(accumulate=2, logits=True))


def test_an_adapter_is_asked_only_for_what_it_declares():
    with pytest.raises(Unsupported, match="no padding_packed"):
        Parity(Bigram).train(RECIPE.but(padding="packed"))
    with pytest.raises(Unsupported, match="no stop_after"):
        StreamReader(Loader).read(Stream(), stops=[3])
    with pytest.raises(Unsupported, match="no method train_recipe"):
        Parity(Loader).train(RECIPE)
    with pytest.raises(UsageError, match="Did you mean 'padding_packed'"):
        Parity(type("Misspelt", (Bigram,), {"features": {"padding_pack"}}))


@pytest.mark.parametrize(
    ("changes", "words"), [({"padding": "rihgt"}, "Did you mean 'right'"), ({"accumulate": 3}, "do not make 3")]
)
def test_a_wrong_recipe_is_refused(changes, words):
    with pytest.raises(ValueError, match=words):
        RECIPE.but(**changes)


class Chaotic(Bigram):
    """Its updates depend on the last bit of the arithmetic, which `perturbed` and a split both change."""

    features = Bigram.features | {"perturbed"}

    def train_recipe(self, recipe, workdir):
        outcome = super().train_recipe(recipe, workdir)
        return outcome._replace(after={"table": outcome.after["table"] + self.error(recipe)})

    def error(self, recipe):
        return 0.01 * (recipe.perturbed or recipe.accumulate > 1)


class WrongOnly(Chaotic):
    def error(self, recipe):
        return 0.01 * (recipe.accumulate > 1) + 1e-7 * recipe.perturbed


@pytest.mark.parametrize(("trainer", "error"), [(Chaotic, NotRun), (WrongOnly, AssertionError)])
def test_a_difference_that_rounding_can_make_is_neither_a_failure_nor_a_pass(trainer, error):
    with pytest.raises(error):
        Parity(trainer).same_updates(RECIPE, RECIPE.but(accumulate=2))


def test_a_misspelt_area_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import bigram_adapters\nclass Mine(bigram_adapters.Bigram): requirements = ['TOKENS-*']"
    )
    done = trainspec("run", "--target=mine.py", "--", "-n0", cwd=tmp_path, PYTHONPATH=str(TESTS))
    assert done.returncode == 2 and "'TOKENS-*' matches no requirement" in done.stderr


def test_log_probabilities_cannot_agree_by_being_empty():
    adapter = Changed(lambda outcome: outcome._replace(reference=LogProbs(np.zeros(0), np.zeros(0))))
    adapter.features = {"reference"}
    with pytest.raises(AdapterError, match="must hold log-probabilities"):
        Parity(adapter).train(RECIPE)


def test_an_unseeded_model_is_not_blamed_on_the_recipe():
    unseeded = Changed(lambda outcome: outcome._replace(before={"table": np.random.default_rng().random((96, 96))}))
    with pytest.raises(AdapterError, match="Seed the model"):
        Parity(unseeded).same_updates(RECIPE, RECIPE.but(accumulate=2))


def test_a_batch_needs_its_epoch():
    with pytest.raises(AdapterError, match=r"must yield \(epoch, examples\), not \[0, 1\]"):
        StreamReader(type("Bare", (), {"read_stream": lambda self, stream, workdir: [[0, 1]]})).read(Stream())
