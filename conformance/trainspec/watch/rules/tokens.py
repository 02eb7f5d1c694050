"""Whether a language model is trained on the right tokens, with the right weights."""

from __future__ import annotations

import collections
from typing import Iterator, NamedTuple

import numpy as np

from trainspec.watch import sequences
from trainspec.watch.events import UNTRAINED, Generated, Probed, Tokens, Update, Vocabulary
from trainspec.watch.findings import Span, TrainedText
from trainspec.watch.rules.registry import NO_LANGUAGE_MODEL, NO_NEXT_TOKEN, NO_PADDING, Seen, require, rule, some
from trainspec.watch.run import Run, grouped

_ENOUGH_EXAMPLES = 8
# A chat template may put a line break or the like after its end token.
_SUFFIX = 2
_MOST = 0.8


class Example(NamedTuple):
    """An example's tokens without its padding, and whether each is a target.

    `has_own_length` says that it is padded, or is a batch by itself, so it was not cut to the length of others.
    """

    ids: list[int]
    is_target: list[bool]
    has_own_length: bool
    left_padding: int = 0

    @property
    def targets(self) -> list[int]:
        return [token for token, is_target in zip(self.ids, self.is_target) if is_target]

    @property
    def last(self) -> int:
        """The place of its last target."""
        return len(self.ids) - 1 - self.is_target[::-1].index(True)


def _models(run: Run) -> list[list[Tokens]]:
    return list(grouped(run.all(Tokens), lambda one: one.model).values())


def _on_given_text(run: Run) -> list[list[Tokens]]:
    """A policy's samples end where they happen to, and an advantage of zero leaves one untrained."""
    given = (batches for batches in _models(run) if not any(one.is_sampled for one in batches))
    return some(filter(sequences.predicts_next, given), NO_NEXT_TOKEN)


def _has_targets(batches: list[Tokens]) -> bool:
    return any((one.targets >= 0).any() for one in batches)


def _examples(batches: list[Tokens]) -> list[Example]:
    found, is_next = [], sequences.predicts_next(batches)
    for batch in batches:
        for ids, is_target, is_text, padding in zip(*sequences.as_text(batch, is_next), batch.padding):
            if is_text.any():
                has_own_length = padding.any() or len(batch.ids) == 1
                found.append(
                    Example(ids[is_text].tolist(), is_target[is_text].tolist(), has_own_length, int(is_text.argmax()))
                )
    return found


def _vocabulary(run: Run, model: str) -> Vocabulary:
    return next((one for one in run.all(Vocabulary) if one.model == model), Vocabulary(model))


def _commonest(tokens: list[int]) -> tuple[int, float]:
    """With its share."""
    ((token, count),) = collections.Counter(tokens).most_common(1) or [(-1, 0)]
    return token, count / max(len(tokens), 1)


def _seen(batches: list[Tokens], problem: str, sure: bool = True) -> Seen:
    return Seen(batches[0].model, problem, batches[0].where, sure)


@rule(
    "labels", [Tokens], "Shift the labels by one, once. A Transformers model shifts those that it is given by itself."
)
def wrongly_shifted(run: Run) -> Iterator[Seen]:
    """Labels that are not shifted, or shifted twice, or the wrong way.

    Not: Masked and backward language models. A shift inside the model. For an autoencoder, it is a note.

    Example:
        - loss = model(input_ids=ids[:, :-1], labels=ids[:, 1:]).loss
        + loss = model(input_ids=ids, labels=ids).loss
    """
    problems = {0: "the token that it is given", 2: "the token after the next", -1: "the token before"}
    language_models = some((one for one in _models(run) if one[0].predicts_tokens), NO_LANGUAGE_MODEL)
    for batches in some(
        filter(_has_targets, language_models), "the labels are soft or masked, so they point to no token"
    ):
        shares = {offset: sequences.agreement(batches, offset) for offset in (1, *problems)}
        offset = max(shares, key=shares.__getitem__)
        if offset in problems and shares[offset] >= max(0.95, shares[1] + 0.2):
            sees = {one.on: one.change for one in run.all(Probed) if one.model == batches[0].model}
            if sees.get("target") == 0:
                continue
            problem = (
                f"is trained to predict {problems[offset]}, not the next one, at {shares[offset]:.0%} of its targets."
            )
            yield _seen(batches, problem, not sees.get("context"))


