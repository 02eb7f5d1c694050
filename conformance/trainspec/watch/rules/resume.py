"""What a script has failed to restore after a kill. Each rule names a cause, and not what follows from another."""

from __future__ import annotations

import functools
import re
from typing import Callable, Iterator, Tuple

from trainspec.watch.comparing.resumed import Pair, differing, pair_of
from trainspec.watch.comparing.settings import changes
from trainspec.watch.comparing.snapshots import BY_SHAPE, DATA, LEARNING_RATE, LOSS, RATE, STATE
from trainspec.watch.events import CLIPPING, OPTIMIZER, SCALER, SCHEDULER, Resumed, RngRestored
from trainspec.watch.findings import listed
from trainspec.watch.rules.registry import Seen, require, rule
from trainspec.watch.run import Run

_NO_SEED = "the script has no seed, so the resumed run rightly gets other random numbers"
# Subjects, each with its problem.
Lost = Iterator[Tuple[str, str]]
PairCheck = Callable[[Pair], Lost]


def _of_pair(kind: str, remedy: str) -> Callable[[PairCheck], PairCheck]:
    """Register a rule on the two runs. Of a run that starts afresh, only the weights are named."""

    def register(check: PairCheck) -> PairCheck:
        @rule(kind, [Resumed], remedy)
        @functools.wraps(check)
        def of_run(run: Run) -> Iterator[Seen]:
            pair = pair_of(run)
            require(kind == "weights" or not pair.starts_afresh, "the script started afresh")
            has_scaler = any(one.kind == SCALER for one in pair.first[0].settings)
            require(kind != "scaler" or has_scaler, "no GradScaler was used")
            yield from (Seen(subject, problem, pair.saved.where) for subject, problem in check(pair))

        return check

    return register


@_of_pair(
    "weights",
    "Load the model's state at the start. If the script resumes only on request, give --resume-args. "
    "If it resumes from a file that it saves later than this one, raise --steps.",
)
def weights(pair: Pair) -> Lost:
    """A resume does not restore the weights or the moving statistics, or starts afresh.

    Example:
        - checkpoint = {"model": dict(model.named_parameters())}
        + checkpoint = {"model": model.state_dict()}
    """
    found, (old, new) = pair.first_gap(), pair.first
    names = list(differing(old.before, new.before))
    if pair.starts_afresh:
        yield "the run", "starts afresh: its first step is that of the uninterrupted run."
    elif names and not any(differing(pair.uninterrupted.updates[0].before, new.before)):
        yield "the weights", "start afresh."
    elif names:
        yield "the weights", f"are not those of the checkpoint: {listed(names, 3)}."
    elif found and _is_a_buffer(pair) and not _is_explained(pair):
        yield found.name, "is not that of the checkpoint."
    elif pair.has_other_random_numbers():  # Other batches then move the statistics in other ways.
        shared = {name: one for name, one in old.statistics.items() if name in new.statistics}
        for name in list(differing(shared, new.statistics))[:1]:
            yield name, "is not that of the checkpoint."


@_of_pair("optimizer", "Save the optimizer's state with the weights, and load it after the optimizer has been made.")
def optimizer(pair: Pair) -> Lost:
    """A resume does not restore the optimizer's state, step count or hyperparameters, or the clipping.

    Example:
          model.load_state_dict(checkpoint["model"])
        + optimizer.load_state_dict(checkpoint["optimizer"])
    """
    for old, new in pair.firsts:
        names, changed = list(differing(old.state, new.state)), pair.changes(OPTIMIZER, [(old, new)])
        if names:
            yield old.optimizer, f"does not get its state back: {listed(names, 3)}."
        # A scheduler may set a hyperparameter, as OneCycleLR does the momentum.
        elif changed and not pair.changes(SCHEDULER):
            yield old.optimizer, f"does not get its hyperparameters back: {changed[0]}."
    clipping = [one for one in changes(pair.expected[0].settings, pair.actual[0].settings) if one.kind == CLIPPING]
    if clipping:
        yield clipping[0].owner, f"is not as before the resume: {clipping[0]}."


@_of_pair("schedule", "Save and load the scheduler's state, or compute the learning rate from a saved step count.")
def schedule(pair: Pair) -> Lost:
    """A resume does not restore a scheduler's state, or the learning rate.

    Example:
          optimizer.load_state_dict(checkpoint["optimizer"])
        + scheduler.load_state_dict(checkpoint["scheduler"])
    """
    changed, found = pair.changes(SCHEDULER), pair.first_gap(RATE)
    # An optimizer's state holds its learning rate, and a learning rate may follow the metrics.
    follows = _has_other_weights(pair) or any(subject != CLIPPING for subject, _ in optimizer(pair))
    if changed and changed[0].key == "last_epoch":
        yield changed[0].owner, f"goes on from its step {changed[0].now:g}, not from {changed[0].was:g}."
    elif changed:
        yield changed[0].owner, f"does not get its state back: {changed[0]}."
    elif found and not follows and (found == pair.first_gap() or pair.actual[found.at].step == 1):
        was, now = (trace[found.at].parts[RATE][LEARNING_RATE][-1] for trace in (pair.expected, pair.actual))
        step = pair.expected[found.at].step
        yield LEARNING_RATE, f"is {now:.6g} at step {step}, where the uninterrupted run has {was:.6g}."


