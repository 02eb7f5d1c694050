"""Two real replicas, each with its share of every batch."""

import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.runs import assert_same_updates
from trainspec.spec.settings import BY_REPLICA, UNSEEDED, Curve, Stopping, Validation
from trainspec.suite.behaviour.jobs import assert_resumes, job, scored
from trainspec_fixtures import tables

each_seeding = pytest.mark.parametrize("seeding", [UNSEEDED, BY_REPLICA])


def assert_equals_one(checker, scenario):
    shared = checker.fit(scenario.but(replicas=2))
    alone = checker.fit(scenario)
    for replica in shared.replicas:
        assert_same_updates(alone, replica)


@requirement("REPLICA-001", CORE, sources.DATA_PARALLEL)
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_replicas_equal_one(checker, optimizer):
    """Two replicas make the updates that one makes on the whole of each batch."""
    assert_equals_one(checker, job(optimizer))


@requirement("REPLICA-002", CORE, sources.report("Lightning-AI/pytorch-lightning#21251"))
def test_replicas_stay_identical(checker):
    """After every update all replicas hold the very same weights, whatever each has sampled."""
    checker.optional("dropout", "shuffle")
    checker.conforms(job("momentum-dropout-shuffle-replicas"), to="REPLICA-002")


@requirement("REPLICA-003", CORE, sources.DATA_PARALLEL)
@pytest.mark.parametrize("penalty", ["penalty", "activity", "weight_decay"])
def test_penalty_counts_once(checker, penalty):
    """A regularization loss, or weight decay, counts once however many replicas there are."""
    checker.optional("no_decay")
    assert_equals_one(checker, job(penalty))


@requirement("REPLICA-004", CORE, sources.report("tensorflow/tensorflow#33929"))
@pytest.mark.parametrize("clip", ["clip_global", "clip_each", "clip_value"])
def test_combined_gradient_is_clipped(checker, clip):
    """It is the replicas' combined gradient that is clipped, not each one's own."""
    assert_equals_one(checker, job(clip))


@requirement("REPLICA-005", CORE, sources.DATA_PARALLEL)
def test_replicas_accumulate(checker):
    """With accumulation, every micro-batch of every replica reaches the update."""
    assert_equals_one(checker, job("accumulate"))


@requirement("REPLICA-006", CORE, sources.DATA_PARALLEL)
@pytest.mark.parametrize("case", ["last_3", "last_1"])
def test_uneven_shards(checker, case):
    """A last batch that does not divide evenly, or leaves a replica nothing, is weighted as the dialect says."""
    checker.fits_oracle(job(f"{case}-replicas"))


@requirement("REPLICA-007", CORE, sources.DATA_PARALLEL)
@pytest.mark.parametrize("case", ["plain", "shuffle"])
def test_replicas_share_out_each_epoch(checker, case):
    """Between them, the replicas train on every example exactly once an epoch."""
    checker.conforms(job(f"{case}-replicas"), to="DATA-001 STOP-001")


@requirement("REPLICA-008", CORE, sources.DATA_PARALLEL)
def test_no_row_is_lost_to_uneven_shards(checker):
    """Examples that do not divide evenly are all trained on. A dialect may repeat some, but less than a batch."""
    checker.optional("shuffle")
    checker.conforms(job("last_3-shuffle-replicas"), to="DATA-001")


@requirement("REPLICA-009", CORE, sources.DATA_PARALLEL)
def test_shards_differ_by_epoch(checker):
    """With shuffling, a replica does not get the same examples in the same order in each epoch."""
    checker.conforms(job("shuffle-replicas", problem=tables.mlp(28)), to="DATA-006")


@requirement("REPLICA-010", CORE, sources.report("huggingface/accelerate#3459"))
def test_shards_follow_the_seed(checker):
    """The replicas' shuffle repeats for one seed, and differs for another."""
    first, again, other = (checker.fit(job("shuffle-replicas", epochs=1, seed=seed)).orders for seed in (1, 1, 2))
    assert first == again, "One seed gave two orders."
    assert first != other, "Seeds 1 and 2 gave the same order."


@requirement("REPLICA-011", SAFETY, sources.OURS)
def test_early_stop_reaches_every_replica(checker):
    """Early stopping ends every replica, after the same update."""
    checker.conforms(scored([3, 2, 4, 4, 1], case="replicas", stopping=Stopping(2)), to="STOP-003 REPLICA-002")


