"""`assign_from_checkpoint_fn`."""

import functools
import os
import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import caught_warnings, initialized_session, state_of, variable
from trainspec.suite.api.tables import table


@pytest.fixture
def checkpoint(tmp_path):
    with tf.Graph().as_default():
        variable("a", [1, 2, 3, 4])
        variable("b", 5)
        with initialized_session() as session:
            return tf.train.Saver().save(session, str(tmp_path / "model"), write_meta_graph=False)


def state_after(assign):
    with initialized_session() as session:
        assign(session)
        return state_of(session)


@requirement("WARM-001", CORE, sources.TF_CONTRIB)
def test_loads_the_listed_variables(api, checkpoint, resource):
    """The function loads the listed variables by name, and no others."""
    a, _ = variable("a", np.zeros(4), resource), variable("b", 0, resource)
    assert_close(
        state_after(api.assign_from_checkpoint_fn(checkpoint, [a])), {"a": [1, 2, 3, 4], "b": 0}, "the variables"
    )


@requirement("WARM-002", CORE, sources.TF_CONTRIB)
def test_dict_renames(api, checkpoint):
    """A dict maps names in the checkpoint to variables."""
    swapped = {"b": variable("a", 0), "a": variable("b", [0, 0, 0, 0])}
    assert_close(state_after(api.assign_from_checkpoint_fn(checkpoint, swapped)), {"a": 5, "b": [1, 2, 3, 4]})


@requirement("WARM-003", CORE, sources.TF_CONTRIB)
def test_missing_variable_raises(api, checkpoint):
    """A variable that the checkpoint lacks is a `NotFoundError` that names it."""
    create = api.assign_from_checkpoint_fn
    with pytest.raises(tf.errors.NotFoundError, match="newcomer"):
        state_after(create(checkpoint, [variable("b", 0), variable("newcomer", 0)]))


@requirement("WARM-004", CORE, sources.TF_CONTRIB)
def test_missing_variables_can_be_ignored(api, checkpoint):
    """With `ignore_missing_vars` the rest are loaded, and if none is left the result is None."""
    b, newcomer = variable("b", 0), variable("newcomer", 0)
    assert api.assign_from_checkpoint_fn(checkpoint, [newcomer], ignore_missing_vars=True) is None
    assign = api.assign_from_checkpoint_fn(checkpoint, [b, newcomer], ignore_missing_vars=True)
    assert state_after(assign) == {"b": 5, "newcomer": 0}


@requirement("WARM-005", CORE, sources.TF_CONTRIB)
def test_reshape(api, checkpoint):
    """With `reshape_variables`, a variable may have another shape with as many elements."""
    assign = api.assign_from_checkpoint_fn(
        checkpoint, [variable("a", np.zeros((2, 2)), resource=False)], reshape_variables=True
    )
    assert_close(state_after(assign), {"a": [[1, 2], [3, 4]]}, "the variables")


@requirement("WARM-006", SAFETY, sources.OURS)
@table("shape options", [("other_shape", (2, 2), {}), ("other_size", (3,), {"reshape_variables": True})])
def test_other_shape_raises(api, checkpoint, shape, options, resource):
    """A shape that does not fit is an error, for resource variables too."""
    create = api.assign_from_checkpoint_fn
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError)):
        state_after(create(checkpoint, [variable("a", np.zeros(shape), resource)], **options))


@requirement("WARM-007", CORE, sources.TF_CONTRIB)
def test_nothing_to_load_is_refused(api, checkpoint):
    """An empty `var_list`, or a path of None, is a `ValueError`."""
    create = api.assign_from_checkpoint_fn
    with pytest.raises(ValueError):
        create(checkpoint, [])
    with pytest.raises(ValueError):
        state_after(create(None, [variable("b", 0)]))


