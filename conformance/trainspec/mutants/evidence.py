"""For each requirement, something that fails it: a mutant, a faulty trainer, or an original."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Collection, Iterator, NamedTuple

from trainspec.harness.deviations import load_deviations
from trainspec.mutants.edits import edits
from trainspec.mutants.registry import planted_mutants
from trainspec.mutants.trainer.faults import FAULTS
from trainspec.mutants.trials import Trial, run_trials
from trainspec.spec.outcomes import FAILED, TIMEOUT
from trainspec.spec.requirement import SUITE, case_name


class Evidence(NamedTuple):
    """`holds` is None for an original, which only a run of its own target can confirm."""

    requirement: str
    description: str
    holds: bool | None


def by_originals() -> dict[str, str]:
    """A crash shows nothing about the requirement's own check, so it does not count."""
    files = sorted((SUITE.parent / "targets").glob("*.toml"), reverse=True)
    listed = ((file.stem, deviation) for file in files for deviation in load_deviations(file))
    return {d.requirement: f"the target {name}: {d.reason}" for name, d in listed if d.kind in (FAILED, TIMEOUT)}


def by_mutants() -> dict[str, tuple[str, Trial]]:
    found = {}
    for fault, ids in FAULTS.items():
        for id in ids.split():
            found[id] = f"the trainer's fault {fault}", Trial(id, "trainspec.mutants.trainer", [f"{id}[*@{fault}]"])
    for name, mutant in planted_mutants().items():
        id = mutant.caught_by
        found[id] = f"the mutant {name}", Trial(id, f"trainspec.mutants.target:{name}", [id])
    return found


def gather(ids: Collection[str]) -> Iterator[Evidence]:
    """Run the mutants of these requirements. The edits come first, while trainlib has not been imported."""
    chosen = {id: edit for id, edit in edits().items() if id in ids}
    with tempfile.TemporaryDirectory(prefix="trainspec-") as root:
        for id, edit in chosen.items():
            edit.write_copy(Path(root, id))
        trials = [Trial(id, "trainlib", [case_name(id, edit.case)], str(Path(root, id))) for id, edit in chosen.items()]
        control = Trial("control", "trainlib", [case for trial in trials for case in trial.cases])
        for trial, finding in run_trials([control, *trials] if trials else []):
            if trial is control:
                if any(finding):
                    raise RuntimeError(f"The suite fails without any mutant: {finding.caught_by or finding.error}")
                continue
            edit = chosen[trial.name]
            description = f"in {edit.file}, `{edit.new}` for `{edit.old}`"
            holds = bool(finding.caught_by) or finding.error.startswith(f"{trial.name}: {edit.raises}:")
            yield Evidence(trial.name, " ".join(f"{description} {'' if holds else finding.error}".split()), holds)
    mutants = {id: entry for id, entry in by_mutants().items() if id in ids and id not in chosen}
    for trial, finding in run_trials(trial for _, trial in mutants.values()):
        yield Evidence(trial.name, mutants[trial.name][0], bool(finding.caught_by))
    originals = by_originals()
    for id in sorted({*ids} - {*chosen, *mutants}):
        yield (
            Evidence(id, originals[id], None) if id in originals else Evidence(id, "nothing is known to fail it", False)
        )
