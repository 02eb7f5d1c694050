"""A recording compares equal with the same training, however it is written, and differs at the right step."""

import functools
import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from audited_models import SOUND, X, Y, batch_norm, dense, loss_of, minimize, sgd, step
from functions import compared, record
from released import model

import trainlib
from trainspec.cli import main
from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.replay import Incomparable

MODELS = str(Path(__file__).with_name("audited_models.py"))
RELEASED = Path(model.__file__).parent


@pytest.fixture
def recorded(tmp_path):
    def through_a_file(build, steps=5):
        record(build, tmp_path / "run.npz", steps)
        return tmp_path / "run.npz"

    return through_a_file


def classifier(scope="net", late_rate=0.01, draws=""):
    """The seed differs between scopes, as the draws of one seed do between versions."""
    tf.set_random_seed(len(scope + draws))
    with tf.variable_scope(scope):
        with tf.name_scope(draws):
            x = tf.random_normal([8, 4])
        loss = loss_of(x, lambda hidden: tf.nn.dropout(hidden, rate=0.25))
    rate = tf.where(step() < 3, 0.01, late_rate)
    return trainlib.create_train_op(loss, tf.train.AdamOptimizer(rate), check_numerics=False)


@pytest.fixture(scope="module")
def classifier_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "run.npz"
    record(classifier, path, steps=8)
    return path


def test_draws_are_replayed_under_other_names_and_seeds(classifier_run):
    assert compared(functools.partial(classifier, draws="other"), classifier_run).equal


def test_a_later_change_is_found_at_its_first_step(classifier_run):
    found = compared(functools.partial(classifier, late_rate=0.02), classifier_run).difference
    assert (found.step, found.tensor) == (4, "net/hidden/kernel")


def test_a_slow_drift_is_traced_to_its_start_unless_the_tolerance_allows_it(recorded):
    def build(late_rate=1e-3):
        return minimize(tf.get_variable("weight", initializer=1.0) * 1, tf.where(step() < 3, 1e-3, late_rate))

    recording, drifting = recorded(build, steps=8), functools.partial(build, 1.2e-3)
    assert compared(drifting, recording).difference.step == 4  # It outgrows the tolerance in step 6.
    assert compared(drifting, recording, tolerance=0.01).equal


def test_renamed_variables_need_a_map_and_their_slots_follow(classifier_run):
    build, recording = functools.partial(classifier, "renamed"), classifier_run
    with pytest.raises(Incomparable, match=r"recording has net/hidden/kernel.*model has renamed/hidden.*--rename"):
        compared(build, recording)
    with pytest.raises(UsageError, match="--rename ne:"):
        compared(build, recording, {"ne": "renamed"})
    with pytest.raises(UsageError, match="the same name"):
        compared(build, recording, {"net/hidden": "renamed/hidden", "net/output": "renamed/hidden"})
    assert compared(build, recording, {"net": "renamed"}).equal


@pytest.mark.parametrize(
    "name", ["wasserstein_gan", "random_feeds", "batches_from_python", "queue_runners", "table_and_sparse_embedding"]
)
def test_each_kind_of_input_is_replayed(recorded, name):
    assert compared(SOUND[name], recorded(SOUND[name], steps=3)).equal


def test_feeds_can_stand_in_for_a_pipeline(recorded):
    assert compared(SOUND["random_feeds"], recorded(SOUND["one_shot_iterator_that_ends"], steps=3)).equal


def test_a_train_op_without_a_value_compares_with_one_that_has(recorded):
    result = compared(lambda: minimize(loss_of()), recorded(lambda: trainlib.create_train_op(loss_of(), sgd())))
    assert result.equal and "losses are left out" in str(result)


def test_a_changed_initial_accumulator_is_not_injected_away(recorded):
    def build(start=0.1):
        return tf.train.AdagradOptimizer(0.1, start).minimize(loss_of(), step())

    assert compared(functools.partial(build, 0.2), recorded(build)).difference.step == 1


def test_a_fed_rate_is_not_replayed_away(recorded):
    def build(late=0.125):
        rate = tf.placeholder(tf.float32, [], "rate")
        return minimize(loss_of(), rate), lambda finished: {rate: late if finished >= 2 else 0.125}

    result = compared(functools.partial(build, 0.25), recorded(build))
    assert result.difference.step == 3 and "rate:0 is 0.25 at step 3, and was 0.125" in str(result)


def test_rounding_that_adam_magnifies_is_no_difference(recorded):
    def build(order=slice(None), rate=0.01):
        logits = dense(batch_norm(dense(tf.constant(X[order]), 3, "hidden")), 1, "output")
        return trainlib.create_train_op(tf.reduce_mean(tf.square(logits - Y[order])), tf.train.AdamOptimizer(rate))

    recording, backwards = recorded(build), slice(None, None, -1)
    result = compared(functools.partial(build, backwards), recording)
    assert result.equal and "no more than rounding" in str(result)
    assert compared(functools.partial(build, backwards, 0.011), recording).difference.step == 1


