"""`fit` under signals, alone and on two real workers. TRAINSPEC_KILLS and TRAINSPEC_KILLS_SEED ask for a longer run."""

import itertools
import json
import os
import threading

import numpy as np
import pytest
import tensorflow as tf

from trainspec.harness.processes import Child
from trainspec.harness.tf_data import untuned
from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.eager.models import each, flat, network, rows, sgd, step_for, stored
from trainspec.suite.api.interruptions import ending_by, random_kills, send
from trainspec.suite.api.isolation import free_addresses, isolated


def run_until(target, logdir, steps, kill=None):
    """Accumulation cycles of 5 over 12 batches, so that saves fall inside cycles, on their ends and on short ones."""
    api = target.api
    taken, timer = itertools.count(1), kill and threading.Timer(kill.delay, send, [kill.name])
    step = step_for(api, network(stateful=True), accumulate=5, learning_rate_decay_fn=api.with_warmup(None, 40))
    handlers = [api.ReduceRateOnPlateau(factor=0.99, patience=2), api.BestCheckpoint()]
    if kill:
        handlers.append(each(api, lambda _: next(taken) == kill.steps and timer.start()))
        if not kill.steps:
            timer.start()
    save_every = "3 batches" if kill and kill.save_often else "600 seconds"
    api.fit(step, rows().shuffle(23).batch(2), logdir, steps, None, rows().batch(8), handlers, save_every=save_every)


@requirement("FIT-031", SAFETY, sources.OURS, quick=None)
def test_a_run_that_is_killed_again_and_again_ends_as_the_unbroken_one(target, tmp_path):
    """A run that is killed again and again at random ends as the uninterrupted one, and leaves no stray file."""
    killed, uninterrupted = tmp_path / "killed", tmp_path / "uninterrupted"
    count, seed = (int(os.environ.get(name, 3)) for name in ("TRAINSPEC_KILLS", "TRAINSPEC_KILLS_SEED"))
    for kill in random_kills(count, seed):
        with Child(run_until, target, killed, 10**9, kill, preload=["keras"]) as child:
            assert child.wait() == ending_by(kill.name)
    steps = stored(killed)["global_step"] + 5
    assert steps > 5
    for logdir in (killed, uninterrupted):
        run_until(target, logdir, steps)
    assert stored(killed) == stored(uninterrupted)
    assert stored(killed / "best")["model/0"] == stored(uninterrupted / "best")["model/0"]
    assert not [path.name for path in killed.rglob("*") if "temp" in path.name or "trainlib" in path.name]


def train(api, strategy, logdir, steps, handlers=(), seed=1):
    """An epoch's last batch has one example, which leaves a worker nothing."""
    with strategy.scope():
        model = network()
        step = step_for(api, model, tf.keras.optimizers.Adam(0.01, global_clipnorm=0.5), accumulate=2)
    handlers = [*handlers, api.BestCheckpoint(), api.ReduceRateOnPlateau(patience=1, min_delta=1.0)]
    batches = rows().shuffle(23, seed).batch(11)
    history = api.fit(step, batches, logdir, steps, None, rows().batch(11), handlers, save_every=3)
    return flat(model), history["val_loss"][-1]


def join(addresses, index):
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}})
    return tf.distribute.MultiWorkerMirroredStrategy()


def work(target, addresses, index, logdir, steps, signal_at):
    step, name = signal_at if signal_at and index else (0, "")
    handlers = [each(target.api, lambda number: number == step and send(name))]
    seed = index if signal_at == (-1, "") else 1
    return train(target.api, join(addresses, index), logdir, steps, handlers, seed)


def two_workers(target, logdir, steps, signal_at=None):
    """How each ended. One that has lost the other is ended too, as a scheduler would do."""
    addresses = free_addresses(2)
    chief, other = (Child(work, target, addresses, index, logdir, steps, signal_at, fork=True) for index in range(2))
    with chief, other:
        ending = other.wait()
        return [None if ending == ending_by("SIGKILL") else chief.wait(), ending]


def cluster_script(target, folder):
    legs = [(4, "SIGTERM"), (8, "SIGKILL"), None]
    return two_workers(target, folder / "uninterrupted", 12), [
        two_workers(target, folder / "killed", 12, leg) for leg in legs
    ]


@requirement("FIT-032", SAFETY, sources.OURS, quick=None)
def test_two_workers_equal_one_and_resume_after_one_is_killed(target, tmp_path):
    """Two workers give the run of one, only the chief writes, and they resume to the bit after either signal to one."""
    uninterrupted, (terminated, killed, finished) = isolated(cluster_script, target, tmp_path)
    assert terminated == [ending_by("SIGTERM")] * 2 and killed[1] == ending_by("SIGKILL")
    weights, score = uninterrupted[0][1]
    for how, (own_weights, own_score) in [*uninterrupted, *finished]:
        assert how == "returned" and np.array_equal(own_weights, weights) and own_score == score
    assert len(list((tmp_path / "uninterrupted").glob("*tfevents*"))) == 1, "Only the chief may write."
    alone = train(target.api, tf.distribute.get_strategy(), tmp_path / "alone", 12)
    np.testing.assert_allclose([*weights, score], [*alone[0], alone[1]], atol=1e-5)


@requirement("FIT-033", SAFETY, sources.OURS, quick=None)
def test_workers_with_other_batches_are_refused(target, tmp_path):
    """Workers whose datasets differ are refused."""
    with pytest.raises(RuntimeError, match="The workers' datasets differ"):
        isolated(two_workers, target, tmp_path, 12, (-1, ""))


def train_on_ragged_batches(api, strategy, logdir, steps):
    """Each batch has four examples, whose sums have a mean of 9."""
    with strategy.scope():
        weight = tf.Variable(0.0)
        step = api.create_train_step(lambda batch: weight * tf.reduce_mean(tf.reduce_sum(batch, 1)), sgd(1.0), [weight])
    examples = tf.ragged.constant([[1.0], [2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0]] * 4)
    api.fit(step, untuned(tf.data.Dataset.from_tensor_slices(examples)).batch(4), logdir, steps)
    return float(weight.numpy())


def work_in_two_segments(target, addresses, index, logdir):
    strategy = join(addresses, index)
    return [train_on_ragged_batches(target.api, strategy, logdir, steps) for steps in (1, 3)]


def two_ragged_workers(target, logdir):
    addresses = free_addresses(2)
    chief, other = (Child(work_in_two_segments, target, addresses, index, logdir, fork=True) for index in range(2))
    with chief, other:
        ending = other.wait()
        return [chief.wait(), ending] if ending[0] == "returned" else [ending]


@requirement("FIT-088", SAFETY, sources.OURS, quick=None)
def test_workers_train_and_resume_on_ragged_batches(target, tmp_path):
    """Two workers train on ragged batches, and both resume from the chief's checkpoint."""
    assert isolated(two_ragged_workers, target, tmp_path) == [("returned", [-9.0, -27.0])] * 2
