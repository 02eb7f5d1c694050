"""Scenarios with `data`: their dialects, and the mistakes that an adapter can make with them."""

import dataclasses
import importlib.util

import pytest
from command_line import ROOT, trainspec

from faulty_trainer import Faulty
from trainspec import Curve, CutOff, EpochEnded, Logged, Saved, Validated, checks
from trainspec.harness.checker import Checker
from trainspec.harness.loading import load_target
from trainspec.spec.dialects import DIALECTS
from trainspec.spec.errors import AdapterError
from trainspec.suite.behaviour.jobs import job
from trainspec_fixtures import tables

# A target, or a fault of the NumPy trainer where no target has the dialect, and a case that shows it.
NEEDED_BY = {
    ("torch", "nadam_momentum_decay"): ("STEP-011", "mlp"),
    ("torch", "window_weighting"): ("ACCUM-004", "tokens-partial"),
    ("torch", "short_window"): ("ACCUM-006", 4),
    ("torch", "replica_weighting"): ("COMBINE-005", "tokens"),
    ("torch", "uneven_shards"): ("REPLICA-008",),
    ("torch", "schedule_counts_skips"): ("PRECISION-011", "loss_scale"),
    ("keras", "adamax_epsilon"): ("STEP-010", "mlp"),
    ("keras", "schedule_counts"): ("ACCUM-011",),
    ("keras", "second_fit"): ("STOP-017",),
    ("keras", "logged_loss"): ("LOG-001", "plain"),
    ("keras", "validated_weights"): ("VALID-012", "validate_by_epoch"),
    ("default_mode_is_min", "default_mode"): ("STOP-021", "accuracy"),
    ("transformers", "validation_draws"): ("VALID-004", "validate_by_epoch"),
    ("transformers", "min_delta_from"): ("STOP-008", "min"),
    ("ignite", "average_start"): ("MODEL-008", 1),
    ("optax", "amsgrad_maximum"): ("STEP-009", "mlp"),
    ("optax", "average_start"): ("MODEL-008", 1),
    ("examples_count_in_place_of_tokens", "window_weighting"): ("ACCUM-004", "tokens-partial"),
    ("a_tie_improves", "best_of_equals"): ("STOP-011",),
    ("log_covers_its_last_update", "logged_loss"): ("LOG-007",),
}


def check(id, checker, *arguments):
    (test,) = (test for test in vars(checks).values() if getattr(test, "requirement_id", "") == id)
    test(checker, *arguments)


@pytest.mark.parametrize(("source", "name"), NEEDED_BY)
def test_an_undeclared_dialect_is_named(source, name):
    if "_" in source:
        checker = Checker(Faulty(source))
    elif importlib.util.find_spec(source) and (source != "keras" or hasattr(importlib.import_module(source), "ops")):
        checker = Checker(load_target(source))
    else:
        pytest.skip(f"needs {source}")
    id, *arguments = NEEDED_BY[source, name]
    checker.dialect[name] = DIALECTS[name][0]
    with pytest.raises(AssertionError, match=f"would match with the dialect {{'{name}': "):
        check(id, checker, *arguments)


def test_trainlibs_gan_needs_its_dialect():
    if not importlib.util.find_spec("tensorflow") or not load_target("trainlib").variants_for("RIVALS-003"):
        pytest.skip("needs trainlib's fit")
    checker = Checker(load_target("trainlib").variant("fit"))
    checker.dialect["rival_mode"] = "inference"
    with pytest.raises(AssertionError, match=r"would match with the dialect \{'rival_mode': 'training'\}"):
        check("RIVALS-003", checker)


class Immortal(Faulty):
    def run(self, scenario, until_step, workdir):
        return super().run(scenario.but(cut_after=None), until_step, workdir)


def test_a_run_that_is_not_cut_off_is_refused():
    with pytest.raises(AdapterError, match="was to die after 6 micro-batches"):
        Checker(Immortal("optimizer_state_not_saved")).fit(job("adam-save_by_epoch"), cuts=[6])


class Hasty(Faulty):
    def run(self, scenario, until_step, workdir):
        return super().run(scenario, 1, workdir)


def test_a_run_that_leaves_work_out_does_not_fit_the_oracle():
    with pytest.raises(AssertionError, match="examples 4-23 were never trained"):
        Checker(Hasty()).fits_oracle(job("plain"))
    with pytest.raises(AssertionError, match="With a limit of 3 steps, it made 1 updates"):
        Checker(Hasty()).fits_oracle(job("plain", epochs=None), until_step=3)


def test_a_long_run_is_not_taken_for_an_endless_one():
    checker = Checker(Faulty())
    assert len(checker.fit(job("plain", epochs=60)).steps) == 360
    wide = job("plain", problem=tables.mlp(256), accumulate=64, epochs=None)
    assert len(checker.fit(wide, until_step=1).batches) == 64


class Endless(Faulty):
    def run(self, scenario, until_step, workdir):
        while True:
            yield from super().run(scenario, until_step, workdir)


def test_an_endless_run_is_ended():
    with pytest.raises(AssertionError, match="had not ended after"):
        Checker(Endless()).fit(job("plain", epochs=1))


