"""A progress bar."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
from tqdm import tqdm

from trainlib.core.messages import CONSOLE, IterationMessage
from trainlib.core.outline import Handler, Run


def open_bar(initial: int, total: int | None) -> tqdm:
    """A bar on standard error, or a disabled one if that is no terminal."""
    return tqdm(initial=initial, total=total, unit="step", disable=None, dynamic_ncols=True)


def show(bar: tqdm, step: int, losses: Sequence[Any]) -> None:
    shown = [f"{np.mean(loss):.4g}" for loss in losses if np.asarray(loss).dtype.kind == "f"]
    if shown:
        bar.set_postfix_str(f"loss={', '.join(shown)}", refresh=False)
    bar.update(step - bar.n)


class ProgressHandler(Handler):
    """Shows the iteration, the loss and the time left on a terminal. Elsewhere it is quiet.

    Example:
        ApplicationDriver(application, final_iter=1000, handlers=[ProgressHandler()]).train()
    """

    def begin(self, driver: Run) -> None:
        self._bar = open_bar(driver.iteration, driver.final_iter)

    def after_iteration(self, message: IterationMessage) -> None:
        shown: Any = message.output_for(CONSOLE)
        if message.is_training:
            loss = shown.get("loss") if isinstance(shown, Mapping) else None
            show(self._bar, message.current_iter, loss if isinstance(loss, list) else [loss])

    def end(self, driver: Run) -> None:
        self._bar.close()
