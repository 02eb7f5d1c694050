"""One step of the loop: the train op, with every hook's fetches and feeds."""

from __future__ import annotations

import collections
from typing import Any, Callable, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.arguments import Fetches
from trainlib.core.endings import END_OF_INPUT, StallWatch
from trainlib.core.spelling import overrides
from trainlib.graph.hooks import RunTrainOpsHook
from trainlib.graph.runner import Runner
from trainlib.graph.structure import check_input, leaves
from trainlib.graph.summaries import Summaries
from trainlib.graph.sync import Replica, rejoin
from trainlib.graph.train_op import update_behind

_SessionRunValues = tf.train.SessionRunValues
_EACH_STEP = ("before_run", "after_run")


def _only_stops(hook: tf.train.SessionRunHook) -> bool:
    return not overrides(hook, tf.train.StopAtStepHook, *_EACH_STEP)


class _Context(tf.train.SessionRunContext):
    """What a hook is given. trainlib's own hooks read more from it, and only `Stepper` writes to it.

    Attributes:
        step: The global step, as of the last finished step.
        last_step: Where a `StopAtStepHook` will end the run, if there is one.
        losses: The latest values of the ops that each `RunTrainOpsHook` runs.
        take_steps_of: Runs such a hook's ops, with the feeds and summaries of this step.
    """

    def __init__(
        self, train_op: Fetches, session: tf.Session, take_steps_of: Callable[[RunTrainOpsHook], None]
    ) -> None:
        super().__init__(tf.train.SessionRunArgs(train_op), session)
        self.step = 0
        self.last_step: int | None = None
        self.losses: dict[tf.train.SessionRunHook, list[Any]] = {}
        self.take_steps_of = take_steps_of


