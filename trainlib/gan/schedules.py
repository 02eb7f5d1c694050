"""When each network takes its steps, and the GAN's train loop."""

from __future__ import annotations

from typing import Any, Callable, Iterable, List, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Path, check_counts, graph_mode_only
from trainlib.core.outline import Handler
from trainlib.gan.tuples import GANTrainOps, GANTrainSteps
from trainlib.graph.hooks import RunTrainOpsHook
from trainlib.graph.loop import train
from trainlib.graph.runner import Runner
from trainlib.graph.structure import leaves

HooksFn = Callable[[GANTrainOps], List[tf.train.SessionRunHook]]
_ONE_EACH = GANTrainSteps(1, 1)


def _counts(train_steps: GANTrainSteps) -> GANTrainSteps:
    steps = GANTrainSteps(*train_steps)
    check_counts(**steps._asdict())
    return steps


def get_sequential_train_hooks(train_steps: GANTrainSteps = _ONE_EACH) -> HooksFn:
    """An iteration is the generator's steps, then the discriminator's."""
    generator_steps, discriminator_steps = _counts(train_steps)
    return lambda train_ops: [
        RunTrainOpsHook(train_ops.generator_train_op, generator_steps),
        RunTrainOpsHook(train_ops.discriminator_train_op, discriminator_steps),
        *train_ops.train_hooks,
    ]


def get_joint_train_hooks(train_steps: GANTrainSteps = _ONE_EACH) -> HooksFn:
    """An iteration is as many joint steps as possible, then the rest alone.

    In a joint step both networks take their gradients, from one batch, before either is updated.
    """
    generator_steps, discriminator_steps = _counts(train_steps)
    together = min(generator_steps, discriminator_steps)
    return lambda train_ops: [
        RunTrainOpsHook([train_ops.generator_train_op, train_ops.discriminator_train_op], together),
        RunTrainOpsHook(train_ops.generator_train_op, generator_steps - together),
        RunTrainOpsHook(train_ops.discriminator_train_op, discriminator_steps - together),
        *train_ops.train_hooks,
    ]


def get_sequential_train_steps(train_steps: GANTrainSteps = _ONE_EACH) -> Callable[..., tuple[Any, Any]]:
    """One sequential iteration as a `train_step_fn`, for loops in the style of `slim.learning.train`.

    The function returns the sum of the iteration's losses, and the value of `train_step_kwargs["should_stop"]`.
    It logs that sum while `train_step_kwargs["should_log"]` is true.
    """
    generator_steps, discriminator_steps = _counts(train_steps)

    def train_step(
        sess: tf.Session, train_ops: GANTrainOps, global_step: tf.Variable, train_step_kwargs: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        losses: list[Any] = []
        for op, count in zip(train_ops[:2], (generator_steps, discriminator_steps)):
            hook = RunTrainOpsHook(op, count)
            with sess.graph.as_default():
                hook.begin()
            losses += leaves(hook.take_steps(Runner(sess, prepare=False), {}, [])[0])
        total_loss = np.sum(losses)
        step = sess.run(train_ops.global_step_inc_op)
        if "should_log" in train_step_kwargs and sess.run(train_step_kwargs["should_log"]):
            tf.logging.info("global step %d: loss = %.4f", step, total_loss)
        return total_loss, "should_stop" in train_step_kwargs and sess.run(train_step_kwargs["should_stop"])

    return train_step


_SEQUENTIAL = get_sequential_train_hooks()


class _FinalStep(tf.train.SessionRunHook):
    """Reads the step at the end, for a run that was finished before it began."""

    value = None

    def end(self, session: tf.Session) -> None:
        global_step = tf.train.get_global_step()
        self.value = None if global_step is None else session.run(global_step)


@graph_mode_only
def gan_train(
    train_ops: GANTrainOps,
    logdir: Path,
    get_hooks_fn: HooksFn = _SEQUENTIAL,
    master: str = "",
    is_chief: bool = True,
    scaffold: tf.train.Scaffold | None = None,
    hooks: Iterable[tf.train.SessionRunHook] | None = None,
    chief_only_hooks: Iterable[tf.train.SessionRunHook] | None = None,
    save_checkpoint_secs: float | None = 600,
    save_summaries_steps: int | None = 100,
    max_wait_secs: float = 7200,
    config: tf.ConfigProto | None = None,
    *,
    handlers: Iterable[Handler] = (),
    validation: Any = None,
    validation_every_n: int = 100,
    validation_max_iter: int = 1,
) -> Any:
    """Run iterations until a hook stops them, and return the global step, which counts them.

    `get_hooks_fn` gives the schedule of an iteration. The other arguments are those of `train`.
    """
    final_step = _FinalStep()
    step = train(
        train_ops.global_step_inc_op,
        logdir,
        master=master,
        is_chief=is_chief,
        scaffold=scaffold,
        hooks=[*(hooks or []), *get_hooks_fn(train_ops), final_step],
        chief_only_hooks=chief_only_hooks,
        save_checkpoint_secs=save_checkpoint_secs,
        save_summaries_steps=save_summaries_steps,
        config=config,
        max_wait_secs=max_wait_secs,
        handlers=handlers,
        validation=validation,
        validation_every_n=validation_every_n,
        validation_max_iter=validation_max_iter,
    )
    return final_step.value if step is None else step
