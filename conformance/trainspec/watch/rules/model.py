"""What the model's output depends on."""

from __future__ import annotations

from typing import Iterator

from trainspec.watch.events import Probed, Tokens
from trainspec.watch.rules.registry import NO_LANGUAGE_MODEL, NO_NEXT_TOKEN, NO_PADDING, Seen, rule, some
from trainspec.watch.run import Run, grouped


def _answers(run: Run, on: str, reason: str) -> Iterator[Probed]:
    """For each model that depends on it, the strongest evidence."""
    if on in ("tokens", "documents") and not run.all(Tokens):
        reason = NO_LANGUAGE_MODEL
    probes = some((one for one in run.all(Probed) if one.on == on), reason)
    strongest = (max(group, key=lambda one: one.change) for group in grouped(probes, lambda one: one.model).values())
    return (one for one in strongest if one.change)


def _effect(change: float) -> str:
    return f", with a relative effect of {change:.2g} on an output."


@rule("mixing", [], "Look for batch_first, a view in place of a transpose, and a reduction over axis 0.")
def examples_affect_each_other(run: Run) -> Iterator[Seen]:
    """With batch norm off, an example's output depends on other examples.

    Not: A contrastive table of pairs. Where the first axis may be no batch, it is a note.

    Example:
        - self.rnn = nn.LSTM(width, width)
        + self.rnn = nn.LSTM(width, width, batch_first=True)
    """
    for model, where, _, change, is_sure in _answers(run, "examples", "no model has an output for each example"):
        doubt = "" if is_sure else ", if its first axis is one"
        yield Seen(model, f"mixes the examples of a batch{doubt}{_effect(change)}", where, is_sure)


@rule("causality", [], "Give attention a causal mask, pad convolutions on the left, and read in one direction.")
def sees_later_tokens(run: Run) -> Iterator[Seen]:
    """A next-token model sees tokens that it is to predict.

    Not: Masked and prefix language models. Encoders.

    Example:
        - mixed = F.scaled_dot_product_attention(query, key, value)
        + mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    """
    for model, where, _, change, _ in _answers(run, "tokens", NO_NEXT_TOKEN):
        yield Seen(model, f"sees the tokens that it is to predict{_effect(change)}", where)


@rule("padding", [], "Give the model its attention mask, the right way round, and leave padding out of any pooling.")
def sees_padding(run: Run) -> Iterator[Seen]:
    """An example's result depends on its padding. In PyTorch, that may be tokens or frames of zeros.

    Not: In a model without attention or a recurrent layer, it is a note.

    Example:
        - hidden = self.encoder(embedded)
        + hidden = self.encoder(embedded, src_key_padding_mask=attention_mask == 0)
    """
    for model, where, _, change, is_sure in _answers(run, "padding", NO_PADDING):
        yield Seen(model, f"sees its padding{_effect(change)}", where, is_sure)


@rule("padding", [], "Read the output at each example's last real token, whichever side the padding is on.")
def ends_unseen(run: Run) -> Iterator[Seen]:
    """A classifier or a reward model whose loss does not depend on most of an example. Less than half is a note.

    Example:
          # The batch is padded on the left.
        - pooled = hidden[torch.arange(len(hidden)), attention_mask.sum(1) - 1]
        + pooled = hidden[:, -1]
    """
    for model, where, _, change, _ in _answers(run, "ends", "no classifier of padded tokens trains its embeddings"):
        problem = f"has a loss that does not depend on the last {change:.0%} of a usual example."
        yield Seen(model, problem, where, change >= 0.5)


@rule(
    "packing",
    [],
    "Give attention a mask for each document. A Transformers model makes one from position_ids only if it gets no "
    "attention_mask and keeps no cache.",
)
def sees_other_documents(run: Run) -> Iterator[Seen]:
    """Attention across packed documents whose position ids start again.

    Not: Packing with positions that run on.

    Example:
        - output = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids), labels=labels)
        + output = model(ids, position_ids=positions, use_cache=False, labels=labels)
    """
    for model, where, _, change, _ in _answers(run, "documents", "no position ids mark packed documents"):
        yield Seen(model, f"sees other documents of a packed example{_effect(change)}", where)