@rule("labels", [Tokens], "Mask the prompt's labels by its length in tokens, counted as the whole text is tokenized.")
def misplaced_mask(run: Run) -> Iterator[Seen]:
    """A loss mask that is inverted, or leaves out each answer's first token.

    Not: Prompt masking. Prefix LMs.

    Example:
        - labels[: len(prompt_ids) + 1] = -100
        + labels[: len(prompt_ids)] = -100
    """
    trained = [(batches, [one for one in _examples(batches) if any(one.is_target)]) for batches in _on_given_text(run)]
    enough = (pair for pair in trained if len(pair[1]) >= _ENOUGH_EXAMPLES)
    for batches, examples in some(enough, f"fewer than {_ENOUGH_EXAMPLES} trained examples were read"):
        inverted = [one for one in examples if one.is_target[1] and len(one.ids) - one.last > 1 + _SUFFIX]
        # A prompt ends with a separator or a template. Here that comes one token too soon.
        prompts = [one.ids[: one.is_target.index(True)] for one in examples if not any(one.is_target[:3])]
        (_, of_last), (token, of_second) = (_commonest([ids[at] for ids in prompts]) for at in (-1, -2))
        if len(inverted) >= 0.7 * len(examples) and all(all(one.is_target[1 : one.last]) for one in inverted):
            problem = f"is trained on the start of {len(inverted)} of {len(examples)} examples, and not on their end."
            yield _seen(batches, problem)
        elif len(prompts) >= _ENOUGH_EXAMPLES and of_second >= 0.95 and of_last <= 0.6:
            problem = f"is never trained on the first token after token {token}, with which its prompts end."
            yield _seen(batches, problem)


@rule("labels", [Tokens], "Mask each prompt before the batch is padded, or add the padding to the prompt's length.")
def mask_ignores_left_padding(run: Run) -> Iterator[Seen]:
    """A prompt's mask that is counted from the first column, though padding has moved the prompt.

    Example:
        - labels[row, : prompt_length] = -100
        + labels[row, : padding_length + prompt_length] = -100
    """
    padded = [
        (batches, [one for one in _examples(batches) if one.left_padding and any(one.is_target)])
        for batches in _on_given_text(run)
    ]
    masked = [(batches, [one for one in examples if not one.is_target[1]]) for batches, examples in padded]
    enough = (pair for pair in masked if len(pair[1]) >= _ENOUGH_EXAMPLES)
    for batches, examples in some(enough, "no masked prompts were padded on the left"):
        ends = [(one.ids, one.is_target.index(True) - 1, one.left_padding) for one in examples]
        _, as_it_is = _commonest([ids[at] for ids, at, _ in ends])
        token, if_moved = _commonest([ids[min(at + padding, len(ids) - 1)] for ids, at, padding in ends])
        is_inside = all(at + padding < len(ids) - 1 for ids, at, padding in ends)
        if if_moved >= 0.95 and as_it_is <= 0.6 and is_inside:
            problem = f"is trained on the end of its prompts (token {token}), as left padding has moved them."
            yield _seen(batches, problem)


@rule("labels", [Tokens], "Give the model the whole target as `labels`, and let it make its decoder's inputs.")
def missing_decoder_start(run: Run) -> Iterator[Seen]:
    """An encoder-decoder whose inputs begin with the answer's first word.

    Not: A language tag as the start.

    Example:
        - loss = model(source, decoder_input_ids=target[:, :-1], labels=target[:, 1:]).loss
        + loss = model(source, labels=target).loss
    """
    known = [(batches, _vocabulary(run, batches[0].model)) for batches in _on_given_text(run)]
    for batches, vocabulary in some(
        (pair for pair in known if pair[1].start is not None), "no encoder-decoder was seen"
    ):
        examples = _examples(batches)
        words = {token for one in examples for token in one.targets} - {vocabulary.start, *vocabulary.special}
        firsts = [one.ids[0] for one in examples if one.ids[0] in words]
        if len(firsts) >= len(examples) / 2 and len(set(firsts)) > 2:
            problem = f"never gets its start token {vocabulary.start}, so it is not trained on an answer's first token."
            yield _seen(batches, problem)


