"""A run checks the copy of a package that its user means, in every process, and says which that was."""

import json
import os
import shutil

import pytest
from command_line import ROOT, python

from trainspec.harness.results import Results

ADAPTER = """
import os, sys
{first}
import mytrainer
from faulty_trainer import Faulty

class Mine(Faulty):
    {declaration}
    def run(self, *arguments):
        import lazily
        assert (mytrainer.COPY, lazily.COPY) == ("tree", "tree"), f"process {{os.getpid()}} has the installed copy"
        return super().run(*arguments)
"""
# As the installed command does: unlike `python -m`, it does not search the current directory.
COMMAND = "import sys\nfrom trainspec.cli import main\nif __name__ == '__main__':\n    sys.exit(main())"
IN_A_NEW_PROCESS = "RESUME-003[adam-mlp]"


def write_packages(folder, text):
    for name in ("mytrainer", "lazily"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text(text)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """trainspec as a wheel lays it out, beside release 1.0 of the trainer."""
    folder = tmp_path_factory.mktemp("environment") / "site-packages"
    shutil.copytree(ROOT / "conformance/trainspec", folder / "trainspec")
    write_packages(folder, "COPY = 'installed'")
    (folder / "evaluate").mkdir()
    (folder / "evaluate/__init__.py").touch()
    (folder / "mytrainer-1.0.dist-info").mkdir()
    (folder / "mytrainer-1.0.dist-info/METADATA").write_text("Name: mytrainer\nVersion: 1.0\n")
    (folder / "mytrainer-1.0.dist-info/RECORD").write_text("mytrainer/__init__.py,,\n")
    (folder.parent / "command.py").write_text(COMMAND)
    return folder


def write_adapter(folder, first="", declaration="packages = ['mytrainer']"):
    (folder / "ci").mkdir(exist_ok=True)
    (folder / "ci/mine.py").write_text(ADAPTER.format(first=first, declaration=declaration))


def run(installed, folder, *first, workers="-n0"):
    options = "--target", "ci/mine.py", "--json", "r.json", "--html", "r.html", "--", workers
    path = os.pathsep.join(map(str, [*first, installed, ROOT / "ci"]))
    command = installed.parent / "command.py"
    return python(command, "run", *options, "--case", IN_A_NEW_PROCESS, cwd=folder, PYTHONPATH=path)


@pytest.mark.parametrize("where", ["PYTHONPATH", "current directory", "beside the adapter", "sys.path.insert"])
def test_a_working_tree_wins_over_its_installed_release(installed, tmp_path, where):
    tree = tmp_path / {"current directory": "", "beside the adapter": "ci"}.get(where, "src")
    write_packages(tree, "COPY, __version__ = 'tree', '2.0.dev0'")
    (tree / "evaluate.py").touch()  # An installed package has that name too.
    write_adapter(tmp_path, f"sys.path.insert(0, {str(tree)!r})" if where == "sys.path.insert" else "")
    done = run(installed, tmp_path, tree, workers="-n1") if where == "PYTHONPATH" else run(installed, tmp_path)
    origin = f"mytrainer 2.0.dev0 in {tree / 'mytrainer'}"
    assert done.returncode == 0 and done.stdout.endswith(f"1 passed | requirements checked: 1 of 1 | {origin}\n"), done
    assert origin in (tmp_path / "r.html").read_text("utf-8")
    assert json.loads((tmp_path / "r.json").read_text("utf-8"))["version"] == 2
    assert Results.read(tmp_path / "r.json").origins == [origin]


def test_a_file_in_a_package_brings_that_copy_of_it(installed, tmp_path):
    write_packages(tmp_path / "src", "COPY = 'tree'")
    write_adapter(tmp_path)
    (tmp_path / "ci/mine.py").rename(tmp_path / "src/mytrainer/mine.py")
    options = "--target", "src/mytrainer/mine.py", "--", "-n0", "--case", IN_A_NEW_PROCESS
    script = f"import sys; sys.path.append({str(installed)!r})\n{COMMAND}"
    done = python("-c", script, "run", *options, cwd=tmp_path, PYTHONPATH=str(ROOT / "ci"))
    assert done.returncode == 0 and f"in {tmp_path / 'src/mytrainer'}" in done.stdout, done


def test_pytest_itself_leaves_the_order_of_the_path_alone(installed, tmp_path):
    write_packages(tmp_path / "src", "COPY = 'tree'")
    write_adapter(tmp_path, declaration="")
    options = "-p", "trainspec.plugin", "--target=ci/mine.py", f"--case={IN_A_NEW_PROCESS}"
    path = os.pathsep.join(map(str, [tmp_path / "src", installed, ROOT / "ci"]))
    done = python("-m", "pytest", *options, installed / "trainspec/suite", cwd=tmp_path, PYTHONPATH=path)
    # The package is named though it is not declared, and does not get the installed release's version.
    assert done.returncode == 0 and f"| mytrainer (no version) in {tmp_path / 'src/mytrainer'}" in done.stdout, done


def test_an_adapter_with_its_frameworks_name_does_not_hide_it(installed, tmp_path):
    write_adapter(tmp_path)
    (tmp_path / "ci/mytrainer.py").write_text("raise RuntimeError('This is no framework.')")
    done = run(installed, tmp_path)
    assert done.returncode == 1 and done.stdout.endswith(f"| mytrainer 1.0 in {installed / 'mytrainer'}\n"), done
