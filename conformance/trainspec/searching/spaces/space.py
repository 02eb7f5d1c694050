"""What the search needs of a space of scenarios, and the Python source of a scenario."""

from __future__ import annotations

import dataclasses
import math
import re
import sys
import textwrap
from typing import Iterator, Mapping, Sequence

from trainspec.harness.invariants.registry import Verdict
from trainspec.searching.options import Options, Plan
from trainspec.spec.jobs import AnyJob

if sys.version_info >= (3, 8):
    from typing import Protocol
else:
    from typing_extensions import Protocol

_MODULES = {
    "trainspec": "Curve Data Every Example Optimizer Recipe Rivals Scenario Schedule Stopping Validation",
    "trainspec.checker": "Checker GanChecker GanRun Parity",
    "trainspec.loading": "load_target",
    "trainspec_fixtures": "problems tables",
}


class Space(Protocol):
    options: Options

    def job(self, plan: Plan) -> AnyJob: ...

    def verdicts(self, plan: Plan, asked: Sequence[str]) -> Iterator[Verdict]:
        """Run it on the target. The `asked` invariants come first, and look for the cause of a failure."""

    def statements(self, plan: Plan, checker_arguments: str, invariant: str) -> list[str]:
        """The body of a test that runs it. `invariant` is "" if the run ends in an error."""


def source_of(value: object) -> str:
    """An expression for a setting, without the fields that have their defaults."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        defaults = vars(type(value))["_field_defaults"]
        given = {
            name: each for name, each in zip(vars(type(value))["_fields"], value) if defaults.get(name, ...) != each
        }
        return f"{type(value).__name__}({', '.join(keywords(given))})"
    if isinstance(value, tuple):
        return f"({', '.join(map(source_of, value))}{',' if len(value) == 1 else ''})"
    return "float('nan')" if isinstance(value, float) and math.isnan(value) else repr(value)


def keywords(values: Mapping[str, object]) -> list[str]:
    return [f"{name}={source_of(value)}" for name, value in values.items()]


def constructor_of(value: object, first: str) -> str:
    """An expression for a dataclass, on several lines. `first` is the expression for its first field."""
    assert dataclasses.is_dataclass(value) and not isinstance(value, type)
    field, *others = (field.name for field in dataclasses.fields(value))
    plain = type(value)(getattr(value, field))  # type: ignore[call-arg]
    given = {name: getattr(value, name) for name in others if getattr(value, name) != getattr(plain, name)}
    lines = "".join(f"{argument},\n" for argument in [first, *keywords(given)])
    return f"{type(value).__name__}(\n{textwrap.indent(lines, '    ')})"


def module_source(name: str, statements: Sequence[str]) -> str:
    """A module with one test, and the imports that it needs."""
    body = textwrap.indent("\n".join(statements), "    ")
    used = {module: [n for n in names.split() if re.search(rf"\b{n}[.(]", body)] for module, names in _MODULES.items()}
    imports = "".join(f"from {module} import {', '.join(names)}\n" for module, names in used.items() if names)
    return f"{imports}\n\ndef test_{name}():\n{body}"
