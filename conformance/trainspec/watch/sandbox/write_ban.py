"""Has the kernel refuse all changes outside some folders, for a process and all that it starts."""

from __future__ import annotations

import ctypes
import json
import os
import platform
import struct
import sys
from typing import Sequence

from trainspec.watch.sandbox.kernel import call

_SANDBOX_EXEC = "/usr/bin/sandbox-exec"
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PATH_BENEATH = 444, 445, 446, 1
_WRITE_REMOVE_AND_MAKE, _REFER, _TRUNCATE = 0x1FF2, 1 << 13, 1 << 14
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _ERRNO = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
# The system calls of the chmod, chown, utime and xattr families, and truncate.
_METADATA_CALLS = {
    "x86_64": (*range(90, 95), 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280, 452, 463, 466),
    "aarch64": (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88, 452, 463, 466),
}
_TRUNCATE_CALL = {"x86_64": 76, "aarch64": 45}


def is_available() -> bool:
    if sys.platform == "darwin":
        return os.path.exists(_SANDBOX_EXEC)
    return sys.platform == "linux" and platform.machine() in _METADATA_CALLS and _landlock_version() > 0


def apply(command: Sequence[str], folders: Sequence[str]) -> list[str]:
    """Returns the command to start."""
    if sys.platform == "darwin":
        allowed = " ".join(f"(subpath {json.dumps(folder, ensure_ascii=False)})" for folder in folders)
        profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})"
        return [_SANDBOX_EXEC, "-p", profile, *command]
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _allow_writes_only_in(folders)
    _ignore_changes_of_metadata()
    return list(command)


def _landlock_version() -> int:
    try:
        return call(_CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def _allow_writes_only_in(folders: Sequence[str]) -> None:
    version = _landlock_version()
    rights = _WRITE_REMOVE_AND_MAKE | (_REFER if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
    rules = call(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in filter(os.path.isdir, folders):
        handle = os.open(folder, os.O_PATH)
        call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    call(_RESTRICT_SELF, rules, 0)
    os.close(rules)


def _ignore_changes_of_metadata() -> None:
    """Landlock does not cover these, and seccomp cannot tell paths apart. An error would break `shutil.copy`."""
    errors = dict.fromkeys(_METADATA_CALLS[platform.machine()], 0)
    if _landlock_version() < 3:
        errors[_TRUNCATE_CALL[platform.machine()]] = 1
    program = [(_LOAD, 0, 0, 0)]
    for number, error in errors.items():
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ERRNO | error)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
