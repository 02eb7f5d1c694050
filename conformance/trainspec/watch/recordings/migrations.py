"""Reads the recordings of earlier releases, which had one format for functions and one for scripts."""

from __future__ import annotations

from typing import Any, Dict

from trainspec.watch.comparing.snapshots import GRADIENT, LEARNING_RATE, LOSS, RATE, STATE, UPDATE
from trainspec.watch.summaries import AFTER_NORM

FORMAT, SCRIPT_FORMAT = "trainspec-recording", "trainspec-script-recording"
_NOISE_OF = {"noise": "free", "anchored noise": "anchored"}
Header = Dict[str, Any]


def upgraded_header(header: Header) -> Header:
    """In the current version. The schema checks it afterwards."""
    if header["version"] not in (1, 2):
        return header
    return {FORMAT: _of_function, SCRIPT_FORMAT: _of_script}[header["format"]](header)


def _of_function(old: Header) -> Header:
    steps, names = range(len(old["draws"])), ["loss", *old["trace"]]
    runs = {"free": [old["losses"], old["trace"]], **old.get("reruns", {})}
    traces, noise = {}, {}
    for key, (losses, tables) in runs.items():
        courses = [[LOSS, "loss", losses], *([UPDATE, name, tables[name]] for name in names[1:])]
        if key in _NOISE_OF:
            noise[_NOISE_OF[key]] = courses
        else:
            traces[key] = [[stage, index, steps, table] for index, (stage, _, table) in enumerate(courses)]
    inputs = {
        **{key: old.get(key, []) for key in ("sources", "hidden", "constants", "streams", "weights")},
        "initial": {name: value for name, (value, _) in old["initial"].items()},
        "essential": [name for name, (_, is_essential) in old["initial"].items() if is_essential],
        "samples": old["draws"],
        "noise": noise,
    }
    return {
        "environment": old["environment"],
        "steps": len(steps),
        "updates": [["", step + 1, {}, []] for step in steps],
        "traces": traces,
        "names": [[name] for name in names],
        "settings": [],
        "inputs": inputs,
    }


def _of_script(old: Header) -> Header:
    """Each of its summaries began with the norm, and the learning rate had another name."""
    tables = []
    for at, update in enumerate(old["course"]):
        for stage, (index, table) in update["parts"].items():
            index = len(old["names"]) if stage == RATE else index
            tables.append([stage, index, [at], table if stage in (GRADIENT, STATE) else table[:, AFTER_NORM]])
    return {
        **{key: old.get(key, []) for key in ("environment", "steps", "settings")},
        "updates": [[one["optimizer"], one["step"], one["chance"], one.get("settings", [])] for one in old["course"]],
        "traces": {"free": tables},
        "names": [*old["names"], [LEARNING_RATE]],
    }