@requirement("REPLICA-012", CORE, sources.LOOPS)
def test_only_the_chief_writes(checker):
    """The first replica alone writes the weights and the log."""
    checker.needs("save_events")
    scenario = job("replicas-save_by_epoch", log_every=1 if checker.has("log_every") else None)
    checker.conforms(scenario, to="REPLICA-012")


@requirement("REPLICA-013", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize(
    ("saving", "crash"), [("save_by_epoch", 6), ("save_by_update", 8)], ids=["epoch_end", "mid_epoch"]
)
def test_every_replica_resumes(checker, saving, crash):
    """Every replica resumes with the saved weights and optimizer state, and with its own share of what is left."""
    if saving == "save_by_update":
        checker.needs("resume_position")
    assert_resumes(checker, job(f"adam-replicas-{saving}"), crash)


@requirement("REPLICA-014", SAFETY, sources.OURS)
def test_validation_covers_every_shard(checker):
    """The held-out loss is the mean over all replicas' examples, not the first one's alone."""
    checker.needs_the_oracle()
    # An even number of examples, so that no dialect pads them.
    scenario = job("replicas", problem=tables.mlp(held_out=6), epochs=1, validation=Validation(batch_size=6))
    checker.conforms(scenario, to="VALID-011")


@requirement("REPLICA-015", SAFETY, sources.OURS)
def test_schedule_counts_updates_once(checker):
    """A schedule advances once an update, not once for each replica."""
    checker.optional("linear")
    assert_equals_one(checker, job("curve"))


@requirement("REPLICA-016", CORE, sources.DATA_PARALLEL)
@pytest.mark.parametrize("case", ["plain", "accumulate"])
def test_every_token_counts_alike(checker, case):
    """Where shares count by their size, replicas with unequal token counts equal one."""
    checker.needs(replica_weighting="by_size")
    assert_equals_one(checker, job(f"tokens-{case}"))


@requirement("REPLICA-017", SAFETY, sources.OURS)
def test_plateau_reaches_every_replica(checker):
    """A learning rate that is reduced on a plateau is reduced on every replica."""
    assert_equals_one(checker, scored([1, 2, 2, 2], curve=Curve("plateau")))


@requirement("REPLICA-018", SAFETY, sources.OURS)
def test_replicas_draw_their_own_masks(checker):
    """Each replica samples dropout masks of its own, as the examples of one large batch would."""
    checker.needs("replica_draws")
    checker.conforms(job("dropout-replicas", batch_size=24), to="REPLICA-018")


@requirement("REPLICA-019", SAFETY, sources.OURS)
def test_replicas_resume_their_own_masks(checker):
    """After a resume, each replica goes on with its own dropout masks, and not with the first replica's."""
    checker.needs("replica_draws", "resume_draws")
    checker.conforms(job("dropout-replicas-save_by_epoch"), cuts=[6], to="RESUME-012")


@requirement("REPLICA-020", CORE, sources.report("Lightning-AI/pytorch-lightning#17713"))
@each_seeding
def test_shards_need_no_shared_seed(checker, seeding):
    """Replicas whose global generators differ still split one shuffle, so an epoch trains on every example once."""
    checker.conforms(job("shuffle-replicas", problem=tables.mlp(28), seeding=seeding), to="DATA-001 STOP-001 DATA-006")


@requirement("REPLICA-021", CORE, sources.DATA_PARALLEL)
@each_seeding
def test_replicas_start_from_the_first(checker, seeding):
    """Replicas that were initialized differently all train from the first one's weights."""
    checker.fits_oracle(job("replicas", epochs=1, seeding=seeding))


@requirement("REPLICA-022", SAFETY, sources.OURS)
@each_seeding
def test_shards_resume_without_a_shared_seed(checker, seeding):
    """Replicas whose global generators differ still split one shuffle after a resume, in mid-epoch if they can."""
    keeps_its_place = all(map(checker.has, ["save_by_update", "resume_position", "resume_shuffle"]))
    saving, crash = ("save_by_update", 8) if keeps_its_place else ("save_by_epoch", 6)
    checker.conforms(job(f"shuffle-replicas-{saving}", epochs=3, seeding=seeding), cuts=[crash], to="DATA-001 STOP-001")
