"""From a target's name on the command line to the target."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from trainspec.errors import UsageError, suggestion

DEFAULT_TARGET = "trainlib"
BUILT_IN = (DEFAULT_TARGET, "tf_slim", "tf_gan", "tf_contrib", "niftynet", "keras", "torch")


def split_attribute(spec: str) -> tuple[str, str]:
    """ "a.py:Trainer" gives ("a.py", "Trainer"). The colon of a Windows drive is no separator."""
    source, colon, attribute = spec.rpartition(":")
    return (source, attribute) if colon and all(map(str.isidentifier, attribute.split("."))) else (spec, "")


def _is_file(source: str) -> bool:
    return source.endswith(".py") or os.sep in source


def check_exists(spec: str) -> None:
    """Raise `UsageError` if there is no such file or module. This imports nothing."""
    source, _ = split_attribute(spec)
    if _is_file(source):
        if not Path(source).is_file():
            raise UsageError(f"There is no file {source}.")
        return
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    top = source.partition(".")[0]
    if source not in BUILT_IN and not (top.isidentifier() and (top in sys.modules or importlib.util.find_spec(top))):
        raise UsageError(
            f"Unknown target {spec!r}: it is no built-in target, importable module or .py file. "
            + suggestion(source, BUILT_IN)
        )


def describe_error(error: BaseException) -> str:
    """One line: the error, and the last line of the user's code that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    own = [frame for frame in frames if "site-packages" not in frame.filename and "importlib" not in frame.filename]
    own = [frame for frame in own if Path(__file__).parent not in Path(frame.filename).parents]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{where}"


def _import_file(path: Path) -> ModuleType:
    # As for a script, the file's neighbours can be imported. They come last, so that a "torch.py" hides nothing.
    sys.path.append(str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location(f"_trainspec_user_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_object(spec: str) -> Any:
    """The module that a name or a path gives, or its attribute."""
    check_exists(spec)
    source, attribute = split_attribute(spec)
    try:
        if _is_file(source):
            found: Any = _import_file(Path(source))
        else:
            found = importlib.import_module(f"trainspec.targets.{source}" if source in BUILT_IN else source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{source} fails on import: {describe_error(error)}") from error
    for name in filter(None, attribute.split(".")):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_")][:200]
            raise UsageError(
                f"{source} has no attribute {name!r}. {suggestion(name, public) if public else ''}".strip()
            )
        found = getattr(found, name)
    return found


@functools.lru_cache(maxsize=None)
def load_target(spec: str) -> Any:
    """The `Target`. A module that defines exactly one adapter class stands for that class."""
    from trainspec.target import Target, has_api_names, is_adapter

    found = load_object(spec)
    if inspect.ismodule(found) and not has_api_names(found) and not is_adapter(found):
        classes = [value for value in vars(found).values() if isinstance(value, type) and is_adapter(value)]
        own = [value for value in classes if value.__module__ == found.__name__]
        if len(own) > 1:
            raise UsageError(f"{spec} defines several adapters. Name one, as in {spec}:{own[0].__name__}.")
        found = own[0] if own else found
    try:
        return Target(found, spec, reload=(load_target, (spec,)))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The target {spec} cannot be set up: {describe_error(error)}") from error
