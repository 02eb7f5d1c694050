"""The public surface is as its page says, and the catalogue is well formed. `lint-imports` holds the layers."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

from parameterized import parameterized

from trainspec.spec.requirement import LEVELS, SUITE, catalogue

ROOT = Path(__file__).resolve().parents[2]
IMPLEMENTATIONS = ["trainlib", "tf_slim", "tensorflow_gan", "niftynet", "tensorflow.contrib"]


def importers(folder, modules):
    """The files below `folder` that import one of `modules`."""
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            if any(f"{name}.".startswith(f"{module}.") for name in names for module in modules):
                found.add(path.relative_to(ROOT / folder).as_posix())
    return found


@parameterized.expand(
    [
        ("trainlib", ["trainspec", "trainspec_fixtures", "tf_slim", "tf_keras", "keras"], ()),
        ("trainlib", ["tensorflow.python", "tensorflow.core"], ("core/_tf.py",)),
        ("conformance/trainspec", IMPLEMENTATIONS, ("targets/",)),
        ("fixtures", [*IMPLEMENTATIONS, "trainspec"], ()),
    ]
)
def test_imports_go_one_way(folder, modules, allowed):
    assert {path for path in importers(folder, modules) if not path.startswith(allowed)} == set()


def test_the_neutral_parts_import_no_framework():
    packages = [SUITE / "behaviour", *(SUITE.parent / name for name in ("oracle", "report", "watch", "commands"))]
    files = [
        path.relative_to(SUITE.parents[1]).with_suffix("") for package in packages for path in package.glob("*.py")
    ]
    modules = ["trainspec.plugin", *(".".join(path.parts) for path in files)]
    script = f"import sys, {', '.join(modules)}; print(*sorted({{'tensorflow', 'torch', 'keras'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_importing_trainlib_changes_no_setting():
    script = """if True:
        import signal, tensorflow.compat.v1 as tf
        def settings():
            return (tf.executing_eagerly(), tf.resource_variables_enabled(), tf.logging.get_verbosity(),
                    signal.getsignal(signal.SIGTERM), len(tf.get_default_graph().get_operations()))
        before = settings()
        import trainlib
        print(before == settings())
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "True"


def test_every_suite_test_is_one_stated_requirement():
    tests = sum(len(re.findall(r"^def test_", path.read_text("utf-8"), re.M)) for path in SUITE.rglob("test_*.py"))
    assert len(catalogue()) == tests
    for entry in catalogue().values():
        assert re.fullmatch(r"[A-Z]+-\d{3}", entry.id) and entry.level in LEVELS and entry.statement.endswith("."), (
            entry
        )


def public_names(module):
    """Its `__all__`, or else the functions and classes of its own package."""
    package = module.__name__.replace(".wargs", "")
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", "").startswith(package))
    return set(getattr(module, "__all__", None) or (name for name in own if not name.startswith("_")))


def test_the_public_surface_is_as_its_page_says():
    rows = re.findall(r"^\| `(train[\w.]+)` \| (.*) \|$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    listed = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    listed["trainlib"] |= listed["trainlib.gan"]
    # PyTorch may be absent, so this one is read.
    declared = ast.parse((SUITE.parent / "pytorch/__init__.py").read_text("utf-8")).body[-1].value
    assert listed.pop("trainspec.pytorch") == set(ast.literal_eval(declared))
    for name, names in listed.items():
        module = importlib.import_module(name)
        assert public_names(module) == names and all(hasattr(module, each) for each in names), name
    facades = {f"trainspec.{path.stem}" for path in SUITE.parent.glob("[!_]*.py")}
    assert facades - set(listed) == {"trainspec.checks", "trainspec.plugin"}


def test_the_watch_starts_without_numpy():
    """A script may yet set the variables that NumPy reads when it is imported."""
    code = "import sys, trainspec.watch.recorders.start; sys.exit('numpy' in sys.modules)"
    assert not subprocess.run([sys.executable, "-c", code]).returncode