@rule("labels", [Tokens], "Raise the maximum length, truncate the prompt instead, or check the template of the answer.")
def nothing_to_learn(run: Run) -> Iterator[Seen]:
    """A tenth or more of the examples have no trained token. Fewer are a note.

    Not: An advantage of zero.

    Example:
        - ids = (prompt_ids + answer_ids)[:512]
        + ids = (prompt_ids + answer_ids)[-512:]
    """
    # With no target at all, nothing shows what kind of model it is. The loss is then a sum or a mean of nothing.
    is_empty = not run.all(Generated) and not any(one.loss and np.isfinite(one.loss) for one in run.gradients.values())
    unlabelled = [one for one in _models(run) if is_empty and one[0].predicts_tokens and not _has_targets(one)]
    models = unlabelled or _on_given_text(run)
    require(not run.is_policy, "a loss on preferences or rewards may rightly leave an example out")
    for batches in models:
        examples = _examples(batches)
        idle = sum(not any(one.is_target) for one in examples)
        if idle:
            problem = f"has no trained token in {idle} of {len(examples)} examples."
            yield _seen(batches, problem, idle >= max(2, len(examples) / 10))


@rule("labels", [Tokens], "Tokenize text that has been through a chat template with add_special_tokens=False.")
def doubled_bos(run: Run) -> Iterator[Seen]:
    """Examples that start with two BOS tokens.

    Example:
          text = tokenizer.apply_chat_template(messages, tokenize=False)
        - ids = tokenizer(text).input_ids
        + ids = tokenizer(text, add_special_tokens=False).input_ids
    """
    known = [(batches, _vocabulary(run, batches[0].model).bos) for batches in _models(run)]
    for batches, bos in some((pair for pair in known if pair[1] is not None), "no BOS token is known"):
        examples = _examples(batches)
        # A longer run of it is padding.
        doubled = sum(one.ids[:2] == [bos, bos] and one.ids[2:3] != [bos] for one in examples)
        if doubled >= max(2, sequences.NEARLY_ALL * len(examples)):
            yield _seen(batches, f"gets its BOS token twice at the start of {doubled} of {len(examples)} examples.")


@rule(
    "padding",
    [Tokens],
    "Set the labels to the ignored index wherever the attention mask is 0, or give the loss a mask or sample weights.",
)
def trained_on_padding(run: Run) -> Iterator[Seen]:
    """Padding in the loss, also of a tagger.

    Not: One EOS that is also the padding token.

    Example:
        - labels = input_ids.clone()
        + labels = input_ids.masked_fill(attention_mask == 0, -100)
    """
    for batches in some((one for one in _models(run) if any(b.padding.any() for b in one)), NO_PADDING):
        padded = trained = total = 0
        for one in batches:
            inner = one.padding[:, :-1] & one.padding[:, 1:]
            is_right = (one.targets == one.ids) if one.predicts_tokens else (one.targets >= 0)
            padded, trained = padded + int(inner.sum()), trained + int((inner & is_right[:, :-1]).sum())
            total += int((one.targets != UNTRAINED).sum())
        if trained >= max(4, padded / 4):
            yield _seen(batches, f"is trained on padding, which is {trained} of its {total} targets.")


