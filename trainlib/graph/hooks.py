"""Hooks, for `train` or for a `MonitoredSession`."""

from __future__ import annotations

import collections
import functools
from typing import Any

import tensorflow.compat.v1 as tf

from trainlib.core import progress
from trainlib.core.arguments import Feeds, Fetches, check_count
from trainlib.graph.runner import Runner
from trainlib.graph.structure import ancestors, leaves
from trainlib.graph.sync import Replica
from trainlib.graph.train_op import Update, update_behind


class RunTrainOpsHook(tf.train.SessionRunHook):
    """Runs `train_ops` together, `train_steps` times, before each step of the loop.

    Ops from `create_train_op` all take their gradients before any of them updates a variable. In `train` and
    `gan_train` they get the feeds of any `FeedFnHook`, and of other hooks listed before this one.
    """

    def __init__(self, train_ops: Fetches, train_steps: int = 1) -> None:
        check_count("train_steps", train_steps)
        self._train_ops = leaves(train_ops)
        self._train_steps = train_steps
        self._updates: list[Update] = []
        self._dependent: dict[int, bool] = {}

    def begin(self) -> None:
        self._updates = [update for update in map(update_behind, self._train_ops) if update is not None]

    @property
    def fetches(self) -> list[Any]:
        """The ops that a step runs."""
        return self._train_ops if self._train_steps else []

    @property
    def updates_per_step(self) -> collections.Counter[Replica]:
        return collections.Counter({update.replica: self._train_steps for update in self._updates if update.replica})

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        if hasattr(run_context, "take_steps_of"):
            run_context.take_steps_of(self)
        else:
            self.take_steps(Runner(run_context.session, prepare=False), run_context.original_args.feed_dict or {}, [])

    def take_steps(self, runner: Runner, feeds: Feeds, extras: list[Any]) -> tuple[list[Any], list[Any]]:
        """The train ops' values in each step, and those of `extras`, which are fetched in the first."""
        in_stages = len(self._updates) > 1 or any(update.replica for update in self._updates)
        losses, all_fetched = [], []
        for _ in range(self._train_steps):
            if in_stages:
                values, fetched = self._run_in_stages(runner, feeds, extras)
            else:
                values = runner.run(self._train_ops + extras, feeds)
                values, fetched = values[: len(self._train_ops)], values[len(self._train_ops) :]
            losses.append(values)
            all_fetched += fetched
            extras = []
        return losses, all_fetched

    def _run_in_stages(self, runner: Runner, feeds: Feeds, extras: list[Any]) -> tuple[list[Any], list[Any]]:
        due = [update for update in self._updates if not (update.replica and update.replica.skip_if_missed())]
        others = [op for op in self._train_ops if not any(op is update.train_op for update in self._updates)]
        if len(due) == 1 and due[0].replica:
            loss, fetched, _ = due[0].replica.run(runner, [due[0].train_op, extras, others], feeds)
            return [loss], fetched
        late = [[fetch for fetch in fetches if self._needs_an_update(fetch)] for fetches in (extras, others)]
        early = [[fetch for fetch in fetches if not self._needs_an_update(fetch)] for fetches in (extras, others)]
        handovers, fetched, _ = runner.run([[update.handover for update in due], *early], feeds)
        feeds = {**feeds, **dict(zip(leaves([update.handover for update in due]), leaves(handovers)))}
        # One at a time if possible: two updates may share an optimizer, whose own counters would race.
        for group in [due] if any(late) else [[update] for update in due]:
            replica = next((update.replica for update in group if update.replica), None)
            run = functools.partial(replica.run, runner) if replica else runner.run
            fetched += run([*late, [update.train_op for update in group]], feeds)[0]
        return [values[0] for values in handovers], fetched

    def _needs_an_update(self, fetch: Any) -> bool:
        """Whether fetching this would run one of the train ops, so that it must go in the same run."""
        if id(fetch) not in self._dependent:
            upstream = ancestors([fetch])
            self._dependent[id(fetch)] = any(update.train_op.op in upstream for update in self._updates)
        return self._dependent[id(fetch)]


class ProgressHook(tf.train.SessionRunHook):
    """Shows the step, the loss and the time left on a terminal. Elsewhere it is quiet.

    Args:
        last_step: The step at which the run ends. `train` takes it from the `StopAtStepHook`.
    """

    def __init__(self, last_step: int | None = None) -> None:
        self._last_step = last_step
        self._bar: Any = None

    def before_run(self, run_context: tf.train.SessionRunContext) -> Any:
        if self._bar is None:
            last_step = self._last_step or getattr(run_context, "last_step", None)
            self._bar = progress.open_bar(getattr(run_context, "step", 0), last_step)
        # The train op runs anyway, so its value is free and uses up no input.
        return None if self._bar.disable else tf.train.SessionRunArgs(run_context.original_args.fetches)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        if self._bar is not None and not self._bar.disable:
            losses = leaves([run_values.results, getattr(run_context, "losses", [])])
            progress.show(self._bar, int(getattr(run_context, "step", 0) or self._bar.n + 1), losses)

    def end(self, session: tf.Session) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
