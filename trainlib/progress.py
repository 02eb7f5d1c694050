"""A progress bar, as a hook for the loop and as a handler for the driver."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from tqdm import tqdm

from trainlib import _tf
from trainlib.driver import ApplicationDriver, Handler
from trainlib.graphs import leaves
from trainlib.iteration import CONSOLE, IterationMessage


def _open_bar(initial: int, total: int | None) -> tqdm:
    """A bar on standard error, or a disabled one if that is no terminal."""
    return tqdm(initial=initial, total=total, unit="step", disable=None, dynamic_ncols=True)


def _show(bar: tqdm, step: int, losses: Sequence[Any]) -> None:
    shown = [f"{np.mean(loss):.4g}" for loss in losses if np.asarray(loss).dtype.kind == "f"]
    if shown:
        bar.set_postfix_str(f"loss={', '.join(shown)}", refresh=False)
    bar.update(step - bar.n)


class ProgressHook(tf.train.SessionRunHook):
    """Shows the step, the loss and the time left on a terminal. Elsewhere it is quiet.

    Args:
        last_step: The step at which the run ends. `train` takes it from the `StopAtStepHook`.
    """

    def __init__(self, last_step: int | None = None) -> None:
        self._last_step = last_step
        self._bar: tqdm | None = None

    def before_run(self, run_context: Any) -> Any:
        if self._bar is None:
            last_step = self._last_step or getattr(run_context, "last_step", None)
            self._bar = _open_bar(getattr(run_context, "step", 0), last_step)
        # The train op runs anyway, so its value is free and uses up no input.
        return None if self._bar.disable else tf.train.SessionRunArgs(run_context.original_args.fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._bar is not None and not self._bar.disable:
            losses = leaves([run_values.results, getattr(run_context, "losses", [])])
            _show(self._bar, int(getattr(run_context, "step", 0) or self._bar.n + 1), losses)

    def end(self, session: _tf.Session) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


class ProgressHandler(Handler):
    """Shows the iteration, the loss and the time left on a terminal. Elsewhere it is quiet."""

    def begin(self, driver: ApplicationDriver) -> None:
        self._bar = _open_bar(driver.iteration, driver.final_iter)

    def after_iteration(self, message: IterationMessage) -> None:
        shown: Any = message.output_for(CONSOLE)
        if message.is_training:
            _show(self._bar, message.current_iter, [shown.get("loss")] if isinstance(shown, Mapping) else [])

    def end(self, driver: ApplicationDriver) -> None:
        self._bar.close()
