import pytest
from made import batch, forward, training, verdict

from trainspec.watch.events import Probed, Proven, Statistic
from trainspec.watch.rules import model, modes
from trainspec.watch.rules.registry import all_rules, judge
from trainspec.watch.run import Run


def test_training_in_inference_mode():
    check = modes.training_in_inference_mode
    events = [*training(3, layers_on=["drop"]), *training(3, training=False, layers_off=["drop"])]
    assert verdict(check, events) == "finding: Net is trained in inference mode from step 4 on, with drop off."
    assert "its dropout off" in verdict(check, [*training(3, training=False), Probed("Net", "", "mode", 1.0)])
    assert verdict(check, training(3, layers_off=["drop"])).startswith("note:")
    assert not verdict(check, training(3, layers_on=["drop"], layers_off=["frozen_norm"]))


def validated(times=1, **fields):
    return [*training(3), *(forward(batch=batch(1000), is_validation=True, **fields) for _ in range(times))]


def test_validating_in_training_mode():
    check = modes.validating_in_training_mode
    assert "finding: Net is validated in training mode after step 3" in verdict(check, validated(layers_on=["drop"]))
    assert "stays on" in verdict(check, [*validated(training=False), Probed("Net", "", "dropout", 1.0)])
    assert not verdict(check, validated(training=False))
    assert not verdict(check, validated(times=10, layers_on=["drop"]))


def test_statistics_that_never_move():
    check, still = modes.still_statistics, Statistic("mean", "", moved=False)
    assert verdict(check, [*training(3), still]) == "finding: mean did not move in 3 steps of training its layer."
    assert verdict(check, [*training(2), still._replace(cause="nothing updates it")]).endswith(": nothing updates it.")
    assert not verdict(check, [*training(2), still])
    assert not verdict(check, [*training(3), still._replace(moved=True)])


@pytest.mark.parametrize(
    ("check", "on", "words"),
    [(model.examples_affect_each_other, "examples", "mixes"), (model.sees_later_tokens, "tokens", "sees the token")],
)
def test_probes(check, on, words):
    assert verdict(check, [Probed("Net", "", on, 0.5)]).startswith(f"finding: Net {words}")
    assert not verdict(check, [Probed("Net", "", on, 0.0), Probed("Net", "", "dropout", 1.0)])


def test_mixing_along_an_axis_that_may_be_no_batch_is_a_note():
    assert verdict(model.examples_affect_each_other, [Probed("Net", "", "examples", 0.5, False)]).startswith("note:")


@pytest.mark.parametrize("kind", ["untrained", "update-op", "dropout", "unsaved", "names", "resume"])
def test_what_a_graph_has_proven_is_one_finding_of_its_kind(kind):
    (finding,) = judge(Run([Proven(kind, "x", "is wrong.")]), all_rules()).findings
    assert finding[:3] == (kind, "x", "is wrong.") and finding.remedy
