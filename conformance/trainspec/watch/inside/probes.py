"""Questions to a model in inference mode, once the run is over. `Ask` maps its inputs to its outputs."""

from __future__ import annotations

from typing import Callable, List

import numpy as np

from trainspec.watch.inside import events
from trainspec.watch.inside.places import describe
from trainspec.watch.inside.witness import witness

Arrays = List[np.ndarray]
Ask = Callable[[Arrays], Arrays]
_CHECKS = {"rows": "`mixing`", "tokens": "`causality`"}


def tell(model: str, where: str, on: str, question: Callable[[], tuple[float, bool]]) -> None:
    try:
        answer = question()
    except Exception as error:  # A model need not accept a call that its script would never make.
        problem = f"could not be called in inference mode, so {_CHECKS[on]} was not checked: {describe(error)}."
        witness.tell_once(events.Unchecked(model, problem, where))
    else:
        witness.tell(events.Probed(model, where, on, *answer))


def _change(before: np.ndarray, after: np.ndarray) -> float:
    """As a share of the largest output. Another batch may take other kernels, so rounding is no change."""
    if before.shape != after.shape or not (np.isfinite(before).all() and np.isfinite(after).all()):
        return 0.0
    change = float(np.abs(before - after).max() / (np.abs(before).max() or 1.0))
    return change if change > 1e-4 else 0.0


def _repeatable(ask: Ask, inputs: Arrays) -> Arrays:
    pairs = zip(ask(inputs), ask(inputs))
    return [one if np.array_equal(one, other) else np.zeros(()) for one, other in pairs]


def _with_others_like(inputs: Arrays, kept: int, axis: int) -> Arrays:
    return [np.take(x, [kept] * x.shape[axis], axis) if x.ndim > axis else x for x in inputs]


def _dependence_along(ask: Ask, inputs: Arrays, outputs: Arrays, axis: int) -> list[float]:
    """For each output that has this axis: how far its first and last places move when the others are replaced."""
    count = inputs[0].shape[axis]
    # An output with two such axes is a table of pairs, as a contrastive loss needs.
    fitting = [
        n for n, y in enumerate(outputs) if y.ndim > axis and y.shape[axis] == count and y.shape.count(count) < 2
    ]
    changes = [0.0] * len(fitting)
    for kept in (0, count - 1) if fitting else ():
        others = ask(_with_others_like(inputs, kept, axis))
        moved = [_change(np.take(outputs[n], kept, axis), np.take(others[n], kept, axis)) for n in fitting]
        changes = list(map(max, changes, moved))
    return changes


def dependence_on_rows(ask: Ask, inputs: Arrays, is_batch: bool) -> tuple[float, bool]:
    """The change, and whether it is a fault for sure. Unless the first axis `is_batch`, the second may be."""
    count = len(inputs[0]) if inputs and inputs[0].ndim else 0
    # A graph comes with its edges, or with a table of pairs.
    if count < 2 or any(x.ndim and (len(x) != count or (x.ndim == 2 and x.shape[1] == count)) for x in inputs):
        return 0.0, False
    outputs = _repeatable(ask, inputs)
    change = min(_dependence_along(ask, inputs, outputs, 0), default=0.0)
    if change and not is_batch and all(x.ndim > 1 and x.shape[1] == inputs[0].shape[1] for x in inputs):
        across = _dependence_along(ask, inputs, outputs, 1)
        return change if all(across) else 0.0, bool(across)
    return change, is_batch


def next_token_layout(inputs: Arrays, target: np.ndarray) -> tuple[int, int, np.ndarray] | None:
    """If the targets are an input moved on by one place: which input, its axis of time, and the places that count."""
    for index, tokens in enumerate(inputs):
        for axis in (1, 0) if tokens.ndim == 2 and tokens.dtype.kind in "iu" else ():
            rows = tokens.shape[1 - axis]
            length = target.size // rows
            if target.size % rows or length not in (tokens.shape[axis], tokens.shape[axis] - 1):
                continue
            wanted = target.reshape(rows, length) if axis else target.reshape(length, rows).T
            by_row = tokens if axis else tokens.T
            following, wanted = by_row[:, 1:], wanted[:, : by_row.shape[1] - 1]
            scored = wanted >= 0
            if scored.sum() >= 8 and (following == wanted)[scored].all() and (by_row[:, :-1] != wanted)[scored].any():
                return index, axis, scored
    return None


def dependence_on_later_tokens(
    ask: Ask, inputs: Arrays, index: int, axis: int, scored: np.ndarray
) -> tuple[float, bool]:
    """Change one token that is a target, and look at the output that is to predict it."""
    tokens = inputs[index]
    rows, places = np.nonzero(scored)
    row, place = rows[0], places[rows == rows[0]][(rows == rows[0]).sum() // 2]
    here, following = ((row, at) if axis else (at, row) for at in (place, place + 1))
    changed = tokens.copy()
    others = tokens[tokens != tokens[following]]
    changed[following] = others[len(others) // 2]
    changes = []
    for before, after in zip(_repeatable(ask, inputs), ask([*inputs[:index], changed, *inputs[index + 1 :]])):
        if before.ndim > 1 and (before.shape[:2] == tokens.shape or len(before) == tokens.size):
            changes.append(_change(*(y.reshape(*tokens.shape, -1)[here] for y in (before, after))))
    return changes[0] if changes else 0.0, True
