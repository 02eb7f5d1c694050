"""Faults in GAN train ops and schedules."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from mutants.registry import mutant, wrap
from trainlib.gan import scopes, train_ops
from trainlib.graph import hooks, summaries

TF_GAN = "reproduced in TF-GAN 2.1"


@mutant("GANOPS-003", "tensorflow/gan#23")
def tower_prefix_hides_update_ops() -> None:
    """A tower's name prefix makes update ops look ownerless."""

    @wrap(scopes, "split_by_owner")
    def _(split: Any, items: Any, owners: Any) -> Any:
        towered = [item for item in items if item.name.startswith("tower")]
        owned, unowned = split([item for item in items if not item.name.startswith("tower")], owners)
        return owned, unowned + towered


@mutant("GANOPS-002", "google/compare_gan#8")
def both_networks_run_all_update_ops() -> None:
    """Both GAN train ops run all update ops."""

    @wrap(train_ops, "_split_update_ops")
    def _(split: Any, *args: Any) -> Any:
        owned = split(*args)
        return [[op for own in owned for op in own]] * len(owned)


@mutant("GANOPS-008", "Lightning-AI/pytorch-lightning#17958")
def both_optimizers_advance_the_step() -> None:
    """Both GAN optimizers advance the global step."""

    @wrap(train_ops, "create_train_op")
    def _(create: Any, *args: Any, **kwargs: Any) -> Any:
        if "global_step" in kwargs and kwargs["global_step"] is None:
            kwargs["global_step"] = tf.train.get_global_step()
        return create(*args, **kwargs)


@mutant("GANMODEL-010", TF_GAN)
def scopes_match_by_prefix() -> None:
    """The scope Gen also claims the variables of Gen_critic."""

    @wrap(scopes, "variables_of")
    def _(_variables_of: Any, scope: Any, _network_fn: Any) -> Any:
        return tf.trainable_variables(scope.name)


@mutant("GANTRAIN-004", TF_GAN)
def joint_updates_race() -> None:
    """A joint step runs both train ops at once, so one gradient can see the other's update."""

    @wrap(hooks.RunTrainOpsHook, "_run_in_stages")
    def _(run_in_stages: Any, hook: Any, runner: Any, feeds: Any, riders: Any) -> Any:
        if hook.updates_per_step:
            return run_in_stages(hook, runner, feeds, riders)
        return runner.run([hook.fetches, riders], feeds)


@mutant("GANTRAIN-006", TF_GAN)
def summaries_use_up_batches() -> None:
    """A GAN's summaries are fetched in a run of their own, which takes a batch from training."""

    @wrap(summaries, "_assign_hosts")
    def _(assign: Any, summary_op: Any, train_op: Any, _trainers: Any) -> Any:
        return assign(summary_op, train_op, [])
