"""Nothing in the harness turns an adapter's error into a pass or a skip."""

import numpy as np
import pytest
from numpy_adapters import Correct

from trainspec.checker import Checker, Unsupported, UsageError
from trainspec.suite.behaviour.scenarios import scenario_of


def test_a_crash_in_float32_is_not_tried_again_in_float64():
    class Crashes(Correct):
        def run(self, scenario, until_step, workdir):
            if scenario.problem.batch(1)["inputs"].dtype == np.float32:
                raise RuntimeError("broken in float32")
            return super().run(scenario, until_step, workdir)

    with pytest.raises(RuntimeError, match="broken in float32"):
        Checker(Crashes).follows_oracle((scenario_of("sgd-mlp"), 2))


@pytest.mark.parametrize("name", ["features", "dialect", "variants", "packages", "versions", "own_model"])
def test_a_declaration_that_raises_is_not_taken_for_none(name):
    with pytest.raises(AttributeError, match="misspelt"):
        Checker(type("Mine", (Correct,), {name: property(lambda self: self.misspelt)}))


@pytest.mark.parametrize("variants", [[Correct()], {"sound": Correct(), "broken": None}], ids=["list", "one is none"])
def test_malformed_variants_are_not_dropped(variants):
    with pytest.raises(UsageError, match="must be a dict of adapters"):
        Checker(type("Mine", (Correct,), {"variants": variants}))


def test_a_skip_while_looking_for_another_dialect_leaves_the_failure():
    def check(value):
        assert value != "inside", "the failure"
        raise Unsupported("other epsilon")

    with pytest.raises((AssertionError, Unsupported)) as caught:
        Checker(Correct).by_dialect("rmsprop_epsilon", check)
    assert caught.match("the failure")
