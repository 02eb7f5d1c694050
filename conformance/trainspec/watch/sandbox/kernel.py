"""Linux system calls that Python does not wrap."""

from __future__ import annotations

import ctypes
import os
from typing import Union

Argument = Union[int, bytes, str, None]


def call(function: str | int, *args: Argument) -> int:
    """Call a function of the C library by name, or a system call by number. Raises `OSError` if it fails."""
    if isinstance(function, int):
        function, args = "syscall", (function, *args)
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*map(_converted, args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def _converted(arg: Argument) -> object:
    if isinstance(arg, int):
        return ctypes.c_long(arg)
    return os.fsencode(arg) if isinstance(arg, str) else arg