@rule(
    "eos",
    [Tokens],
    "End each example with EOS, and keep its label. If EOS is also the pad token, mask the labels by attention_mask, "
    "and not by token id as DataCollatorForLanguageModeling does.",
)
def never_learns_to_stop(run: Run) -> Iterator[Seen]:
    """EOS is never a target, though the examples have ends.

    Not: Text that is cut into blocks. Answers of one fixed length.
    A chat template's special end token. Any other end token is a note.

    Example:
          tokenizer.pad_token = tokenizer.eos_token
          examples = [tokenizer(text + tokenizer.eos_token) for text in texts]
        - collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        + def collate(examples):
        +     batch = tokenizer.pad(examples, return_tensors="pt")
        +     return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}
          trainer = Trainer(model, arguments, train_dataset=examples, data_collator=collate)
    """
    ended = [(batches, _whole(_examples(batches))) for batches in _on_given_text(run)]
    for batches, whole in some((pair for pair in ended if len(pair[1]) >= 4), "the examples are all cut to one length"):
        vocabulary, examples = _vocabulary(run, batches[0].model), _examples(batches)
        targets = {token for one in examples for token in one.targets}
        endings = collections.Counter(token for one in whole for token in set(one.targets[-1 - _SUFFIX :]))
        usual_endings = {token for token, count in endings.items() if count >= _MOST * len(whole)}
        if targets & set(vocabulary.eos) or usual_endings & set(vocabulary.special):
            continue
        last, share = _commonest([one.targets[-1] for one in whole])
        ends_alike, lengths_vary = share >= _MOST, len({len(one.targets) for one in whole}) > 1
        masked = _masked_end(whole)
        if masked is not None and masked not in targets and (masked in vocabulary.eos or not ends_alike):
            yield _seen(batches, f"never learns to stop: token {masked} ends its examples, and is never a target.")
        elif lengths_vary and (not ends_alike or vocabulary.special):
            end = f"EOS (token {vocabulary.eos[0]})" if vocabulary.eos else "a common end token"
            problem = f"never learns to stop: {end} is a target in none of {len(examples)} examples."
            # Answers may all end with a line break or the like, at which the user stops it.
            is_prose = any(spans[-1][0].endswith((".", "!", "?")) for spans in vocabulary.shown if spans)
            has_own_stop = ends_alike and last in _ends_only(examples) and not is_prose
            yield _seen(batches, problem, bool(vocabulary.eos) and not has_own_stop)


def _masked_end(examples: list[Example]) -> int | None:
    """The token that follows the last target in most of them, if one does."""
    following = [one.ids[one.last + 1] for one in examples if one.last + 1 < len(one.ids)]
    token, share = _commonest(following)
    return token if share * len(following) >= _MOST * len(examples) else None


@rule("eos", [Tokens], "Mask padding by length, not by token, and ignore an index that no real token has.")
def token_masked_everywhere(run: Run) -> Iterator[Seen]:
    """One token is always masked in the loss, as the EOS between packed documents is if it is also the pad token.

    Not: The first token of a packed document. A special token, such as that for unknown words, is a note.

    Example:
        - loss = F.cross_entropy(logits, targets, ignore_index=tokenizer.eos_token_id)
        + loss = F.cross_entropy(logits, targets.masked_fill(is_padding, -100))
    """
    for batches in _on_given_text(run):
        vocabulary, examples = _vocabulary(run, batches[0].model), _examples(batches)
        targets = {token for one in examples for token in one.targets}
        firsts = {token for one in batches for token in one.ids[one.starts].tolist()}
        gaps = collections.defaultdict(list)
        for ids, is_target, *_ in examples:
            for at in range(1, len(ids) - 1):
                if is_target[at - 1] and not is_target[at] and (is_target[at + 1] or ids[at] in vocabulary.eos):
                    gaps[ids[at]].append(ids[at - 1])
        for token, before in gaps.items():
            # What always follows one token, as a line break follows an end token, has nothing to teach.
            if token not in targets | firsts and len(before) >= _ENOUGH_EXAMPLES and _commonest(before)[1] < _MOST:
                problem = f"is never trained on token {token}, which comes {len(before)} times amid its trained text."
                yield _seen(
                    batches, problem, token in vocabulary.eos or token not in {*vocabulary.special, vocabulary.bos}
                )


