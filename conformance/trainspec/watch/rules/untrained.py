"""Whether each parameter is trained."""

from __future__ import annotations

import re
from typing import Iterator

from trainspec.watch.events import Generated, Gradient, Parameter, Sampled, Update
from trainspec.watch.rules.registry import Seen, require, rule, too_few
from trainspec.watch.run import Run
from trainspec.watch.summaries import NORM

_FEW, _ENOUGH_STEPS = 3, 10
FREEZE = "If it is meant to stay fixed, freeze it, with requires_grad_(False) or trainable=False."


@rule(
    "untrained",
    [Parameter],
    "Give it to the optimizer. In PyTorch, the model must hold it by then, in an nn.ModuleList and not a list. "
    + FREEZE,
)
def in_no_optimizer(run: Run) -> Iterator[Seen]:
    """A parameter that is used and in no optimizer.

    Not: Frozen or loaded backbones. Target networks.

    Example:
        - self.blocks = [Block() for _ in range(depth)]
        + self.blocks = nn.ModuleList(Block() for _ in range(depth))
    """
    holds_copies = any(update.replicated for update in run.updates)  # Which parameters those are of cannot be seen.
    for one in (one for one in run.all(Parameter) if one.output != "unfrozen"):
        if (one.has_gradient or one.output in ("loss", "checkpoint")) and not (one.optimizer or one.moved):
            cause = ", as the model that calls its layer does not hold it" if one.hidden else ""
            is_sure = one.has_gradient and not one.loaded and (one.hidden or not holds_copies)
            yield Seen(one.name, f"is used, but is in no optimizer{cause}.", one.where, is_sure)


@rule("untrained", [Parameter], "After you change `trainable`, call compile() again, or make the tf.function anew.")
def unfrozen_too_late(run: Run) -> Iterator[Seen]:
    """A Keras layer that is unfrozen after its step was traced.

    Not: A GAN's networks that take turns.

    Example:
          backbone.trainable = True
        + model.compile(keras.optimizers.Adam(1e-5), loss)
          model.fit(dataset)
    """
    unfrozen = [one for one in run.all(Parameter) if one.output == "unfrozen"]
    require(unfrozen or any(one.graph_size for one in run.updates), "no step was traced into a graph")
    for one in unfrozen:
        if not (one.optimizer or one.moved):
            yield Seen(one.name, "is trainable, but the step was traced while it was frozen.", one.where)


@rule("untrained", [Parameter, Gradient], f"Use its layer's output, with no detach, stop_gradient or argmax. {FREEZE}")
def without_gradient(run: Run) -> Iterator[Seen]:
    """A parameter that gets no gradient.

    Not: Tied weights.

    Example:
        - logits = self.head(self.encoder(x).detach())
        + logits = self.head(self.encoder(x))
    """
    causes = {
        "loss": "though its value reaches the loss",
        "dropped": "as its layer's output is not used",
    }
    for one in run.all(Parameter):
        if one.optimizer and not one.has_gradient and not one.moved and one.output not in ("checkpoint", "other loss"):
            cause = causes.get(one.output, "as the loss does not use it")
            is_sure = one.output in causes and not one.loaded
            yield Seen(one.name, f"is in {one.optimizer}, but gets no gradient, {cause}.", one.where, is_sure)


@rule("untrained", [Parameter, Gradient], f"Add that loss to the one whose gradient is taken. {FREEZE}")
def loss_never_added(run: Run) -> Iterator[Seen]:
    """A head whose loss is made, and never added.

    Not: Before the script's end it is a note, as it may join later.

    Example:
          auxiliary_loss = F.cross_entropy(auxiliary_logits, targets)
        - main_loss.backward()
        + (main_loss + 0.3 * auxiliary_loss).backward()
    """
    for one in run.all(Parameter):
        if one.optimizer and one.output == "other loss" and not (one.has_gradient or one.moved):
            problem = (
                "gets no gradient, as the loss that is made from its output is never added to the one that trains."
            )
            yield Seen(one.name, problem, one.where, run.has_ended and not one.loaded)


@rule(
    "untrained",
    [Parameter, Gradient],
    "Checkpoint with use_reentrant=False, or make its input need a gradient, as enable_input_require_grads() does.",
)
def cut_by_checkpointing(run: Run) -> Iterator[Seen]:
    """Adapters that reentrant gradient checkpointing cuts off, as all before them is frozen.

    Example:
          # A head is trained too.
        - hidden = checkpoint(block_with_lora, frozen_embedding(ids), use_reentrant=True)
        + hidden = checkpoint(block_with_lora, frozen_embedding(ids), use_reentrant=False)
    """
    for one in run.all(Parameter):
        if one.optimizer and one.output == "checkpoint" and not one.moved:
            yield Seen(one.name, "gets no gradient, as it is used in a checkpoint whose inputs need none.", one.where)


