"""The audit flags each kind of broken model, and no sound one."""

import fnmatch
import re
import sys
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf
from audited_models import BROKEN, SOUND, dense, loss_of, minimize, sgd, stopped_gradient, unused_variable
from functions import audited

import trainlib
import trainspec
from trainspec.cli import main
from trainspec.harness.loading import load_object
from trainspec.spec.errors import UsageError
from trainspec.suite.api.gan_support import Gan
from trainspec_fixtures import gans, graph_models, problems

ROOT = Path(__file__).resolve().parents[2]
MODELS = str(Path(__file__).with_name("audited_models.py"))
PROBLEMS = [name for name, value in vars(problems).items() if hasattr(value, "cache_info")]
SCRIPTS = [*sorted((ROOT / "examples").glob("*.py")), ROOT / "ci" / "upgrade_model.py"]
BUILDS = [
    f"{path.relative_to(ROOT).as_posix()}:{name}"
    for path in SCRIPTS
    for name in re.findall(r"^def (build)\(", path.read_text("utf-8"), re.M)
]
UNREPEATABLE = ("random_python_inside_the_model", "a_coin_flip_for_each_session")
# What audit cannot decide, it says in a note. Every other sound model must have had all its checks.
NOTES = {
    "unseeded_numpy_data": "replayed as random data",
    "one_shot_iterator_that_ends": "ended after 4 steps",
    "wasserstein_gan": "Discriminator/score/bias, but made no change",
    "fed_warm_up": "made no change yet",
    "by_hand_with_averages_and_no_global_step": "no global step",
}


def assert_sound(build, note=""):
    assert note in " ".join(trainspec.audit(build).notes)


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_a_resume_that_cannot_be_checked_is_no_pass(name):
    report = audited(SOUND[name])
    assert not report.passed and not report.findings and "The resume was not checked" in str(report)
    assert trainspec.audit(SOUND[name], allow="unchecked:The resume").allowed


@pytest.mark.parametrize("name", [name for name in SOUND if name not in UNREPEATABLE])
def test_a_sound_model_gets_no_finding(name):
    assert_sound(SOUND[name], NOTES.get(name, ""))


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_model_gets_its_own_findings(name):
    build, expected = BROKEN[name]
    report = audited(build)
    assert len(report.findings) == len(expected), str(report)
    for finding, (kind, pattern) in zip(
        sorted(report.findings, key=lambda one: one.kind), sorted(expected, key=lambda one: one[0])
    ):
        assert finding.kind == kind and fnmatch.fnmatchcase(finding.subject, pattern), str(report)


def test_every_kind_has_a_broken_model_that_needs_no_keras():
    plain = [findings for name, (_, findings) in BROKEN.items() if not name.startswith("keras")]
    kinds = {"untrained", "update-op", "statistics", "dropout", "global-step", "unsaved", "names", "resume"}
    kinds |= {"non-finite", "softmax", "broadcast", "penalty"}
    assert {kind for findings in plain for kind, _ in findings} == kinds


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_fixture_passes(name):
    problem = getattr(problems, name)()
    assert_sound(lambda: trainlib.create_train_op(graph_models.build(problem)[0], sgd()))


@pytest.mark.parametrize("kind", gans.KINDS)
def test_every_fixture_gan_passes(kind):
    assert_sound(lambda: Gan(trainlib, kind).train_ops(check_numerics=False))


@pytest.mark.parametrize("spec", BUILDS)
def test_every_example_passes(spec):
    if re.search(r"^(import|from) matplotlib", (ROOT / spec.partition(":")[0]).read_text("utf-8"), re.M):
        pytest.importorskip("matplotlib")
    assert_sound(load_object(str(ROOT / spec)))


def test_there_are_fixtures_and_examples_to_pass():
    assert len(PROBLEMS) >= 7 and len(BUILDS) >= 3


def test_the_call_for_tests_raises_with_name_and_remedy():
    with pytest.raises(AssertionError, match=r"(?s)untrained: spare .*trainable=False"):
        trainspec.audit(unused_variable, steps=2)


def test_patterns_declare_intended_cases():
    report = audited(stopped_gradient, allow=["untrained:*/kernel", "dropout:*", "output/*"], steps=2)
    assert [finding.subject for finding in report.findings] == ["hidden/bias"]
    assert [finding.subject for finding in report.allowed] == ["hidden/kernel"]
    assert sum("matches no finding" in note for note in report.notes) == 2


