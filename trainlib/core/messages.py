"""Iteration messages: what a run tells its handlers, and a driver its application, of one iteration."""

from __future__ import annotations

import operator
import time
from typing import Any, Mapping

TRAIN = "training"
VALID = "validation"
INFER = "inference"
_PHASES = (TRAIN, VALID, INFER)

# The keys of an iteration's output. The values are NiftyNet's.
CONSOLE = "niftynetconsole"
NETWORK_OUTPUT = "niftynetout"
TF_SUMMARIES = "summaries"


def _dict_property(name: str) -> Any:
    """It takes a dict, or None for an empty one."""

    def assign(message: IterationMessage, value: dict[Any, Any] | None) -> None:
        if value is not None and not isinstance(value, dict):
            raise TypeError(f"{name} must be a dict, not {value!r}.")
        setattr(message, f"_{name}", {} if value is None else value)

    return property(operator.attrgetter(f"_{name}"), assign)


class IterationMessage:
    """One iteration: its number and phase, what to run and feed, and afterwards its output and duration.

    Attributes:
        should_stop: Set this to anything true, such as a reason, to end the loop after this iteration.
        run_options: `RunOptions` for this iteration, if any.
        run_metadata: A `RunMetadata` for the run to fill in, if any.
    """

    ops_to_run = _dict_property("ops_to_run")
    data_feed_dict = _dict_property("data_feed_dict")

    def __init__(self) -> None:
        self.should_stop: Any = None
        self.run_options: Any = None
        self.run_metadata: Any = None
        self._phase = TRAIN
        self._ops_to_run: dict[Any, Any] = {}
        self._data_feed_dict: dict[Any, Any] = {}
        self._current_iter = 0
        self._current_iter_output: Any = None
        self._current_iter_tic = self._current_iter_toc = time.perf_counter()

    @property
    def current_iter(self) -> int:
        """The iteration's number. Setting it starts the clock and clears the output."""
        return self._current_iter

    @current_iter.setter
    def current_iter(self, value: Any) -> None:
        self._current_iter = int(value)
        self._current_iter_output = None
        self._current_iter_tic = self._current_iter_toc = time.perf_counter()

    @property
    def current_iter_output(self) -> Any:
        """The values of `ops_to_run`. Setting it stops the clock."""
        return self._current_iter_output

    @current_iter_output.setter
    def current_iter_output(self, value: Any) -> None:
        self._current_iter_output = value
        self._current_iter_toc = time.perf_counter()

    @property
    def iter_duration(self) -> float:
        return self._current_iter_toc - self._current_iter_tic

    @property
    def phase(self) -> str:
        return self._phase

    @phase.setter
    def phase(self, value: str) -> None:
        if value not in _PHASES:
            raise ValueError(f"Unknown phase {value!r}. Choose from {_PHASES}.")
        self._phase = value

    @property
    def is_training(self) -> bool:
        return self._phase == TRAIN

    @property
    def is_validation(self) -> bool:
        return self._phase == VALID

    @property
    def is_inference(self) -> bool:
        return self._phase == INFER

    def to_console_string(self) -> str:
        """Such as "training iter 3, loss=0.5 (0.000004s)"."""
        shown = self.output_for(CONSOLE)
        if isinstance(shown, Mapping):
            shown = ", ".join(f"{name}={value!s}" for name, value in shown.items())
        return f"{self._phase} iter {self._current_iter}, {'' if shown is None else shown} ({self.iter_duration:f}s)"

    def to_tf_summary(self, writer: Any = None) -> None:
        """Write the output's summaries at this iteration, if there are any and there is a writer."""
        summaries = self.output_for(TF_SUMMARIES)
        if writer is not None and summaries:
            writer.add_summary(summaries, self._current_iter)

    def output_for(self, key: str) -> Any:
        """One part of the output, or None."""
        return self._current_iter_output.get(key) if isinstance(self._current_iter_output, Mapping) else None


def new_message(iteration: int, phase: str) -> IterationMessage:
    message = IterationMessage()
    message.current_iter, message.phase = iteration, phase
    return message