@pytest.mark.parametrize("kind", [EpochEnded, Validated, Logged, Saved])
def test_a_missing_kind_of_event_is_named(kind):
    class Forgetful(Faulty):
        def run(self, *arguments):
            return [each for each in super().run(*arguments) if not isinstance(getattr(each, "event", each), kind)]

    with pytest.raises(AssertionError, match=f"gave no {kind.__name__} event"):
        Checker(Forgetful()).fit(job("validate_by_epoch-save_by_epoch", log_every=1))


def test_a_later_difference_says_where_the_resume_was():
    with pytest.raises(AssertionError, match=r"at step 13, .* The run was resumed after step 6"):
        Checker(Faulty("resumed_epoch_counted_twice")).fits_oracle(
            job("save_by_epoch", epochs=3, curve=Curve("piecewise", boundaries=(3,), unit="epoch")), cuts=[6]
        )


class Raising(Faulty):
    """Raises `error` in any leg for which `when(scenario, is_resumed)` holds."""

    def __init__(self, error, when):
        super().__init__()
        self._error, self._when = error, when

    def run(self, scenario, until_step, workdir):
        if self._when(scenario, any(workdir.iterdir())):
            raise self._error
        return super().run(scenario, until_step, workdir)


@pytest.mark.parametrize("id", ["STOP-020", "STOP-021"])
def test_only_an_error_about_the_missing_mode_is_a_refusal(id):
    def has_no_mode(scenario, is_resumed):
        return scenario.validation.mode is None

    check(id, Checker(Raising(ValueError("Is a higher accuracy better?"), has_no_mode)), "accuracy")
    with pytest.raises(KeyError):
        check(id, Checker(Raising(KeyError(None), has_no_mode)), "accuracy")
    with pytest.raises(KeyError):
        check(id, Checker(Raising(KeyError("accuracy"), lambda *_: True)), "accuracy")


class RefusesEdits(Faulty):
    def run(self, scenario, until_step, workdir):
        note, script = workdir / "script", repr((scenario.optimizer, scenario.problem.declared))
        if note.exists() and note.read_text() != script:
            raise ValueError("The checkpoint is another script's.")
        note.write_text(script)
        return super().run(scenario, until_step, workdir)


def test_only_an_error_about_the_edit_is_a_refusal():
    names = ("query", "value")
    check("RESUME-031", Checker(RefusesEdits("any_optimizers_state_is_loaded")), "rmsprop", "momentum")
    check("RESUME-032", Checker(RefusesEdits("weights_load_by_position")), names)
    for when in [lambda scenario, is_resumed: is_resumed, lambda scenario, is_resumed: scenario.problem.reordered]:
        with pytest.raises(ValueError, match="broken"):
            check("RESUME-032", Checker(Raising(ValueError("broken"), when)), names)


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        (("STOP-023", "validate_by_update"), {"best_files": None}, "must hold the weights"),
        (("STOP-023", "validate_by_update"), {"best_files": {"best.gz": b"compressed"}}, "must hold the weights"),
        (("DATA-016", "plain"), {"noise": None}, "one number of `noise` per example"),
        (("RESUME-034", "epoch_end"), {"noise": None}, "one number of `noise` per example"),
    ],
)
def test_missing_evidence_is_no_pass(case, changes, words):
    class Silent(Faulty):
        def run(self, *arguments):
            try:
                return self._without_evidence(super().run(*arguments))
            except CutOff as cut:
                raise CutOff(self._without_evidence(cut.events)) from None

        def _without_evidence(self, events):
            events = [getattr(each, "event", each) for each in events]
            return [dataclasses.replace(each, **changes) if hasattr(each, *changes) else each for each in events]

    with pytest.raises(AdapterError, match=words):
        check(case[0], Checker(Silent()), case[1])


def test_validation_that_is_not_shuffled_is_no_pass():
    class InOrder(Faulty):
        def run(self, scenario, *arguments):
            return super().run(scenario.but(validation=scenario.validation._replace(shuffle=False)), *arguments)

    with pytest.raises(AdapterError, match="must not come in the table's order"):
        check("RESUME-035", Checker(InOrder()), "epoch_end")


MINE = """
from faulty_trainer import Faulty

class Other(Faulty):
    def __init__(self):
        super().__init__()
        self.requirements = {requirements!r}

class Mine(Faulty):
    features = Faulty.features - {{"accumulate"}}
    variants = {{"other": Other()}}
"""


@pytest.mark.parametrize(
    ("requirements", "status", "said"),
    [
        (["ACUM-*"], 2, "'ACUM-*' matches no requirement"),
        ("STOP-001", 0, "core: 4 passed"),
        ([], 0, "Unchecked requirements most often need: accumulate (2)."),
    ],
)
def test_variants_and_features_that_check_nothing_are_named(tmp_path, requirements, status, said):
    (tmp_path / "mine.py").write_text(MINE.format(requirements=requirements))
    cases = ["--case=ACCUM-001", "--case=ACCUM-002", "--case=STOP-001"]
    done = trainspec("run", "--target", "mine.py", "--", "-n0", *cases, cwd=tmp_path, PYTHONPATH=str(ROOT / "ci"))
    assert done.returncode == status and said in done.stdout + done.stderr, done.stdout + done.stderr