class Stepper:
    """Runs steps with the semantics of a `MonitoredSession`. Create it before the graph is finalized."""

    def __init__(
        self, train_op: Fetches, hooks: Sequence[tf.train.SessionRunHook], run_metadata: tf.RunMetadata
    ) -> None:
        self.train_op = train_op
        self._run_metadata = run_metadata
        self._stoppers = [hook for hook in hooks if isinstance(hook, tf.train.StopAtStepHook)]
        self.trainers = [hook for hook in hooks if isinstance(hook, RunTrainOpsHook)]
        # The loop compares steps itself, and a hook that overrides neither callback has nothing to say.
        active = [hook for hook in hooks if overrides(hook, tf.train.SessionRunHook, *_EACH_STEP)]
        self._hooks = [hook for hook in active if not _only_stops(hook)]
        if self.trainers:
            first = self._hooks.index(self.trainers[0])
            later = sorted(self._hooks[first:], key=lambda hook: not isinstance(hook, tf.train.FeedFnHook))
            self._hooks[first:] = later

        updates = map(update_behind, leaves(train_op))
        own_replicas = [update.replica for update in updates if update and update.replica]
        self._replica = own_replicas[0] if own_replicas else None
        self._updates_per_step: collections.Counter[Replica] = collections.Counter()
        for trainer in self.trainers:
            self._updates_per_step += trainer.updates_per_step
        self.replicas = [*own_replicas, *self._updates_per_step]
        self.closing_ops = [replica.release_workers for replica in self.replicas]

        self.global_step = tf.train.get_global_step()
        self._step_after: list[tf.Tensor] = []
        # Read in the same run, after the train op, if all of that is something that an op can wait for.
        plain = all(isinstance(fetch, _tf.GRAPH_ELEMENTS) for fetch in leaves(train_op))
        if self.global_step is not None and plain and not self._replica and not tf.get_default_graph().finalized:
            done = [tf.get_default_graph().as_graph_element(op) for op in leaves(train_op)]
            with tf.control_dependencies(done), tf.device(self.global_step.device):
                self._step_after = [getattr(self.global_step, "read_value", lambda: tf.identity(self.global_step))()]
        self._feeders: set[int] = set()
        self._hook_summaries: list[Any] = []
        self.train_ops = [train_op, *(trainer.fetches for trainer in self.trainers)]
        self._no_options, self._no_metadata = tf.RunOptions(), tf.RunMetadata()

    def start(self, runner: Runner, summaries: Summaries | None) -> None:
        """Begin in a new session, once the hooks have seen it."""
        self._runner, self._summaries = runner, summaries
        self.context = context = _Context(self.train_op, runner.session, self._take_steps_of)
        context.step = self.read_step()
        self._stall = StallWatch(context.step)
        context.last_step = min(map(_tf.last_step_of, filter(_only_stops, self._stoppers)), default=None)
        if context.last_step is not None and context.step >= context.last_step:
            context.request_stop()
        if self._replica:
            self._replica.join(runner.session)
        rejoin(runner.session, context.step, self._updates_per_step)

    def read_step(self) -> int:
        return 0 if self.global_step is None else int(self._runner.run([self.global_step], {})[0])

    def step(self) -> Any:
        """Run one step and return the train op's value."""
        context, fetches = self.context, [self.train_op, *self._step_after]
        summaries = self._summaries if self._summaries and self._summaries.are_due(context.step) else None
        self._due_summaries = dict(summaries.by_host) if summaries else {}
        self._summary_values: list[Any] = []
        feeds: dict[Any, Any] = {}
        self._feeds = feeds
        options = None
        positions = []
        for hook in self._hooks:
            try:
                request = hook.before_run(context)
            except END_OF_INPUT as error:
                if not isinstance(hook, tf.train.FeedFnHook):
                    self._check_input(error, hook, self._hook_summaries if isinstance(hook, RunTrainOpsHook) else None)
                raise
            positions.append(len(fetches) if request is not None and request.fetches is not None else 0)
            if request is None:
                continue
            if request.fetches is not None:
                fetches.append(request.fetches)
            if request.feed_dict:
                if feeds and not feeds.keys().isdisjoint(request.feed_dict):
                    raise RuntimeError(f"Same tensor is fed by two hooks: {feeds.keys() & request.feed_dict.keys()}.")
                feeds.update(request.feed_dict)
                self._feeders.add(id(hook))
            if request.options:
                options = _merge_options(options, request.options)

        if summaries:
            fetches.append(self._due_summaries.get(None, []))
        metadata = self._run_metadata
        if metadata is None and options is not None:
            metadata = tf.RunMetadata()
        try:
            if self._replica:
                values = self._replica.run(self._runner, fetches, feeds, options, metadata)
            else:
                values = self._runner.run(fetches, feeds, options, metadata)
        except END_OF_INPUT as error:
            self._check_input(error, None, fetches)
            raise
        context.step = int(values[1]) if self._step_after else self.read_step()
        if self._stoppers:
            self._stall.see(context.step)
        if summaries:
            summaries.write(context.step, values[-1] + self._summary_values)

        options, metadata = options or self._no_options, metadata or self._no_metadata
        for hook, position in zip(self._hooks, positions):
            try:
                hook.after_run(context, _SessionRunValues(values[position] if position else None, options, metadata))
            except END_OF_INPUT as error:
                self._check_input(error, hook, None)
                raise
        # One step early, look again: a hook may be what advances the step.
        if context.last_step is not None and context.step + 1 >= context.last_step:
            if self.read_step() >= context.last_step:
                context.request_stop()
        return values[0]

    def finish(self) -> None:
        if self._stoppers:
            self._stall.end(self.read_step())

    def _take_steps_of(self, hook: RunTrainOpsHook) -> None:
        self._hook_summaries = self._due_summaries.pop(hook, [])
        losses, summary_values = hook.take_steps(self._runner, self._feeds, self._hook_summaries)
        self._summary_values += summary_values
        if losses:
            self.context.losses[hook] = losses[-1]

    def _check_input(self, error: Exception, hook: tf.train.SessionRunHook, fetches: Fetches) -> None:
        reader = type(hook).__name__ if fetches is None else "a summary or a hook's fetch"
        check_input(error, self.train_ops, fetches, reader, id(hook) in self._feeders, bool(self._stoppers))


def _merge_options(merged: tf.RunOptions, requested: tf.RunOptions) -> Any:
    merged = merged or tf.RunOptions()
    greater = ("trace_level", "timeout_in_ms", "inter_op_thread_pool")
    stronger = {name: max(getattr(merged, name), getattr(requested, name)) for name in greater}
    merged.MergeFrom(requested)
    merged.debug_options.SetInParent()  # As hooks see it in a MonitoredSession.
    for name, value in stronger.items():
        setattr(merged, name, value)
    return merged
