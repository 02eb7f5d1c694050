"""A copy of examples/project, in which a test may plant a fault."""

import shutil

from command_line import ROOT, python

TARGET = "tests/adapter.py"


def copy_project(folder, old="", new=""):
    shutil.copytree(ROOT / "examples/project", folder, dirs_exist_ok=True)
    source = (folder / "tinytrainer.py").read_text("utf-8")
    assert not old or source.count(old) == 1, old
    (folder / "tinytrainer.py").write_text(source.replace(old, new), "utf-8")
    return folder


def pytest_in(folder, *arguments, **variables):
    return python("-m", "pytest", "-q", "-p", "trainspec.plugin", *arguments, cwd=folder, **variables)
