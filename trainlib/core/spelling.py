"""Finds the methods of a handler that are meant to be called, and would not be."""

from __future__ import annotations

import difflib
import inspect
import re
from types import CodeType

# What Keras, Lightning and session hooks call these, and the method of ours that comes nearest. The first match counts.
_OTHER_NAMES = {
    r"state_dict|get_state|save_state": "state_to_save",
    r"load_state_dict|set_state|load_state": "restore_state",
    r"(on_)?(train|training|fit)_(begin|start)|on_(begin|start)|before_(train|training|fit)": "begin",
    r"after_create_session": "begin",
    r"(on_)?(train|training|fit)_end|on_end|after_(train|training|fit)": "end",
    r"(on|before|after)_(\w+_)?(batch|step|iter|iteration|run)(_begin|_start|_end)?": "after_iteration",
    r"(batch|step|iteration)_(begin|start|end|completed)|(begin|start|end)_(batch|step|iteration)": "after_iteration",
    r"(on|before|after)_(test|val|validation|eval|evaluate|evaluation)(_\w+)?|validation_end": "after_validation",
    r"(on|before|after)_(\w+_)?epoch(_begin|_start|_end)?": "after_epoch",
    r"epoch_(begin|start|end|completed)|(begin|start|end)_epoch": "after_epoch",
    r"on_\w+_(begin|start)": "begin",
    r"on_\w+_end": "end",
    r"on_\w+": "after_iteration",
}


def overrides(handler: object, base: type, *names: str) -> bool:
    """Whether a handler or a hook has its own version of any of these methods of `base`."""
    own = {name: getattr(handler, name) for name in names if hasattr(handler, name)}
    return any(getattr(method, "__func__", None) is not getattr(base, name) for name, method in own.items())


def check_method_names(handler: object, base: type) -> None:
    """Refuse a method that has another library's name for one of `base`'s, or a misspelt one.

    It may stay if the handler has the right one too, or if its own code refers to it.
    """
    ours = [name for name in vars(base) if not name.startswith("_")]
    # The empty methods of Keras' own base class say nothing of what a subclass wants.
    owners = [owner for owner in (handler, *type(handler).__mro__) if getattr(owner, "__name__", "") != "Callback"]
    members = [item for owner in owners for item in getattr(owner, "__dict__", {}).items()]
    methods = [(name, getattr(value, "__func__", value)) for name, value in members if inspect.isroutine(value)]
    referred_to = set()
    for name, method in methods:
        referred_to |= _names_in(getattr(inspect.unwrap(method), "__code__", None)) - {name}
    for name, _ in methods:
        if name.startswith("_") or name in ours or name in referred_to:
            continue
        meant = [method for pattern, method in _OTHER_NAMES.items() if re.fullmatch(pattern, name)]
        meant += difflib.get_close_matches(name.lower(), [one for one in ours if one[0] == name[0].lower()], 1, 0.9)
        if meant and not overrides(handler, base, meant[0]):
            raise TypeError(
                f"{type(handler).__name__}.{name} would never be called. The nearest method of trainlib.Handler is "
                f"{meant[0]}. If {name} is a helper, begin its name with _."
            )


def _names_in(code: object) -> set[str]:
    if not isinstance(code, CodeType):
        return set()
    return set(code.co_names).union(*map(_names_in, code.co_consts))
