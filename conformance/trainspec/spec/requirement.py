"""Requirements: the mark on a test, and the catalogue, which is read from source so as to import no framework."""

from __future__ import annotations

import ast
import functools
import re
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, TypeVar

from trainspec.spec import sources

# A test's first decorator, and then its docstring if it has one.
_HEAD = re.compile(r'^@(requirement\(.*?\)\n)(?:@.*?)??^def .*?:\n?\s*?(?:(""".*?""")|\S)', re.M | re.S)

SUITE = Path(__file__).resolve().parents[1] / "suite"
CORE = "core"
SAFETY = "safety"
LEVELS = (CORE, SAFETY)

Test = TypeVar("Test", bound=Callable[..., object])


def requirement(
    id: str, level: str, source: sources.Source, *, time_limit: float | None = None, quick: str | None = "*"
) -> Callable[[Test], Test]:
    """The test's docstring, up to its first blank line, is the requirement's statement.

    The catalogue reads this decorator without importing its module, so give the id as a literal, the level by name,
    and the source as `sources.NAME`. `time_limit` replaces the default, in seconds, for each case. A quick run takes
    the first case that matches each pattern in `quick`, and with None it leaves the requirement out.
    """

    def mark(test: Test) -> Test:
        vars(test).update(requirement_id=id, time_limit=time_limit, quick=quick)
        return test

    return mark


def case_name(requirement_id: str, case: str) -> str:
    """As --case takes it."""
    return f"{requirement_id}[{case}]" if case else requirement_id


class Requirement(NamedTuple):
    id: str
    level: str
    statement: str
    path: Path
    source: sources.Source

    @property
    def area(self) -> str:
        return self.id.rpartition("-")[0]

    @property
    def tier(self) -> str:
        return self.path.relative_to(SUITE).parts[0]


@functools.lru_cache(maxsize=None)
def catalogue() -> dict[str, Requirement]:
    """The requirements by id, in order."""
    found: dict[str, Requirement] = {}
    for entry in sorted(entry for path in SUITE.rglob("test_*.py") for entry in _requirements_in(path)):
        if found.setdefault(entry.id, entry) is not entry:
            raise ValueError(f"{entry.id} is used twice: in {entry.path.name} and {found[entry.id].path.name}.")
    return found


def _requirements_in(path: Path) -> Iterator[Requirement]:
    # Only each test's decorator and docstring. Parsing the rest would be a third of a short run's time.
    for call, docstring in _HEAD.findall(path.read_text(encoding="utf-8")):
        statement = " ".join(ast.literal_eval(docstring or '""').strip().split("\n\n")[0].split())
        names = {"CORE": CORE, "SAFETY": SAFETY, "sources": sources, "requirement": lambda *args, **_: args}
        id, level, source = eval(call, names)
        if (level, source) == (CORE, sources.OURS):
            raise ValueError(f"{id} is our own choice, so nobody may be failed for it at the core level.")
        yield Requirement(id, level, statement, path, source)
