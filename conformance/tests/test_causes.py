"""A failure says what differed and, where the oracle can tell, which mistake explains it."""

import ast
import itertools
import re

import pytest
from command_line import trainspec
from project import TARGET, copy_project

from trainspec import Curve, Schedule, Step
from trainspec.checker import Checker, TraceMismatch
from trainspec.harness import failures
from trainspec.oracle.mistakes import usual_mistakes
from trainspec.oracle.training import expected_trace
from trainspec.spec.features import FEATURES
from trainspec.spec.requirement import SUITE
from trainspec.suite.behaviour.scenarios import scenario_of

STATE = '("step_count", "first_moments", "second_moments")'


class Mistaken:
    """The oracle itself, with a mistake."""

    features = set(FEATURES)

    def __init__(self, rule):
        self.rule, self.segments = rule, []

    def run(self, scenario, until_step, workdir):
        finished = self.segments[-1][1] if self.segments else 0
        self.segments.append((scenario, until_step))
        return expected_trace(self.segments, rule=self.rule)[finished:]


@pytest.mark.parametrize(
    ("scenario", "same_as_another"),
    [
        (
            scenario_of("adam-batch_norm-clip_global-multiplied-subset").but(schedule=Schedule(start=2, floor=0.02)),
            # Clipping hides the first in the weights. The others are the only kernel and the only bias.
            [
                "the loss is summed over the batch, and not averaged",
                "the norm that is clipped leaves out hidden/kernel",
                "the norm that is clipped leaves out output/bias",
            ],
        ),
        (
            scenario_of("adamw-sparse").but(weight_decay=2.0, curve=Curve("cosine", 8, warmup=3, end=0.25)),
            # A warm-up starts at 0, where that leaves it.
            ["the schedule's factor is applied to the last learning rate, and not to the base one"],
        ),
    ],
    ids=["clipped", "decayed"],
)
def test_each_mistake_is_told_from_the_others(scenario, same_as_another):
    wrong, named = {}, 0
    for cause, rule in itertools.chain(*usual_mistakes(scenario, is_resumed=True)):
        try:
            Checker(Mistaken(rule)).follows_oracle((scenario, 5), (scenario, 12))
        except TraceMismatch as mismatch:
            named += mismatch.cause == f"Cause: {cause}."
            wrong[cause] = mismatch.cause
        except ZeroDivisionError:
            continue
    assert named > 40 and [cause for cause, found in wrong.items() if cause not in found] == same_as_another


def test_no_cause_is_named_for_a_fault_that_is_none_of_them():
    class Odd(Mistaken):
        def run(self, *arguments):
            return [Step(n, loss, {k: v + 0.01 * n for k, v in w.items()}) for n, loss, w, _ in super().run(*arguments)]

    with pytest.raises(TraceMismatch) as caught:
        Checker(Odd(lambda cycle: cycle.update())).follows_oracle((scenario_of("adam-mlp-decay"), 12))
    assert "Cause" not in str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "case", "said"),
    [
        ("gradients.values()))", "list(gradients.values())[::2]))", "CLIP-002", "leaves out the biases"),
        (
            "        vars(self.optimizer).update(optimizer_state)",
            "        vars(self.optimizer).update(optimizer_state); self.progress.best_metric = None",
            "RESUME-019",
            "best metric was not restored",
        ),
        (
            "        vars(self.optimizer).update(optimizer_state)",
            "        vars(self.optimizer).update(optimizer_state); self.progress.validations_since_best = 0",
            "RESUME-019",
            "count of validations without improvement",
        ),
        (
            "                self.validate(held_out)\n",
            "                self.save(); self.validate(held_out); continue\n",
            "RESUME-019",
            "written before early stopping has counted",
        ),
        (
            "        self.on_start()\n",
            "        self.on_start(); settings.max_steps += progress.step\n",
            "RESUME-029",
            "With a limit of 9 steps, it trained on past step 10.",
        ),
    ],
    ids=["biases", "best", "wait", "too_soon", "limit"],
)
def test_one_requirement_names_a_fault(tmp_path, old, new, case, said):
    done = trainspec("run", "--target", TARGET, "--", "-n0", "--case", case, cwd=copy_project(tmp_path, old, new))
    assert said in done.stdout, done.stdout


def test_two_mistakes_that_give_one_run_are_both_named(tmp_path):
    copy_project(tmp_path, "max(norm, self.settings.max_norm)", "norm")
    done = trainspec("run", "--target", TARGET, "--", "-n0", "--case=CLIP-005", cwd=tmp_path)
    assert "summed over the batch, and not averaged, or else clipping rescales every gradient" in done.stdout


def test_one_fault_is_not_named_as_the_cause_of_another(tmp_path):
    source = copy_project(tmp_path, "slope = slope / len(inputs)", "pass") / "tinytrainer.py"
    source.write_text(source.read_text("utf-8").replace(STATE, "()"), "utf-8")
    done = trainspec("run", "--target", TARGET, "--", "-n0", "--case=RESUME-006[momentum]", cwd=tmp_path)
    assert done.returncode == 1 and "Cause" not in done.stdout


@pytest.mark.parametrize(
    ("reported", "said"),
    [
        ('self.model.loss_and_gradients(batch["inputs"], batch["labels"])[0]', "from after the update"),
        ("loss if self.progress.step == 1 else 0.5", "only the reported loss is wrong"),
    ],
)
def test_a_wrong_loss_is_judged_where_it_is_wrong(tmp_path, reported, said):
    copy_project(tmp_path, "self.on_update(loss)", f"self.on_update({reported})")
    assert said in trainspec("run", "--target", TARGET, "--", "-n0", "--case=SCHEDULE-004[4]", cwd=tmp_path).stdout


def test_an_error_shows_the_targets_frames_alone(tmp_path):
    copy_project(tmp_path, "        self.step_count += 1", "        np.linalg.inv([1])")
    done = trainspec("run", "--target", TARGET, "--", "--case=STEP-001[sgd-mlp]", cwd=tmp_path)
    paths = re.findall(r"^(\S+):\d+: in ", done.stdout, re.M)
    assert paths[:2] == ["tests/adapter.py", "tinytrainer.py"] and paths[-1].startswith("numpy/linalg/")


def test_a_bare_assert_is_put_into_words():
    try:
        steps = [1, 2]
        assert len(steps) == 2 * (1 + 1)
    except AssertionError as error:
        failure = failures.describe(error, failures.Comparison(2, "==", 4))
    assert failure.message == "Expected 4, got 2. This does not hold: len(steps) == 2 * (1 + 1)"
    assert failure.raw.startswith("assert 2 == ")


def test_every_assert_of_the_behaviour_tier_has_a_message():
    for path in SUITE.glob("behaviour/*.py"):
        asserts = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Assert)]
        assert [node.lineno for node in asserts if node.msg is None] == [], path.name
