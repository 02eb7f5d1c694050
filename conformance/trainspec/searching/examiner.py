"""The part of a search that runs in a worker process, beside the target."""

from __future__ import annotations

import argparse
import collections
import re
import unittest
from typing import Callable, Iterator, NamedTuple, Sequence

import pytest

from trainspec.harness import devices, failures
from trainspec.harness.cases import info_of
from trainspec.harness.exchange import TargetInfo
from trainspec.harness.failures import Failure
from trainspec.harness.invariants.behaviour import ORACLE
from trainspec.harness.invariants.registry import IllConditioned, Verdict
from trainspec.harness.judge import deviations_of
from trainspec.harness.known import Known
from trainspec.harness.options import device_of
from trainspec.harness.target import FEATURES, Target
from trainspec.harness.without_hypothesis import stub_if_missing
from trainspec.searching.options import Options, Plan
from trainspec.searching.spaces.behaviour import OnGivenBatches
from trainspec.searching.spaces.gans import Gans
from trainspec.searching.spaces.loops import Loops
from trainspec.searching.spaces.recipes import Recipes
from trainspec.searching.spaces.space import Space, module_source
from trainspec.spec.errors import UsageError, suggestion
from trainspec.spec.outcomes import FAILED, NOT_RUN, outcome_of_skip
from trainspec.spec.requirement import catalogue
from trainspec.spec.tiers import BEHAVIOUR, PARITY
from trainspec.suite.gan_runs import GanRun

_OPTION_NAMES = {option.name for kind in (Loops, OnGivenBatches, Gans, Recipes) for option in kind.all_options}
# How often each kind of space is drawn from. A language model's run takes some ten times as long as the others.
_WEIGHTS: dict[Callable[[Target, str], Space], float] = {Loops: 20, OnGivenBatches: 4, Gans: 2, Recipes: 0.5}


class Symptom(NamedTuple):
    """How a run fails. `words` tell apart the failures that end a run before any invariant is checked."""

    requirement: str
    kind: str = FAILED
    words: str = ""


class Trial(NamedTuple):
    """What running one scenario gave.

    Attributes:
        held: The ids of the invariants that applied, and held.
        is_discarded: Whether numbers differed that rounding errors could explain.
        skipped: Its outcome and the reason, if it was unsupported or could not be run.
    """

    broken: dict[Symptom, Failure]
    held: tuple[str, ...] = ()
    is_discarded: bool = False
    skipped: tuple[str, str] | None = None

    @staticmethod
    def ending_in(failure: Failure) -> Trial:
        # Without its numbers, paths, lists and sets, or the RuntimeError that brings it from a replica's process.
        words = re.sub(r"RuntimeError: |\[.*\]|\{.*|0x\w+|[\d.]+|/\S+", "", failure.message.partition("\n")[0])[:80]
        return Trial({Symptom(ORACLE, failure.kind, words or failure.kind): failure})


class Domain(NamedTuple):
    """A space, as the process that steers the search knows it."""

    variant: str
    options: Options
    weight: float


class Description(NamedTuple):
    """`left_out` are the variants that are not searched."""

    target: TargetInfo
    domains: list[Domain]
    left_out: list[str]


