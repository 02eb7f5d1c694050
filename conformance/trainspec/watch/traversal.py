"""Walks a graph of ops, in any framework."""

from __future__ import annotations

import collections
from typing import Callable, Hashable, Iterable, Iterator, TypeVar

Node = TypeVar("Node", bound=Hashable)


def reached(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """The starts and all that they lead to, nearest first, so that a search for something near ends soon."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for node in queue:
        yield node
        new = [other for other in dict.fromkeys(neighbours(node)) if other not in seen]
        seen.update(new)
        queue += new


def reached_back(starts: Iterable[Node], among: Iterable[Node], parents: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The starts, and those of `among` that have one as an ancestor. One walk answers for all of them."""
    children = collections.defaultdict(list)
    for child in among:
        for parent in parents(child):
            children[parent].append(child)
    return set(reached(starts, lambda node: children[node]))
