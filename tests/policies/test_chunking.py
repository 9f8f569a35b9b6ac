"""The scheduler, against ensembles worked out by hand and a step-by-step model."""

from itertools import count

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from jobs.errors import BadParameters
from jobs.launch.launching import launch
from policies.base import Chunk, PolicyError
from policies.chunking import ChunkSession, Schedule
from rollyard.policy.observation import Observation
from rollyard.specs import VectorSpec

ACTION = VectorSpec(names=("arm", "gripper"))


def roll_out(schedule, horizon, steps):
    """Row r of chunk c holds 100 c + r."""
    numbers = count()

    def infer_chunk(_):
        return Chunk(np.tile(100.0 * next(numbers) + np.arange(horizon), (2, 1)).T)

    session, actions = ChunkSession(infer_chunk, (), ACTION, schedule), []
    while len(actions) < steps:
        actions.extend(session.act(Observation(len(actions), "", np.zeros(0), {})).actions)
    return np.array(actions[:steps])


def test_a_temporal_ensemble_averages_arms_and_takes_the_newest_gripper():
    arm, gripper = roll_out(Schedule("temporal_ensemble", growth=np.log(2)), horizon=3, steps=4).T
    np.testing.assert_allclose(arm, [0, (1 + 2 * 100) / 3, (2 + 2 * 101 + 4 * 200) / 7, (102 + 2 * 201 + 4 * 300) / 7])
    assert gripper.tolist() == [0, 100, 200, 300]


def test_the_combined_mode_infers_less_often_and_cuts_its_chunks():
    arm = roll_out(Schedule("receding_temporal", execute=2, chunk_length=3, growth=0), horizon=8, steps=6)[:, 0]
    assert arm.tolist() == [0, 1, (2 + 100) / 2, 101, (102 + 200) / 2, 201]


@given(st.integers(1, 12), st.integers(1, 6), st.integers(0, 3), st.integers(1, 4), st.floats(-2, 2))
def test_any_schedule_equals_a_model_that_keeps_a_queue_per_chunk(horizon, execute, delay, most, growth):
    assume(delay <= execute <= horizon - delay)
    queues, arriving, expected = [], {}, []
    for step in range(30):
        if step % execute == 0:
            late = delay if step else 0
            arriving[step + late] = [100 * (step // execute) + row for row in range(late, horizon)]
        queues = [queue for queue in [*queues, arriving.get(step, [])] if queue][-most:]
        weights = np.exp(growth * np.arange(len(queues)))
        expected.append(weights @ [queue.pop(0) for queue in queues] / weights.sum())
    schedule = Schedule("receding_temporal", execute, delay, most, growth=growth)
    np.testing.assert_allclose(roll_out(schedule, horizon, 30)[:, 0], expected)


def test_a_chunk_that_changes_its_length_is_an_error():
    lengths = iter([4, 2])
    session = ChunkSession(lambda _: Chunk(np.zeros((next(lengths), 2))), (), ACTION, Schedule(execute=3))
    session.act(None)
    with pytest.raises(PolicyError, match="2 actions, after chunks of 4"):
        session.act(None)


def test_old_spellings_are_taken_and_idle_settings_refused(records):
    form = {"policy": "ws://policy.invalid", "benchmark": "toy/point"}
    for old in ("receeding_horizon", "receeding_temporal"):
        assert launch("evaluate", form | {"mode": old}, inline=True).params["mode"] == old.replace("ee", "e")
    for field, wrong in [
        ("ensemble", {"ensemble": 3}),
        ("execute", {"mode": "temporal_ensemble", "execute": 4}),
        ("delay", {"mode": "temporal_ensemble", "delay": 2}),
        ("delay", {"protocol": "vla_eval", "delay": 2}),
        ("mode", {"protocol": "behavior", "mode": "temporal_ensemble"}),
        ("layout", {"layout": "librero"}),
    ]:
        with pytest.raises(BadParameters) as refusal:
            launch("evaluate", form | wrong)
        assert list(refusal.value.errors) == [field]
