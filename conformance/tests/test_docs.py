"""The manual's programs run, its links lead somewhere, and its reference page is current."""

import ast
import inspect
import re
import shlex
import subprocess
import sys

import pytest
import tensorflow as tf
from pages import PAGES, ROOT, blocks_of, program_of

import trainlib
from trainspec import cli
from trainspec.commands.list import markdown
from trainspec.harness.target import FEATURES
from trainspec.spec.dialects import DIALECTS
from trainspec.spec.requirement import catalogue
from trainspec.spec.tiers import BEHAVIOUR, PARITY, STREAM


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="the manual's code is written for TensorFlow 2")
@pytest.mark.parametrize("name", [name for name in PAGES if program_of(name)])
def test_code_runs(name, tmp_path):
    (tmp_path / "page.py").write_text(program_of(name), "utf-8")
    finished = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr[-3000:]


def test_every_block_is_of_a_kind_that_is_checked():
    checked = {"sh": {"", "exit"}, "yaml": {""}, "python": {"", "alone", "file", "signature", "from"}, "toml": {"file"}}
    checked.update(text={"output", "layout"}, json={"from"}, diff={""}, ini={""})
    for name in PAGES:
        for language, words, text in blocks_of(name):
            assert next(iter(words), "") in checked.get(language, ()), f"{name}: {text}"
            assert "from" not in words or text.strip() in (ROOT / words["from"]).read_text("utf-8"), f"{name}: {text}"


def test_signatures_are_the_real_ones():
    shown = [block.text for name in PAGES for block in blocks_of(name) if "signature" in block.words]
    assert shown
    for name, arguments in re.findall(r"^(\w+)\((.*?)\)$", "".join(shown), re.M | re.S):
        written = ast.parse(f"def _({arguments}): pass").body[0].args
        real = inspect.signature(getattr(trainlib, name)).parameters
        names = [one.arg for one in [*written.args, *written.kwonlyargs, written.kwarg] if one]
        assert names == list(real), name
        with_defaults = [one for one in real.values() if one.default is not one.empty]
        for parameter, default in zip(with_defaults, [*written.defaults, *written.kw_defaults]):
            assert isinstance(default, ast.Name) or ast.literal_eval(default) == parameter.default, parameter


def test_commands_and_paths_in_sentences_exist():
    for page in PAGES.values():
        for quoted in re.findall(r"(?<!`)`([^`\n]+)`", page.read_text("utf-8")):
            if re.match(r"trainspec (list|run|audit|record|compare|resume|report|diff|search|explain) ", quoted):
                cli._parse(shlex.split(quoted)[1:])
            for path in re.findall(r"(?<![\w/.])(?:ci|examples|conformance|docs)/[\w/.]*\w", quoted):
                assert (ROOT / path).exists(), f"{page.name} names {path}"


def test_links_lead_somewhere():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
            assert anchor in anchors, f"{page.name} links to {path}#{anchor}"


def test_requirements_that_the_pages_name_exist():
    areas = "|".join({entry.area for entry in catalogue().values()})
    for page in PAGES.values():
        assert set(re.findall(rf"\b(?:{areas})-\d{{3}}\b", page.read_text("utf-8"))) <= set(catalogue()), page.name


def test_every_feature_and_dialect_is_described():
    for page, names in [
        ("adapter-reference.md", FEATURES[BEHAVIOUR]),
        ("parity.md", [*FEATURES[PARITY], *FEATURES[STREAM]]),
        ("dialects.md", DIALECTS),
    ]:
        assert [name for name in names if f"`{name}`" not in PAGES[page].read_text("utf-8")] == []


def test_every_released_bug_is_listed():
    table = (ROOT / "ci/releases.toml").read_text("utf-8")
    page = PAGES["caught.md"].read_text("utf-8")
    for row in table.split("[[bug]]")[1:]:
        fields = dict(re.findall(r'^(\w+) = "(.*)"$', row, re.M))
        assert (f"| {fields['fault']} | " if "good" in fields else "(") + fields["caught_by"] in page


def test_reference_page_is_current():
    assert PAGES["requirements.md"].read_text("utf-8") == markdown() + "\n", "Run: trainspec list --markdown"
