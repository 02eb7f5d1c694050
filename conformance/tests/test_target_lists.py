"""The extras and tox.ini are the lists of targets, and the CI scripts follow them."""

import re

import pytest
from command_line import ROOT, python

import extras
from extras import EXTRAS
from trainspec.harness.discovery import declared_in, source_of


@pytest.mark.parametrize("target", EXTRAS)
def test_a_target_needs_the_releases_that_its_extra_allows(target):
    needs = declared_in(source_of(target), "needs", "")
    assert re.findall(r">=([\d.]+)", " ".join(EXTRAS[target])) == re.findall(r"\d+\.[\d.]*\d", needs) != []


def test_tox_has_an_environment_for_each_target_and_each_extras_bounds(tmp_path):
    pytest.importorskip("tox_uv")
    done = python("-m", "tox", "list", "--no-desc", "--workdir", tmp_path, cwd=ROOT)
    targets = {path.stem for path in ROOT.glob("conformance/trainspec/targets/[!_]*.py")} - {"trainlib"}
    bounds = {f"{age}-{extra}" for age in ("oldest", "newest") for extra in EXTRAS}
    assert {*targets, *bounds} - set(done.stdout.split()) == set(), done.stderr


@pytest.mark.parametrize(
    ("installed", "backend", "targets"),
    [
        ({}, "tensorflow", ""),
        ({"tensorflow": "2.15", "keras": "2.15"}, "tensorflow", "trainlib"),
        ({"tensorflow": "2.22", "keras": "3.16"}, "tensorflow", "trainlib keras"),
        ({"jax": "0.10", "keras": "3.16"}, "tensorflow", ""),
        ({"jax": "0.10", "keras": "3.16"}, "jax", "keras"),
        ({"torch": "2.13", "pytorch_lightning": "2.6", "transformers": "5.27"}, "tensorflow", "torch lightning"),
    ],
)
def test_the_gpu_script_takes_the_targets_whose_framework_is_installed(monkeypatch, installed, backend, targets):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    monkeypatch.setattr(extras, "path_of", lambda name: name if name in installed else None)
    monkeypatch.setattr(extras, "version_of", installed.get)
    assert extras.installed_targets() == targets.split()
