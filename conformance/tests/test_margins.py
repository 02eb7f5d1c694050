"""The comparer on traces made by hand: what it calls rounding, a change, or beyond telling."""

import numpy as np
import pytest

from trainspec.watch.compare import judge_replay
from trainspec.watch.comparing.replay import Incomparable
from trainspec.watch.comparing.snapshots import GRADIENT, Snapshot
from trainspec.watch.runners.script.runner import ScriptReplay

SIZES = np.array([100.0, 10, 1, 1, 1])


def trace(factors):
    return [Snapshot("SGD", at + 1, {GRADIENT: {"w": np.array([one])}}) for at, one in enumerate(SIZES * factors)]


class Made(ScriptReplay):
    """Its gradients are the recorded ones times `factors`, and a perturbation moves them by the share `noise`."""

    def __init__(self, factors, noise):
        self.expected, self.actual, self.notes, self._share = trace(1.0), trace(np.array(factors)), [], noise

    def check_comparable(self):
        pass

    def noise(self, perturbation, steps):
        return {(GRADIENT, "w"): np.full((steps, 1), self._share)}


def first_step(factors, noise, tolerance=None):
    difference = judge_replay(Made(factors, noise), "", tolerance).difference
    return difference and difference.step


def test_a_difference_counts_beyond_eight_times_the_noise():
    assert first_step([1.007] * 5, noise=1e-3) is None
    assert first_step([1.009] * 5, noise=1e-3) == 1


def test_the_noise_of_a_large_early_gradient_hides_no_late_change():
    assert first_step([1.001, 1.001, 1.001, 1.02, 1.02], noise=1e-3) == 4


def test_a_difference_after_exact_steps_is_no_rounding():
    assert first_step([1, 1, 1.001, 1.001, 1.001], noise=1e-3) == 3


def test_a_tolerance_takes_the_place_of_the_noise():
    assert first_step([1.005] * 5, noise=1e-3, tolerance=0.001) == 1
    assert first_step([1.05] * 5, noise=1e-3, tolerance=0.1) is None


def test_rounding_that_could_hide_a_change_gives_no_verdict():
    with pytest.raises(Incomparable, match="a change could hide"):
        first_step([1.01] * 5, noise=0.01)