class Examiner:
    """A space goes by its index in `Description.domains`."""

    def __init__(self, target: Target, options: argparse.Namespace) -> None:
        self._target, self._options, self._device = target, options, device_of(options)
        target.check_requirements()
        if self._device == devices.GPU:
            devices.require_framework_gpu()
        stub_if_missing()
        self._info = info_of(target, options, has_variant_cases=True)
        self._kinds = list(self._kinds_of_spaces())
        self._spaces = [kind(target.variant(name) if name else target, self._device) for name, kind in self._kinds]
        deviations = deviations_of(self._info, self._device)
        known = {*FEATURES[BEHAVIOUR], *FEATURES[PARITY], *_OPTION_NAMES}
        for name in {name for entry in deviations for name in entry.features} - known:
            raise UsageError(f"{self._info.deviations} has the unknown feature {name!r}. {suggestion(name, known)}")
        self._known = {name: Known(target, name, deviations, self._device) for name, _ in self._kinds}

    def _kinds_of_spaces(self) -> Iterator[tuple[str, Callable[[Target, str], Space]]]:
        target = self._target
        by_tier = {
            tier: [id for id, entry in catalogue().items() if entry.tier == tier] for tier in (BEHAVIOUR, PARITY)
        }
        # A variant that names its requirements may report too little for the others.
        for name in target.variants_for(ORACLE):
            if all(name in target.variants_for(id) for id in by_tier[BEHAVIOUR]):
                yield name, OnGivenBatches
                if "data" in (target.variant(name) if name else target).features:
                    yield name, Loops
        for name in dict.fromkeys(name for id in by_tier[PARITY] for name in target.variants_for(id)):
            yield name, Recipes
        if self._device == devices.CPU and all(name in target.api for name in GanRun().names):
            yield "", Gans

    def describe(self) -> Description:
        # The variants of one kind share its weight by how many requirements each answers for.
        taken = collections.Counter(name for id in catalogue() for name in self._target.variants_for(id))
        totals = {kind: sum(taken[name] for name, other in self._kinds if other is kind) for kind in _WEIGHTS}
        domains = [
            Domain(name, space.options, _WEIGHTS[kind] * taken[name] / totals[kind])
            for (name, kind), space in zip(self._kinds, self._spaces)
        ]
        return Description(self._info, domains, sorted(set(taken) - set(self._known) - {""}))

    def run(self, space: int, plan: Plan, asked: Sequence[str] = ()) -> Trial:
        verdicts: list[Verdict] = []
        broken: dict[Symptom, Failure] = {}
        skipped = NOT_RUN, "no invariant applies"
        # An invariant may run the target again, and what has been found by then stands.
        try:
            for verdict in self._spaces[space].verdicts(plan, asked):
                verdicts.append(verdict)
        except (unittest.SkipTest, pytest.skip.Exception) as skip:
            skipped = outcome_of_skip(str(skip))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit raises no Exception.
            broken = Trial.ending_in(failures.describe(error, None)).broken
        if not (verdicts or broken):
            return Trial({}, skipped=skipped)
        broken.update({Symptom(id): failures.describe(e, None) for id, e in verdicts if isinstance(e, AssertionError)})
        held = tuple(id for id, error in verdicts if error is None)
        return Trial(broken, held, any(isinstance(error, IllConditioned) for _, error in verdicts))

    def likely_needs(self, space: int, plan: Plan, symptom: Symptom, failure: Failure) -> list[frozenset[str]]:
        known = self._known[self._kinds[space][0]]
        return known.likely_needs(symptom.requirement, failure, self._spaces[space].job(plan).traits)

    def known_reason(self, space: int, plan: Plan, symptom: Symptom, failure: Failure) -> str:
        """That of the deviation which explains a shrunk failure, or ""."""
        needs = self._spaces[space].options.names_in(plan)
        deviation = self._known[self._kinds[space][0]].explains(symptom.requirement, failure, needs)
        return deviation.reason if deviation else ""

    def source(self, space: int, plan: Plan, symptom: Symptom) -> str:
        """A pytest module that fails in this way."""
        variant, options = self._kinds[space][0], self._options
        target = repr(self._target.name)
        if options.trainspec_model or variant:
            model = f", {options.trainspec_model!r}" if options.trainspec_model else ""
            model += ", trust_remote_code=True" if options.trainspec_trust_remote_code else ""
            target = f"load_target({target}{model})" + (f".variant({variant!r})" if variant else "")
        if self._device != devices.CPU:
            target += f", {self._device!r}"
        name = "_".join(self._spaces[space].options.names_in(plan)) or "plain_run"
        return module_source(
            name, self._spaces[space].statements(plan, target, "" if symptom.words else symptom.requirement)
        )