@pytest.mark.parametrize(
    ("options", "status", "last_line"),
    [([], 1, r"1 finding in \d+ checks"), (["--allow", "spare:0"], 0, r"No findings in \d+ checks, 1 allowed")],
)
def test_the_command_ends_on_a_verdict(options, status, last_line, capsys):
    assert main(["audit", f"{MODELS}:unused_variable", "--steps", "2", *options]) == status
    assert re.fullmatch(
        rf"{last_line}; \d+ more did not apply. Watched 2 steps.", capsys.readouterr().out.splitlines()[-1]
    )


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["nowhere.py:build"], "no file nowhere.py"),
        ([MODELS], "name the function"),
        ([f"{MODELS}:fed_warmup"], "Did you mean 'fed_warm_up'"),
        ([f"{MODELS}:X"], "is not a function"),
        ([f"{MODELS}:dense"], "must take no arguments"),
        ([f"{MODELS}:sgd"], "GradientDescentOptimizer, which is no train op"),
        ([f"{MODELS}:loss_of"], "Is it the loss?"),
        ([f"{MODELS}:fed_warm_up", "--steps", "1"], "at least 2 steps"),
        ([f"{MODELS}:fed_warm_up", "--allow", "untraind:*"], "Did you mean 'untrained'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_usage_is_status_2(arguments, complaint, capsys):
    assert main(["audit", *arguments]) == 2
    assert complaint in capsys.readouterr().err


def test_a_model_sees_only_its_own_options(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["trainspec", "audit", "--steps", "2"])
    (tmp_path / "parsing.py").write_text(
        "import argparse, tensorflow.compat.v1 as tf\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--rate', type=float, default=0.5)\n"
        "parser.parse_args()\n"
        "def build():\n"
        "    optimizer = tf.train.GradientDescentOptimizer(parser.parse_args().rate)\n"
        "    return optimizer.minimize(3 * tf.get_variable('w', []))\n"
    )
    arguments = ["audit", f"{tmp_path / 'parsing.py'}:build", "--steps", "2"]
    assert main(arguments) == 0
    assert main([*arguments, "--", "--rate", "0"]) == 1
    assert not trainspec.audit(sys.modules["_trainspec_user_parsing"].build).findings
    assert sys.argv == ["trainspec", "audit", "--steps", "2"]


def in_another_graph():
    with tf.Graph().as_default():
        return minimize(loss_of())


def finalized():
    train_op = minimize(loss_of())
    tf.get_default_graph().finalize()
    return train_op


def on_a_parameter_server():
    with tf.device(tf.train.replica_device_setter(ps_tasks=1)):
        return minimize(loss_of())


def fed(feeds):
    x = tf.placeholder(tf.float32, [8, 4], "x")
    return minimize(loss_of(x)), feeds


def without_batches():
    batches = tf.data.Dataset.from_tensors(tf.ones([8, 4])).take(0)
    return minimize(loss_of(tf.data.make_one_shot_iterator(batches).get_next()))


MISUSES = {
    "raised ZeroDivisionError.*test_audit.py, line": lambda: 1 / 0,
    "returned None": lambda: None,
    "after the train op": lambda: (minimize(loss_of()), dense(tf.ones([1, 1]), 1, "extra")),
    "default graph": in_another_graph,
    "finalized": finalized,
    "single process": on_a_parameter_server,
    "placeholder tensor 'x'.*return train_op, feeds": lambda: fed(None),
    "feeds of step 1 failed: KeyError": lambda: fed(lambda finished: {}[finished]),
    "expected a dict": lambda: fed(lambda _: [1]),
    "Cannot feed value of shape": lambda: fed({"x:0": [1.0]}),
    "input ends after 0 steps": without_batches,
    "SyncReplicasOptimizer": lambda: trainlib.create_train_op(loss_of(), tf.train.SyncReplicasOptimizer(sgd(), 2, 2)),
}


@pytest.mark.parametrize("complaint", MISUSES)
def test_a_model_that_cannot_be_run_is_bad_usage(complaint):
    with pytest.raises(UsageError, match=complaint):
        audited(MISUSES[complaint])
