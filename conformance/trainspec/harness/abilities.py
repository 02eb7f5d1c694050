"""What the checkers of all tiers share: they ask a target only for what it has declared, and judge its runs."""

from __future__ import annotations

from typing import Callable, Collection, Iterable

from trainspec.harness.invariants.registry import IllConditioned, Verdict
from trainspec.harness.loading import as_target
from trainspec.harness.target import FEATURES
from trainspec.spec import dialects
from trainspec.spec.dialects import DialectValue
from trainspec.spec.errors import check_name
from trainspec.spec.jobs import AnyJob
from trainspec.spec.outcomes import NotRun, Unsupported
from trainspec.spec.requirement import catalogue
from trainspec.spec.tiers import METHODS


class Abilities:
    tier: str
    # The suite's cases set this. It says whether a job may break an invariant that its case is not about.
    excuses: Callable[[Verdict, AnyJob], bool] | None = None

    def __init__(self, target: object, device: str = "cpu") -> None:
        self._target = as_target(target)
        self._device = device
        self.dialect = dialects.complete(self._target.dialect)

    def has(self, feature: str) -> bool:
        """Whether the target declares this feature."""
        return feature in self._target.features

    def needs(self, *features: str, **dialect: DialectValue) -> None:
        """Raise `Unsupported` unless the target has these features, and these values in its dialect."""
        for feature in features:
            check_name("feature", feature, FEATURES[self.tier])
        if not hasattr(self._target.adapter, METHODS[self.tier]):
            raise Unsupported(f"method {METHODS[self.tier]}")
        missing = sorted(set(features) - self._target.features)
        missing += [f"{name} of {value!r}" for name, value in dialect.items() if self.dialect[name] != value]
        if missing:
            raise Unsupported(*missing)

    def _hold(self, verdicts: Iterable[Verdict], job: AnyJob, asked: Collection[str]) -> list[Verdict]:
        """Raise for the first broken invariant. Raise `NotRun` if one that is `asked` cannot be judged."""
        __tracebackhide__ = True
        seen = []
        for verdict in verdicts:
            id, error = verdict
            if id in asked and error:
                raise error if isinstance(error, AssertionError) else NotRun(str(error))
            if isinstance(error, AssertionError) and not (self.excuses and self.excuses(verdict, job)):
                vars(error)["__notes__"] = [f"This breaks {id}: {catalogue()[id].statement}"]
                raise error
            seen.append(verdict)
        return seen

    def _conform(self, verdicts: Iterable[Verdict], job: AnyJob, asked: Collection[str] = ()) -> None:
        """As `_hold`. But if none is `asked`, the caller relies on them all, so each must be judged."""
        __tracebackhide__ = True
        seen = self._hold(verdicts, job, asked)
        if not seen:
            raise NotRun("no invariant applies to this run")
        for id, error in seen:
            if isinstance(error, IllConditioned) and not asked:
                raise NotRun(f"{id} was not checked: {error}")
