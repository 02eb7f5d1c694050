"""What a call relies on when it leaves out a name or a value: the parameters' order and their plain defaults."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping

# Where a target keeps its functions, beside its top level.
MODULES = ("features", "eval", "losses", "losses.wargs", "slim.learning", "slim.evaluation")


def signature_of(function: Callable[..., object]) -> dict[str, Any]:
    """None and 0 are left out of the defaults: both stand for "choose one", in the originals or in their ports."""
    parameters = inspect.signature(function).parameters.values()
    plain = (each for each in parameters if isinstance(each.default, (bool, int, float, str, tuple)))
    return {
        "order": [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD],
        "defaults": {
            each.name: list(each.default) if isinstance(each.default, tuple) else each.default
            for each in plain
            if not (type(each.default) is int and each.default == 0)
        },
    }


def differences(own: Mapping[str, Any], original: Mapping[str, Any]) -> list[str]:
    """Only what both have is compared, so a port may add parameters at the end, or lack the last ones."""
    places = enumerate(zip(own["order"], original["order"]), 1)
    found = [f"argument {place} is {ours}, not {theirs}" for place, (ours, theirs) in places if ours != theirs][:1]
    defaults = ((name, own["defaults"].get(name, theirs), theirs) for name, theirs in original["defaults"].items())
    return found + [
        f"{name} is {ours!r} by default, not {theirs!r}" for name, ours, theirs in defaults if ours != theirs
    ]
