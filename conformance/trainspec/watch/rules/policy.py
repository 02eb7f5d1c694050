"""Whether RL and preference fine-tuning train on what they sample or pair, against a reference that stays put."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple, Sequence, Tuple

import numpy as np

from trainspec.watch.events import Forward, Generated, Rescored, Tokens
from trainspec.watch.rules.registry import Seen, require, rule, some, too_few
from trainspec.watch.run import Run, distinct_batches, examples_of, grouped

Prompt = Tuple[int, ...]
_ENOUGH_TOKENS, _ENOUGH_STEPS, _ENOUGH_PAIRS, _SHUFFLES = 16, 20, 6, 500
_NO_POLICY = "no policy is trained on its own samples"


@rule(
    "sampler",
    [Rescored],
    "Divide the trainer's logits by the sampling temperature, switch dropout off, and give both the same tokens, "
    "masks and position ids.",
)
def disagreeing_probabilities(run: Run) -> Iterator[Seen]:
    """The sampler and the loss give other probabilities to the same tokens.

    Not: Top-k and top-p. Fine-tuning on chosen samples. In 16 bits, only another temperature shows.

    Example:
          samples = model.generate(prompts, do_sample=True, temperature=0.7)
        - log_probs = model(samples).logits.log_softmax(-1)
        + log_probs = (model(samples).logits / 0.7).log_softmax(-1)
    """
    require(run.is_policy, _NO_POLICY)
    events = run.all(Rescored)
    # A copy may lag behind on purpose, but it starts alike.
    fresh = [one for one in events if one.sampler == one.model or one.updates == events[0].updates]
    sampled, trained = np.concatenate([one.sampled for one in fresh]), np.concatenate([one.trained for one in fresh])
    require(len(sampled) >= _ENOUGH_TOKENS, "too few sampled tokens were found among the trained ones")
    slope = float(np.median(sampled / trained))
    gap, scatter = (float(np.median(np.abs(factor * trained / sampled - 1))) for factor in (1, slope))
    is_precise = all(one.is_precise for one in fresh)
    if abs(slope - 1) > max(0.04 if is_precise else 0.15, 2 * scatter):
        problem = f"is trained at {slope:.2g} times the temperature at which its tokens are sampled."
        yield Seen(fresh[0].model, problem, fresh[0].where)
    elif is_precise and gap > 0.02:
        problem = f"gives the sampled tokens other probabilities than the sampler did: log-odds differ by {gap:.0%}."
        yield Seen(fresh[0].model, problem, fresh[0].where)


@rule("sampler", [Rescored, Forward], "Copy the policy's weights into the sampler before each round of sampling.")
def stale_sampler(run: Run) -> Iterator[Seen]:
    """A copy that samples for the policy, and never gets its new weights.

    Not: A teacher of another architecture.

    Example:
        + sampler.load_state_dict(policy.state_dict())
          samples = sampler.generate(prompts, do_sample=True)
    """
    require(run.is_policy, _NO_POLICY)
    require(run.steps >= _ENOUGH_STEPS, too_few(_ENOUGH_STEPS))
    policies = {one.sampler: one.model for one in run.all(Rescored) if one.sampler != one.model}
    architectures = {one.architecture for one in run.trained}
    sampling = [one for one in run.forwards.values() if one.model in policies and one.fingerprint]
    copies = grouped([one for one in sampling if one.architecture in architectures], lambda one: one.model)
    for sampler, calls in some(copies.items(), "no copy of the policy samples for it"):
        steps = {run.step_of[one.number] for one in calls}
        if max(steps) - min(steps) >= _ENOUGH_STEPS - 1 and len({one.fingerprint for one in calls}) == 1:
            problem = f"samples for {policies[sampler]}, and keeps its first weights through {max(steps)} steps."
            yield Seen(sampler, problem, calls[0].where)


@rule("preferences", [Tokens], "Keep each chosen answer beside its rejected one through batching and shuffling.")
def unrelated_pairs(run: Run) -> Iterator[Seen]:
    """A preference loss that pairs answers to different prompts.

    Not: Unpaired preferences. Unmasked prompts.

    Example:
        - batches = zip(DataLoader(chosen, 8, shuffle=True), DataLoader(rejected, 8, shuffle=True))
        + batches = DataLoader(list(zip(chosen, rejected)), 8, shuffle=True)
    """
    pairs = [pair for batches in _steps(run, sampled=False) for pair in _pairs(batches)]
    require(len(pairs) >= _ENOUGH_PAIRS, "no loss on pairs of answers with masked prompts was seen")
    unrelated = sum(chosen != rejected for chosen, rejected in pairs)
    if unrelated > len(pairs) / 2:
        first = run.all(Tokens)[0]
        problem = f"holds answers to different prompts against each other, in {unrelated} of {len(pairs)} pairs."
        yield Seen(first.model, problem, first.where)


@rule("preferences", [Tokens], "Raise the maximum length, or truncate the prompt and not the answers.")
def identical_pairs(run: Run) -> Iterator[Seen]:
    """A quarter or more of the chosen answers equal their rejected ones, as truncation can leave them.

    Example:
        - chosen, rejected = (prompt + chosen)[:128], (prompt + rejected)[:128]
        + chosen, rejected = prompt[-64:] + chosen[:64], prompt[-64:] + rejected[:64]
    """
    rejected = same = 0
    for batches in _steps(run, sampled=False):
        examples = [
            (_whole(run, one, answer.place), answer.weight > 0) for one in batches for answer in _answers([one])
        ]
        chosen = {example for example, is_chosen in examples if is_chosen}
        rejected += sum(not is_chosen for _, is_chosen in examples)
        same += sum(example in chosen for example, is_chosen in examples if not is_chosen)
    require(rejected >= _ENOUGH_PAIRS, "no loss on pairs of answers was seen")
    if same >= rejected / 4 and not run.all(Generated):
        first = run.all(Tokens)[0]
        yield Seen(
            first.model, f"gets one text as both chosen and rejected, in {same} of {rejected} pairs.", first.where
        )


@rule(
    "advantages",
    [Tokens],
    "Repeat each prompt in place, as repeat_interleave does, or group the rewards as the prompts lie.",
)
def groups_of_mixed_prompts(run: Run) -> Iterator[Seen]:
    """Advantages that are centred over groups of different prompts.

    Not: One baseline for the whole batch.

    Example:
        - prompts = prompts.repeat(group_size, 1)
        + prompts = prompts.repeat_interleave(group_size, 0)
          groups = reward(sample(prompts)).view(-1, group_size)
    """
    # Later steps add the gradient of a KL term.
    firsts = [batches[0] for batches in _steps(run, sampled=True) if run.step_of[batches[0].forward] == 1]
    answers = list(_answers(firsts))
    # A first token that the model is sure of has no gradient, and so seems to belong to the prompt.
    prompts = sorted({one.prompt for one in answers}, key=len)
    alike = grouped(answers, lambda one: next(each for each in prompts if one.prompt[: len(each)] == each))
    by_prompt = [[one.place for one in group] for group in alike.values()]
    require(1 < len(by_prompt) <= len(answers) / 2, "the first batch has no groups of samples for one prompt")
    size, repeats = len(firsts[0].ids), max(map(len, by_prompt))
    weights = np.zeros((size, 2))
    # A loss may divide each sample's advantage by its length.
    weights[[one.place for one in answers]] = [[one.weight, one.weight * one.length] for one in answers]
    if size % repeats or _are_centred(weights, by_prompt):
        return
    places, shuffle = np.arange(size), np.random.RandomState(0).permutation
    for groups in (places.reshape(-1, repeats), places.reshape(repeats, -1).T):
        # Rewards of 0 and 1, less the batch's mean, may add up to zero in each group by chance.
        if _are_centred(weights, groups) and not any(_are_centred(shuffle(weights), groups) for _ in range(_SHUFFLES)):
            problem = "is trained on advantages that are centred over groups of samples for different prompts."
            yield Seen(firsts[0].model, problem, firsts[0].where)


def _whole(run: Run, batch: Tokens, place: int) -> tuple[bytes, bytes, int]:
    """An example's tokens and targets, and a digest of all its inputs, such as an encoder's."""
    digests = examples_of([run.forwards[batch.forward]])
    digest = digests[place] if len(digests) == len(batch.ids) else 0
    return batch.ids[place].tobytes(), batch.targets[place].tobytes(), digest


def _are_centred(weights: np.ndarray, groups: Iterable[Sequence[int]]) -> bool:
    """By either column."""
    is_centred = [abs(weights[one].sum(0)) <= 1e-3 * abs(weights[one]).sum(0) for one in groups]
    return bool(np.all(is_centred, 0).any())


def _steps(run: Run, sampled: bool) -> list[list[Tokens]]:
    batches = (one for one in run.all(Tokens) if one.is_sampled == sampled)
    return list(grouped(batches, lambda one: run.step_of[one.forward]).values())


class _Answer(NamedTuple):
    """The example at a `place` of a batch. Its `length` tokens are made likelier, or less so by a `weight` below 0."""

    place: int
    prompt: Prompt
    weight: float
    length: int


def _answers(batches: list[Tokens]) -> Iterator[_Answer]:
    for one in batches:
        for place, (ids, weights, padding) in enumerate(zip(one.ids, one.weights, one.padding)):
            known = np.flatnonzero(np.isfinite(weights))
            if len(known):
                prompt = ids[: known[0] + 1][~padding[: known[0] + 1]].tolist()
                yield _Answer(place, tuple(prompt), float(np.median(weights[known])), len(known))


def _pairs(batches: list[Tokens]) -> list[tuple[Prompt, Prompt]]:
    """The prompts of the examples whose weights are opposite, as a loss on their difference makes them."""
    sides: dict[bool, list[tuple[float, Prompt]]] = {True: [], False: []}
    for answer in _answers(batches):
        sides[answer.weight > 0].append((abs(answer.weight), answer.prompt))
    chosen, rejected = sorted(sides[True]), sorted(sides[False])
    ours, theirs = (np.array([weight for weight, _ in side]) for side in (chosen, rejected))
    if not len(ours) or len(ours) != len(theirs) or not np.allclose(ours, theirs, 1e-4, 0):
        return []
    # At the start all weights are equal, and tell no pair from another.
    is_alone = (np.abs(ours[:, None] / ours - 1) < 1e-3).sum(1) == 1
    return [(one[1], other[1]) for one, other, alone in zip(chosen, rejected, is_alone) if alone and len(one[1]) > 1]


@rule("reference", [Tokens], "Make the reference with copy.deepcopy, and keep it out of optimizers and weight syncs.")
def moving_reference(run: Run) -> Iterator[Seen]:
    """In preference or RL fine-tuning, the only model that scores the policy's batches changes with it.

    Not: An old policy beside a reference.
    A reference that is updated now and then is a note.

    Example:
          optimizer.step()
        - reference.load_state_dict(policy.state_dict())
    """
    require(run.is_policy, _NO_POLICY)
    trained, batches = {one.model for one in run.trained}, distinct_batches(run.trained)
    samplers, policies = {one.sampler for one in run.all(Rescored)}, {one.architecture for one in run.trained}
    scoring = [one for one in run.forwards.values() if one.fingerprint and distinct_batches([one]) & batches]
    others = [one for one in scoring if one.model not in trained | samplers and one.architecture in policies]
    references = some(grouped(others, lambda one: one.model).values(), "no separate reference model was seen")
    if all(len({one.fingerprint for one in calls}) > 1 for calls in references):
        calls = references[0]
        states, steps = len({one.fingerprint for one in calls}), len({run.step_of[one.number] for one in calls})
        problem = f"scores the policy's batches as a reference does, but has {states} sets of weights in {steps} steps."
        yield Seen(calls[0].model, problem, calls[0].where, sure=states > 0.9 * steps >= 4)
