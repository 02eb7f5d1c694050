"""A whole run of a GAN in graph mode, and its invariants. TensorFlow is imported when one is run."""

from __future__ import annotations

import itertools
import tempfile
from typing import Iterator, Mapping, NamedTuple

import numpy as np

from trainspec.harness.abilities import Abilities
from trainspec.harness.invariants.registry import IllConditioned, Invariants, Subject, Verdict, require
from trainspec.oracle import gans as oracle
from trainspec.spec.comparison import assert_close, worst_entry
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.tolerances import NOISE_MARGIN, ROUNDING, Tolerance
from trainspec_fixtures import gans

# Some eight float32 roundings, which a step of a GAN has behind it.
_NOISE = 2.0**-20
_NOISY_REPLAYS = 4


class GanRun(NamedTuple):
    """A small GAN, trained by `gan_train` with SGD. Each step takes a batch of its own.

    Attributes:
        kind: "gan", "infogan", "acgan", "cyclegan" or "stargan".
        loss: The adversarial one, as in `wasserstein_generator_loss`.
        schedule: "sequential" or "joint", as in `get_joint_train_hooks`.
        steps: Those of the generator and of the discriminator in one iteration.
        stops: The iteration at which each call of `gan_train` stops. The next resumes from its logdir.
        update_ops: Whether each call of a network adds one.
        summaries: Whether they are written, in each iteration.

    >>> sorted(GanRun("acgan", steps=(1, 3), stops=(2, 3)).traits)
    ['acgan', 'discriminator_steps', 'resume']
    """

    kind: str = "gan"
    loss: str = "wasserstein"
    schedule: str = "sequential"
    steps: tuple[int, int] = (1, 1)
    stops: tuple[int, ...] = (1,)
    regularized: bool = False
    gradient_penalty: bool = False
    update_ops: bool = False
    ref_variables: bool = False
    summaries: bool = False

    @property
    def traits(self) -> frozenset[str]:
        changed = [(name, value) for name, value in self._asdict().items() if value != self._field_defaults[name]]
        counts = {"generator_steps": self.steps[0] != 1, "discriminator_steps": self.steps[1] != 1}
        counts.update(resume=len(self.stops) > 1, several_resumes=len(self.stops) > 2)
        named = (name if value is True else value for name, value in changed if not isinstance(value, tuple))
        return frozenset([*named, *(name for name, holds in counts.items() if holds)])

    @property
    def names(self) -> list[str]:
        """Those that a target must have."""
        return [f"{self.kind}_model", f"get_{self.schedule}_train_hooks", "gan_train_ops", "gan_train", "losses"]


class _Trained(Subject):
    """`state` has every variable at the end, and `calls` how often each network was called to build the graph."""

    def __init__(
        self, job: GanRun, options: Mapping[str, object], state: Mapping[str, np.ndarray], calls: Mapping[str, int]
    ) -> None:
        self.job, self.options, self.state, self.calls, self.dialect = job, options, state, calls, {}
        self.roles = getattr(oracle, job.schedule)(*job.steps) * job.stops[-1]

    def expected(self, start: oracle.Weights) -> oracle.Weights:
        batches = map(gans.batch, itertools.count())
        return oracle.trained(
            self.job.kind, self.roles, batches, start, regularized=self.job.regularized, **self.options
        )


_invariant = Invariants[_Trained]()


@_invariant("GANTRAIN-001")
def _weights_are_the_oracles(run: _Trained) -> None:
    step, start = int(run.state["global_step"]), gans.initial_weights(run.job.kind)
    assert step == run.job.stops[-1], f"After {run.job.stops[-1]} iterations, the global step is {step}."
    expected = run.expected(start)
    try:
        assert_close({name: run.state[name] for name in expected}, expected, "the weights", ROUNDING)
    except AssertionError:
        allowed, rng = Tolerance(*(part / NOISE_MARGIN for part in ROUNDING)), np.random.RandomState(0)
        for _ in range(_NOISY_REPLAYS):
            noisy = run.expected(
                {n: each * (1 + _NOISE * rng.standard_normal(each.shape)) for n, each in start.items()}
            )
            if any(worst_entry(expected[name], noisy[name], allowed) is not None for name in expected):
                raise IllConditioned("this GAN amplifies rounding errors") from None
        raise


@_invariant("GANOPS-002")
def _update_ops_run_with_their_network(run: _Trained) -> None:
    require(run.job.update_ops, "update ops")
    found = {scope: int(run.state[f"{scope}/updates"]) for scope in run.calls}
    wanted = {s: calls * sum(s.endswith(roles) for roles in run.roles) for s, calls in run.calls.items()}
    assert found == wanted, f"Each network's update ops should have run {wanted} times, and ran {found}."


class GanChecker(Abilities):
    """Trains a `GanRun` through a target's graph-mode GAN functions, and checks it against the float64 oracle."""

    def conforms(self, job: GanRun) -> None:
        """Assert that the weights are the oracle's, and that each network's update ops ran in its own steps alone."""
        __tracebackhide__ = True
        self._conform(self.verdicts(job), job)

    def verdicts(self, job: GanRun) -> Iterator[Verdict]:
        import tensorflow.compat.v1 as tf

        from trainspec.suite.api import gan_support, helpers

        api = self._target.api
        missing = [name for name in job.names if name not in api]
        if missing:
            raise Unsupported(*missing)
        options = {**gan_support.FULL_LOSS[job.kind], "family": job.loss}
        if job.gradient_penalty:
            options["gradient_penalty_weight"] = 0.25
        batches = gan_support.numbered_batches()
        with tempfile.TemporaryDirectory(prefix="trainspec-") as logdir:
            for stop in job.stops:
                with tf.Graph().as_default():
                    gan = gan_support.Gan(
                        api,
                        job.kind,
                        gan_support.streamed(batches),
                        resource=not job.ref_variables,
                        regularized=job.regularized,
                        counted=job.update_ops,
                    )
                    ops, final = gan.race_free_train_ops(**options), helpers.FinalState()
                    get_hooks_fn = gan_support.hooks_fn(api, job.schedule, job.steps)
                    hooks, every = [helpers.stop_at(stop), final], 1 if job.summaries else None
                    api.gan_train(ops, logdir, get_hooks_fn, hooks=hooks, save_summaries_steps=every)
        assert final.values, "The run did not reach its end."
        return _invariant.verdicts(_Trained(job, options, final.values, gan.calls))
