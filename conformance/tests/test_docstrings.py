"""The adapter interface's public names say what they are, and their examples run."""

import doctest
import importlib
import importlib.util

import numpy as np
import pytest

import trainspec

INTERFACE = {
    name: getattr(trainspec, name) for name in set(trainspec.__all__) - {"audit", "compare", "record", "resume"}
}
MODULES = ["trainspec", "trainspec.checker", "trainspec.loading", "trainspec.devices", "trainspec.pytorch"]


def documented(module_name):
    """The module and its public classes and functions, with the names that an example of theirs may use."""
    if module_name == "trainspec.pytorch":
        pytest.importorskip("torch")
    module = importlib.import_module(module_name)
    own = INTERFACE if module is trainspec else {name: getattr(module, name) for name in module.__all__}
    found = {name: value for name, value in own.items() if callable(value) and name != "Event"}
    return {module_name: module, **found}, {"np": np, **INTERFACE, **own}


@pytest.mark.parametrize("module_name", MODULES)
def test_each_name_begins_with_a_sentence(module_name):
    for name, value in documented(module_name)[0].items():
        summary = (value.__doc__ or "").partition("\n\n")[0].strip()
        assert summary[:1].isupper() and summary.endswith("."), name


@pytest.mark.parametrize("module_name", MODULES)
def test_the_examples_run(module_name):
    found, scope = documented(module_name)
    has_torch = importlib.util.find_spec("torch") is not None
    runner = doctest.DocTestRunner()
    for name, value in found.items():
        test = doctest.DocTestParser().get_doctest(value.__doc__, scope, name, None, None)
        if has_torch or not any("torch" in example.source for example in test.examples):
            runner.run(test)
    if not (runner.tries or has_torch):
        pytest.skip("these examples need PyTorch")
    assert runner.tries and not runner.failures
