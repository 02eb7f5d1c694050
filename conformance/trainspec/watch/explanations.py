"""Each kind of finding in words, with examples and remedies: for `trainspec explain`, the pages and the manual."""

from __future__ import annotations

import inspect
import re
import textwrap
from typing import NamedTuple

from trainspec.watch.events import GraphBuilt
from trainspec.watch.findings import UNCHECKED, UNCHECKED_REMEDY
from trainspec.watch.rules.registry import Rule, all_rules


class Explanation(NamedTuple):
    """One rule's. `example` is a diff, and `passes` is correct code that looks like the bug.

    `remarks` say when the finding is only a note, and where the rule does not run.
    """

    finds: str
    passes: str
    remarks: str
    example: str
    remedy: str

    @classmethod
    def of(cls, rule: Rule) -> Explanation:
        words, _, example = inspect.cleandoc(rule.check.__doc__ or "").partition("Example:\n")
        finds, _, exceptions = " ".join(words.split()).partition(" Not: ")
        sentences = re.split(r"(?<=\.) ", exceptions)
        passes, remarks = (
            [one for one in sentences if "a note" not in one],
            [one for one in sentences if "a note" in one],
        )
        if GraphBuilt in rule.needs:
            remarks.append("This is checked only in a TensorFlow graph that is given as FILE.py:FUNC.")
        return cls(finds, " ".join(passes), " ".join(remarks), textwrap.dedent(example), rule.remedy)


_UNCHECKED = Explanation(
    "The command could not see something that it needs, and so gives no verdict. Its message names the cause.",
    "",
    "",
    "- model = torch.jit.script(Net())\n+ model = Net()",
    UNCHECKED_REMEDY,
)


def by_kind() -> dict[str, list[Explanation]]:
    found = {UNCHECKED: [_UNCHECKED]}
    for rule in all_rules():
        found.setdefault(rule.kind, []).append(Explanation.of(rule))
    return dict(sorted(found.items()))
