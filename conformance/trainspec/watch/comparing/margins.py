"""Tells a real difference between two runs from rounding, and says when it cannot.

No fixed tolerance can. Adam turns a gradient that is pure rounding error into full-sized updates, and the gradient
jumps when rounding takes a ReLU across zero. So margins are measured, by reruns whose weights are perturbed.
"""

from __future__ import annotations

import numpy as np

from trainspec.spec import tolerances
from trainspec.watch.comparing.gaps import VALUE, Course, Excess, Key, first_excess, gaps_between, rounding_of
from trainspec.watch.comparing.replay import Noise, Replay
from trainspec.watch.comparing.snapshots import GRADIENT, LOSS, STATE, UPDATE, finite
from trainspec.watch.summaries import SUMS, variable_of

# The reruns are a small sample of what rounding can do.
_SAFETY = 8
# Rounding is unlikely to move a weight by so many ULPs.
_UNLIKELY_ULPS = 64
# However wide its margin, a variable whose updates differ by more than this share of their sum is not called equal.
_RESOLUTION = 0.02
# A change of this share in a gradient should show.
COARSE = 0.05


class Margins:
    """How far a replay may differ from its recording. `accepted` is the share that the user accepts, if any."""

    def __init__(self, replay: Replay, accepted: float | None) -> None:
        self.replay, self._accepted = replay, accepted
        self.gaps = gaps_between(replay.expected, replay.actual, replay.precision.norm)
        self._steps = min(len(replay.expected), len(replay.actual))
        self._noise: Noise = {key: np.zeros((self._steps, 2)) for key in self.gaps}
        self._typical = np.zeros(self._steps)
        self._absolute = 0.0
        self._is_strained = False
        # Other arithmetic shows in the first gradient. What comes after an exact update is therefore a change.
        self._may_be_rounding = np.ones(self._steps, bool)
        inexact = np.flatnonzero(sum(gap.error for gap in self.gaps.values()))
        if replay.sees_gradients and inexact.size and inexact[0]:
            self._may_be_rounding[inexact[0]] = False

    def is_identical(self, stage: str = "") -> bool:
        return not any(gap.error.any() for key, gap in self.gaps.items() if stage in ("", key[0]))

    def first_excess(self) -> Excess | None:
        """By the margins that have been measured so far."""
        return first_excess(self.gaps, self.replay.precision, self._margin)

    def _margin(self, key: Key) -> Course:
        stage, name = key
        # A value is as far off as all its updates together.
        margin = np.cumsum(self._rounding((UPDATE, name))) if stage == VALUE else self._rounding(key)
        # Where values are compared too, they keep the accepted updates from adding up.
        is_of_value = stage == UPDATE and VALUE in self.replay.precision.tolerances
        return margin + (self._accepted or 0.0) * self.gaps[(VALUE, name) if is_of_value else key].size

    def _rounding(self, key: Key) -> Course:
        noise = self._noise[key][:, 0]
        # A flip stays in a free run. In an anchored one it passes, and widens only its own steps.
        spread = np.maximum(noise, np.median(noise)) if self.replay.is_anchored else np.maximum.accumulate(noise)
        measured = _SAFETY * np.maximum(spread, self._typical * self.gaps[key].size) * self._is_computed(key[0])
        return measured + rounding_of(self.gaps, key, self.replay.precision) + self._absolute

    def _is_computed(self, stage: str) -> Course:
        """The start, the data and the learning rate do not follow from the weights."""
        return self._may_be_rounding & (stage in (LOSS, GRADIENT, UPDATE, VALUE, STATE))

    def measure(self) -> Excess | None:
        """The first difference that no perturbation explains. Reruns are made only while one is unexplained."""
        replay, found = self.replay, self.first_excess()
        if replay.sees_gradients and (
            self._accepted is not None or not found or not self._is_computed(found.stage)[found.at]
        ):
            return found
        if replay.recorded_noise is None:
            # Where this environment's sums cancel exactly, the other's may leave a trace.
            self._absolute = replay.precision.tolerances[LOSS].absolute
        first, *others = replay.perturbations
        self._widen(replay.recorded_noise or replay.noise(first, self._steps))
        found = self.first_excess()
        # A real change mostly shows at once, so the first reruns stop where the first difference is.
        for horizon in (found.at + 1 if found else 0, self._steps):
            for perturbation in others:
                if found is None or found.at >= horizon:
                    break
                self._is_strained |= abs(perturbation.ulps) >= _UNLIKELY_ULPS
                self._widen(replay.noise(perturbation, horizon))
                found = self.first_excess()
            if found is None or found.at < horizon:
                break
        return found

    def _widen(self, noise: Noise) -> None:
        shares = []
        for key in noise.keys() & self._noise.keys():
            known = self._noise[key][: len(noise[key])]
            np.maximum(known, finite(noise[key][: self._steps]), out=known)
            if key[0] == GRADIENT:
                shares.append(np.maximum.accumulate(self.gaps[key]._replace(error=self._noise[key][:, 0]).share))
        if shares:  # Rounding may take a ReLU across zero in one layer here, and in another there.
            self._typical = np.sort(shares, 0)[len(shares) * 3 // 4]

    def first_coarse(self) -> int | None:
        """The index of the first update in which rounding could hide a change in the gradient."""
        return next((int(at) for at in np.flatnonzero(_SAFETY * self._typical > COARSE)), None)

    def doubt(self, strict: bool) -> str:
        """Why runs that are within their margins cannot be called equal, or "".

        Args:
            strict: No unit can have flipped, so each variable must agree as closely as an update can.
        """
        if self.replay.sees_gradients:
            coarse = self.first_coarse()
            is_coarse = coarse is not None and self.replay.actual[coarse].step == 1
            return "Rounding alone moves the first gradient so far that a change could hide in it." if is_coarse else ""
        closest, any_moved = np.full(self._steps, np.nan), False
        unresolved = []
        for name in (name for stage, name in self.gaps if stage == UPDATE):
            gap, variable = self.gaps[UPDATE, name], variable_of(name)
            moved, is_weight = gap.total_size, variable in self.replay.weights
            off = np.where(gap.error > (self._accepted or 0.0) * self.gaps[VALUE, name].size, gap.total_error, 0)
            if is_weight:
                any_moved |= bool(moved.any())
                closest = np.fmin(closest, off / np.where(moved > 0, moved, np.nan))
            noise = self._noise[UPDATE, name][:, 1].sum()
            # Of a weight, only an update that is itself rounding error is excused. Other state follows the weights.
            is_excused = off.sum() <= _SAFETY * noise and (not is_weight or noise >= moved.sum() / 2)
            # A few entries whose sign flips weigh far more in the sums than in the sample.
            is_spare = not strict and name.endswith(SUMS) and self.gaps[UPDATE, variable].size.any()
            limit = tolerances.UPDATE.relative if strict else _RESOLUTION
            if off.sum() > limit * moved.sum() and not (is_excused or is_spare):
                unresolved.append(f"The updates of {variable} differ by {off.sum() / moved.sum():.2%}")
        if not any_moved:
            return "No weight moves in the recorded steps, so a change would not show. Record more --steps."
        for at in np.flatnonzero(np.nan_to_num(closest) > tolerances.UPDATE.relative)[:1]:
            unresolved.append(f"In step {at + 1} every weight's update differs, by {closest[at]:.2%} or more")
        if self._is_strained:
            unresolved.append("The updates differ by more than rounding is likely to make them")
        advice = "A change could do that, and so could rounding. Use a wider float type, or accept it with --tolerance."
        return f"{unresolved[0]}. {advice}" if unresolved else ""
