"""Runs that die without warning, and go on from the framework's own checkpoints. An epoch has 6 micro-batches."""

import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.runs import assert_same_run
from trainspec.spec.settings import EPOCH, UPDATE, Curve, Every, Stopping, Validation
from trainspec.suite.behaviour.jobs import assert_resumes, job, scored

# How a run saves, and the micro-batches after which it dies.
PLACES = {"epoch_end": ("save_by_epoch", 6), "mid_epoch": ("save_by_update", 8)}
each_place = pytest.mark.parametrize("place", PLACES)


def assert_resumes_at(checker, place, case, to="", **changes):
    saving, crash = PLACES[place]
    if place == "mid_epoch":
        checker.needs("resume_position")
    assert_resumes(checker, job(f"{case}-{saving}", **{"epochs": 3, **changes}), crash, to=to)


@requirement("RESUME-006", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("case", ["momentum", "adam-batch_norm", "adam-tokens"])
def test_resume_at_an_epochs_end(checker, case):
    """A run that dies after an epoch's checkpoint ends with the uninterrupted run's weights and state."""
    assert_resumes_at(checker, "epoch_end", case)


@requirement("RESUME-007", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("epoch", [1, 2])
def test_only_the_remaining_epochs_run(checker, epoch):
    """A resume runs the epochs that were left, no more and no fewer."""
    checker.conforms(job("save_by_epoch", epochs=3), cuts=[6 * epoch], to="STOP-001 DATA-001")


@requirement("RESUME-008", CORE, sources.CHECKPOINTS)
def test_work_since_the_checkpoint_is_done_again(checker):
    """A run that dies in mid-epoch goes back to the last epoch's checkpoint, with no trace of what came after it."""
    assert_resumes(checker, job("adam-save_by_epoch", epochs=3), 9)


@requirement("RESUME-009", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("case", ["momentum", "adam-batch_norm-curve"])
def test_mid_epoch_checkpoint_holds_the_state(checker, case):
    """A checkpoint from mid-epoch holds the weights, optimizer state, statistics and schedule of its update."""
    checker.optional("batch_norm", "linear", "curve")
    checker.fits_oracle(job(f"{case}-save_by_update", epochs=3), cuts=[8])


@requirement("RESUME-010", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("crash", [1, 5, 8])
@pytest.mark.parametrize("case", ["plain", "shuffle"])
def test_mid_epoch_resume_finishes_the_epoch(checker, case, crash):
    """After a resume in mid-epoch, that epoch still trains on each example exactly once."""
    checker.needs("resume_position", *(["resume_shuffle"] if case == "shuffle" else []))
    checker.conforms(job(f"{case}-save_by_update"), cuts=[crash], to="DATA-001 STOP-001")


@requirement("RESUME-011", SAFETY, sources.OURS)
@each_place
def test_shuffles_resume(checker, place):
    """A resumed run has the uninterrupted run's order, in that epoch and in the later ones."""
    checker.needs("resume_shuffle")
    assert_resumes_at(checker, place, "shuffle", to="RESUME-011")


@requirement("RESUME-012", SAFETY, sources.OURS)
@each_place
def test_dropout_resumes(checker, place):
    """A resumed run samples the uninterrupted run's dropout masks."""
    checker.needs("resume_draws")
    assert_resumes_at(checker, place, "dropout", to="RESUME-012")


@requirement("RESUME-013", CORE, sources.CHECKPOINTS)
@each_place
def test_schedule_resumes(checker, place):
    """A schedule goes on at the right update, past the end of its warm-up too."""
    checker.optional("cosine", "warmup")
    assert_resumes_at(checker, place, "plain", curve=Curve("cosine", length=9, warmup=9))


@requirement("RESUME-014", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize(
    ("saving", "crash"), [PLACES["epoch_end"], ("save_by_update", 6), PLACES["mid_epoch"]], ids=str
)
def test_schedule_by_epoch_resumes(checker, saving, crash):
    """A schedule that counts epochs steps once for the epoch in which a run was resumed."""
    checker.optional("linear")
    checker.fits_oracle(job(f"epoch_curve-{saving}", epochs=3), cuts=[crash])


@requirement("RESUME-015", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("epoch", [2, 3])
def test_plateau_resumes(checker, epoch):
    """A resume keeps the best metric that a plateau counts from, its count, and the reduced learning rate."""
    checker.needs("resume_scores")
    scenario = scored([1, 2, 2, 2, 2, 2], case="save_by_epoch", curve=Curve("plateau"))
    assert_resumes(checker, scenario, 2 * epoch)


@requirement("RESUME-016", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("crash", [3, 8, 9])
def test_resume_with_accumulation(checker, crash):
    """A run that dies inside an accumulation cycle, or after one, goes on from its last update with whole cycles."""
    checker.needs("resume_position")
    assert_resumes(checker, job("momentum-accumulate-save_by_update"), crash)


@requirement("RESUME-017", CORE, sources.report("huggingface/accelerate#2765"))
@pytest.mark.parametrize("crash", [2, 4])
def test_place_in_the_window_resumes(checker, crash):
    """After a checkpoint inside an accumulation cycle, updates follow the uninterrupted run's micro-batches."""
    checker.needs("resume_position")
    checker.conforms(job("save_by_batch", accumulate=3), cuts=[crash], to="ACCUM-002 STOP-001")


@requirement("RESUME-018", SAFETY, sources.OURS)
def test_pending_gradients_resume(checker):
    """A checkpoint from inside an accumulation cycle holds the gradients that have been gathered so far."""
    checker.needs("resume_pending")
    carried = checker.dialect["short_window"] == "carried"
    assert_resumes(checker, job("save_by_epoch" if carried else "save_by_batch", accumulate=4), 6 if carried else 2)


@requirement("RESUME-019", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("epoch", [1, 3])
def test_patience_resumes(checker, epoch):
    """Early stopping comes at the same epoch after a resume: it keeps its best metric, and how long it has waited."""
    checker.needs("resume_scores")
    scenario = scored([1, 3, 2, 2, 2, 2, 2], case="save_by_epoch", stopping=Stopping(3))
    assert_resumes(checker, scenario, 2 * epoch, to="STOP-003")


@requirement("RESUME-020", CORE, sources.CHECKPOINTS)
def test_best_score_resumes(checker):
    """A worse metric after a resume does not replace the best checkpoint from before it."""
    checker.needs("resume_scores")
    checker.conforms(scored([3, 1, 4, 2], case="save_by_epoch", keep_best=True), cuts=[4], to="STOP-010")


@requirement("RESUME-021", CORE, sources.CHECKPOINTS)
def test_average_resumes(checker):
    """A moving average of the weights goes on across a resume."""
    assert_resumes(checker, job("average-save_by_epoch"), 6)


@requirement("RESUME-022", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("saving", ["save_by_epoch", "save_by_update"])
def test_saving_changes_nothing(checker, saving):
    """A run that saves equals one that does not, in its order and its random samples too."""
    checker.optional("batch_norm", "dropout", "shuffle", "accumulate")
    case = "adam-batch_norm-dropout-shuffle-accumulate"
    assert_same_run(checker.fit(job(case)), checker.fit(job(f"{case}-{saving}")))


@requirement("RESUME-023", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize(
    ("saving", "cuts"), [("save_by_epoch", (6, 8)), ("save_by_update", (2, 3))], ids=["epochs", "updates"]
)
def test_a_resumed_run_resumes(checker, saving, cuts):
    """A checkpoint that a resumed run wrote is as good as any, even from the epoch in which it was resumed."""
    checker.optional("linear", "curve")
    if saving == "save_by_update":
        checker.needs("resume_position")
    assert_resumes(checker, job(f"momentum-curve-{saving}", epochs=3), *cuts)


@requirement("RESUME-024", CORE, sources.CHECKPOINTS)
@pytest.mark.parametrize("case", ["plain", "partial-accumulate"])
def test_checkpoint_at_an_epochs_last_update(checker, case):
    """A checkpoint that is due by its update's number, and falls on an epoch's last, resumes with the next epoch."""
    assert_resumes(checker, job(f"momentum-{case}-save_by_update", epochs=3), 6)


@requirement("RESUME-025", CORE, sources.CHECKPOINTS)
def test_cut_off_run_resumes_in_a_new_process(checker):
    """A run that has died goes on in a new process, from its files alone."""
    checker.optional("linear", "curve")
    assert_resumes(checker, job("adam-curve-save_by_epoch"), 6, new_process=True)


@requirement("RESUME-026", CORE, sources.CHECKPOINTS)
@each_place
def test_resume_after_a_short_window(checker, place):
    """Where an epoch ends on a short accumulation cycle, a resume still finds its epoch and its place in that."""
    if place == "mid_epoch":
        checker.needs("resume_position")
    if checker.dialect["short_window"] == "carried":
        checker.needs("resume_pending")
    assert_resumes(checker, job(PLACES[place][0], accumulate=4, epochs=3), 10 if place == "mid_epoch" else 12)


@requirement("RESUME-027", CORE, sources.CHECKPOINTS)
def test_logs_resume(checker):
    """After a resume, the log goes on with the right step numbers and losses."""
    checker.conforms(job("save_by_epoch", log_every=1), cuts=[6], to="RESUME-027")


@requirement("RESUME-028", CORE, sources.docs("Transformers' save_steps"))
@pytest.mark.parametrize("unit", [UPDATE, EPOCH])
def test_checkpoints_come_when_due(checker, unit):
    """Checkpoints are written at every multiple of their interval, which counts updates and not micro-batches."""
    checker.needs("save_events")
    accumulate = 2 if checker.has("accumulate") else 1
    scenario = job("plain", batch_size=8 // accumulate, accumulate=accumulate, epochs=4, saving=Every(2, unit))
    checker.conforms(scenario, to="RESUME-028")


@requirement("RESUME-029", CORE, sources.CHECKPOINTS)
def test_step_limit_is_a_total(checker):
    """A limit in steps counts those from before a resume."""
    checker.conforms(job("save_by_update", epochs=None), until_step=9, cuts=[4], to="STOP-002")


@requirement("RESUME-034", SAFETY, sources.OURS)
@each_place
def test_augmentation_resumes(checker, place):
    """A resumed run samples the uninterrupted run's augmentation, in that epoch and in the later ones."""
    checker.needs("resume_augment")
    assert_resumes_at(checker, place, "augment", to="RESUME-034")


@requirement("RESUME-035", SAFETY, sources.OURS)
@each_place
def test_validation_shuffle_resumes(checker, place):
    """Shuffled validation keeps the uninterrupted run's orders on a resume, so a sample gives the same metric."""
    assert_resumes_at(checker, place, "plain", to="RESUME-035", validation=Validation(shuffle=True))


@requirement("RESUME-036", SAFETY, sources.OURS)
def test_validated_average_resumes(checker):
    """A checkpoint that follows a validation of the moving average keeps the average and the trained weights apart."""
    checker.needs("validate_with_average")
    assert_resumes(checker, job("average-validate_by_epoch-save_by_epoch"), 6)


@requirement("RESUME-039", SAFETY, sources.OURS)
@pytest.mark.parametrize("ending", ["epoch_limit", "step_limit", "early_stop"])
def test_a_finished_run_trains_no_more(checker, ending):
    """A run that has ended makes no update when it is started again, as a job scheduler may do."""
    checker.needs("resume_finished", *(["resume_scores"] if ending == "early_stop" else []))
    scenario, limit, invariant = {
        "epoch_limit": (job("save_by_epoch"), None, "STOP-001"),
        "step_limit": (job("save_by_update", epochs=None), 4, "STOP-002"),
        "early_stop": (scored([1, 2, 2, 2, 2], case="save_by_epoch", stopping=Stopping(2)), None, "STOP-003"),
    }[ending]
    # The first segment ends by itself, long before its simulated crash.
    checker.conforms(scenario, limit, cuts=[1000], to=invariant)
