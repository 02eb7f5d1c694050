"""A conformance suite for training code."""

import importlib.util
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from trainspec._names import *  # noqa: F403


# A watched script imports this package first, and may yet set what NumPy reads when it is imported.
def __getattr__(name: str) -> Any:
    # `from trainspec import cli` asks here first, and need not wait for the rest.
    if name == "__all__" or not (name.startswith("_") or importlib.util.find_spec(f"trainspec.{name}")):
        names = importlib.import_module("trainspec._names")
        if name == "__all__" or name in names.__all__:
            return getattr(names, name)
    raise AttributeError(f"module 'trainspec' has no attribute {name!r}")


def __dir__() -> List[str]:
    return [*globals(), *__getattr__("__all__")]
