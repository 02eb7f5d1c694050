"""A watched script finds the file system as it would be, and changes none of it. No framework is needed."""

import json
import os
import random
import re
import shlex
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from command_line import TESTS, environment

from trainspec.watch.sandbox import private_copy, write_ban
from trainspec.watch.sandbox.paths import MOST_ENTRIES, nearby

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
# How the command is started for each way of keeping it from the files.
WAYS = {
    "overlay": ("overlay", []),
    "unprivileged": ("overlay", ["unshare", "--map-user=1000", "--map-group=1000"]),
    "copy": ("copy", []),
}
OVERLAYS = ["overlay", "unprivileged"]


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


def watched(way, folder, text, *args, options=(), before=(), **variables):
    """The command's message, with the script's last lines."""
    method, prefix = WAYS[way]
    if method == "copy" and not write_ban.is_available():
        pytest.skip("needs Landlock")
    if method == "overlay" and subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    if text:
        (folder / "train.py").write_text(text)
    command = [*before, *prefix, sys.executable, "-m", "trainspec", "audit", "train.py", *options, "--", *args]
    settings = environment(TRAINSPEC_SANDBOX=method, **{name: str(value) for name, value in variables.items()})
    finished = subprocess.run(list(map(str, command)), cwd=folder, env=settings, capture_output=True, text=True)
    assert finished.returncode == 2, finished
    return finished.stderr


def ran_through(message):
    return "ended without training" in message


