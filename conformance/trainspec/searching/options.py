"""What a scenario is drawn from: options, which it may have, and sizes, which it always has."""

from __future__ import annotations

import itertools
import random
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple, Sequence

# The value of each size, and of each option that a scenario has.
Plan = Mapping[str, float]
# Between these lies the share of the options that a scenario gets. Many meet more often, and few hide less.
_DENSITIES = 0.12, 0.5


class Option(NamedTuple):
    """A feature, or a circumstance such as a partial batch. Its name is one of its job's `traits`.

    Attributes:
        values: Its settings, the simplest first.
        group: A scenario has at most one option of a group. A group's name stands for all of its options below.
        like: The options or groups that it often stands in for. Failures that differ only so have one cause.
        needs: Words that each name an option which it needs, or several as in "a|b", of which it needs one.
        apart: The options that it never comes with, since the mix has no one right outcome.
        unless: By feature, the options that it comes with only on a target that declares that feature.
        chance: A factor on how often it is drawn. It is low for what is slow.
    """

    name: str
    values: Sequence[float] = (1,)
    group: str = ""
    needs: str = ""
    apart: str = ""
    unless: Mapping[str, str] = {}
    chance: float = 1.0
    like: str = ""


class Options:
    """Those that a target can be given. `is_offered` is asked about the simplest plan that has each."""

    def __init__(
        self,
        options: Sequence[Option],
        sizes: Mapping[str, Sequence[float]],
        features: Collection[str],
        is_offered: Callable[[Plan], bool],
    ) -> None:
        self.sizes = sizes
        self.by_name: dict[str, Option] = {}
        self._needs: dict[str, list[list[str]]] = {}
        self._apart: dict[str, set[str]] = {option.name: set() for option in options}

        def named(words: str) -> list[str]:
            return [each.name for each in options if {each.name, each.group} & set(words.replace("|", " ").split())]

        for option in options:
            lacking = " ".join(names for feature, names in option.unless.items() if feature not in features)
            for other in set(named(f"{option.apart} {option.group} {lacking}")) - {option.name}:
                self._apart[option.name].add(other)
                self._apart[other].add(option.name)
        for option in options:
            self.by_name[option.name] = option
            self._needs[option.name] = [[n for n in named(word) if n in self.by_name] for word in option.needs.split()]
            simplest = next(self._with(self.smallest, [option.name]), None)
            if simplest is None or not is_offered(simplest):
                del self.by_name[option.name]

    @property
    def smallest(self) -> Plan:
        return {name: values[0] for name, values in self.sizes.items()}

    def names_in(self, plan: Plan) -> list[str]:
        return [name for name in self.by_name if name in plan]

    def group_of(self, name: str) -> str:
        return self.by_name[name].group or name

    def kinds_of(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(kind for name in names for kind in (self.by_name[name].like or self.group_of(name)).split())

    def values_of(self, name: str) -> Sequence[float]:
        return self.sizes[name] if name in self.sizes else self.by_name[name].values

    def draw(self, rng: random.Random) -> Plan:
        plan, density = self.smallest, rng.uniform(*_DENSITIES)
        groups = list(dict.fromkeys(map(self.group_of, self.by_name)))
        rng.shuffle(groups)
        for group in groups:
            name = rng.choice([name for name in self.by_name if self.group_of(name) == group])
            if rng.random() < density * self.by_name[name].chance:
                plan = next(self._with(plan, [name], rng), plan)
        return self.resized(plan, rng.choice)

    def resized(self, names: Iterable[str], choose: Callable[[Sequence[float]], float]) -> Plan:
        """A value for each of these options and sizes."""
        return {name: choose(self.values_of(name)) for name in names}

    def _with(self, plan: Plan, names: Sequence[str], rng: random.Random | None = None) -> Iterator[Plan]:
        """Each way to add these options and what they need."""
        if not names:
            yield plan
            return
        name, *rest = names
        if not self._apart[name].isdisjoint(plan):
            return
        plan = {name: self.by_name[name].values[0], **plan}
        unmet = [list(either) for either in self._needs[name] if plan.keys().isdisjoint(either)]
        if not unmet:
            yield from self._with(plan, rest, rng)
            return
        if rng:
            rng.shuffle(unmet[0])
        for needed in unmet[0]:
            yield from self._with(plan, [needed, name, *rest], rng)

    def without(self, plan: Plan, name: str) -> Plan:
        """Without that option, and those that need it."""
        plan = {key: value for key, value in plan.items() if key != name}
        orphans = (each for each in self.names_in(plan) if any(map(plan.keys().isdisjoint, self._needs[each])))
        orphan = next(orphans, None)
        return self.without(plan, orphan) if orphan else plan

    def only(self, plan: Plan, names: Collection[str]) -> Plan:
        """With those of its options that are among these, or that one of those needs."""
        for name in reversed(self.names_in(plan)):
            smaller = self.without(plan, name)
            if all(kept in smaller for kept in names if kept in plan):
                plan = smaller
        return plan

    def swaps(self, plan: Plan) -> Iterator[Plan]:
        """Each plan that has another option of a group in place of one of this plan's."""
        for old, new in itertools.product(self.names_in(plan), self.by_name):
            if old != new and self.group_of(old) == self.group_of(new):
                rest = {key: value for key, value in plan.items() if key != old}
                swapped = next(self._with(rest, [new, *self.names_in(rest)]), {})
                if len(swapped) == len(plan):
                    yield swapped

    def pairs_and_triples(self) -> Iterator[tuple[str, ...]]:
        """The pairs that can meet in a scenario, and the triples whose pairs all can."""
        pairs = itertools.combinations(sorted(self.by_name), 2)
        partners: dict[str, set[str]] = {name: set() for name in self.by_name}
        for one, other in pairs:
            if next(self._with({}, [one, other]), None):
                partners[one].add(other)
        for one, others in partners.items():
            for other in others:
                yield one, other
                yield from ((one, other, third) for third in others & partners[other])
