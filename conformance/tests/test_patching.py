"""Stepping into a library's functions, however the library has written them."""

import contextlib
import gc
import sys

import pytest

from trainspec.watch.recorders.imports import ImportHooks
from trainspec.watch.recorders.patching import Patcher


def python_fromkeys(cls, keys):
    return cls((key, None) for key in keys)


# PyTorch's Function.apply is the first kind in some releases, and the second in others.
@pytest.mark.parametrize("method", [classmethod(python_fromkeys), vars(dict)["fromkeys"]], ids=["Python", "C"])
def test_a_patched_classmethod_gets_the_class_that_it_is_called_on(method):
    base = type("Base", (dict,), {"fromkeys": method})
    derived, seen = type("Derived", (base,), {}), []

    def replacement(original, cls, keys):
        seen.append(cls)
        return original(cls, keys)

    Patcher(seen.append, debug=False).patch_classmethod(base, "fromkeys", replacement)
    made = derived.fromkeys("a")
    assert (type(made), made, seen) == (derived, {"a": None}, [derived])


@pytest.mark.parametrize("collecting", [True, False])
@pytest.mark.parametrize("ending", ["", "raise ImportError"], ids=["loads", "fails"])
def test_garbage_collection_pauses_for_an_import_alone(collecting, ending, tmp_path, monkeypatch, request):
    (tmp_path / "large_framework.py").write_text(f"import gc\nassert not gc.isenabled()\n{ending}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    request.addfinalizer(gc.enable)
    ImportHooks().when_imported("large_framework", lambda module: None)
    if not collecting:
        gc.disable()
    with contextlib.suppress(ImportError):
        __import__("large_framework")
    assert bool(sys.modules.pop("large_framework", None)) == (not ending)
    assert gc.isenabled() == collecting
