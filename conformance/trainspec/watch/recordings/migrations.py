"""Reads the recordings of earlier releases, which had one format for functions and one for scripts."""

from __future__ import annotations

from typing import Any, Dict

from trainspec.watch.comparing.snapshots import (
    GRADIENT,
    LEARNING_RATE,
    LOSS,
    RATE,
    STATE,
    UPDATE,
    Snapshot,
    without_norms,
)

FORMAT, SCRIPT_FORMAT = "trainspec-recording", "trainspec-script-recording"
Header = Dict[str, Any]


def upgraded_header(header: Header) -> Header:
    """In the current version. The schema checks it afterwards."""
    if header["version"] not in (1, 2):
        return header
    return {FORMAT: _of_function, SCRIPT_FORMAT: _of_script}[header["format"]](header)


def _of_function(old: Header) -> Header:
    steps, names = len(old["draws"]), ["loss", *old["trace"]]
    runs = {"free": [old["losses"], old["trace"]], **old.get("reruns", {})}
    traces = {
        key: [[LOSS, 0, steps, losses], *([UPDATE, at, steps, tables[name]] for at, name in enumerate(names[1:], 1))]
        for key, (losses, tables) in runs.items()
    }
    inputs = {
        **{key: old.get(key, []) for key in ("sources", "hidden", "constants", "streams", "weights")},
        "initial": {name: entry for name, (entry, _) in old["initial"].items()},
        "essential": [name for name, (_, is_essential) in old["initial"].items() if is_essential],
        "samples": old["draws"],
    }
    return {
        "environment": old["environment"],
        "steps": steps,
        "updates": [["", step + 1, {}, []] for step in range(steps)],
        "traces": traces,
        "names": [[name] for name in names],
        "settings": [],
        "inputs": inputs,
    }


def _of_script(old: Header) -> Header:
    course = old["course"]
    tables = [
        [stage, names, [at], entry] for at, one in enumerate(course) for stage, (names, entry) in one["parts"].items()
    ]
    return {
        **{key: old.get(key, []) for key in ("environment", "steps", "names", "settings")},
        "updates": [[one["optimizer"], one["step"], one["chance"], one.get("settings", [])] for one in course],
        "traces": {"free": tables},
    }


def upgraded_snapshot(old: Snapshot) -> Snapshot:
    """Of a script. Each of its summaries began with the norm, and the learning rate had another name."""
    parts = {stage: part if stage in (GRADIENT, STATE) else without_norms(part) for stage, part in old.parts.items()}
    return old._replace(parts={**parts, RATE: dict(zip([LEARNING_RATE], parts.get(RATE, {}).values()))})
