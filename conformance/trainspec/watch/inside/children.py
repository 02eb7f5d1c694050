"""Keeps the watch in a process that the script starts with an environment of its own."""

from __future__ import annotations

import os
import sys
from typing import Callable, Mapping

from trainspec.watch.inside.patching import when_imported, wrap
from trainspec.watch.inside.witness import witness


def install() -> None:
    wrap(os, "putenv")(_putenv)
    wrap(os, "execve")(lambda execve, path, argv, env: execve(path, argv, witness.orders.environment(env)))
    when_imported("subprocess", lambda: wrap(sys.modules["subprocess"].Popen, "__init__")(_start))


def _putenv(putenv: Callable[[str, str], None], key: str | bytes, value: str | bytes) -> None:
    name = os.fsdecode(key)
    putenv(name, witness.orders.environment({name: os.fsdecode(value)})[name])


def _start(start: Callable[..., None], *args: object, env: Mapping[str, str] | None = None, **kwargs: object) -> None:
    if env is not None:
        kwargs["env"] = witness.orders.environment(env)
    start(*args, **kwargs)
