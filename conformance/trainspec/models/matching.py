"""Pairs a recording's variables and sources with those of a model that was built elsewhere."""

from __future__ import annotations

import re
from typing import Mapping

from trainspec.errors import UsageError, suggestion
from trainspec.models.findings import listed
from trainspec.models.recording import Initial, Recording
from trainspec.models.running import Run
from trainspec.models.sources import Source


class Incomparable(UsageError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The runs cannot be compared. {reason}")


def _renamed(names: list[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Replace whole parts of a path, wherever they are, so that an optimizer's slots follow their variable."""
    plain = {re.sub(":0$", "", old).strip("/"): re.sub(":0$", "", new).strip("/") for old, new in renames.items()}
    if not plain:
        return {name: name for name in names}
    choices = "|".join(map(re.escape, sorted(plain, key=len, reverse=True)))
    pattern = re.compile(f"(?<![^/])({choices})(?![^/])")
    used = {old for name in names for old in pattern.findall(name)}
    for old in plain:
        if old not in used:
            raise UsageError(f"--rename {old}: no recorded variable has that in its name. {suggestion(old, names)}")
    return {name: pattern.sub(lambda match: plain[match.group()], name) for name in names}


def match_variables(
    recorded: Mapping[str, Initial], present: Mapping[str, Initial], renames: Mapping[str, str]
) -> dict[str, str]:
    """The model's name for each recorded variable. One that is not essential may be on one side alone."""
    new_names = _renamed(list(recorded), renames)
    pairs = {old: new for old, new in new_names.items() if new in present}
    taken = set(pairs.values())
    if len(taken) < len(pairs):
        raise UsageError("--rename gives two recorded variables the same name.")
    missing = [name for name, initial in recorded.items() if initial.essential and name not in pairs]
    extra = [name for name, initial in present.items() if initial.essential and name not in taken]
    if missing or extra:
        sides = [("recording", missing), ("model", extra)]
        facts = " ".join(f"Only the {side} has {listed(names)}." for side, names in sides if names)
        raise Incomparable(facts + (" Pair them with --rename OLD=NEW." if missing and extra else ""))
    for old, new in pairs.items():
        then, now = recorded[old].value.shape, present[new].value.shape
        if then != now:
            raise Incomparable(f"{new} has shape {now}, and was recorded with shape {then}.")
    return pairs


def match_sources(recording: Recording, run: Run) -> tuple[dict[Source, Source], list[str]]:
    """The recorded source for each of the model's, and a sentence on each source that has no partner.

    Op names differ between versions and libraries. Sources of one kind, type and shape pair off in the order of
    their creation. Inputs, which users name, pair by name first.
    """
    first = recording.draws[0]
    left = list(first)
    pairs: dict[Source, Source] = {}

    def fits(old: Source, new: Source) -> bool:
        same_kind = old.kind == new.kind or (old.is_input and new.is_input)
        shape = run.model.graph.get_tensor_by_name(new.name).shape
        return (
            same_kind
            and (old.dtype, old.phase) == (new.dtype, new.phase)
            and shape.is_compatible_with(first[old].shape)
        )

    for by_name in (True, False):
        for new in (source for source in run.sources if source not in pairs):
            options = [
                old for old in left if fits(old, new) and (not by_name or (new.is_input and old.name == new.name))
            ]
            if options:
                pairs[new] = options[0]
                left.remove(options[0])
    alone = [("recording", source) for source in left] + [("model", s) for s in run.sources if s not in pairs]
    return pairs, [f"Only the {side} has the {_in_words(source)}." for side, source in alone]


def _in_words(source: Source) -> str:
    return f"{'input' if source.is_input else f'{source.kind} draw'} {source.name}"
