"""Builds the model again, resumes it from the audit's checkpoint, and looks for what was lost."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import numpy as np

from trainspec.spec.comparison import Divergence, first_divergence
from trainspec.spec.events import Step
from trainspec.spec.tolerances import ONE_STEP
from trainspec.watch.checks import SEED_STATE, is_statistic
from trainspec.watch.findings import UNCHECKED, Finding, Report, listed
from trainspec.watch.history import History
from trainspec.watch.observer import PYTHON, Arrays, Model, Run
from trainspec.watch.sketch import sketch, true_entry, variable_of

_UNREPEATABLE = "two runs with the same inputs and draws can differ already"
# Where a graph leaves the order of two ops open, each session picks one. The chance that this alone makes five
# resumed runs depart and five unbroken ones agree is at most 1 in 1,024.
_CONFIRMATIONS = 4


def check_resume(model: Model, history: History, report: Report) -> None:
    """Add the findings on unsaved state, on names and on the resume itself."""
    left_out = list(_left_out(model, history))
    report.findings += left_out
    rerun = _Rerun(model, history)
    rebuilt = rerun.rebuild()
    report.findings += _changed_names(model, rebuilt)
    if not history.checkpoint and len(history.trace) > history.cut:
        report.notes.append("There is nothing to save, so there is no resume to check.")
    elif len(history.trace) <= history.cut:
        report.unchecked.append(_unchecked("the input ended too soon"))
    elif _outline(model) != _outline(rebuilt):
        report.unchecked.append(_unchecked("a second build has other variables, inputs or random ops"))
    else:
        _explain(rerun, rebuilt, report, known={finding.subject for finding in left_out})


def _unchecked(cause: str) -> Finding:
    return Finding(UNCHECKED, "The resume", f"was not checked: {cause}.")


def _outline(model: Model) -> list[Any]:
    """What two builds must share, names aside, for one to go on from the other."""
    variables = sorted(f"{v.dtype} {v.shape}" for v in model.variables.values())
    return [*variables, *(source._replace(name="") for source in model.sources)]


def _left_out(model: Model, history: History) -> Iterator[Finding]:
    """Local variables are meant to be left out. They are at fault only if the resume shows it."""
    for name, variable in model.variables.items():
        matters = variable.collection != "local" or variable.trainable or is_statistic(name)
        if name in history.changed and name not in history.saved and matters:
            yield Finding("unsaved", name, "changes in training, but a checkpoint leaves it out.")


def _changed_names(model: Model, rebuilt: Model) -> Iterator[Finding]:
    # Keras 3 numbers its seed variables whatever their layers are called. A new process numbers them alike.
    first, second = (
        {v.name: v for v in m.variables.values() if v.collection == "global" and not SEED_STATE.search(v.name)}
        for m in (model, rebuilt)
    )
    gone, new = [name for name in first if name not in second], [name for name in second if name not in first]
    for old_name, new_name in zip(gone, new):
        yield Finding("names", old_name, f"is called {new_name} when the model is built again.")
    for name in gone[len(new) :] + new[len(gone) :]:
        yield Finding("names", name, "is in only one of two builds.")


def _explain(rerun: _Rerun, rebuilt: Model, report: Report, known: set[str]) -> None:
    model, history = rerun.model, rerun.history
    data, settings = _changed_constants(model, rebuilt)
    if data:
        names = listed(list(data))
        report.notes.append(f"These constants differ between builds, and were replayed as random data: {names}.")
    departure = rerun.resumed(rebuilt, {})
    if departure is None:
        return
    if rerun.from_the_start() is not None:
        report.unchecked.append(_unchecked(_UNREPEATABLE))
        return
    feeding = model.feeding(history.saved)  # A metric's values reach no saved variable.
    lost = {name: value for name, value in history.unsaved_at_cut.items() if name in feeding}
    remaining = rerun.resumed(rerun.rebuild(), lost) if lost else departure
    if remaining is None:
        problem = f"is left out of checkpoints, so a resumed run departs. {departure}"
        differing = [name for name in lost if name in rerun.differed_after_restore and name not in known]
        report.findings += [Finding("unsaved", name, problem) for name in differing]
        return
    for _ in range(_CONFIRMATIONS):
        if rerun.resumed(rerun.rebuild(), lost) is None or rerun.from_the_start() is not None:
            report.unchecked.append(_unchecked(_UNREPEATABLE))
            return
    problem = f"departs from the unbroken run after a resume at step {history.cut}. {remaining}"
    suspects = list(settings) + [s.name for s in history.draws[0] if s.kind == PYTHON]
    if suspects:
        problem += f" Look at {listed(suspects)}, whose value comes from Python."
    report.findings.append(Finding("resume", variable_of(remaining.variable), problem))


def _changed_constants(model: Model, rebuilt: Model) -> tuple[Arrays, Arrays]:
    """The first build's values for the second's constants that differ: data, and settings or weights."""
    data: Arrays = {}
    settings: Arrays = {}
    alike = len(model.constants) == len(rebuilt.constants)
    for old, (name, new) in zip(model.constants.values(), rebuilt.constants.items()) if alike else ():
        # By bytes, since NaN does not equal itself.
        if old.tobytes() != new.tobytes():
            (data if old.ndim and old.shape == new.shape and not rebuilt.is_weight(name) else settings)[name] = old
    return data, settings


class _Rerun:
    """Runs new builds on the unbroken run's inputs and draws, and gives their first departure from it."""

    def __init__(self, model: Model, history: History) -> None:
        self.model, self.history = model, history
        self.differed_after_restore: set[str] = set()

    def rebuild(self) -> Model:
        """A new build, whose variables go by the first build's names."""
        # Another seed shows up random state that is not saved. But hidden draws repeat only under the same seed.
        rebuilt = self.model.rebuilt(other_seed=not self.model.hidden_sources)
        gone = iter([name for name in self.model.variables if name not in rebuilt.variables])
        rebuilt.variables = {
            name if name in self.model.variables else next(gone, name): variable
            for name, variable in rebuilt.variables.items()
        }
        return rebuilt

    def resumed(self, rebuilt: Model, mended: Arrays) -> Divergence | None:
        history = self.history
        data, _ = _changed_constants(self.model, rebuilt)
        restore = functools.partial(self._restore, rebuilt)
        with rebuilt.run(resume=None if self.model.hidden_sources else restore) as run:
            if self.model.hidden_sources:
                # They cannot be fed, so bring their streams to where the unbroken run had them.
                self._trace(rebuilt, run, history.cut, data)
                run.write({name: history.initial[name] for name in history.unsaved_at_cut})
                restore(run)
                run.reset_local_variables()
            if history.unsaved_at_cut:
                now = run.read()
                then = history.unsaved_at_cut
                self.differed_after_restore = {name for name in then if not np.array_equal(then[name], now[name])}
            run.write(mended)
            return self._departure(self._trace(rebuilt, run, len(history.trace), data))

    def _restore(self, rebuilt: Model, run: Run) -> None:
        history = self.history
        run.finished = history.cut
        if all(name == variable.name for name, variable in rebuilt.variables.items()):
            run.restore(history.checkpoint)
        else:  # The saver would not find the renamed variables, which is a finding of its own.
            run.write({name: value for name, value in history.at_cut.items() if name in history.saved})

    def from_the_start(self) -> Divergence | None:
        """The control: does the model repeat itself at all, given the first build's constants?"""
        rebuilt = self.rebuild()
        data, settings = _changed_constants(self.model, rebuilt)
        with rebuilt.run() as run:
            run.write(self.history.initial)
            return self._departure(self._trace(rebuilt, run, len(self.history.trace), {**data, **settings}))

    def _trace(self, rebuilt: Model, run: Run, until: int, constants: Arrays) -> list[Step]:
        trace, counterpart = [], dict(zip(self.model.sources, rebuilt.sources))
        for draws in self.history.draws[run.finished : until]:
            # A lone number from Python is no batch. It is a schedule or the like, which has to resume by itself.
            run.step({counterpart[s]: value for s, value in draws.items() if s.kind != PYTHON or value.ndim}, constants)
            trace.append(Step(run.finished, 0.0, sketch(run.read())))
        return trace

    def _departure(self, trace: list[Step]) -> Divergence | None:
        history = self.history
        saved = [key for key in history.trace[0].variables if variable_of(key) in history.saved]
        expected, actual = (
            [step._replace(variables={key: step.variables[key] for key in saved}) for step in steps]
            for steps in (history.trace[trace[0].number - 1 :], trace)
        )
        found = first_divergence(expected, actual, ONE_STEP)
        if found is None:
            return None
        shape = history.initial[variable_of(found.variable)].shape
        return found._replace(entry=true_entry(found.variable, found.entry, shape))