@_of_pair("scaler", "Save the GradScaler's state_dict() with the weights, and load it.")
def scaler(pair: Pair) -> Lost:
    """A resume does not restore a `GradScaler`'s state.

    Example:
          optimizer.load_state_dict(checkpoint["optimizer"])
        + scaler.load_state_dict(checkpoint["scaler"])
    """
    changed = pair.changes(SCALER)
    if changed:
        yield changed[0].owner, f"does not get its state back: {changed[0]}."


@_of_pair("average", "Save the average's state with the weights, and load it.")
def average(pair: Pair) -> Lost:
    """In PyTorch, a resume does not restore an EMA, or another average of the weights that moves with each step.

    Example:
          ema = copy.deepcopy(model)
        + ema.load_state_dict(checkpoint["ema"])
    """
    require(pair.averages(), "no copy of the weights was seen to move with each step")
    # One that is made from the loaded weights follows them.
    names = [] if _has_other_weights(pair) else pair.lost_averages()
    if names:
        holder = re.split(r"[.\[]", names[0])[0]
        yield holder, f"is an average of the weights, and does not get its values back: {listed(names, 3)}."


@_of_pair("data", "Save the epoch and the place in it, and make each epoch's order from the seed and its number.")
def data(pair: Pair) -> Lost:
    """A resume does not continue from the same place in the epoch, or in the run.

    Example:
        - for epoch in range(epochs):
        + for epoch in range(checkpoint["epoch"] + 1, epochs):
              train_one_epoch(epoch)
    """
    found, extra = pair.first_gap(DATA), pair.extra_updates()
    if pair.has_other_random_numbers() and pair.is_in_place():
        require(not found, _NO_SEED)
    elif found and not (any(_lost_generators(pair)) and pair.is_in_place()):
        step = pair.expected[found.at].step
        yield "the place in the data", f"is not restored{pair.replayed()}. Step {step} gets other examples."
    elif extra and not (pair.first_gap() and extra < 0):
        too = "many" if extra > 0 else "few"
        yield "the place in the run", f"is not restored: it makes {abs(extra)} updates too {too}."


@_of_pair("random", "Save the generators' states, and set them last of all, just before training goes on.")
def random(pair: Pair) -> Lost:
    """A resume does not restore the RNG state of Python, NumPy, PyTorch or Keras' seed generators.

    Example:
        - torch.manual_seed(0)
        + torch.set_rng_state(checkpoint["rng"])
    """
    used = {name for name in pair.first[0].rng if pair.is_used(name)}
    require(not used or used - pair.unseeded, "the script has no seed, and so no stream of random numbers to keep")
    for name in _lost_generators(pair):
        yield name, f"is not restored{pair.replayed() if pair.is_in_place() else ''}."
    found, name = pair.first_gap(), _drifted_generator(pair)
    if found and name and name not in pair.unseeded and not (_is_a_buffer(pair) or _is_explained(pair)):
        step = pair.expected[found.at].step
        yield name, f"is restored, but is in another state by step {step}: something uses it in between."


@_of_pair("resume", "Look for other state that the step depends on, such as an average or a running total.")
def other_state(pair: Pair) -> Lost:
    """The resumed run diverges, although all the state that the other rules know of is restored.

    Example:
        - reward_baseline = 0.0
        + reward_baseline = checkpoint["reward_baseline"]
    """
    found = pair.first_gap()
    require(not pair.has_other_random_numbers() and _drifted_generator(pair) not in pair.unseeded, _NO_SEED)
    if found and not (_is_a_buffer(pair) or _drifted_generator(pair) or _is_explained(pair)):
        stage = "" if found.stage == LOSS else f", in its {found.stage}"
        place = f"at step {pair.expected[found.at].step}{stage}"
        restored = "the weights, the optimizer, the learning rate and the batches are restored"
        yield found.name.partition(BY_SHAPE)[0], f"diverges from the uninterrupted run {place}, though {restored}."


def _has_other_weights(pair: Pair) -> bool:
    return any(differing(pair.first[0].before, pair.first[1].before))


def _is_explained(pair: Pair) -> bool:
    if pair.has_other_random_numbers():
        return True
    lost = any(any(check(pair)) for check in (optimizer, schedule, scaler, data))
    return lost or bool(pair.lost_averages()) or _has_other_weights(pair) or any(_lost_generators(pair))


def _is_a_buffer(pair: Pair) -> bool:
    found = pair.first_gap()
    return found is not None and found.stage == STATE and pair.actual[found.at].step == 1


def _lost_generators(pair: Pair) -> Iterator[str]:
    old, new = pair.first
    for name, state in old.rng.items():
        is_used, shows = pair.is_used(name) and name not in pair.unseeded, pair.first_gap() or pair.is_noisy
        was_set = any(event.rng.get(name) == pair.saved.rng.get(name) for event in pair.resumed.all(RngRestored))
        if is_used and new.rng.get(name) != state and not was_set and shows and pair.matters(name):
            yield name


def _drifted_generator(pair: Pair) -> str:
    """One that is in another state where the runs diverge, or ""."""
    found = pair.first_gap()
    if not found:
        return ""
    old, new = pair.expected[found.at].rng, pair.actual[found.at].rng
    return next((name for name in old if new.get(name) != old[name] and pair.matters(name)), "")
