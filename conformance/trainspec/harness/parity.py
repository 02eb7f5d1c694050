"""Trains recipes on a target, and holds the outcomes against each other."""

from __future__ import annotations

import functools
import itertools
import tempfile
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence, cast

import numpy as np

from trainspec.harness import devices
from trainspec.harness.abilities import Abilities
from trainspec.harness.invariants.recipes import invariant as invariants
from trainspec.harness.invariants.registry import IllConditioned, Verdict
from trainspec.harness.invariants.training import Training
from trainspec.harness.replicas import in_replicas
from trainspec.harness.target import Target
from trainspec.spec import agreement
from trainspec.spec.errors import AdapterError
from trainspec.spec.outcomes import NotRun
from trainspec.spec.recipes import Outcome, Recipe, RecipeAdapter, RecipeJob
from trainspec.spec.tiers import PARITY
from trainspec.spec.tolerances import EXACT, Tolerance


class Parity(Abilities):
    """Trains a target's own model in two ways that must agree.

    `target` is an adapter with `train_recipe`, its class, or a name as for --target.
    """

    tier = PARITY

    def train(self, *segments: Recipe) -> Outcome:
        """Train each recipe in turn in one new workdir. All but the last have a `stop_at`."""
        __tracebackhide__ = True
        self.needs(*(name for recipe in segments for name in recipe.features))
        return self._train([recipe.but(device=self._device) for recipe in segments])

    def conforms(self, *segments: Recipe, to: str = "") -> None:
        """Train as `train` does, and assert each invariant that applies. Most of them train once more, in another way.

        `to` has the ids of those that the recipes are meant for. With it, no others are checked.
        It raises `NotRun` if none applies, or if rounding errors could explain a difference.
        """
        __tracebackhide__ = True
        job, asked = RecipeJob(segments), to.split()
        self._conform(itertools.islice(self.verdicts(job, asked), len(asked) or None), job, asked)

    def verdicts(self, job: RecipeJob, asked: Sequence[str] = ()) -> Iterator[Verdict]:
        """Train a job, and give the verdict of each invariant that applies."""
        self.needs(*job.features)
        run = Training(job, self.train, self._target.features, self.dialect, asked)
        return invariants.verdicts(run, lambda id: id in asked or self._target.takes(id))

    def same_updates(
        self, recipe: Recipe, *segments: Recipe, tolerance: Tolerance | None = None
    ) -> tuple[Outcome, Outcome]:
        """Assert that the segments, trained in turn, change each weight as `recipe` does. Return both outcomes."""
        __tracebackhide__ = True
        self.needs(*recipe.features)
        return self._compared(segments, lambda run: run.same_updates(recipe, tolerance))

    def same_logits(self, recipe: Recipe, other: Recipe) -> tuple[Outcome, Outcome]:
        """Assert that the two end with models that give the same logits. Return both outcomes."""
        __tracebackhide__ = True
        self.needs(*recipe.features)
        return self._compared([other.but(logits=True)], lambda run: run.same_logits(recipe))

    def _compared(self, segments: Sequence[Recipe], compare: Callable[[Training], Outcome]) -> tuple[Outcome, Outcome]:
        __tracebackhide__ = True
        run = Training(RecipeJob(segments), self.train, self._target.features, self.dialect)
        try:
            return compare(run), run.outcome
        except IllConditioned as doubt:
            raise NotRun(str(doubt)) from None

    def _train(self, segments: list[Recipe]) -> Outcome:
        __tracebackhide__ = True
        outcomes, done = [], 0
        with tempfile.TemporaryDirectory(prefix="trainspec-") as workdir:
            for recipe in segments:
                outcomes.append(self._in_each_replica(recipe, Path(workdir)))
                last = recipe.stop_at or recipe.updates
                made = len(outcomes[-1].losses)
                # A run that started again in place of resuming would end on the right weights.
                assert made == last - done, f"It made {made} updates to get from update {done} to {last}."
                done = last
        for feature, name in [("rollouts", "sampling"), ("reference", "reference")]:
            pair = getattr(outcomes[-1], name)
            if self.has(feature) and not (pair and len(pair.used) and len(pair.expected)):
                raise AdapterError(f"With the feature {feature}, Outcome.{name} must hold log-probabilities.")
        return outcomes[-1]._replace(before=outcomes[0].before)

    def _in_each_replica(self, recipe: Recipe, workdir: Path) -> Outcome:
        __tracebackhide__ = True
        train = functools.partial(_outcome_of, self._target, recipe, workdir)
        if recipe.replicas == 1 and not getattr(self._target.adapter, "needs_process_group", False):
            return train()
        first, *others = in_replicas(self._target, recipe.replicas, recipe.device, train)
        for rank, outcome in enumerate(others, 1):
            for name, weight in first.after.items():
                agreement.assert_close(outcome.after[name], weight, EXACT, f"On rank {rank}, the entries of {name}")
        return first


def _outcome_of(target: Target, recipe: Recipe, workdir: Path) -> Outcome:
    if recipe.device == devices.GPU:
        devices.make_gpu_exact()
    outcome = cast(RecipeAdapter, target.adapter).train_recipe(recipe, workdir)
    if not isinstance(outcome, Outcome):
        raise AdapterError(f"train_recipe() must return an Outcome, but returned {outcome!r:.200}.")
    if not (outcome.before and outcome.after):
        raise AdapterError("An Outcome must hold the model's parameters, from before and from after.")
    lost = sorted(outcome.before.keys() - outcome.after.keys())
    if lost and not recipe.afterwards:
        raise AdapterError(f"Outcome.before has {lost[0]}, and Outcome.after has not.")
    if recipe.logits and [len(one) for one in outcome.logits] != _lengths(recipe):
        raise AdapterError("Outcome.logits must hold an array [length, vocabulary] for each example's input_ids.")
    assert outcome.device == recipe.device, f"It was to run on the {recipe.device}, and ran on the {outcome.device}."
    assert np.isfinite(outcome.losses).all(), f"The losses are {list(outcome.losses)}."
    after = _in_float64(outcome.after)
    for name, weight in after.items():
        assert np.isfinite(weight).all(), f"{name} is not finite after training."
    return outcome._replace(before=_in_float64(outcome.before), after=after)


def _lengths(recipe: Recipe) -> list[int]:
    return [len(example.input_ids) for example in recipe.examples]


def _in_float64(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.array(weight, np.float64) for name, weight in weights.items()}
