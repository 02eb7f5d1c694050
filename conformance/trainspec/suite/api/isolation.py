"""Runs a function where its servers can be reached by nobody else, and where it leaves no process behind.

`tf.distribute.Server` has no authentication and listens on every interface. So this does what
`unshare -rnp --fork --kill-child` does, but in a fork that has already imported TensorFlow.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import socket
import struct
import sys
import unittest
from pathlib import Path
from typing import Any, Callable

from trainspec.harness.processes import in_new_process
from trainspec.harness.supervisor import end_with_parent
from trainspec.spec.outcomes import NotRun

OPT_IN = "TRAINSPEC_ALLOW_OPEN_PORTS"
_NEW_USER, _NEW_PID, _NEW_NET = 0x10000000, 0x20000000, 0x40000000
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """Call a module-level function in a network that has loopback alone. The case is not run if there can be none."""
    if sys.platform != "linux":
        raise NotRun("cluster cases need Linux")
    try:
        return in_new_process(_in_fork, _enter_namespace, function, args)
    except unittest.SkipTest as skipped:
        if os.environ.get(OPT_IN) != "1" or OPT_IN not in str(skipped):
            raise
    # In another process: the refused one may be halfway in, with a network whose loopback it cannot bring up.
    return in_new_process(_without_proxies, function, args)


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for held in sockets:
            held.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{held.getsockname()[1]}" for held in sockets]


def _in_fork(function: Callable[..., Any], *args: Any) -> Any:
    return in_new_process(function, *args, fork=True)


def _enter_namespace(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """This needs a process with one thread, as a new fork is. Its next child is the namespace's first process."""
    try:
        _unshare()
    except OSError as error:
        advice = f"{OPT_IN}=1 runs this with servers open to the network"
        raise NotRun(f"no network namespace can be made ({error}). {advice}") from error
    end_with_parent()  # Changing the user has cleared it.
    return _without_proxies(function, args)


def _without_proxies(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    # gRPC would send even loopback traffic to a proxy.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    return _in_fork(_leaving_nothing, function, args)


def _unshare() -> None:
    import fcntl

    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_USER | _NEW_PID | _NEW_NET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for name, text in [("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")]:
        Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))


def _leaving_nothing(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return function(*args)
    finally:
        for child in multiprocessing.active_children():
            child.kill()
            child.join()
