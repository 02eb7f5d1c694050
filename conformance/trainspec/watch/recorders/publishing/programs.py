"""A shim for the programs that upload, first on the script's PATH.

It runs as a file of its own, with the standard library alone: programs.py LOG PROGRAM ARGS...
"""

from __future__ import annotations

import itertools
import os
import re
import shlex
import shutil
import sys

_STORE_CLIENTS = ("aws", "az", "azcopy", "gcloud", "gsutil", "rclone", "s5cmd")
# Nothing tells what a remote command changes.
_SHELLS = ("ssh", "sftp")
_PROGRAMS = ("curl", "wget", "git", "scp", "rsync", *_SHELLS, *_STORE_CLIENTS)
_REMOTE = re.compile(r"\w+://|[\w.@][\w.@-]*:")
_COPIES = ("cp", "mv", "sync", "rsync", "copy", "copyto", "move", "moveto")
_CHANGES = re.compile(r"rm|mb|rb|pipe|rcat|purge|remove|(put|delete|create|upload)(-.*)?")
_SENDS_DATA = {
    "curl": re.compile(r"-[#fiksvLS]*[dFT]|--(data|form|json|upload-file)"),
    "wget": re.compile(r"--(post|body)-"),
}
# What git and rsync ask of a server in order to download.
_READS_BY_SSH = re.compile(r" (git-upload-pack |git-lfs-authenticate \S+ download|rsync --server --sender )")
# A query of ssh's version or settings, or a tunnel.
_RUNS_NOTHING = re.compile(r"-[fnqT]*[GNV][fnqTL]*")
_CHANGING_METHOD = re.compile(r" (-[#fiksvLS]*X|--request|--method)[= ]?(?i:POST|PUT|PATCH|DELETE)\b")


def log_held_back(log: str, what: str) -> None:
    with open(log, "a", encoding="utf-8", errors="replace") as file:
        file.write(" ".join(what.split()) + "\n")


def refusal(log: str, what: str) -> PermissionError:
    """For an upload that cannot be answered as if it had been made."""
    log_held_back(log, what)
    return PermissionError(f"trainspec has held back {what}")


def write_shims(folder: str, log: str) -> None:
    """Put a shim for each such program that is installed into the folder."""
    os.mkdir(folder)
    for name in _PROGRAMS:
        program = shutil.which(name)
        if program:
            command = " ".join(map(shlex.quote, [sys.executable, "-I", "-S", __file__, log, os.path.abspath(program)]))
            with open(os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
                file.write(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))


def is_upload(name: str, args: list[str]) -> bool:
    if name in _SENDS_DATA:
        # With --get, curl puts its data into the address.
        sends_data = any(map(_SENDS_DATA[name].match, args)) and not {"-G", "--get"}.intersection(args)
        return sends_data or bool(_CHANGING_METHOD.search(" ".join(["", *args])))
    if name in _SHELLS:
        options = itertools.takewhile(lambda arg: arg.startswith("-"), args)
        runs_nothing = name == "ssh" and any(map(_RUNS_NOTHING.fullmatch, options))
        return not (runs_nothing or _READS_BY_SSH.search(" ".join(["", *args])))
    if name == "git":
        words = [arg for before, arg in zip(["", *args], args) if before not in ("-C", "-c") and arg[:1] != "-"]
        return words[:1] == ["push"] or words[:2] == ["lfs", "push"]
    if name not in _STORE_CLIENTS:
        return _copies_to_remote(args)
    for place, arg in enumerate(args):
        if arg in _COPIES:
            return _copies_to_remote(args[place + 1 :])
    return any(map(_CHANGES.fullmatch, args))


def _copies_to_remote(args: list[str]) -> bool:
    """The target is the last path. What follows an option may be the option's value, unless it is remote."""
    for place in reversed(range(len(args))):
        if _REMOTE.match(args[place]):
            return any(arg == "-" or not arg.startswith("-") for arg in args[:place])
        is_option = args[place].startswith("-") and args[place] != "-"
        if not is_option and not args[place - 1].startswith("-"):
            return False
    return False


if __name__ == "__main__":
    import signal

    _, _log, _program, *_args = sys.argv
    _name = os.path.basename(_program)
    if not is_upload(_name, _args):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(_program, [_program, *_args])
    # Without the arguments, which may hold a token.
    if _name in _SHELLS:  # It fails, since the script may need its output.
        sys.exit(str(refusal(_log, f"a command over {_name}")))
    log_held_back(_log, f"an upload by {_name}")
