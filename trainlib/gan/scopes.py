"""Which network a variable, an update op or a regularization loss belongs to.

Names alone cannot tell: "Generator_1/..." may be a second call of "Generator", or a scope of its own. So whatever
appears while a network is being called is recorded as that network's. Names decide only for the rest.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any, Iterable, Iterator, Sequence, Union

import tensorflow.compat.v1 as tf

from trainlib.core._tf import as_variable
from trainlib.graph.structure import private_key

Scope = Union[str, tf.VariableScope, None]
_OWNERS = private_key("gan_owners")
_WATCHED = (tf.GraphKeys.TRAINABLE_VARIABLES, tf.GraphKeys.UPDATE_OPS, tf.GraphKeys.REGULARIZATION_LOSSES)


def _name_of(scope: Scope) -> str:
    """A model made by hand may give a scope by name, or none. No name matches a space."""
    return " " if scope is None else str(getattr(scope, "name", scope))


def _recorded_owners() -> dict[int, str]:
    return {id(item): owner for item, owner in tf.get_collection(_OWNERS)}


@contextlib.contextmanager
def network(scope: Scope, reuse: Any = tf.AUTO_REUSE) -> Iterator[Any]:
    """Enter a network's variable scope, and record what is made there."""
    sizes = {key: len(tf.get_collection_ref(key)) for key in _WATCHED}
    with tf.variable_scope(scope, reuse=reuse) as entered:
        yield entered
    for key, size in sizes.items():
        for item in tf.get_collection_ref(key)[size:]:
            tf.add_to_collection(_OWNERS, (item, entered.name))


def variables_of(scope: Scope, network_fn: Any) -> list[tf.Variable]:
    """Those made in the scope, or if there are none, those that the network held before it was called."""
    owners, name = _recorded_owners(), _name_of(scope)
    in_scope = [
        variable
        for variable in tf.trainable_variables()
        if owners.get(id(variable), name if variable.name.startswith(f"{name}/") else None) == name
    ]
    return in_scope or [as_variable(variable) for variable in getattr(network_fn, "trainable_variables", [])]


def split_by_owner(items: Iterable[Any], scopes: Sequence[Scope]) -> tuple[list[list[Any]], list[Any]]:
    """The items of each scope, and those that belong to none of them."""
    recorded, names = _recorded_owners(), [_name_of(scope) for scope in scopes]
    owned: dict[str, list[Any]] = {name: [] for name in names}
    unowned: list[Any] = []
    for item in items:
        if id(item) in recorded:
            enclosing = [name for name in names if f"{recorded[id(item)]}/".startswith(f"{name}/")]
            owner = max(enclosing, key=len, default="")
        else:
            owner = _owner_by_name(item, names)
        owned.get(owner, unowned).append(item)
    return [owned[name] for name in names], unowned


def _owner_by_name(item: Any, scopes: list[str]) -> str:
    """Match whole components, at any depth. Re-entering a scope appends "_1", so that is the second choice."""
    op = item if isinstance(item, tf.Operation) else item.op
    written = [tensor.op.name for tensor in list(op.inputs)[:1] if tensor.op.type in ("VariableV2", "VarHandleOp")]
    for name in [op.name, *written]:
        for suffix in ("", r"(_\d+)?"):
            for scope in sorted(scopes, key=len, reverse=True):
                if re.search("(^|/)" + "".join(f"{re.escape(part)}{suffix}/" for part in scope.split("/")), name):
                    return scope
    return ""