def test_a_difference_in_the_loss_alone_is_called_that(recorded):
    def build(offset=0.0):
        return trainlib.create_train_op(loss_of() + offset, sgd(), check_numerics=False)

    result = compared(functools.partial(build, 1.0), recorded(build, steps=2))
    assert result.verdict.startswith("First difference at step 1, in loss:") and "Only the loss" in str(result)


def test_it_is_called_that_where_the_updates_differ_by_rounding(recorded):
    def build(offset=0.0, rate=0.02):
        return trainlib.create_train_op(loss_of() + offset, sgd(rate), check_numerics=False)

    assert "Only the loss" in str(compared(functools.partial(build, 1.0, 0.020001), recorded(build, steps=2)))


def test_a_tolerance_below_the_default_holds_values_closer(recorded):
    def build(offset=100.0):
        return trainlib.create_train_op(loss_of() + offset, sgd(), check_numerics=False)

    recording, shifted = recorded(build, steps=2), functools.partial(build, 100.03)
    assert compared(shifted, recording).equal and not compared(shifted, recording, tolerance=1e-6).equal


@pytest.mark.parametrize(("rate", "step"), [(0.01, None), (0.011, 1)])
def test_a_recording_of_version_2_still_tells_a_change(rate, step):
    result = compared(lambda: model.build(rate), RELEASED / "recording-v2.npz")
    assert (result.difference and result.difference.step) == step


def test_a_run_that_stops_on_nan_differs_there(recorded):
    def build(last=100):
        return trainlib.create_train_op(loss_of() + tf.where(step() < last, 0.0, np.nan), sgd())

    result = compared(functools.partial(build, 2), recorded(build))
    assert (
        not result.equal
        and result.verdict.startswith("First difference at step 3,")
        and "Step 3 stopped" in result.verdict
    )


def with_noise(x):
    return x + tf.random_normal([8, 3], name="noise")


@pytest.mark.parametrize(
    ("then", "now", "reason"),
    [
        (
            lambda: minimize(loss_of(between=with_noise)),
            lambda: minimize(loss_of()),
            "recording has the normal random op",
        ),
        (lambda: minimize(loss_of()), lambda: minimize(loss_of(X[:, :3])), r"hidden/kernel has shape \(3, 3\)"),
        (SOUND["random_python_inside_the_model"], SOUND["random_python_inside_the_model"], "does not repeat itself"),
    ],
    ids=["draw on one side", "shape", "random py_func"],
)
def test_what_cannot_be_replayed_is_named_as_the_reason(recorded, then, now, reason):
    with pytest.raises(Incomparable, match=reason):
        compared(now, recorded(then, steps=3))


def test_random_data_in_a_constant_is_named(recorded):
    build = SOUND["unseeded_numpy_data"]
    assert re.search("The constant .* holds other values", str(compared(build, recorded(build, steps=2))))


def embedding(row_rate=1.0):
    table = tf.get_variable("table", [5000, 20])
    return minimize(tf.reduce_sum(tf.gather(table, [4321]) * row_rate) + 1e-3 * tf.reduce_sum(table))


def test_a_large_variable_is_stored_once_and_no_entry_escapes(recorded, tmp_path):
    recording = recorded(embedding, steps=10)
    assert (tmp_path / "run.npz").stat().st_size < 4 * 100_000 + 10 * 8 * 1024 + 10_000
    found = compared(functools.partial(embedding, 2.0), recording).difference
    assert found.step == 1 and found.tensor.startswith("table")


def test_a_sampled_entry_is_reported_by_its_place_in_the_variable(recorded):
    def build(rate=1.0):
        weights = np.ones((100, 20), "float32")
        weights[50:, 7] = rate
        return minimize(tf.reduce_sum(tf.get_variable("table", [100, 20]) * weights))

    result = compared(functools.partial(build, 2.0), recorded(build, steps=1))
    row, column = map(int, re.search(r"table\[(\d+), (\d+)\]", result.verdict).groups())
    assert row >= 50 and column == 7


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--max-mb", "0.01"], "over the limit of 0.01 MB"),
        (["--max-mb", "nan"], "must be positive"),
        (["--steps", "0"], "at least 1 step"),
        (["-o", MODELS + "/run.npz"], "is not a folder"),
        (["-o", "."], "is a folder"),
    ],
)
def test_a_refused_recording_leaves_no_file(options, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["record", f"{MODELS}:table_and_sparse_embedding", "-o", "run.npz", *options]) == 2
    assert complaint in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_recording_is_refused_at_the_step_that_passes_the_limit(tmp_path):
    asked = []

    def build():
        x = tf.placeholder(tf.float32, [25_000])

        def feeds(finished):
            asked.append(finished)
            return {x: np.random.rand(25_000)}

        return minimize(tf.reduce_mean(x * tf.get_variable("weight", []))), feeds

    with pytest.raises(UsageError, match=r"With 3 of the steps.*over the limit of 0\.25 MB"):
        record(build, tmp_path / "run.npz", steps=1000, max_megabytes=0.25)
    assert asked == [0, 1, 2]