@rule("untrained", [Update], "Unfreeze what it holds, or make the optimizer from the parameters that are to train.")
def holds_only_frozen_parameters(run: Run) -> Iterator[Seen]:
    """An optimizer whose parameters are all frozen.

    Example:
          backbone.requires_grad_(False)
        - optimizer = torch.optim.AdamW(backbone.parameters())
        + optimizer = torch.optim.AdamW(head.parameters())
    """
    for name, updates in run.updates_by.items():
        if len(updates) >= _FEW and all(one.is_frozen for one in updates):
            problem = f"made {len(updates)} steps, but each parameter that it holds is frozen."
            yield Seen(name, problem, updates[0].where, sure=len(run.updates_by) == 1)


@rule("untrained", [Update], "Take the gradient of the loss before each step of the optimizer.")
def steps_without_gradients(run: Run) -> Iterator[Seen]:
    """An optimizer that steps with no gradient.

    Example:
        - loss.backward
        + loss.backward()
          optimizer.step()
    """
    require(run.steps >= _FEW, too_few(_FEW))
    for name, updates in run.updates_by.items():
        if len(updates) >= _FEW and not any(
            one.sources or one.gradients or one.was_cleared or one.is_frozen for one in updates
        ):
            is_sure = run.is_long or len(run.updates_by) == 1
            yield Seen(name, f"made {len(updates)} steps with no gradient at all.", updates[0].where, is_sure)


def _is_gradient_zero(run: Run) -> bool:
    norms = [one[NORM] for update in run.updates for one in update.gradients.values()]
    is_cleared = any(update.was_cleared for update in run.updates)
    return run.steps >= _ENOUGH_STEPS and bool(norms) and not any(norms) and not is_cleared


@rule(
    "untrained",
    [Update, Gradient],
    "Look for a factor of zero in the loss, labels that are all ignored, inputs or layers that are all zero, and a "
    "softmax over one unit.",
)
def zero_gradient(run: Run) -> Iterator[Seen]:
    """A loss whose whole gradient is zero in each step.

    Not: For a policy, whose rewards may tie, it is a note.

    Example:
          # The model has one output.
        - loss = F.cross_entropy(model(x), y)
        + loss = F.binary_cross_entropy_with_logits(model(x), y)
    """
    require(run.steps >= _ENOUGH_STEPS, too_few(_ENOUGH_STEPS))
    require(any(update.gradients for update in run.updates), "no update's gradients were seen")
    if _is_gradient_zero(run):
        problem = f"has a gradient of zero in all {run.steps} steps, so it trains nothing."
        yield Seen("the loss", problem, run.all(Gradient)[0].where, sure=not run.all(Generated))


@rule(
    "untrained",
    [Parameter],
    f"Step its optimizer, with a learning rate above 0, and do not start two layers in a row at zero. {FREEZE}",
)
def never_moving(run: Run) -> Iterator[Seen]:
    """A parameter that never moves.

    Not: Adapters that start at zero.

    Example:
        - nn.init.zeros_(lora_a.weight)
        + nn.init.kaiming_uniform_(lora_a.weight)
          nn.init.zeros_(lora_b.weight)
    """
    require(not _is_gradient_zero(run), "the whole gradient is zero")
    parameters = [one for one in run.all(Parameter) if one.optimizer and one.has_gradient]
    # One tensor of a layer may be at rest, as a bias is whose gradient cancels.
    moving = {_layer(one.name) for one in parameters if one.moved}
    for one in parameters:
        updates = run.updates_by.get(one.optimizer, [])
        if _layer(one.name) in moving or any(update.was_cleared for update in updates):
            continue
        if not updates:
            problem = f"gets gradients, but {one.optimizer} never steps."
            yield Seen(one.name, problem, one.where, len(run.gradients) >= _FEW and (run.is_long or not run.updates))
        elif len(updates) >= _ENOUGH_STEPS and any(any(update.learning_rates or [1]) for update in updates):
            norms = [update.gradients[one.name][NORM] for update in updates if one.name in update.gradients]
            cause = "its learning rate is 0, or too small for its type" if any(norms) else "its gradient is always zero"
            is_sure = run.is_long and (not any(norms) or not moving)
            yield Seen(one.name, f"did not move in {len(updates)} updates: {cause}.", one.where, is_sure)


def _layer(name: str) -> str:
    return re.sub(r"[./][^./]*$", "", name)


@rule("untrained", [Sampled], "Use rsample(), or mean + deviation * noise, so that the gradient passes the sample.")
def cut_by_sampling(run: Run) -> Iterator[Seen]:
    """A `sample()` that cuts the graph.

    Example:
        - latent = Normal(mean, deviation).sample()
        + latent = Normal(mean, deviation).rsample()
    """
    for name, where in run.all(Sampled):
        yield Seen(
            name, "feeds a trained layer, and the loss after it gives no gradient to the layers before it.", where
        )
