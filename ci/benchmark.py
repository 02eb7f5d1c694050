"""Times trainlib against tf_slim, TF-GAN and Keras, and checks how its costs grow.

Each time is of a whole `train` call with its default checkpoints and summaries, and the numeric guards on. The
contenders take turns in one process, and the median counts. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import gc
import importlib
import math
import os
import platform
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

import benchmark_commands
import benchmark_fit
import benchmark_watch
import trainlib
from trainlib.core._tf import prepare_callable
from trainspec.harness.processes import in_new_process
from trainspec.watch.api import record

MAX_MEMORY_GROWTH = 1.05
MAX_GROWTH = 12.0
MAX_CLIPPING_COST = 1.5


def dense(name: str, inputs: Any, units: int) -> Any:
    initial = np.random.RandomState(0).normal(0, 0.05, (int(inputs.shape[1]), units)).astype(np.float32)
    kernel = tf.get_variable(f"{name}/kernel", initializer=initial, use_resource=True)
    bias = tf.get_variable(f"{name}/bias", initializer=np.zeros(units, np.float32), use_resource=True)
    return tf.matmul(inputs, kernel) + bias


def held(name: str, values: Any) -> Any:
    """Data that TensorFlow cannot fold into the ops that read it."""
    return tf.get_variable(name, initializer=values.astype(np.float32), trainable=False, use_resource=True)


def one_unit_loss() -> Any:
    labels = np.arange(16) % 2
    inputs = np.eye(4)[2 * labels + np.arange(16) // 8]
    return tf.losses.log_loss(labels[:, None], tf.sigmoid(dense("unit", held("inputs", inputs), 1)))


def mlp_loss() -> Any:
    hidden = held("inputs", np.random.RandomState(0).rand(64, 784))
    for units in (256, 128):
        hidden = tf.nn.relu(dense(f"hidden_{units}", hidden, units))
    return tf.losses.sparse_softmax_cross_entropy(np.arange(64) % 10, dense("logits", hidden, 10))


class FetchLoss(tf.train.SessionRunHook):
    def __init__(self, loss: Any) -> None:
        self._loss = loss
        self.latest = None

    def before_run(self, run_context: Any) -> Any:
        return tf.train.SessionRunArgs(self._loss)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.latest = run_values.results


class Job(NamedTuple):
    """A built model. `train(logdir, hooks=...)` trains it, and a step runs `ops` one after the other."""

    train: Callable[..., Any]
    ops: list[Any]
    hooks: list[Any]


def supervised(loss_fn: Callable[[], Any], fetch_loss: bool, library: Any) -> Job:
    loss = loss_fn()
    tf.summary.scalar("loss", loss)
    train_op = library.create_train_op(loss, tf.train.GradientDescentOptimizer(0.01))
    return Job(functools.partial(library.train, train_op), [train_op], [FetchLoss(loss)] if fetch_loss else [])


def small_gan(library: Any) -> Job:
    def generator(noise: Any) -> Any:
        return dense("output", tf.tanh(dense("hidden", noise, 16)), 2)

    def discriminator(data: Any, _: Any) -> Any:
        return dense("output", tf.tanh(dense("hidden", data, 16)), 1)

    model = library.gan_model(generator, discriminator, tf.random_normal([32, 2], 1.0), tf.random_normal([32, 4]))
    optimizers = [tf.train.GradientDescentOptimizer(0.001) for _ in range(2)]
    ops = library.gan_train_ops(model, library.gan_loss(model), *optimizers)
    return Job(functools.partial(library.gan_train, ops), list(ops[:3]), [])


class Work(NamedTuple):
    name: str
    build: Callable[[Any], Job]
    steps: int
    peer: str
    target: float


_SLIM = "tf_slim.training.training"
WORKS = {
    "unit": Work("One unit, stop hook", functools.partial(supervised, one_unit_loss, False), 10_000, _SLIM, 3.0),
    "hook": Work("One unit, loss fetched", functools.partial(supervised, one_unit_loss, True), 10_000, _SLIM, 1.8),
    "gan": Work("Small GAN, sequential hooks", small_gan, 4_000, "tensorflow_gan", 2.0),
    "mlp": Work("MLP 784-256-128-10, batch 64", functools.partial(supervised, mlp_loss, False), 800, _SLIM, 0.95),
}


def stop_at(step: int) -> Any:
    return tf.train.StopAtStepHook(last_step=step)


def time_train(work: Work, library: Any, clock: Callable[[], float]) -> float:
    with tf.Graph().as_default(), tempfile.TemporaryDirectory() as logdir:
        job = work.build(library)
        started = clock()
        job.train(logdir, hooks=[*job.hooks, stop_at(work.steps)])
        seconds = clock() - started
        tf.summary.FileWriterCache.clear()
        if tf.train.load_variable(logdir, "global_step") != work.steps:
            raise RuntimeError(f"{library.__name__} did not take {work.steps} steps.")
        return seconds


def time_bare(work: Work, inline: bool, clock: Callable[[], float]) -> float:
    """The same guarded ops through prepared callables, with no start-up, hook, summary or checkpoint."""
    with tf.Graph().as_default(), tf.Session() as session:
        ops = [session.graph.as_graph_element(op) for op in work.build(trainlib).ops]
        session.run(tf.global_variables_initializer())
        callables = [prepare_callable(session, [op], [], [], inline) for op in ops]
        steps = max(work.steps // 5, 1)
        started = clock()
        for run in callables * steps:
            run()
        return (clock() - started) * work.steps / steps


def medians(repeats: int, *timers: Callable[[], float]) -> list[float]:
    rounds = []
    for _ in range(repeats):
        gc.collect()
        rounds.append([timer() for timer in timers])
    return [statistics.median(times) for times in zip(*rounds)]


def verdict(met: bool, text: str) -> bool:
    print(f"{'ok  ' if met else 'MISS'} {text}", flush=True)
    return met


def check_speed(work: Work, repeats: int, clock: Callable[[], float]) -> bool | None:
    peer_name = work.peer.partition(".")[0]
    try:
        peer = importlib.import_module(work.peer)
    except (ImportError, AttributeError) as error:
        print(f"--   {work.name}: not run, because {peer_name} does not import ({error})")
        return None
    ours, theirs, *bare = medians(
        repeats,
        *(functools.partial(time_train, work, library, clock) for library in (trainlib, peer)),
        *(functools.partial(time_bare, work, inline, clock) for inline in (True, False)),
    )
    micros = 1e6 / work.steps
    return verdict(
        theirs / ours >= work.target,
        f"{work.name}, {work.steps:,} steps: {theirs / ours:.2f}x {peer_name} (at least {work.target:g}x). "
        f"A step takes {ours * micros:.0f} us against {theirs * micros:.0f} us, "
        f"and {ours / min(bare):.2f}x the {min(bare) * micros:.0f} us of a bare prepared callable.",
    )


def check_fit_speed(work: benchmark_fit.Work, repeats: int, clock: Callable[[], float]) -> bool:
    keras_timers = (functools.partial(benchmark_fit.time_keras, work, count, clock) for count in (1, 100))
    ours, *theirs = medians(repeats, functools.partial(benchmark_fit.time_trainlib, work, clock), *keras_timers)
    return verdict(
        all(seconds / ours >= target for seconds, target in zip(theirs, work.targets)),
        f"fit: {work.name}, {work.steps:,} steps: {ours:.2f} s, which is {theirs[0] / ours:.2f}x Keras' default "
        f"(at least {work.targets[0]:g}x) and {theirs[1] / ours:.2f}x steps_per_execution=100 "
        f"(at least {work.targets[1]:g}x).",
    )


def peak_memory(loop: str, steps: int) -> int:
    tf.logging.set_verbosity(tf.logging.ERROR)
    if loop == "fit":
        benchmark_fit.time_trainlib(benchmark_fit.WORKS["fit_unit"]._replace(steps=steps), time.perf_counter)
    else:
        time_train(WORKS["hook"]._replace(steps=steps), trainlib, time.perf_counter)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def check_memory(loop: str, steps: int) -> bool:
    short, long = (in_new_process(peak_memory, loop, count) for count in (steps, 10 * steps))
    return verdict(
        long <= MAX_MEMORY_GROWTH * short,
        f"Peak memory of {loop}: {short / 2**20:.1f} MiB at {steps:,} steps and {long / 2**20:.1f} MiB at "
        f"{10 * steps:,}, {long / short:.3f}x (at most {MAX_MEMORY_GROWTH:g}x).",
    )


def sum_of_squares(variables: int) -> Any:
    return tf.add_n([tf.nn.l2_loss(tf.Variable([1.0, 2.0], use_resource=True)) for _ in range(variables)])


def clipped_by_trainlib(loss: Any) -> Any:
    return trainlib.optimize_loss(loss, tf.train.get_or_create_global_step(), 0.1, "SGD", clip_gradients=1.0)


def clipped_by_tensorflow(loss: Any) -> Any:
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    gradients, variables = zip(*optimizer.compute_gradients(loss))
    clipped, _ = tf.clip_by_global_norm(gradients, 1.0)
    return optimizer.apply_gradients(zip(clipped, variables), tf.train.get_or_create_global_step())


def unclipped(loss: Any) -> Any:
    return trainlib.create_train_op(loss, tf.train.GradientDescentOptimizer(0.1))


def time_build(make: Callable[[Any], Any], runs: int, variables: int, clock: Callable[[], float]) -> float:
    with tf.Graph().as_default(), tf.Session() as session:
        loss = sum_of_squares(variables)
        tf.train.create_global_step()
        if runs:
            session.run(tf.global_variables_initializer())
        gc.collect()
        started = clock()
        train_op = make(loss)
        for _ in range(runs):
            session.run(train_op)
        return clock() - started


def time_saves(saves: int, clock: Callable[[], float]) -> float:
    """Without the time in TensorFlow's saver, which lists the whole directory at each save."""
    in_saver = []

    class Timed(tf.train.Saver):
        def save(self, *args: Any, **kwargs: Any) -> Any:
            started = clock()
            path = super().save(*args, **kwargs)
            in_saver.append(clock() - started)
            return path

    with tf.Graph().as_default(), tempfile.TemporaryDirectory() as logdir:
        train_op = unclipped(sum_of_squares(1))
        scaffold = tf.train.Scaffold(saver=Timed(max_to_keep=None))
        started = clock()
        trainlib.train(train_op, logdir, scaffold=scaffold, hooks=[stop_at(saves)], save_checkpoint_secs=1e-9)
        return clock() - started - sum(in_saver)


