"""The oracle against what tf.contrib computed, and against the definition of a gradient."""

import numpy as np
from parameterized import parameterized

from trainspec.comparison import assert_close, assert_same_trace
from trainspec.dialects import complete
from trainspec.golden import unpack
from trainspec.oracle.network import Pass
from trainspec.oracle.training import expected_trace
from trainspec.suite.behaviour.scenarios import STEPS, scenario_of
from trainspec.suite.pairs import all_pairs
from trainspec.tolerances import EXACT, TOLERANCES
from trainspec_fixtures import golden, problems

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