@requirement("WARM-008", CORE, sources.TF_CONTRIB)
def test_partitioned_variable(api, checkpoint):
    """The parts of a partitioned variable load from the whole."""
    parts = list(tf.get_variable("a", [4], partitioner=tf.fixed_size_partitioner(2)))
    assign = api.assign_from_checkpoint_fn(checkpoint, parts)
    assert_close(state_after(assign), {"a/part_0": [1, 2], "a/part_1": [3, 4]}, "the parts")


@requirement("WARM-009", SAFETY, sources.OURS)
@pytest.mark.parametrize("ignore_missing_vars", [False, True])
@table("given remedy", [("folder", os.path.dirname, "directory"), ("index", "{}.index".format, r"Pass .*model\.$")])
def test_what_is_not_a_prefix_is_named(api, checkpoint, given, remedy, ignore_missing_vars):
    """A checkpoint's folder or one of its files, in place of its prefix, is a `ValueError` that says so."""
    create = api.assign_from_checkpoint_fn
    with pytest.raises((ValueError, tf.errors.OpError)) as raised:
        state_after(create(given(checkpoint), [variable("b", 0)], ignore_missing_vars) or id)
    assert raised.type is ValueError and raised.match(remedy), f"The error is {raised.value!r:.200}"


@requirement("WARM-010", CORE, sources.TF_CONTRIB)
def test_checkpoint_of_objects(api, tmp_path):
    """A checkpoint of `tf.train.Checkpoint` loads by the variables' names, as with a `Saver`."""
    create = api.assign_from_checkpoint_fn
    with tf.Graph().as_default():
        stored = tf.train.Checkpoint(attribute=variable("b", 5))
        with initialized_session() as session:
            path = stored.save(str(tmp_path / "objects"), session)
    assert state_after(create(path, [variable("b", 0)])) == {"b": 5}


@requirement("WARM-011", SAFETY, sources.OURS)
def test_whole_partitioned_variable(api, checkpoint):
    """A partitioned variable may be listed as it is, and nothing is said to be missing."""
    create, whole = api.assign_from_checkpoint_fn, tf.get_variable("a", [4], partitioner=tf.fixed_size_partitioner(2))
    with caught_warnings() as complaints:
        state = state_after(create(checkpoint, [whole], ignore_missing_vars=True))
    assert_close(state, {"a/part_0": [1, 2], "a/part_1": [3, 4]}, "the parts")
    assert not complaints


@requirement("WARM-012", CORE, sources.TF_CONTRIB)
def test_what_is_left_out_is_named(api, checkpoint):
    """With `ignore_missing_vars`, a warning names each variable that the checkpoint lacks, and no other."""
    variables = [variable(name, 0) for name in ("b", "newcomer", "stranger")]
    with caught_warnings() as complaints:
        api.assign_from_checkpoint_fn(checkpoint, variables, ignore_missing_vars=True)
    assert set(re.findall(r"\b(b|newcomer|stranger)\b", " ".join(complaints).replace(checkpoint, ""))) == {
        "newcomer",
        "stranger",
    }


@requirement("WARM-013", SAFETY, sources.OURS)
def test_reshape_of_resource_variables(api, checkpoint):
    """`reshape_variables` works on resource variables, and refuses one that has too many elements or too few."""
    create = functools.partial(api.assign_from_checkpoint_fn, checkpoint, reshape_variables=True)
    assert state_after(create([variable("a", np.zeros((2, 2)))]))["a"].tolist() == [[1, 2], [3, 4]]
    for size in (3, 5):
        with pytest.raises((tf.errors.InvalidArgumentError, ValueError)):
            state_after(create({"a": variable(f"size{size}", np.zeros(size))}))


@requirement("WARM-014", SAFETY, sources.OURS, quick=None)
def test_it_is_an_init_fn(api, checkpoint):
    """The function can be a scaffold's `init_fn` as it is."""
    weight = variable("b", 0)
    scaffold = tf.train.Scaffold(init_fn=api.assign_from_checkpoint_fn(checkpoint, [weight]))
    with tf.train.MonitoredSession(tf.train.ChiefSessionCreator(scaffold)) as session:
        assert session.run(weight) == 5
