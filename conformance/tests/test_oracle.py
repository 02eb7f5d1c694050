"""The oracle against what tf.contrib computed, and against the definition of a gradient."""

import dataclasses

import numpy as np
import pytest
from parameterized import parameterized

from trainspec.oracle import gan_losses
from trainspec.oracle import gans as gan_oracle
from trainspec.oracle.network import Pass
from trainspec.oracle.optimizers import OptimizerState
from trainspec.oracle.rates import rate_at
from trainspec.oracle.training import expected_trace
from trainspec.spec.comparison import assert_close, assert_same_trace
from trainspec.spec.dialects import complete
from trainspec.spec.golden import unpack
from trainspec.spec.scenario import Optimizer, Schedule
from trainspec.spec.tolerances import EXACT, TOLERANCES
from trainspec.suite.behaviour.scenarios import STEPS, scenario_of
from trainspec.suite.pairs import all_pairs
from trainspec_fixtures import gans, golden, problems

RECORDED = golden.load(golden.FOLDER / "traces.npz")
CASES = sorted({name.split(":")[1] for name in RECORDED if name.startswith("trace:")})


@parameterized.expand(CASES)
def test_oracle_matches_the_golden_trace(case):
    scenario = scenario_of(case)
    problem = scenario.problem
    for name, value in problem.initial.items():
        assert_close(value, RECORDED[f"initial:{problem.name}:{name}"], name, EXACT)
    for key in problem.batches[0]:
        assert_close([batch[key] for batch in problem.batches], RECORDED[f"data:{problem.name}:{key}"], key, EXACT)
    assert_same_trace(
        unpack(RECORDED, f"trace:{case}:"), expected_trace([(scenario, STEPS)]), TOLERANCES[scenario.dtype]
    )


@parameterized.expand(["normalized_unit", "normalized_mlp", "sequence"])
def test_gradients_match_finite_differences(name):
    problem = getattr(problems, name)()
    step = Pass(problem, problem.initial, complete({}), ())
    step.run(problem.batch(1))
    for variable in problem.trainable:
        direction = np.random.RandomState(0).standard_normal(problem.initial[variable].shape)
        moved = [{**problem.initial, variable: problem.initial[variable] + size * direction} for size in (1e-6, -1e-6)]
        up, down = (Pass(problem, values, complete({}), ()).run(problem.batch(1)) for values in moved)
        assert_close(np.sum(step.gradients[variable] * direction), (up - down) / 2e-6, variable)


def test_all_pairs_covers_every_pair_in_few_rows():
    axes = ["abc", "de", "fg", "hi"]
    rows = all_pairs(*axes)
    for first in range(4):
        for second in range(first):
            assert len({(row[first], row[second]) for row in rows}) == len(axes[first]) * len(axes[second])
    assert len(rows) <= 8


MLP = scenario_of("mlp")


@pytest.mark.parametrize(
    "misspelt",
    [
        lambda: MLP.but(schedule=Schedule("odd")),
        lambda: MLP.but(optimizer=Optimizer("odd")),
        lambda: MLP.but(dtype="odd"),
        lambda: MLP.but(device="odd"),
        lambda: MLP.but(multipliers={"odd": 2.0}),
        lambda: MLP.but(train_only=("output/bias", "odd")),
        lambda: dataclasses.replace(MLP.problem, loss="odd"),
        lambda: dataclasses.replace(MLP.problem, layers=("odd",)),
        lambda: rate_at(0.5, Schedule("odd"), 3),
        lambda: OptimizerState(Optimizer("odd"), complete({})),
        lambda: expected_trace([(MLP, 1)], {"odd": True}),
        lambda: expected_trace([(MLP, 1)], {"adam_epsilon": "odd"}),
        lambda: Pass(MLP.problem, MLP.problem.initial, {"batch_norm_variance": "odd"}, ()),
        lambda: gan_oracle.losses("odd", gans.initial_weights("gan"), gans.batch(0)),
        lambda: gan_oracle.losses("gan", gans.initial_weights("gan"), gans.batch(0), odd=1.0),
        lambda: gan_oracle.trained("gan", [("odd",)], [gans.batch(0)]),
        lambda: gan_losses.reduce(np.ones(2), reduction="odd"),
    ],
)
def test_an_unknown_name_is_an_error(misspelt):
    with pytest.raises(ValueError, match="'odd'"):
        misspelt()


def gradient_of_step(number, variables):
    step = Pass(MLP.problem, variables, complete({}), ())
    step.run(MLP.problem.batch(number))
    return step.gradients["output/bias"]


@pytest.mark.parametrize(
    ("resumed", "restored", "update"),
    [
        (Optimizer("momentum", 0.5, 0.25), "none", lambda old, new: 0.5 * (0.25 * old + new)),
        (Optimizer("momentum", 0.5, 0.25), "constant_rate", lambda old, new: 0.125 * (0.25 * old + new)),
        (Optimizer("momentum", 0.5, 0.25), "all", lambda old, new: 0.125 * (0.75 * old + new)),
        (Optimizer("sgd", 0.5), "none", lambda old, new: 0.5 * new),
        (Optimizer("adagrad", 0.5, initial_accumulator=2), "none", lambda old, new: 0.5 * new / np.sqrt(2 + new**2)),
    ],
)
def test_a_resumed_segment_has_its_own_settings(resumed, restored, update):
    segments = [(MLP.but(optimizer=Optimizer("momentum", 0.125, 0.75)), 1), (MLP.but(optimizer=resumed), 2)]
    # The default dialect is left undeclared, as most adapters leave it.
    first, second = expected_trace(segments, {} if restored == "none" else {"restored_settings": restored})
    wanted = update(gradient_of_step(1, MLP.problem.initial), gradient_of_step(2, first.variables))
    assert_close(first.variables["output/bias"] - second.variables["output/bias"], wanted)
