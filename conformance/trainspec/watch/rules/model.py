"""What the model's output depends on."""

from __future__ import annotations

from typing import Iterator

from trainspec.watch.events import Probed
from trainspec.watch.rules.registry import Seen, rule
from trainspec.watch.run import Run


@rule("mixing", [Probed], "Look for batch_first, a view in place of a transpose, and a reduction over axis 0.")
def examples_affect_each_other(run: Run) -> Iterator[Seen]:
    """In inference mode, an example's output depends on other examples. In PyTorch, and in Keras except on JAX.

    Not: A contrastive table of pairs. Where the first axis may be no batch, it is a note.
    """
    for model, where, on, change, is_sure in run.all(Probed):
        if on == "examples" and change:
            doubt = "" if is_sure else ", if its first axis is one"
            evidence = f"in inference mode, replacing the others moves one output by {change:.2g} of its size"
            yield Seen(model, f"mixes the examples of a batch{doubt}: {evidence}.", where, is_sure)


@rule(
    "causality",
    [Probed],
    "Give attention a causal mask, pad convolutions on the left only, and read in one direction. "
    "An autoencoder of text is meant to see it: allow the finding.",
)
def sees_later_tokens(run: Run) -> Iterator[Seen]:
    """A next-token model sees the token that it predicts. Probed as `mixing` is. Not: Masked language models."""
    for model, where, on, change, _ in run.all(Probed):
        if on == "tokens" and change:
            evidence = f"replacing it moves the prediction by {change:.2g} of its size"
            yield Seen(model, f"sees the token that it is to predict: {evidence}.", where)
