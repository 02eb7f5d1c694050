"""`bucket_by_sequence_length`."""

import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import summary_values
from trainspec.suite.api.tables import table

LENGTHS = [1, 5, 3, 2, 6, 4, 2, 7, 3, 1, 2]
BOUNDARIES = [3, 5]


def example():
    """Its number, its length, and a sequence of that length, which holds the number plus 1."""
    number = tf.data.make_one_shot_iterator(tf.data.Dataset.range(len(LENGTHS))).get_next()
    length = tf.gather(LENGTHS, number)
    return number, length, tf.fill([length], number + 1)


def drained(fetches):
    batches = []
    with tf.train.MonitoredSession() as session:
        while not session.should_stop():
            batches.append(session.run(fetches))
    return batches


def numbers_in(api, batch_size=2, keep=None, **options):
    number, length, _ = example()
    options.update({"keep_input": keep(number)} if keep else {})
    tensors = {"number": number, "length": length}  # tf.contrib puts the value of a lone key in a list.
    _, batch = api.bucket_by_sequence_length(length, tensors, batch_size, BOUNDARIES, **options)
    return sorted(list(one["number"]) for one in drained(batch))


@requirement("BUCKET-001", CORE, sources.TF_CONTRIB, quick=None)
@table(
    "options expected",
    [
        ("whole_batches", {}, [[0, 3], [1, 4], [2, 5], [6, 9]]),
        ("smaller_final", {"allow_smaller_final_batch": True}, [[0, 3], [1, 4], [2, 5], [6, 9], [7], [8], [10]]),
        ("size_by_bucket", {"batch_size": [4, 3, 1]}, [[0, 3, 6, 9], [1], [2, 5, 8], [4], [7]]),
        ("filtered", {"keep": lambda number: number > 2}, [[3, 6], [4, 7], [5, 8], [9, 10]]),
    ],
)
def test_batches(api, options, expected):
    """A batch holds one bucket's examples, in their order. A boundary is the least length of the next bucket."""
    assert numbers_in(api, **options) == expected


@requirement("BUCKET-002", CORE, sources.TF_CONTRIB)
def test_padding(api):
    """With `dynamic_pad`, sequences are padded with zeros to the batch's longest, and come with their lengths."""
    number, length, sequence = example()
    fetches = api.bucket_by_sequence_length(length, [number, sequence], 2, BOUNDARIES, dynamic_pad=True)
    assert fetches[1][1].shape.as_list() == [2, None]
    batches = drained(fetches)
    assert len(batches) == 4
    for lengths, (numbers, sequences) in batches:
        assert list(lengths) == [LENGTHS[one] for one in numbers]
        assert np.array_equal(sequences, (numbers[:, None] + 1) * (np.arange(max(lengths)) < lengths[:, None]))


@requirement("BUCKET-003", CORE, sources.TF_CONTRIB, quick=None)
def test_threads_lose_nothing(api):
    """With several threads and small queues, each example still comes once."""
    batches = numbers_in(api, num_threads=3, capacity=1, bucket_capacities=[2, 3, 4], allow_smaller_final_batch=True)
    assert sorted(number for batch in batches for number in batch) == list(range(len(LENGTHS)))


@requirement("BUCKET-004", CORE, sources.TF_CONTRIB, quick=None)
def test_sparse_and_shapes(api):
    """A sparse tensor is batched as a sparse one, and `shapes` gives those that are not known."""
    number, length, _ = example()
    sparse = tf.SparseTensor([[number]], [1.0], [len(LENGTHS)])
    _, (numbers, batch) = api.bucket_by_sequence_length(length, [number, sparse], 2, BOUNDARIES)
    unknown = tf.placeholder_with_default([1, 2], [None])
    assert api.bucket_by_sequence_length(1, [unknown, 0], 3, [5], shapes=[[2], []])[1][0].shape.as_list() == [3, 2]
    for rows, dense in drained([numbers, tf.sparse.to_dense(batch)]):
        assert np.array_equal(dense, np.eye(len(LENGTHS))[rows])


@requirement("BUCKET-005", CORE, sources.TF_CONTRIB)
@table(
    "options error",
    [
        ("no_boundary", {"bucket_boundaries": []}, ValueError),
        ("falling", {"bucket_boundaries": [5, 3]}, ValueError),
        ("no_list", {"bucket_boundaries": 3}, TypeError),
        ("fraction", {"bucket_boundaries": [1, 2.5]}, TypeError),
        ("too_few_sizes", {"batch_size": [2, 2]}, ValueError),
        ("too_few_capacities", {"bucket_capacities": [2]}, ValueError),
        ("too_many_shapes", {"shapes": [[None]] * 5}, ValueError),
        ("unpadded", {"dynamic_pad": False}, ValueError),
    ],
)
def test_refusals(api, options, error):
    """Boundaries that do not increase, lists of another length, and unknown shapes without padding are refused."""
    _, length, sequence = example()
    usual = {"batch_size": 2, "bucket_boundaries": BOUNDARIES, "dynamic_pad": True}
    create = api.bucket_by_sequence_length
    with pytest.raises(error):
        create(length, [sequence], **{**usual, **options})


