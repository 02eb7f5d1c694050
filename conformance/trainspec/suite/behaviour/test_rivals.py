"""A GAN, trained by the framework's own means."""

import numpy as np
import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, requirement
from trainspec.spec.settings import Rivals
from trainspec.suite.behaviour.jobs import job
from trainspec_fixtures import tables

each_ratio = pytest.mark.parametrize("ratio", [Rivals(1, 1), Rivals(3, 1), Rivals(1, 2)], ids="{0[0]}to{0[1]}".format)


def gan(ratio=None, case="sgd"):
    return job(case, problem=tables.gan(), rivals=ratio or Rivals())


def moved_by_each_step(trace, is_counted):
    """The networks in which each update changed one of the counted variables."""
    states = [trace.scenario.problem.initial, *(step.variables for step in trace.steps)]
    return [
        sorted(
            {name.partition("_")[0] for name in old if is_counted(name) and not np.array_equal(old[name], new[name])}
        )
        for old, new in zip(states, states[1:])
    ]


def assert_own_turn(trace, is_counted):
    found, wanted = moved_by_each_step(trace, is_counted), map(trace.scenario.rivals.role_after, range(12))
    assert found == [[role] for role in wanted], f"The updates changed, in turn: {found}."


@requirement("RIVALS-001", CORE, sources.TF_GAN)
@each_ratio
def test_each_update_moves_its_own_weights(checker, ratio):
    """The networks take their steps in the given ratio, across epochs too, and none touches the other's weights."""
    checker.optional("batch_norm")
    assert_own_turn(checker.fit(gan(ratio, "momentum")), lambda name: "moving_" not in name)


@requirement("RIVALS-002", CORE, sources.TF_GAN)
def test_each_update_moves_its_own_statistics(checker):
    """An update of one network leaves the other's moving statistics as they are."""
    assert_own_turn(checker.fit(gan()), lambda name: "moving_" in name)


@requirement("RIVALS-003", CORE, sources.TF_GAN)
def test_no_gradient_leaks(checker):
    """The gradient that passes through the critic in the generator's update does not reach the critic's next one."""
    checker.optional("batch_norm")
    checker.fits_oracle(gan())


@requirement("RIVALS-004", CORE, sources.paper("Kingma and Ba, arXiv:1412.6980"))
@each_ratio
def test_each_optimizer_keeps_its_own_count(checker, ratio):
    """Each network's optimizer corrects its bias by its own number of updates."""
    checker.optional("batch_norm")
    checker.fits_oracle(gan(ratio, "adam"))
