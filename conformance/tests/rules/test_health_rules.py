from math import inf, nan

import pytest
from made import batch, tensor, training, verdict

from trainspec.watch.events import NotFinite, Replicated, Sharded
from trainspec.watch.rules.health import growing, not_finite
from trainspec.watch.rules.replicas import drifting_ranks, ranks_on_the_same_examples
from trainspec.watch.run import Run


def broken_from_step_3(step):
    return {"w": tensor(nan if step >= 2 else 1)}


def test_the_first_value_that_is_not_finite_is_named():
    events = training(4, lambda step: nan if step else 1, weights=broken_from_step_3)
    assert verdict(not_finite, events) == "finding: the loss is nan at step 2."
    events = training(4, weights=broken_from_step_3)
    assert verdict(not_finite, events) == "finding: w is not finite after step 3, though the loss was."
    assert verdict(not_finite, [NotFinite("w", "holds nan.")]) == "finding: w holds nan."


def test_an_infinite_entry_outside_the_sample_is_found():
    assert "finding: w" in verdict(not_finite, training(1, weights={"w": tensor(*[0] * 999, inf)}))


def test_an_overflow_that_changes_no_weight_is_no_finding():
    assert verdict(not_finite, training(4, lambda step: inf if step == 1 else 1)).startswith("note:")
    assert not verdict(not_finite, training(4, weights={"w": tensor(1e300, 1e300)}))


@pytest.mark.parametrize(
    ("field", "words"), [("kept_graphs", "stays in memory"), ("graph_size", "ops or traces"), ("megabytes", "1 MB")]
)
def test_growth(field, words):
    assert words in verdict(growing, training(40, **{field: lambda step: step}))
    assert not verdict(growing, training(40, **{field: lambda step: min(step, 5)}))


def other_examples(step):
    return batch(1000 + 8 * step)


def test_ranks_that_drift_apart():
    drifting = [Run(training(6, batch=other_examples, weights=lambda step: {"w": tensor(-step * 1.1)}))]
    assert verdict(drifting_ranks, training(6), replicas=drifting).endswith("than rank 0, from update 2 on.")
    assert not verdict(drifting_ranks, [*training(6), Sharded()], replicas=drifting)
    assert not verdict(drifting_ranks, training(6), replicas=[Run(training(6, batch=other_examples))])


def test_ranks_on_the_same_examples():
    check, split = ranks_on_the_same_examples, [Run(training(6, weights={"w": tensor(5)}))]
    assert "finding: rank 1 trains on the very examples" in verdict(check, training(6), replicas=[Run(training(6))])
    assert "finding" in verdict(check, [*training(6), Replicated("")], replicas=split)
    assert not verdict(check, training(6), replicas=split)
    assert not verdict(check, training(6), replicas=[Run(training(6, batch=other_examples))])
