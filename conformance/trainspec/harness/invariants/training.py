"""A job of the parity tier, and the ways to hold it against the same training done in another way."""

from __future__ import annotations

import dataclasses
from typing import Callable, Collection, Mapping

import numpy as np

from trainspec.harness.invariants.registry import IllConditioned, Subject
from trainspec.spec import agreement
from trainspec.spec.agreement import gap
from trainspec.spec.dialects import Dialect
from trainspec.spec.errors import AdapterError
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.recipes import Outcome, Recipe, RecipeJob
from trainspec.spec.tolerances import EXACT, NOISE_MARGIN, TOLERANCES, Tolerance


class Training(Subject):
    """`train` trains segments on the target. `outcome` is that of the job's own."""

    def __init__(
        self,
        job: RecipeJob,
        train: Callable[..., Outcome],
        features: Collection[str],
        dialect: Dialect,
        asked: Collection[str] = (),
    ) -> None:
        self.job, self.train, self.features, self.dialect, self.asked = job, train, features, dialect, asked
        self.recipe = job.segments[-1]
        self.outcome = train(*job.segments)

    def lacking(self, id: str, need: str) -> AssertionError:
        """Here that follows from the recipe and from what the target declares."""
        raise Unsupported(f"use for {id}, which needs {need}")

    def same_updates(self, recipe: Recipe, tolerance: Tolerance | None = None) -> Outcome:
        """Assert that the job changes each weight as `recipe` does. Return that recipe's outcome."""
        __tracebackhide__ = True
        got, expected = self.outcome, self.train(recipe)
        how, tolerance = _with(recipe, *self.job.segments), tolerance or TOLERANCES[recipe.dtype]
        agreement.assert_same_names(got.after, expected.after, how)
        for name, weight in expected.before.items():
            if not np.array_equal(weight, got.before.get(name, weight)):
                raise AdapterError(f"Two runs began with different values of {name}. Seed the model's initialization.")
        ours, theirs = agreement.updates_of(got), agreement.updates_of(expected)
        names = agreement.differing_updates(ours, theirs, expected.after, tolerance, recipe.dtype)
        if names and tolerance != EXACT:
            self._rule_out_rounding(recipe, {name: (ours[name], theirs[name]) for name in names}, agreement.updates_of)
        assert not names, f"{how}, {agreement.describe_updates(ours, theirs, names, tolerance)}"
        return expected

    def same_logits(self, recipe: Recipe) -> Outcome:
        """Assert that the job ends with a model that gives the logits of `recipe`'s. Return that recipe's outcome."""
        __tracebackhide__ = True
        recipe = recipe.but(logits=True)
        got, expected = self.outcome, self.train(recipe)
        ours, theirs = agreement.all_logits(got), agreement.all_logits(expected)
        try:
            agreement.assert_close(ours, theirs, TOLERANCES[recipe.dtype], f"{_with(recipe, self.recipe)}, the logits")
        except AssertionError:
            if ours.shape == theirs.shape:
                self._rule_out_rounding(recipe, {"": (ours, theirs)}, lambda one: {"": agreement.all_logits(one)})
            raise
        return expected

    def _rule_out_rounding(
        self,
        recipe: Recipe,
        differing: Mapping[str, tuple[np.ndarray, np.ndarray]],
        arrays_of: Callable[[Outcome], Mapping[str, np.ndarray]],
    ) -> None:
        """A deep or sharply gated model can amplify rounding past the tolerance. Then nothing can be told."""
        if "perturbed" in self.features:
            noisy = arrays_of(self.train(recipe.but(perturbed=True)))
            if all(
                gap(got, right) <= NOISE_MARGIN * gap(noisy[name], right) for name, (got, right) in differing.items()
            ):
                raise IllConditioned("this model amplifies rounding errors so much that two runs cannot be compared")


def _with(recipe: Recipe, *others: Recipe) -> str:
    """What sets the others apart, as in "With accumulate=2"."""
    names = [field.name for field in dataclasses.fields(Recipe) if field.name != "examples"]
    changes = [(name, getattr(other, name)) for other in others for name in names]
    words = dict.fromkeys(f"{name}={value!r}" for name, value in changes if value != getattr(recipe, name))
    return f"With {', '.join(words) or 'other examples'}"
