"""Hooks for the train loop, and the context that the loop gives them."""

from __future__ import annotations

import collections
import functools
from typing import Any

import tensorflow.compat.v1 as tf

from trainlib import _tf
from trainlib.arguments import check_count
from trainlib.graphs import ancestors, leaves
from trainlib.runner import Runner
from trainlib.sync import Replica
from trainlib.train_op import Update, update_behind


class StepContext(tf.train.SessionRunContext):
    """A `SessionRunContext` with what trainlib's own hooks share.

    Attributes:
        step: The global step, as of the last finished step.
        last_step: Where a `StopAtStepHook` will end the run, if there is one.
        feeds: What the hooks called so far feed in this step.
        riders: Extra fetches for a `RunTrainOpsHook`'s next run. Their values land in `rider_values`.
        losses: The latest values of the ops that each `RunTrainOpsHook` runs.
        already_applied: Updates of this iteration that happened before this worker rejoined.
    """

    def __init__(self, original_args: Any, runner: Runner) -> None:
        super().__init__(original_args, runner.session)
        self.runner = runner
        self.step = 0
        self.last_step: int | None = None
        self.feeds: dict[Any, Any] = {}
        self.riders: dict[_tf.Hook, list[_tf.Tensor]] = {}
        self.rider_values: list[Any] = []
        self.losses: dict[_tf.Hook, list[Any]] = {}
        self.already_applied: collections.Counter[Replica] = collections.Counter()


class RunTrainOpsHook(tf.train.SessionRunHook):
    """Runs `train_ops` together, `train_steps` times, before each step of the loop.

    Ops from `create_train_op` all take their gradients before any of them updates a variable. In `train` and
    `gan_train` they get the feeds of any `FeedFnHook`, and of other hooks listed before this one.
    """

    def __init__(self, train_ops: Any, train_steps: int = 1) -> None:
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

    def before_run(self, run_context: Any) -> None:
        context = run_context
        if not isinstance(context, StepContext):
            context = StepContext(run_context.original_args, Runner(run_context.session, prepare=False))
            context.feeds = run_context.original_args.feed_dict or {}
        riders = context.riders.pop(self, [])
        in_stages = len(self._updates) > 1 or any(update.replica for update in self._updates)
        for _ in range(self._train_steps):
            if in_stages:
                context.losses[self], extras = self._run_in_stages(context, riders)
            else:
                values = context.runner.run(self._train_ops + riders, context.feeds)
                context.losses[self], extras = values[: len(self._train_ops)], values[len(self._train_ops) :]
            context.rider_values += extras
            riders = []

    def _run_in_stages(self, context: StepContext, riders: list[_tf.Tensor]) -> tuple[list[Any], list[Any]]:
        due = []
        for update in self._updates:
            if update.replica and context.already_applied[update.replica] > 0:
                context.already_applied[update.replica] -= 1
            else:
                due.append(update)
        others = [op for op in self._train_ops if not any(op is update.train_op for update in self._updates)]
        if len(due) == 1 and due[0].replica:
            loss, extras, _ = due[0].replica.run(context.runner, [due[0].train_op, riders, others], context.feeds)
            return [loss], extras
        late = [[fetch for fetch in fetches if self._needs_an_update(fetch)] for fetches in (riders, others)]
        early = [[fetch for fetch in fetches if not self._needs_an_update(fetch)] for fetches in (riders, others)]
        handovers, extras, _ = context.runner.run([[update.handover for update in due], *early], context.feeds)
        feeds = {**context.feeds, **dict(zip(leaves([update.handover for update in due]), leaves(handovers)))}
        # One at a time if possible: two updates may share an optimizer, whose own counters would race.
        for group in [due] if any(late) else [[update] for update in due]:
            replica = next((update.replica for update in group if update.replica), None)
            run = functools.partial(replica.run, context.runner) if replica else context.runner.run
            extras += run([*late, [update.train_op for update in group]], feeds)[0]
        return [values[0] for values in handovers], extras

    def _needs_an_update(self, fetch: Any) -> bool:
        """Whether fetching this would run one of the train ops, so that it must go in the same run."""
        if id(fetch) not in self._dependent:
            upstream = ancestors([fetch])
            self._dependent[id(fetch)] = any(update.train_op.op in upstream for update in self._updates)
        return self._dependent[id(fetch)]