def test_the_commands_record_compare_and_plot(tmp_path, capsys):
    run, page = str(tmp_path / "new" / "run"), tmp_path / "newer" / "page.html"
    assert main(["record", f"{MODELS}:step_stands_still", "-o", run, "--steps", "3"]) == 0
    assert main(["compare", f"{MODELS}:step_stands_still", run, "--html", str(page)]) == 0
    assert "Equal to the recording" in capsys.readouterr().out and "<svg" in page.read_text("utf-8")
    assert main(["compare", f"{MODELS}:step_counted_twice", run, "--html", str(page)]) == 1
    verdict = "First difference at step 1, in global_step: expected 0, got 2."
    assert capsys.readouterr().out.splitlines()[-1] == verdict
    assert verdict in page.read_text("utf-8") and "<svg" in page.read_text("utf-8")


def test_outputs_replace_only_their_own_kind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = f"{MODELS}:step_stands_still"
    np.savez("data.npz", x=X)
    Path("model.py").write_text("import trainlib")
    for _ in range(2):
        assert main(["record", model, "-o", "run.npz", "--steps", "1"]) == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments in (
        ["record", "-o", "data.npz"],
        ["record", "-o", "model.py"],
        ["compare", "run.npz", "--html=run.npz"],
    ):
        assert main([arguments[0], model, *arguments[1:]]) == 2
        assert "Will not overwrite" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def rewritten(change):
    def damage(path):
        with np.load(path) as archive:
            arrays = dict(archive)
        header = json.loads(arrays["header"].tobytes())
        change(header, arrays)
        np.savez(path, **{**arrays, "header": np.frombuffer(json.dumps(header).encode(), np.uint8)})

    return damage


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"\x93NUMPY") + 130] ^= 0xFF
    path.write_bytes(data)


def add_zeros(path):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive, archive.open("zeros.npy", "w") as entry:
        for _ in range(52):
            entry.write(bytes(10**7))


def widen_a_variable(header, _):
    header["inputs"]["initial"]["global_step"]["shape"] = [10**6, 10**6]


def change_a_width(header, _):
    """Of one variable's summaries, which still agree with each other."""
    index = header["names"].index(["global_step"])
    for _, names, _, table in (table for tables in header["traces"].values() for table in tables):
        if names == index:
            table.update(shape=[8, 8])


def change_a_width_of_noise(header, _):
    header["inputs"]["noise"]["free"][0][2]["shape"] = [2, 8]


def lie_about_a_size(path):
    data = path.read_bytes()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"\(\d+,\), } {12}", b"(9999999999999,), }", old.read(name)))


DAMAGE = {
    "missing": (Path.unlink, "There is no file"),
    "empty": (lambda path: path.write_bytes(b""), "damaged"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-500]), "damaged"),
    "one byte": (flip_a_byte, "damaged"),
    "other arrays": (lambda path: np.savez(path, x=X), "no recording"),
    "pickled": (rewritten(lambda _, arrays: arrays.update({"0": np.array([{}])})), "damaged"),
    "a step short": (rewritten(lambda header, _: header["inputs"]["samples"].pop()), "damaged"),
    "a step more": (rewritten(lambda header, _: header["updates"].append(["", 9, {}, []])), "do not fit"),
    "newer": (rewritten(lambda header, _: header.update(version=4)), "version 4 recording"),
    "unused entry": (rewritten(lambda _, arrays: arrays.update(spare=X)), "nothing uses its entry spare"),
    "nested": (rewritten(lambda header, _: header["inputs"].update(hidden=[[["deep"]]])), "hidden/0 is"),
    "zip bomb": (add_zeros, "over the limit of 512 MB"),
    "one value for a vast shape": (rewritten(widen_a_variable), "over the limit"),
    "lying .npy header": (lie_about_a_size, "damaged"),
    "many items": (rewritten(lambda header, _: header.update(names=[[]] * 1_100_000)), "MB of header"),
    "many steps": (rewritten(lambda header, _: header.update(updates=[[]] * 200_000)), "MB of header"),
    "width of noise": (rewritten(change_a_width_of_noise), "do not fit"),
    "text for an array": (rewritten(lambda header, _: header["inputs"]["initial"].update(x="y")), "damaged"),
    "number for a stream": (rewritten(lambda header, _: header["inputs"].update(streams=[[*"abc", 1]])), "streams/0/3"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_recording_is_status_2(name, classifier_run, tmp_path, capsys):
    damage, complaint = DAMAGE[name]
    path = tmp_path / "run.npz"
    path.write_bytes(classifier_run.read_bytes())
    damage(path)
    assert main(["compare", f"{MODELS}:fed_warm_up", str(path)]) == 2
    assert complaint in capsys.readouterr().err


def test_summaries_of_the_wrong_size_are_refused(classifier_run, tmp_path):
    path = tmp_path / "run.npz"
    path.write_bytes(classifier_run.read_bytes())
    rewritten(change_a_width)(path)
    with pytest.raises(UsageError, match=r"damaged.*wrong size"):
        compared(classifier, path)