def made(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(content)
    return top


def state(top):
    """All that can be known of a tree, apart from when it was read. Any change at all moves a ctime."""
    paths = [Path(folder, name) for folder, folders, files in os.walk(top) for name in folders + files]
    fields = "st_mode", "st_ino", "st_nlink", "st_uid", "st_gid", "st_mtime_ns", "st_ctime_ns"
    return {
        path: ([getattr(path.lstat(), field) for field in fields], path.is_file() and path.read_bytes())
        for path in paths
        if path.name != "train.py"
    }


def grow(top, seed):
    rng = random.Random(seed)
    for folder in (top / "project", top / "store"):
        names = ["last.pt", "runs/last.pt", "runs/a/b", "runs/b", "a/a", "a/last.pt", "b"]
        made(folder, {name: name * rng.randrange(3) for name in rng.sample(names, 5)})
        (folder / "link").symlink_to(rng.choice(["runs", "last.pt", "../store/runs", top / "store/a"]))
    for path in top.rglob("*"):
        os.utime(path, (1e9, 1e9), follow_symlinks=False)


def test_any_operations_give_the_results_of_a_real_copy_and_leave_the_real_tree(way, tmp_path):
    script, out = TESTS / "scripts/file_operations.py", tmp_path / "out"
    out.mkdir()
    for side in ("real", "copy"):
        for seed in range(int(os.environ.get("TRAINSPEC_SEQUENCES", "20"))):
            grow(tmp_path / side / str(seed), seed)
    # In a copy of the folder, changes of mode and time do nothing.
    plain = ["plain"] if way == "copy" else []
    subprocess.run([*WAYS[way][1], sys.executable, script, tmp_path / "copy", out / "expected", *plain], check=True)
    before = state(tmp_path / "real")
    args = tmp_path / "real", out / "actual", *plain
    message = watched(way, made(tmp_path / "here", {"x": ""}), script.read_text(), *args, options=["--writable", out])
    assert ran_through(message), message
    expected, actual = (json.loads((out / name).read_text()) for name in ("expected", "actual"))
    for seed in expected:
        assert actual[seed] == expected[seed], f"seed {seed}"
    assert state(tmp_path / "real") == before
    assert sum(step[-1] in ("None", "0", "3") for steps in expected.values() for step in steps) > 20 * len(expected)


def test_no_program_changes_the_mode_time_or_owner_of_a_file_anywhere(way, tmp_path):
    folder, store = made(tmp_path / "project", {"a.pt": "a"}), made(tmp_path / "store", {"b.pt": "b"})
    before = state(tmp_path)
    # By a variable, so that the sandbox cannot know of the path.
    text = """import os
os.system("for f in a.pt $STORE/b.pt $STORE; do chmod 500 $f; touch $f; chown 1:1 $f; done; cp a.pt $STORE/b.pt")"""
    assert ran_through(watched(way, folder, text, STORE=store))
    assert {**state(tmp_path), folder: None} == {**before, folder: None}


@pytest.mark.parametrize("variable", ["TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "KERAS_HOME"])
def test_checkpoint_under_a_cache_variable_is_kept(variable, tmp_path):
    store = made(tmp_path / "store", dict.fromkeys(["runs/best.pt", "hub/best.pt", "models/best.pt"], "weeks"))
    before = state(store)
    text = """import pathlib, sys
for path in pathlib.Path(sys.argv[1]).rglob("best.pt"):
    path.write_text("lost")
pathlib.Path(sys.argv[1], "runs/new.pt").touch()"""
    assert ran_through(watched("overlay", made(tmp_path / "project", {"x": ""}), text, store, **{variable: store}))
    assert state(store) == before


def test_downloads_are_kept_from_a_fresh_home_and_nothing_else_is(way, tmp_path):
    home = made(tmp_path / "home", {".profile": ""})
    text = """import os, pathlib
for name in (".cache/huggingface/hub/models--a--b/blobs/1", ".cache/torch/hub/a.pth", ".keras/datasets/a", ".triton/a"):
    (pathlib.Path.home() / name).parent.mkdir(parents=True)
    (pathlib.Path.home() / name).write_text("downloaded")
os.symlink("blobs/1", os.path.expanduser("~/.cache/huggingface/hub/models--a--b/config.json"))"""
    unset = dict.fromkeys(["XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "KERAS_HOME"], "")
    message = watched(way, made(tmp_path / "project", {"x": ""}), text, HOME=home, **unset)
    assert ran_through(message), message
    kept = {path.name for path in home.rglob("*") if path.is_file() and path.read_text() == "downloaded"}
    assert kept == {"1", "config.json", "a.pth", "a"} and not (home / ".triton").exists()


def test_shared_memory_is_read_and_none_is_left(way, tmp_path):
    name = f"test{os.urandom(6).hex()}"
    data = Path("/dev/shm", f"{name}-data")
    data.write_text("examples")
    text = """import multiprocessing, os, sys
assert open(f"/dev/shm/{sys.argv[1]}-data").read() == "examples"
multiprocessing.current_process()._config["semprefix"] = "/" + sys.argv[1]
queue = multiprocessing.get_context("spawn").Queue()
print("all is made", flush=True)
os.kill(os.getpid(), 9)"""
    try:
        assert "| all is made" in watched(way, tmp_path, text, name)
        assert list(data.parent.glob(f"*{name}*")) == [data]
    finally:
        data.unlink()


def test_folder_whose_parent_cannot_be_listed(way, tmp_path):
    folder = made(tmp_path / "home/me", {"last.pt": "weeks"})
    folder.parent.chmod(0o111)
    try:
        assert ran_through(watched(way, folder, "open('last.pt', 'w').write('lost')"))
    finally:
        folder.parent.chmod(0o755)
    assert (folder / "last.pt").read_text() == "weeks"


@pytest.mark.parametrize("way", OVERLAYS)
def test_mount_below_the_folder_and_odd_names(way, tmp_path):
    folder = made(tmp_path / "a, b:c", {"last.pt": "weeks", "data/x": "", "runs/last.pt": "weeks"})
    volume = made(tmp_path / "volume", {"cache.pt": "weeks"})
    before = state(tmp_path)
    text = """
for name in ("last.pt", "runs/last.pt", "data/cache.pt"):
    assert open(name).read() == "weeks"
    open(name, "w").write("lost"), open(name + ".new", "w").close()"""
    unshare = ["unshare", "-m" if os.geteuid() == 0 else "-rm"]
    message = watched(way, folder, text, before=[*unshare, "sh", "-c", 'mount --bind "$0" data && exec "$@"', volume])
    assert ran_through(message), message
    assert {**state(tmp_path), folder: None} == {**before, folder: None}


@pytest.mark.skipif(sys.platform == "linux" and os.geteuid() != 0, reason="only root can give files away")
def test_files_of_another_group_can_be_changed(tmp_path):
    team = made(tmp_path / "team", {"me/runs/last.pt": "weeks", "store/last.pt": "weeks"})
    for path in (team, *team.rglob("*")):
        os.chown(path, 0, 4321)
    text = "import sys\nfor path in ('runs/last.pt', 'runs/new.pt', sys.argv[1]): open(path, 'a').write('lost')"
    message = watched("unprivileged", team / "me", text, team / "store/last.pt")
    assert ran_through(message), message
    assert {path.read_text() for path in team.rglob("*.pt")} == {"weeks"}


def test_socket_of_a_local_service_answers(way, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(str(folder / "s"))
        service.listen()
        assert ran_through(watched(way, folder, "import socket; socket.socket(socket.AF_UNIX).connect('s')"))


def test_copy_says_why_a_write_elsewhere_fails(tmp_path):
    folder, store = made(tmp_path / "project", {"x": ""}), made(tmp_path / "store", {"best": "weeks"})
    text = "import os; open(os.environ['BEST'], 'w').write('wanted')"
    assert re.search("Permission denied.*--writable", watched("copy", folder, text, BEST=store / "best"), re.S)
    assert (store / "best").read_text() == "weeks"
    assert ran_through(watched("copy", folder, text, BEST=store / "best", options=["--writable", store]))
    assert (store / "best").read_text() == "wanted"


def test_script_is_not_started_where_nothing_can_guard_the_files(tmp_path, monkeypatch, capsys):
    from trainspec.cli import main

    monkeypatch.chdir(made(tmp_path, {"train.py": "print('it ran')"}))
    monkeypatch.setattr(write_ban, "is_available", lambda: False)
    for method, words in (("copy", "was not started"), ("overly", "must be overlay"), ("unguarded", "| it ran")):
        monkeypatch.setenv("TRAINSPEC_SANDBOX", method)
        assert main(["audit", "train.py"]) == 2 and words in capsys.readouterr().err


def test_full_scratch_folder_is_named(tmp_path):
    small = made(tmp_path / "small", {"x": ""})
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"', small]
    text = "import contextlib\nwith contextlib.suppress(OSError): open('last.pt', 'wb', 0).write(bytes(2**21))"
    folder = made(tmp_path / "project", {"x": ""})
    assert "no space left" in watched("overlay", folder, text, before=mount, TMPDIR=small)


def test_overlay_watches_a_python_whose_environment_a_shell_has_cleared(tmp_path):
    if not os.access(sysconfig.get_path("purelib"), os.W_OK):
        pytest.skip("needs an environment of the user's own")
    child = "import sys; print('watched:', 'trainspec.watch.recorders.start' in sys.modules)"
    text = f"import os; os.system({f'env -i {sys.executable} -c {shlex.quote(child)}'!r})"
    assert "watched: True" in watched("overlay", tmp_path, text)
    assert not list(Path(sysconfig.get_path("purelib")).glob("trainspec-watch*"))


def test_missing_cache_folder_is_made_in_the_sandbox_alone(way, tmp_path):
    text = "import os; open(os.environ['XDG_CACHE_HOME'] + '/mine', 'w').close()"
    message = watched(way, made(tmp_path / "project", {"x": ""}), text, XDG_CACHE_HOME=tmp_path / "cache")
    assert ran_through(message) and not (tmp_path / "cache").exists(), message


def test_copy_leaves_a_large_folder_as_one_link(tmp_path):
    real, root = made(tmp_path / "real", {f"data/{n}": "" for n in range(5)}), str(tmp_path / "copy")
    private_copy.copy([str(real)], root, most_links=None)
    private_copy.copy([str(real / "data/0")], root, most_links=4)
    assert os.readlink(f"{root}{real}/data") == str(real / "data") and len(os.listdir(real / "data")) == 5


def test_files_that_are_looked_at_in_advance_are_limited(tmp_path):
    made(tmp_path, {"last.pt": "", "large.pt": "large", **{f"data/{n}": "" for n in range(MOST_ENTRIES + 1)}})
    assert list(nearby([str(tmp_path)], [], most_bytes=4)) == [str(tmp_path), str(tmp_path / "last.pt")]
