"""Whether what is loaded arrives, and what is saved can come back."""

from __future__ import annotations

from typing import Iterator

from trainspec.watch.events import Loaded, Reloaded, Shortened, Stored
from trainspec.watch.findings import listed
from trainspec.watch.rules.registry import Reach, Seen, rule
from trainspec.watch.run import Run


def _loads(run: Run, cause: str) -> Iterator[tuple[Loaded, str]]:
    """Each with its count in words."""
    return ((one, f"{len(one.names)} of its {one.total} matrices") for one in run.all(Loaded) if one.cause == cause)


@rule(
    "loading",
    [Loaded],
    "Make the names match, by stripping or adding a wrapper's prefix, and load strictly.",
    Reach.ALL,
)
def left_at_initial_values(run: Run) -> Iterator[Seen]:
    """A load that sets nothing, or skips weights that the file has under another name.

    Not: A new head. Adapters.

    Example:
          state = torch.load("saved_from_ddp.pt")
        - model.load_state_dict(state, strict=False)
        + model.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})
    """
    for one, count in _loads(run, "renamed"):
        yield Seen(one.model, f"is left with {count} unloaded: the file calls {one.names[0]} {one.key}.", one.where)
    for one, _ in _loads(run, "absent"):
        yield Seen(one.model, "gets none of its weights from this load.", one.where)


@rule("loading", [Loaded], "Initialise the weights before the load, or only those that it does not set.", Reach.ALL)
def overwritten_after_loading(run: Run) -> Iterator[Seen]:
    """Loaded weights that are initialised again before their first use.

    Example:
          model.load_state_dict(pretrained)
        - model.apply(init_weights)
        + model.head.apply(init_weights)
    """
    for one, count in _loads(run, "overwritten"):
        yield Seen(one.model, f"has {count} overwritten between this load and its first call.", one.where)


@rule("loading", [Loaded], "Keep copy.deepcopy(model.state_dict()). A state_dict shares the model's memory.", Reach.ALL)
def restored_from_itself(run: Run) -> Iterator[Seen]:
    """A best state that was kept without a copy, so that restoring it changes nothing.

    Example:
          if loss < best_loss:
        -     best = model.state_dict()
        +     best = copy.deepcopy(model.state_dict())
    """
    for one, _ in _loads(run, "aliased"):
        yield Seen(one.model, "loads a state that is its own memory, so it keeps its latest weights.", one.where)


@rule(
    "saving",
    [Stored],
    "Save the whole state_dict of the model that was trained. In PEFT, use modules_to_save.",
    Reach.ALL,
)
def incomplete_save(run: Run) -> Iterator[Seen]:
    """A saved model that lacks trained tensors, or has its initial weights.

    Not: Frozen weights. One part by itself.

    Example:
          optimizer = torch.optim.AdamW(model.parameters())
        - torch.save({key: value for key, value in model.state_dict().items() if "lora" in key}, path)
        + torch.save(model.state_dict(), path)
    """
    for one in run.all(Stored):
        if one.cause == "omitted":
            yield Seen(one.model, f"is saved without what was trained in {listed(one.names, 3)}.", one.where)
        # In shortened epochs, a best state or an average may have had too few updates to move.
        elif one.cause == "initial" and not run.all(Shortened):
            problem = f"is saved with its weights from before training: {listed(one.names, 3)}."
            yield Seen(one.model, problem, one.where)


@rule(
    "saving",
    [Reloaded],
    "Register all that the outputs depend on, as a parameter, a submodule or a persistent buffer.",
    Reach.ALL,
)
def reloads_differently(run: Run) -> Iterator[Seen]:
    """A model that the script loads again gives other outputs, though its state_dict is equal.

    Example:
        - self.projection = torch.randn(width, width)
        + self.register_buffer("projection", torch.randn(width, width))
    """
    for one in run.all(Reloaded):
        if not one.is_alike:
            yield Seen(one.model, "gives other outputs once it is loaded again, though its state is equal.", one.where)
