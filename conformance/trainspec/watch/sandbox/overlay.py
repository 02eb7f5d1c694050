"""Gives a process its own view of the file system, in which the kernel sends every change to a scratch folder.

The view begins as the real tree, read-only. Each file system then gets an overlayfs on top. So whatever cannot be
overlaid is still safe.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import struct
from pathlib import Path

from trainspec.watch.sandbox import paths
from trainspec.watch.sandbox.kernel import call
from trainspec.watch.sandbox.paths import Layout, entries, is_real_folder, is_under, nearby, parents, with_parents

_NEW_MOUNTS, _NEW_IPC, _NEW_USER = 0x20000, 0x8000000, 0x10000000
_BIND, _MOVE, _RECURSIVE, _PRIVATE = 0x1000, 0x2000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_FIRST_USER_NAMESPACE, _UNMAPPED_ID = 0xEFFFFFFD, 65534


def enter(layout: Layout) -> None:
    """Move this process, which must have one thread, into the view. Raises `OSError` if the system refuses."""
    for path in layout.named:
        os.path.exists(path)  # An automounter no longer answers afterwards.
    view = _View(layout)
    view.cover("/")
    for path in ("/proc", *layout.writable):
        _bind(path, view.root + path.rstrip("/"))
    # A socket or a pipe is another one through an overlay. Looking up a user or a host may need one.
    sockets = re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes())
    for path in {os.path.realpath(os.fsdecode(path)) for path in (*sockets, *layout.named)}:
        with contextlib.suppress(OSError):
            if stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                _bind(path, view.root + path)
    call("mount", "tmpfs", view.root + layout.scratch, "tmpfs", 0, None)
    os.mkdir(view.root + layout.shared)
    _bind(layout.shared, view.root + layout.shared)
    os.chdir(view.root)
    call("mount", ".", "/", None, _MOVE, None)
    os.chroot(".")
    os.chdir(layout.folder)


def try_out(layout: Layout) -> None:
    """Raises `OSError` if `enter` could not overlay anything. This process is of no other use afterwards."""
    trial = os.path.join(layout.scratch, "trial")
    os.mkdir(trial)
    _View(layout).overlay(trial)


class _View:
    def __init__(self, layout: Layout) -> None:
        self._layout, self.root = layout, os.path.join(layout.scratch, "root")
        self._is_privileged = _unshare()
        self._mounts = _mount_points()
        self._nearby: set[str] = set()
        if not self._is_privileged:
            tops = [layout.folder, *layout.named]
            self._nearby = set(with_parents(*nearby(tops, [layout.scratch, *paths.KERNEL_FOLDERS])))
            self._nearby.update(folder for path in tops for folder in parents(path))
        os.makedirs(self.root, exist_ok=True)
        self._show("/")

    def cover(self, path: str) -> None:
        """Make a folder that is shown read-only writable, with all that is mounted below it."""
        if is_under(path, *paths.KERNEL_FOLDERS) and path != paths.SHARED_MEMORY:
            if path == "/dev" and self._layout.memory:
                self.cover(paths.SHARED_MEMORY)
            return
        if not is_real_folder(path):
            return
        below = [mount for mount in self._mounts if mount != path and is_under(mount, path)]
        if below and not self._is_privileged:
            self._cover_entries(path, below)
            return
        # Some file systems cannot be overlaid. They stay read-only.
        with contextlib.suppress(OSError):
            self.overlay(path)
        for mount in below:
            is_outermost = set(parents(mount)).isdisjoint(below)
            if is_outermost and os.path.exists(self.root + mount):
                self._show(mount)
                self.cover(mount)

    def overlay(self, path: str) -> None:
        upper = self._layout.layer(path)
        if not os.path.exists(upper):
            self._prepare(path, upper)
        os.makedirs(f"{upper}.work", exist_ok=True)
        # By descriptor, since a path may hold a comma or a colon.
        handles = [os.open(folder, os.O_PATH) for folder in (path, upper, f"{upper}.work")]
        folders = "lowerdir={},upperdir={},workdir={}".format(*(f"/proc/self/fd/{handle}" for handle in handles))
        # Only a privileged overlay can rename folders and keep hard links together.
        features = "redirect_dir=on,index=on" if self._is_privileged else "userxattr"
        try:
            call("mount", "overlay", self.root + path, "overlay", 0, f"{folders},{features}")
        finally:
            for handle in handles:
                os.close(handle)

    def _prepare(self, top: str, upper: str) -> None:
        """An unprivileged overlay cannot copy what belongs to another user or group, so that is copied in advance."""
        foreign = [path for path in self._nearby if is_under(path, top) and _is_foreign(path)]
        needed = sorted(path for path in set(with_parents(top, *foreign)) if is_under(path, top))
        copies = [(path, os.path.normpath(os.path.join(upper, os.path.relpath(path, top)))) for path in needed]
        for path, place in copies:
            if is_real_folder(path):
                os.mkdir(place)
            elif os.access(path, os.W_OK) or os.path.islink(path):
                shutil.copyfile(path, place, follow_symlinks=False)
        for path, place in reversed(copies):
            if os.path.exists(place) and not os.path.islink(place):
                _copy_status(path, place)

    def _cover_entries(self, folder: str, mounts: list[str]) -> None:
        """Without privileges, a folder with a mount below it cannot be overlaid. Each of its entries can be."""
        listed = entries(folder, paths.MOST_ENTRIES)
        if os.access(folder, os.W_OK | os.R_OK) and len(listed) < paths.MOST_ENTRIES:
            self._rebuild(folder, listed)
        known = with_parents(*mounts, *self._nearby)
        for path in {*listed, *(path for path in known if os.path.dirname(path) == folder and path != folder)}:
            if os.path.isdir(self.root + path):
                self.cover(path)

    def _rebuild(self, folder: str, listed: list[str]) -> None:
        """Put a writable folder in its place, with copies of the nearby files and the rest read-only."""
        layer = self._layout.layer(folder)
        is_new = not os.path.exists(layer)
        os.makedirs(layer, exist_ok=True)
        _bind(layer, self.root + folder)
        for path in listed:
            place = self.root + path
            if os.path.islink(path) or (path in self._nearby and os.path.isfile(path)):
                if is_new:
                    shutil.copy2(path, place, follow_symlinks=False)
                continue
            if os.path.isdir(path):
                os.makedirs(place, exist_ok=True)
            else:
                Path(place).touch()
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self._show(path)
        if is_new:
            _copy_status(folder, layer)

    def _show(self, path: str) -> None:
        """The real thing, read-only."""
        _bind(path, self.root + path)
        flags = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        call(_MOUNT_SETATTR, _AT_CWD, self.root + path, _AT_RECURSIVE, flags, len(flags))


def _bind(source: str, target: str) -> None:
    call("mount", source, target, None, _BIND | _RECURSIVE, None)


def _mount_points() -> set[str]:
    fields = (line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), field)) for field in fields}


def _is_foreign(path: str) -> bool:
    """Whether its user or group has no number in this user namespace."""
    return os.path.lexists(path) and _UNMAPPED_ID in (os.lstat(path).st_uid, os.lstat(path).st_gid)


def _copy_status(path: str, place: str) -> None:
    status = os.stat(path)
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(place, status.st_uid, status.st_gid)
    except OSError:
        # The copy is ours, so its owner gets the rights that we have to the original.
        mode = mode & ~0o700 | sum(right << 6 for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(path, right))
    os.chmod(place, mode)
    os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))


def _unshare() -> bool:
    """Take a mount namespace, by way of a user namespace if need be. Returns whether this is the system's own root."""
    try:
        call("unshare", _NEW_MOUNTS | _NEW_IPC)
    except PermissionError:
        _unshare_user()
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    return os.stat("/proc/self/ns/user").st_ino == _FIRST_USER_NAMESPACE


def _unshare_user() -> None:
    """Each id keeps its number. Only a process outside may map more than our own, so a fork writes the maps."""
    ours, (waiting, ready) = Path("/proc", str(os.getpid())), os.pipe()
    helper = os.fork()
    if not helper:
        status = 1
        try:
            os.close(ready)
            os.read(waiting, 1)
            _map_ids(ours)
            status = 0
        finally:
            os._exit(status)
    try:
        call("unshare", _NEW_USER | _NEW_MOUNTS | _NEW_IPC)
    finally:
        os.close(ready)
        os.close(waiting)
        status = os.waitpid(helper, 0)[1]
    if status:
        raise PermissionError("A user namespace can be made, but not used")


def _map_ids(process: Path) -> None:
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
        try:
            (process / name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        except PermissionError:
            (process / "setgroups").write_text("deny")
            (process / name).write_text(f"{own} {own} 1")
