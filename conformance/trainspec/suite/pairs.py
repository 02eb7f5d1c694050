"""Few cases that still try every value of each option with every value of each other one."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Callable, FrozenSet, Iterable, Mapping, Sequence, TypeVar

import pytest

Value = TypeVar("Value")


def all_pairs(*axes: Sequence[Value], beside: Iterable[tuple[Value, ...]] = ()) -> list[tuple[Value, ...]]:
    """Rows of the product, chosen greedily and in a fixed order until every pair is in them or `beside`."""
    rows = {row: set(itertools.combinations(enumerate(row), 2)) for row in itertools.product(*axes)}
    missing = set().union(*rows.values()).difference(*(rows[row] for row in beside if row in rows))
    chosen = []
    while missing:
        chosen.append(max(rows, key=lambda row: len(rows[row] & missing)))
        missing -= rows[chosen[-1]]
    return chosen


class Given(FrozenSet[str]):
    """The options that a case gives. The others keep their defaults."""

    def pick(self, function: Callable[..., object], **values: Any) -> dict[str, Any]:
        """The keywords for this case, without those that an older `function` lacks."""
        parameters = inspect.signature(function).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        options = {name: value for name, value in values.items() if name in self and (takes_any or name in parameters)}
        print("Given:", ", ".join(options) or "no option")
        return options


def covering_rows(names: Sequence[str], needs: Mapping[str, str], apart: Mapping[str, str]) -> list[Given]:
    """Sets of options among which any two are given together, each without the other, and neither.

    An option comes only with those that it `needs`, and never with those that it stays `apart` from, so that its
    effect can be seen wherever it is given. The rows grow with the logarithm of the number of options.
    """

    def closure(on: set[str]) -> set[str]:
        needed = {other for name in on for other in needs.get(name, "").split()} - on
        return closure(on | needed) if needed else on

    def is_possible(row: Mapping[str, bool]) -> bool:
        on = closure({name for name in row if row[name]})
        return all(row.get(name, True) and on.isdisjoint(apart.get(name, "").split()) for name in on)

    def gain(row: Mapping[str, bool]) -> int:
        return sum(all(row.get(name) == value for name, value in pair) for pair in missing) if is_possible(row) else -1

    states = list(itertools.product((True, False), repeat=2))
    pairs = [tuple(zip(two, state)) for state in states for two in itertools.combinations(names, 2)]
    missing, rows = [pair for pair in pairs if is_possible(dict(pair))], []
    while missing:
        row = dict(missing[0])
        for name in names:
            row = row if name in row else max(({**row, name: value} for value in (True, False)), key=gain)
        missing = [pair for pair in missing if any(row[name] != value for name, value in pair)]
        rows.append(Given(name for name in names if row[name]))
    return rows


def in_pairs(
    names: str,
    needs: Mapping[str, str] = {},
    apart: Mapping[str, str] = {},
    each_with_one_of: str = "",
    also: Sequence[str] = (),
) -> pytest.MarkDecorator:
    """Runs a test for each of `covering_rows`, as `given`. A case's name has a 1 for each option that it gives.

    `each_with_one_of` leaves out the rows that give none of those options, for when another requirement has them.
    `also` adds rows, for options that stay apart since one hides the other, but that a user may give together.
    """
    rows = covering_rows(names.split(), needs, apart)
    rows = [row for row in rows if not each_with_one_of or row & set(each_with_one_of.split())]
    rows += [Given(row.split()) for row in also]
    ids = ["".join(str(int(name in row)) for name in names.split()) for row in rows]
    return pytest.mark.parametrize("given", rows, ids=ids)