def _ends_only(examples: list[Example]) -> set[int]:
    """The targets that come at the end of an example, and nowhere else in an answer."""
    pairs = (pair for one in examples for pair in zip(one.ids, one.is_target, one.is_target[1:]))
    inner = {token for token, is_target, goes_on in pairs if is_target and goes_on}
    return {one.targets[-1] for one in examples if any(one.is_target[-1 - _SUFFIX :])} - inner


def _whole(examples: list[Example]) -> list[Example]:
    """The trained ones that are shorter than the longest, and so were not cut."""
    longest = max((len(one.ids) for one in examples), default=0)
    return [one for one in examples if one.has_own_length and any(one.is_target) and len(one.ids) < longest - 1]


@rule(
    "token-weights",
    [Tokens, Update],
    "Sum the loss over the tokens, and divide by their number in the whole update, over all micro-batches and ranks.",
)
def mean_of_unequal_means(run: Run) -> Iterator[Seen]:
    """Tokens that weigh more in a micro-batch or on a rank that has fewer.

    Not: A mean for each example. RL.

    Example:
        + tokens = sum((labels != -100).sum() for _, labels in micro_batches)
          for ids, labels in micro_batches:
        -     loss = F.cross_entropy(model(ids), labels) / len(micro_batches)
        +     loss = F.cross_entropy(model(ids), labels, reduction="sum") / tokens
              loss.backward()
    """
    parts = collections.defaultdict(list)
    for rank in (run, *run.replicas):
        # The first, since a gradient that is never cleared is in later ones too.
        numbered = reversed(list(enumerate(rank.updates)))
        update_of = {call.number: n for n, update in numbered for call in rank.forwards_of(update)}
        for batches in filter(sequences.predicts_next, _models(rank)):
            for one in batches:
                weights = one.weights[np.isfinite(one.weights)]
                low, middle, high = np.quantile(weights, [0.1, 0.5, 0.9]) if len(weights) else (0, 0, 0)
                if 0 < high < 1.03 * low and not one.is_sampled and one.forward in update_of:
                    count = int((one.targets != UNTRAINED).sum())
                    parts[one.model, one.where, update_of[one.forward]].append((count, middle))
    reason = "no update was seen to add up several batches of tokens"
    worst: dict[tuple[str, str], tuple[float, int, int]] = {}
    for (model, where, _), sizes in some((item for item in parts.items() if len(item[1]) > 1), reason):
        (fewest, heavy), (most, light) = min(sizes), max(sizes)
        if heavy > 1.05 * light and abs(fewest * heavy / (most * light) - 1) < 0.03:
            worst[model, where] = max(worst.get((model, where), (0.0, 0, 0)), (heavy / light, fewest, most))
    for (model, where), (ratio, fewest, most) in worst.items():
        evidence = f"in one update, each of a batch's {fewest} weighs {ratio:.3g} times each of another's {most}"
        yield Seen(model, f"weighs its tokens unequally: {evidence}.", where)


def trained_text(run: Run) -> Iterator[TrainedText]:
    """What each language model is trained on, for the report."""
    for batches in (one for one in _models(run) if one[0].predicts_tokens):
        vocabulary, examples = _vocabulary(run, batches[0].model), _examples(batches)
        whole, truncated = _whole(examples), None
        if whole and not any(one.is_sampled or one.starts.any() for one in batches):
            longest, (end, share) = max(len(one.ids) for one in examples), _commonest([one.ids[-1] for one in whole])
            ends = {*vocabulary.eos, *([end] if share >= _MOST else [])}
            cut = sum(len(one.ids) == longest and one.ids[-1] not in ends for one in examples)
            # Without an end token, only a pile of examples at one length shows that they were cut.
            lengths = collections.Counter(len(one.ids) for one in whole)
            truncated = cut if share >= _MOST or cut > 3 * max(lengths.values()) else None
        counts = sum(len(one.ids) for one in examples), sum(sum(one.is_target) for one in examples)
        shown = [[Span(*span) for span in spans] for spans in vocabulary.shown]
        yield TrainedText(batches[0].model, len(examples), *counts, truncated, shown)
