"""Runs each page's commands and snippets in order, in a copy of the checkout. The tox environment `manual` has all
that they need. pip only resolves what it is asked for, and a command that would run every case gets one."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
from command_line import environment
from pages import PAGES, ROOT, blocks_of

from trainspec.suite.api.isolation import isolated

pytestmark = pytest.mark.skipif(os.environ.get("TOX_ENV_NAME") != "manual", reason="run it by `ci/test.sh manual`")
ONE_CASE = "--trainspec-case=STEP-001[sgd-mlp]"
# Not by PIP_DRY_RUN, which the pip that installs a build backend would inherit.
DRY_PIP = 'pip() { command pip "$@" --dry-run; }'


@pytest.fixture
def clone(tmp_path):
    listed = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    commit = "git -c user.name=test -c user.email=test@localhost commit --allow-empty -qm copy"
    subprocess.run(f"git init -q && git add -A && {commit} && {commit}", shell=True, cwd=tmp_path, check=True)
    return tmp_path


def shell(command, clone, status=0, **variables):
    """Returns what it printed."""
    is_short = re.search("--case|--model|--target my_[al]", command)
    if re.search(r"trainspec run|pytest -n|pytest --target", command) and not is_short:
        variables["PYTEST_ADDOPTS"] = ONE_CASE
    roots = os.pathsep.join(str(clone / root) for root in ("", "conformance", "fixtures"))
    env = environment(**variables, PYTHONPATH=roots)
    run = partial(
        subprocess.run,
        ["bash", "-ec", f"{DRY_PIP}; {command}"],
        cwd=clone,
        env=env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    done = isolated(run) if "torchrun" in command else run()  # Its stores listen on every interface.
    printed = done.stdout + done.stderr
    assert done.returncode == status and "does not provide the extra" not in printed, f"{command}\n{printed[-3000:]}"
    return printed


def run_job(workflow, clone):
    import yaml

    (job,) = yaml.safe_load(workflow.replace("https://example.com/trainlib-conformance.git", clone.as_uri()))[
        "jobs"
    ].values()
    for step in job["steps"]:
        if "run" in step:
            shell(step["run"], clone, RUNNER_TEMP=str(clone / "build"), **job["env"])
        elif "upload-artifact" in step["uses"]:
            assert list(clone.glob(step["with"]["path"]))


@pytest.mark.parametrize(
    "name", [name for name in PAGES if any(b.language in ("sh", "yaml") or "alone" in b.words for b in blocks_of(name))]
)
def test_page(name, clone):
    printed = ""
    for language, words, text in blocks_of(name):
        status = int(words.get("exit", 0))
        if "file" in words:
            with (clone / words["file"]).open("a", encoding="utf-8") as file:
                file.write(text)
        elif "alone" in words:
            (clone / "snippet.py").write_text(text, "utf-8")
            printed = shell(f"{sys.executable} snippet.py", clone, status)
        elif language == "sh":
            printed = "".join(shell(line, clone, status) for line in text.splitlines())
        elif language == "yaml":
            run_job(text, clone)
        elif "output" in words:
            for line in text.splitlines():
                assert re.search(".*".join(map(re.escape, line.split("..."))), printed), f"{line}\n{printed[-3000:]}"
