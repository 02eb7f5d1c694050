"""Multipliers, clipping and variable subsets, alone and together."""

import numpy as np
import pytest

from trainspec.harness.invariants.behaviour import ORACLE
from trainspec.spec import sources
from trainspec.spec.comparison import assert_same_trace
from trainspec.spec.features import OPTIMIZERS
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.scenario import Optimizer, restarted
from trainspec.spec.tolerances import TOLERANCES
from trainspec.suite.behaviour.scenarios import STEPS, names, scenario_of
from trainspec.suite.pairs import all_pairs

CLIPS = ["clip_each", "clip_global"]


def assert_unchanged(scenario, trace, variables):
    for step in trace:
        for name in variables:
            assert np.array_equal(step.variables[name], scenario.problem.initial[name]), (
                f"Step {step.number} changed {name}."
            )


@requirement("MULTIPLY-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("case", ["sgd-mlp", "adam-mlp", "sgd-repeated_rows", "momentum-repeated_rows-optimize_loss"])
def test_multipliers_scale_their_gradients(checker, case):
    """A multiplier scales its own variable's gradient, once, before the optimizer sees it."""
    checker.follows_oracle((scenario_of(f"{case}-multiplied"), STEPS))


@requirement("MULTIPLY-002", CORE, sources.TF_CONTRIB)
def test_multiplier_equals_rate(checker):
    """Under SGD, multiplier m at learning rate r equals learning rate r·m, step for step."""
    plain = scenario_of("mlp").but(optimizer=Optimizer("sgd", 0.375))
    multiplied = plain.but(optimizer=Optimizer("sgd", 0.125), multipliers=dict.fromkeys(plain.trained, 3.0))
    assert_same_trace(checker.run((plain, STEPS)), checker.run((multiplied, STEPS)), TOLERANCES["float32"])


@requirement("MULTIPLY-003", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("case", ["sgd-mlp", "adam-repeated_rows", "rmsprop-mlp-optimize_loss"])
def test_multiplier_zero_freezes(checker, case):
    """Multiplier 0 leaves a variable bit-identical, while the others train."""
    scenario = scenario_of(case)
    scenario = scenario.but(multipliers={scenario.trained[0]: 0.0})
    assert_unchanged(scenario, checker.follows_oracle((scenario, 4)), scenario.multipliers)


@requirement("CLIP-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("model", ["mlp", "sparse"])
def test_each_gradient_is_clipped_alone(checker, model):
    """Clipping by norm scales each gradient on its own, and only if its norm is above the limit."""
    checker.follows_oracle((scenario_of(f"{model}-clip_each"), STEPS))


@requirement("CLIP-002", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("limit", [0.125, 64.0])
@pytest.mark.parametrize("model", ["mlp", "sparse"])
def test_gradients_are_clipped_together(checker, model, limit):
    """Clipping by global norm scales all gradients by one factor, and only if that norm is above the limit."""
    checker.follows_oracle((scenario_of(model).but(clip_global_norm=limit), STEPS))


@requirement("CLIP-003", SAFETY, sources.OURS)
@pytest.mark.parametrize("clip", CLIPS)
def test_repeated_rows_clip_as_dense(checker, clip):
    """A sparse gradient that holds a row several times is clipped as its dense equivalent is."""
    checker.follows_oracle((scenario_of(f"repeated_rows-{clip}"), STEPS))


@requirement("SUBSET-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("case", [f"{optimizer}-mlp" for optimizer in OPTIMIZERS] + ["adam-batch_norm-optimize_loss"])
def test_other_variables_stay(checker, case):
    """Variables outside the trained subset stay bit-identical under every optimizer."""
    checker.needs_the_oracle()
    checker.conforms(scenario_of(f"{case}-subset"), 4, to=f"{ORACLE} MODEL-001")


AXES = OPTIMIZERS, ["batch_norm", "sparse"], ["", *CLIPS], ["", "multiplied"], ["", "subset"], ["", "decay"]
ROWS = all_pairs(*AXES)


def assert_resumes_as_oracle(checker, case):
    scenario = scenario_of(case)
    checker.follows_oracle((scenario, 3), (restarted(scenario), 8))


@requirement("COMBINE-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("case", names(ROWS))
def test_options_work_in_pairs(checker, case):
    """Any two of optimizer, model, clipping, multipliers, subset and decay work together, across a resume too."""
    assert_resumes_as_oracle(checker, case)


@requirement("COMBINE-006", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_missing_feature_hides_no_pair(checker, optimizer):
    """All the options that a target has work together, and so do the pairs that COMBINE-001 cannot reach on it."""
    checker.optional("resume")

    def is_offered(word):
        try:
            checker.needs(*scenario_of(word if word in AXES[1] else f"mlp-{word}".rstrip("-")).features)
        except Unsupported:
            return False
        return True

    checker.needs(*scenario_of(f"mlp-{optimizer}").features)
    axes = [list(filter(is_offered, axis)) or ["mlp"] for axis in AXES]
    unreached = [row for row in all_pairs(*axes, beside=ROWS) if row[0] == optimizer]
    for case in names([(optimizer, *(axis[-1] for axis in axes[1:])), *unreached]):
        print("Running", case)
        assert_resumes_as_oracle(checker, case)


@requirement("COMBINE-002", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("clip", CLIPS)
def test_multipliers_come_before_clipping(checker, clip):
    """Gradients are multiplied first and clipped second, and the global norm counts trained variables only."""
    checker.optional("train_only")
    checker.follows_oracle((scenario_of(f"mlp-multiplied-subset-{clip}"), STEPS))