@requirement("BUCKET-006", CORE, sources.TF_CONTRIB)
def test_queues(api):
    """The queues have the capacities and the names that are given, and `num_threads` threads fill the buckets."""
    options = {
        "num_threads": 7,
        "capacity": 5,
        "bucket_capacities": [2, 3, 4],
        "shared_name": "sorted",
        "name": "input",
    }
    api.bucket_by_sequence_length(1, [tf.constant(0)], 2, BOUNDARIES, **options)
    queues = [op for op in tf.get_default_graph().get_operations() if "capacity" in op.node_def.attr]
    assert {op.get_attr("capacity") for op in queues} == {2, 3, 4, 5}
    assert all(op.name.startswith("input/") and op.get_attr("shared_name").startswith(b"sorted") for op in queues)
    assert 7 in [len(runner.enqueue_ops) for runner in tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS)]


@requirement("BUCKET-007", CORE, sources.TF_CONTRIB)
def test_summary_of_the_queue(api):
    """A summary gives the share of the queue of batches that is filled. That queue has 32 places by default."""
    number, length, _ = example()
    api.bucket_by_sequence_length(length, [number], 2, BOUNDARIES)
    summaries = tf.summary.merge_all()
    with tf.Session() as session:
        for thread in tf.train.start_queue_runners(session):
            thread.join()  # The input is short, so each ends by itself.
        values = summary_values(session.run(summaries))
    assert [value for tag, value in values.items() if tag.endswith("fraction_of_32_full")] == [4 / 32]


@requirement("BUCKET-008", CORE, sources.TF_CONTRIB)
@table(
    "options size",
    [
        ("number", lambda: {}, 2),
        ("constant", lambda: {"batch_size": tf.constant(4)}, 4),
        ("fed", lambda: {"batch_size": tf.placeholder(tf.int32, [])}, None),
        ("by_bucket", lambda: {"batch_size": [2, 3, 4]}, None),
        ("smaller_final", lambda: {"allow_smaller_final_batch": True}, None),
    ],
)
def test_static_batch_size(api, options, size):
    """The batch's size is known in the graph only if every batch has it. By default one thread reads examples."""
    options = {"batch_size": 2, "bucket_boundaries": BOUNDARIES, **options()}
    lengths, (rows, _) = api.bucket_by_sequence_length(1, [tf.zeros(5), tf.constant(0)], **options)
    assert (lengths.shape.as_list(), rows.shape.as_list()) == ([size], [size, 5])
    assert min(len(runner.enqueue_ops) for runner in tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS)) == 1


@requirement("BUCKET-009", SAFETY, sources.OURS)
def test_refusals_say_what_is_needed(api):
    """Boundaries that repeat, and a rank that is not known, are refused. A list of another length gets both lengths."""
    create, usual = api.bucket_by_sequence_length, {"tensors": [0, 0], "batch_size": 2, "bucket_boundaries": BOUNDARIES}
    for options, message in [
        ({"bucket_boundaries": [3, 3]}, "increas"),
        ({"tensors": [tf.placeholder(tf.int32)], "dynamic_pad": True}, "rank"),
        ({"batch_size": [2] * 4}, r"batch_size.*\b3\b.*\b4\b"),
        ({"bucket_capacities": [2]}, r"bucket_capacities.*\b3\b.*\b1\b"),
        ({"shapes": [[]] * 6}, r"shapes.*\b2\b.*\b6\b"),
        ({"shapes": [[]]}, r"shapes.*\b2\b.*\b1\b"),
    ]:
        with pytest.raises(ValueError, match=message):
            create(1, **{**usual, **options})


@requirement("BUCKET-010", CORE, sources.TF_CONTRIB, quick=None)
def test_a_stop_frees_the_threads(api):
    """When the coordinator stops, the threads that wait on full queues end."""
    _, batch = api.bucket_by_sequence_length(1, [tf.constant(0)], 1, [5], capacity=1)
    coordinator = tf.train.Coordinator()
    with tf.Session() as session:
        threads = tf.train.start_queue_runners(session, coordinator)
        session.run(batch)
        time.sleep(0.1)
        coordinator.request_stop()
        coordinator.join(threads, stop_grace_period_secs=5, ignore_live_threads=True)
        assert not any(thread.is_alive() for thread in threads)
