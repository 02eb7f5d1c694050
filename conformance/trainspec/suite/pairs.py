"""Few cases that still try every value of each option with every value of each other one."""

from __future__ import annotations

import itertools
from typing import Any, Sequence


def all_pairs(*axes: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Rows of the product, chosen greedily and in a fixed order until every pair has appeared."""
    rows = {row: set(itertools.combinations(enumerate(row), 2)) for row in itertools.product(*axes)}
    missing = set().union(*rows.values())
    chosen = []
    while missing:
        chosen.append(max(rows, key=lambda row: len(rows[row] & missing)))
        missing -= rows[chosen[-1]]
    return chosen