def time_pruning(checkpoints: int, clock: Callable[[], float]) -> float:
    """A start with a limit of 5, in a logdir that has kept them all."""
    with tempfile.TemporaryDirectory() as logdir:
        for keep, last_step in [(None, checkpoints), (5, checkpoints + 1)]:
            with tf.Graph().as_default():
                train_op = unclipped(sum_of_squares(1))
                scaffold = tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=keep))
                started = clock()
                trainlib.train(
                    train_op, logdir, scaffold=scaffold, hooks=[stop_at(last_step)], save_checkpoint_secs=1e-9
                )
        return clock() - started


def time_recording(steps: int, clock: Callable[[], float]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = clock()
        record(lambda: unclipped(sum_of_squares(1) * tf.random_normal([])), Path(folder, "run.npz"), steps=steps)
        return clock() - started


GROWTHS: dict[str, tuple[str, int, Callable[..., float]]] = {
    "build": ("Building a train op, by variables", 100, functools.partial(time_build, unclipped, 0)),
    "clip": ("Building it with clipping", 500, functools.partial(time_build, clipped_by_trainlib, 0)),
    "save": ("Saving and keeping all, by checkpoints", 200, time_saves),
    "prune": ("Pruning at a start, by checkpoints", 200, time_pruning),
    "record": ("Recording, by steps", 1000, time_recording),
    "fit_tensors": ("fit, by tensors", 100, benchmark_fit.time_by_tensors),
}
CHECKS = (*WORKS, "memory", "clip_cost", "clip_run", *GROWTHS, *benchmark_fit.WORKS, "fit_memory")
CHECKS += ("watch", "commands", "suite")


def check_growth(name: str, repeats: int, clock: Callable[[], float]) -> bool:
    title, count, timer = GROWTHS[name]
    small, large = medians(repeats, *(functools.partial(timer, size, clock) for size in (count, 10 * count)))
    return verdict(
        large <= MAX_GROWTH * small,
        f"{title}: {small:.2f} s for {count:,} and {large:.2f} s for {10 * count:,}, "
        f"{large / small:.1f}x (at most {MAX_GROWTH:g}x).",
    )


def check_clipping_cost(repeats: int, clock: Callable[[], float]) -> bool:
    makers = clipped_by_trainlib, clipped_by_tensorflow
    ours, plain = medians(repeats, *(functools.partial(time_build, make, 0, 500, clock) for make in makers))
    return verdict(
        ours <= MAX_CLIPPING_COST * plain,
        f"Building a clipped update of 500 variables: {ours:.2f} s against plain TensorFlow's {plain:.2f} s, "
        f"{ours / plain:.2f}x (at most {MAX_CLIPPING_COST:g}x).",
    )


def check_clipped_runs(clock: Callable[[], float]) -> bool:
    """Most of this time is TensorFlow's optimisation of the graph, which grows faster than any graph does."""
    ours, plain = (
        [time_build(make, 40, count, clock) for count in (500, 5000)]
        for make in (clipped_by_trainlib, clipped_by_tensorflow)
    )
    cost = max(mine / theirs for mine, theirs in zip(ours, plain))
    return verdict(
        cost <= MAX_CLIPPING_COST,
        f"Building it and taking 40 steps: {ours[0]:.1f} s for 500 variables and {ours[1]:.1f} s for 5,000. Plain "
        f"TensorFlow takes {plain[0]:.1f} s and {plain[1]:.1f} s. "
        f"That is up to {cost:.2f}x (at most {MAX_CLIPPING_COST:g}x).",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CHECKS, action="append", help="may be repeated (default: all)")
    parser.add_argument("--repeats", type=int, default=5, help="default 5")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of steps")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: CPU time, not the wall clock")
    options = parser.parse_args()
    if options.repeats < 1 or options.scale < 0.001:
        parser.error("--repeats must be at least 1, and --scale at least 0.001.")
    clock = time.process_time if options.cpu_time else time.perf_counter
    tf.logging.set_verbosity(tf.logging.ERROR)
    print(
        f"TensorFlow {tf.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores, "
        f"medians of {options.repeats}, {'CPU time' if options.cpu_time else 'wall clock'}"
    )
    results = []
    for name in options.only or CHECKS:
        if name in WORKS:
            work = WORKS[name]._replace(steps=round(WORKS[name].steps * options.scale))
            results.append(check_speed(work, options.repeats, clock))
        elif name == "memory":
            results.append(check_memory("train", round(10_000 * options.scale)))
        elif name.startswith("fit_") and not benchmark_fit.has_keras_3():
            print(f"--   {name}: not run, because it needs Keras 3")
        elif name == "fit_memory":
            results.append(check_memory("fit", round(20_000 * options.scale)))
        elif name in benchmark_fit.WORKS:
            job = benchmark_fit.WORKS[name]
            results.append(
                check_fit_speed(
                    job._replace(steps=100 * math.ceil(job.steps * options.scale / 100)), options.repeats, clock
                )
            )
        elif name == "watch":
            results.append(min((verdict(*one) for one in benchmark_watch.verdicts(options.repeats)), default=True))
        elif name == "commands":
            results.append(min((verdict(*one) for one in benchmark_commands.verdicts()), default=True))
        elif name == "suite":
            results.append(verdict(*benchmark_commands.suite_verdict()))
        elif name == "clip_run":
            results.append(check_clipped_runs(clock))
        elif name == "clip_cost":
            results.append(check_clipping_cost(options.repeats, clock))
        else:
            results.append(check_growth(name, options.repeats, clock))
    if not any(result is not None for name, result in zip(options.only or CHECKS, results) if name in WORKS):
        if None in results:
            print("No speed was compared. Install tf-slim, or tensorflow-gan on TensorFlow 2.15.")
            return 2
    return int(False in results)


if __name__ == "__main__":
    sys.exit(main())
