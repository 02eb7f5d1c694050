"""Training under a decaying learning rate."""

import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, requirement
from trainspec.spec.scenario import SCHEDULES, Schedule
from trainspec.suite.behaviour.scenarios import STEPS, scenario_of

WINDOWS = {
    "start": {"start": 3},
    "stop": {"stop": 6},
    "floor": {"floor": 0.09375},
    "all": {"start": 2, "stop": 9, "floor": 0.078125},
}


@requirement("SCHEDULE-001", CORE, sources.SEQ2SEQ)
@pytest.mark.parametrize("shape", ["smooth", "staircase"])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_each_step_uses_its_rate(checker, kind, shape):
    """Each step uses the schedule's learning rate at the number of steps finished before it."""
    checker.follows_oracle((scenario_of("mlp").but(schedule=Schedule(kind, staircase=shape == "staircase")), STEPS))


@requirement("SCHEDULE-002", CORE, sources.SEQ2SEQ)
@pytest.mark.parametrize("window", WINDOWS)
def test_schedule_hands_over_on_time(checker, window):
    """The learning rate begins to fall, stops falling and meets its floor on time, across a resume too."""
    checker.optional("resume")
    scenario = scenario_of("mlp").but(schedule=Schedule(**WINDOWS[window]))
    checker.follows_oracle((scenario, 4), (scenario, STEPS))


@requirement("SCHEDULE-003", CORE, sources.SEQ2SEQ)
def test_sequence_model_with_decay(checker):
    """A masked sequence model trains through `optimize_loss` with decay and clipping."""
    checker.follows_oracle((scenario_of("adam-sparse-decay-clip_global-optimize_loss"), STEPS))
