"""The conveyor is solvable, moves by friction, and punishes stale observations."""

from contextlib import closing

import numpy as np
import pytest

from simulators.arena.conveyor import STEP_LIMIT, Conveyor


@pytest.fixture(scope="module")
def belt():
    with closing(Conveyor({"cameras": ["wrist"], "resolution": 32, "quality": "fast"})) as simulator:
        yield simulator


def wins(belt, seed, look_every):
    belt.reset({"task": "conveyor", "seed": seed})
    for step in range(STEP_LIMIT):
        if step % look_every == 0:
            action = belt.expert_action()
        if belt.step(action).goal_met:
            return True
    return False


def test_the_expert_wins_unless_it_looks_rarely(belt):
    assert sum(wins(belt, seed, 1) for seed in range(30)) == 30
    assert sum(wins(belt, seed, 8) for seed in range(30)) <= 3


def test_the_belt_is_the_same_for_every_policy_and_drags_the_block_both_ways(belt):
    def watch(seed, action):
        belt.reset({"task": "conveyor", "seed": seed})
        places = []
        for _ in range(STEP_LIMIT):
            assert not belt.step(np.float32(action)).goal_met
            places.append([belt._data.body(name).xpos[0] for name in ("belt", "block")])
        return np.diff(places, axis=0).T / 0.05

    slab, block = watch(1, [0, 0, 0, 0])
    assert block.min() < -0.07 and block.max() > 0.07 and np.median(np.abs(slab - block)) < 0.005
    np.testing.assert_allclose(watch(1, [1, 1, 1, 1])[0], slab, atol=1e-6)
    assert not np.allclose(watch(2, [0, 0, 0, 0])[0], slab, atol=0.05)
