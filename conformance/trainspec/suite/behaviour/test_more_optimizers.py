"""Later optimizers, weight decay, and learning rates for groups of variables."""

import numpy as np
import pytest

from trainspec.spec import sources
from trainspec.spec.features import MORE_OPTIMIZERS
from trainspec.spec.requirement import CORE, requirement
from trainspec.spec.scenario import restarted
from trainspec.spec.settings import Curve
from trainspec.suite.behaviour.jobs import job
from trainspec.suite.behaviour.scenarios import CLIP, STEPS, scenario_of

GROUPS = {"hidden/kernel": 0.25, "hidden/bias": 0.25, "output/bias": 2.0}
each_model = pytest.mark.parametrize("model", ["mlp", "sparse"])


def assert_follows_its_formula(checker, name, model):
    checker.follows_oracle((scenario_of(f"{name}-{model}"), STEPS))


@requirement("STEP-005", CORE, sources.docs("PyTorch's AdamW"))
@pytest.mark.parametrize("decay", [0.0, 2.0])
def test_adamw(checker, decay):
    """AdamW decays each weight by the learning rate times the decay, apart from its moments. With 0 it is Adam."""
    checker.follows_oracle((scenario_of("adamw-mlp").but(weight_decay=decay), STEPS))


@requirement("STEP-006", CORE, sources.OPTIMIZERS)
def test_exclusions_from_decay(checker):
    """Biases and gains that are excluded from weight decay follow plain Adam, while the rest are decayed."""
    checker.optional("batch_norm")
    checker.fits_oracle(job("batch_norm-weight_decay"))


@requirement("STEP-007", CORE, sources.report("huggingface/transformers#35927"))
@pytest.mark.parametrize("which", ["biases", "first_gain", "all_gains"])
@pytest.mark.parametrize("model", ["batch_norm", "tokens"])
def test_excluded_variables_ignore_the_decay(checker, model, which):
    """The first update of a bias, or of any normalisation layer's gain, is the same with and without weight decay."""
    scenario = job(f"{model}-weight_decay", epochs=1, batch_size=24)
    decayed, plain = (checker.fit(each).steps[0].variables for each in (scenario, scenario.but(weight_decay=0.0)))
    names = [name for name in plain if name.endswith(("/bias", "/beta") if which == "biases" else "/gamma")]
    moved = [name for name in names if not np.array_equal(decayed[name], plain[name])]
    assert not set(moved) & set(names[:1] if which == "first_gain" else names), f"Weight decay moved {moved}."
    assert any(not np.array_equal(decayed[name], plain[name]) for name in plain), "Weight decay moved nothing."


@requirement("STEP-008", CORE, sources.OPTIMIZERS)
@each_model
def test_nesterov(checker, model):
    """Nesterov momentum steps by the gradient and the new velocity."""
    assert_follows_its_formula(checker, "nesterov", model)


@requirement("STEP-009", CORE, sources.paper("Reddi et al., arXiv:1904.09237"))
@each_model
def test_amsgrad(checker, model):
    """AMSGrad divides by the largest second moment so far."""
    assert_follows_its_formula(checker, "amsgrad", model)


@requirement("STEP-010", CORE, sources.paper("Kingma and Ba, arXiv:1412.6980"))
@each_model
def test_adamax(checker, model):
    """Adamax divides by a decaying maximum of the gradient's magnitude, which needs no correction."""
    assert_follows_its_formula(checker, "adamax", model)


@requirement("STEP-011", CORE, sources.paper("Dozat, Incorporating Nesterov Momentum into Adam"))
@each_model
def test_nadam(checker, model):
    """Nadam looks one step ahead with its momentum, on the dialect's schedule."""
    assert_follows_its_formula(checker, "nadam", model)


@requirement("STEP-012", CORE, sources.paper("Zeiler, arXiv:1212.5701"))
@each_model
def test_adadelta(checker, model):
    """Adadelta scales by its past updates, as they were before the learning rate was applied."""
    assert_follows_its_formula(checker, "adadelta", model)


@requirement("STEP-013", CORE, sources.paper("Chen et al., arXiv:2302.06675"))
@each_model
def test_lion(checker, model):
    """Lion steps by the sign of one blend of momentum and gradient, and keeps another."""
    assert_follows_its_formula(checker, "lion", model)


@requirement("STEP-014", CORE, sources.paper("You et al., arXiv:1904.00962"))
@pytest.mark.parametrize("model", ["mlp", "batch_norm"])
def test_lamb(checker, model):
    """LAMB scales each variable's Adam step to that variable's norm, unless the norm is 0."""
    assert_follows_its_formula(checker, "lamb", model)


@requirement("STEP-015", CORE, sources.paper("Zhuang et al., arXiv:2010.07468"))
@each_model
def test_adabelief(checker, model):
    """AdaBelief measures the gradient against the first moment as it is after this step."""
    assert_follows_its_formula(checker, "adabelief", model)


@requirement("STEP-016", CORE, sources.OPTIMIZERS)
@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_group_rates(checker, optimizer):
    """Each group of variables is trained at its own learning rate."""
    checker.follows_oracle((scenario_of(f"{optimizer}-mlp").but(group_rates=GROUPS), STEPS))


@requirement("STEP-017", CORE, sources.OPTIMIZERS)
def test_schedule_scales_every_group(checker):
    """A schedule scales every group's own learning rate, in its warm-up, after it, and across a resume."""
    checker.optional("linear", "warmup", "resume")
    scenario = scenario_of("mlp").but(group_rates=GROUPS, curve=Curve("linear", warmup=4))
    checker.follows_oracle((scenario, 5), (scenario, STEPS))


@requirement("STEP-018", CORE, sources.OPTIMIZERS)
def test_decay_follows_the_schedule(checker):
    """Weight decay is scaled by the scheduled learning rate, not by the initial one."""
    checker.optional("linear")
    checker.follows_oracle((scenario_of("adamw-mlp").but(weight_decay=2.0, curve=Curve("linear", STEPS)), STEPS))


@requirement("RESUME-030", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("optimizer", MORE_OPTIMIZERS)
def test_later_optimizers_resume(checker, optimizer):
    """Each of the later optimizers resumes with all of its state, such as AMSGrad's maximum and Nadam's product."""
    scenario = scenario_of(f"{optimizer}-mlp")
    checker.follows_oracle((scenario, 5), (restarted(scenario), STEPS))


@requirement("CLIP-004", CORE, sources.OPTIMIZERS)
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_clipping_by_value(checker, optimizer):
    """Clipping by value limits each entry of a gradient, on both sides, before the optimizer sees it."""
    checker.follows_oracle((scenario_of(f"{optimizer}-mlp").but(clip_value=CLIP / 4), STEPS))
