"""Keeps the watch in a process that the script starts with an environment of its own."""

from __future__ import annotations

import os
from typing import Mapping

from trainspec.watch.recorders.patching import Original
from trainspec.watch.recorders.watcher import Watcher


def install(watcher: Watcher) -> None:
    watched = watcher.config.environment

    def putenv(original: Original, key: str | bytes, value: str | bytes) -> None:
        name = os.fsdecode(key)
        original(name, watched({name: os.fsdecode(value)})[name])

    def start(original: Original, *args: object, env: Mapping[str, str] | None = None, **kwargs: object) -> None:
        if env is not None:
            kwargs["env"] = watched(env)
        original(*args, **kwargs)

    watcher.patch(os, "putenv", putenv)
    watcher.patch(os, "execve", lambda execve, path, argv, env: execve(path, argv, watched(env)))
    watcher.patch("subprocess", "Popen.__init__", start)
