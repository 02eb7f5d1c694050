"""A script's recording: a NumPy .npz of summaries with a JSON header, within the limits of a function's."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainspec.watch.archive import Format, read_archive, write_archive
from trainspec.watch.inside.events import Settings
from trainspec.watch.limits import EXPANDED, Budget
from trainspec.watch.packing import Packer, Unpacker
from trainspec.watch.script.steps import Moment

FORMAT = Format("trainspec-script-recording", 2, Path(__file__).with_suffix(".schema.json"), "a script")


class ScriptRecording(NamedTuple):
    """`steps` were asked for. `has_ended` says that the script came to its own end before."""

    environment: str
    steps: int
    has_ended: bool
    course: list[Moment]
    has_settings: bool = True


def save(recording: ScriptRecording, path: Path, max_megabytes: float) -> None:
    packer = Packer(Budget(max_megabytes, advice="Record fewer --steps, or raise --max-mb."))
    names: dict[tuple[str, ...], int] = {}

    def pack(part: Any) -> Any:
        table = np.array(list(part.values()), np.float64).reshape(len(part), -1) if part else np.zeros((0, 0))
        packer.budget.spend(EXPANDED, table.nbytes)
        return [names.setdefault(tuple(part), len(names)), packer.add(table)]

    # Most settings are the same in every step.
    settings: dict[str, int] = {}

    def index(one: Settings) -> int:
        entry = [
            one.kind,
            names.setdefault(tuple(one.owners), len(names)),
            one.values,
            list((one.future or {}).items()),
        ]
        return settings.setdefault(json.dumps(entry), len(settings))

    course = [
        {
            **moment._asdict(),
            "parts": {kind: pack(part) for kind, part in moment.parts.items()},
            "settings": list(map(index, moment.settings)),
        }
        for moment in recording.course
    ]
    head = {"environment": recording.environment, "steps": recording.steps, "has_ended": recording.has_ended}
    tables = {"course": course, "names": list(names), "settings": list(map(json.loads, settings))}
    write_archive(path, FORMAT, {**head, **tables}, packer)


def load(path: Path, max_megabytes: float) -> ScriptRecording:
    return read_archive(path, FORMAT, _from_header, max_megabytes)


def _from_header(header: Any, unpacker: Unpacker, budget: Budget) -> ScriptRecording:
    widths: dict[str, int] = {}

    def unpack(kind: str, index: int, entry: Any) -> Any:
        names, table = header["names"][index], unpacker.array(entry)
        # Each row becomes an object of its own.
        budget.spend(EXPANDED, table.nbytes + 2000 * len(names))
        width = table.shape[1] if len(table) else None
        if (
            table.dtype.kind != "f"
            or len(table) != len(names)
            or (width is not None and not 1 < width == widths.setdefault(kind, width))
        ):
            raise ValueError("its parts do not fit together")
        return dict(zip(names, table))

    settings = [
        Settings(
            kind,
            header["names"][owners],
            {key: one if isinstance(one, str) else float(one) for key, one in values.items()},
            dict(future),
        )
        for kind, owners, values, future in header.get("settings", [])
    ]
    course = []
    for one in header["course"]:
        own = [settings[index] for index in one.get("settings", [])]
        budget.spend(EXPANDED, 100 * sum(len(each.owners) * (1 + len(each.future or ())) for each in own))
        parts = {kind: unpack(kind, *part) for kind, part in one["parts"].items()}
        course.append(Moment(**{**one, "parts": parts, "settings": own}))
    return ScriptRecording(header["environment"], header["steps"], header["has_ended"], course, header["version"] > 1)
