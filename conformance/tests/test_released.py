"""What release 0.1.0 (commit 575f849) wrote still opens, and what was written for it still runs.

Its own code made the files in released/, from model.py. Release 0.2.0 (commit 9e5917c) made those with that number.
Those with "-v2" in their names are recordings in the formats of release 0.2.0, written by code that still had them.
Never regenerate them.
"""

import json
import shutil

import fastjsonschema
import pytest
from command_line import TESTS, trainspec
from functions import compared
from released import model

from trainlib.core.logdir import notes
from trainspec.harness.deviations import load_deviations
from trainspec.harness.results import SCHEMA, Results

RELEASED = TESTS / "released"


def test_results_open_whole_and_fit_the_published_schema(tmp_path):
    stored = json.loads((RELEASED / "results.json").read_text("utf-8"))
    fastjsonschema.validate(json.loads(SCHEMA.read_text("utf-8")), stored)
    Results.read(RELEASED / "results.json").write(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text("utf-8")) == stored
    assert trainspec("report", RELEASED / "results.json", "--html", "r.html", cwd=tmp_path).returncode == 0
    assert "<polyline" in (tmp_path / "r.html").read_text("utf-8")


def test_deviations_open_whole():
    entries = load_deviations(RELEASED / "deviations.toml")
    assert [str(entry) for entry in entries][3:7] == [
        "STEP-001[rmsprop-repeated_rows]",
        "STEP-002[rmsprop-repeated_rows]",
        "RESUME-003[adagrad-repeated_rows]",
        "CLIP-003",
    ]
    assert len(entries) == 8 and entries[-1].requirement == "RESUME-005"


@pytest.mark.parametrize(("rate", "step"), [(0.01, None), (0.011, 1)])
def test_a_recording_still_tells_a_change(rate, step):
    result = compared(lambda: model.build(rate), RELEASED / "recording.npz")
    assert (result.difference and result.difference.step) == step


def test_a_logdir_resumes_with_its_patience_and_best_score(tmp_path):
    shutil.copytree(RELEASED / "logdir", tmp_path / "run")
    assert model.drive(tmp_path / "run", 20) == 5
    assert [path.name for path in (tmp_path / "run" / "best").glob("*.index")] == ["model.ckpt-2.index"]
    assert model.drive(tmp_path / "run", 20) == 5
    assert [step for step, _ in notes.read(str(tmp_path / "run/early_stopping.loss.json"), "scores", list)] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_an_adapter_still_passes(tmp_path):
    cases = ["--case=STEP-001[rmsprop-mlp]", "--case=SCHEDULE-001", "--case=RESUME-005[sgd-mlp]"]
    done = trainspec("run", "--target", RELEASED / "adapter.py", "--", "-n0", *cases, cwd=tmp_path)
    assert done.returncode == 0 and "core: 7 passed | safety: 1 passed" in done.stdout


def test_what_release_0_2_0_wrote_opens_whole(tmp_path):
    stored = json.loads((RELEASED / "results-0.2.0.json").read_text("utf-8"))
    Results.read(RELEASED / "results-0.2.0.json").write(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text("utf-8")) == stored
