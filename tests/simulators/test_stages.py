"""Events, stages and causes in the real simulators that need no virtualenv of their own."""

from contextlib import closing

import numpy as np
import pytest

from jobs.processes.servers import start_env_server
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.base import Decision, Needs, Policy, Session
from policies.baselines import ExpertPolicy, ZeroPolicy
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from simulators.arena.adapter import Arena
from simulators.client import EnvClient
from simulators.metaworld.adapter import MetaWorld
from simulators.metaworld.entry import ENTRY

CONFIG = {"cameras": ["corner"], "resolution": 64, "quality": "fast"}
OPEN_AND_STILL = np.array([0, 0, 0, -1], np.float32)


class Planted(Policy, Session):
    """The expert, with each action passed through `change(step, action)`."""

    privileged, first_needs = True, Needs(expert_action=True)

    def __init__(self, change):
        self._change = change

    def session(self, key, specs):
        return self

    def act(self, observation):
        return Decision(self._change(observation.step, observation.expert_action.copy())[None], self.first_needs)


def from_step(start, instead):
    return Planted(lambda step, action: np.asarray(instead, np.float32) if step >= start else action)


@pytest.fixture(scope="module")
def metaworld():
    with closing(start_env_server(ENTRY.adapter, CONFIG)) as server, closing(EnvClient(server.url)) as env:
        yield env


@pytest.fixture
def roll_out(metaworld, tmp_path):
    def roll_out(policy, task="pick-place", index=0, env=metaworld, **settings):
        folder, key = (
            tmp_path / str(len(list(tmp_path.iterdir()))),
            EpisodeKey(task=task, split="test", seed=0, index=index),
        )
        run_episode(env, policy, EpisodeSettings(key, **{"max_steps": 150} | settings), folder)
        return Recording(folder)

    return roll_out


def first(info, name):
    return next(step for step, event in info.events if event == name)


def test_a_success_ends_at_succeeded_and_its_positions_are_those_of_the_physics(roll_out):
    recording = roll_out(ExpertPolicy())
    info, positions = recording.info, recording.positions
    assert info.stages == ["approached", "touched", "grasped", "lifted", "succeeded"]
    assert (info.stage, info.cause, info.cause_step) == ("succeeded", "", None)
    puck = recording.column("sim_state")[:, 10:13]  # after the time, the arm's seven joints and the two fingers
    assert np.allclose(positions["object"], puck, atol=1e-6)
    assert info.object_start == pytest.approx(puck[0, :2], abs=1e-4)
    assert np.linalg.norm(positions["object"] - positions["goal"], axis=1)[-1] <= 0.07
    assert np.linalg.norm(positions["hand"] - puck, axis=1)[first(info, "grasped")] < 0.03


@pytest.mark.parametrize("index", range(3))
def test_a_policy_that_drops_the_object_is_diagnosed_with_that_and_nothing_else(roll_out, index):
    lifted = first(roll_out(ExpertPolicy(), index=index).info, "lifted")
    recording = roll_out(from_step(lifted + 7, OPEN_AND_STILL), index=index, max_steps=250)
    info, heights = recording.info, recording.column("sim_state")[:, 12]
    assert (info.outcome, info.stage, info.cause) == ("failure", "lifted", "dropped")
    landed = heights.argmax() + np.argmax(heights[heights.argmax() :] < 0.025)
    assert heights.argmax() < info.cause_step < landed
    assert 0 < heights.max() - heights[info.cause_step] < 0.03
    assert [name for _, name in info.events].count("dropped") == 1
    assert {name for _, name in info.events} == {*info.stages[:-1], "dropped", "stalled"}


def test_zero_never_gets_going(roll_out):
    info = roll_out(ZeroPolicy(), "door-open").info
    assert (info.stage, info.cause, [name for _, name in info.events]) == ("started", "stalled", ["stalled"])


def played(simulator, task, seed, act, steps):
    """The task's stages, the first step of each event, and whether it succeeded."""
    stages, firsts = simulator.reset({"task": task, "seed": seed}).stages, {}
    for step in range(1, steps + 1):
        result = simulator.step(act())
        firsts |= {name: step for name in result.events if name not in firsts}
        if result.goal_met:
            break
    return list(stages), firsts, result.goal_met


QUICK = ("pick-out-of-hole", "button-press-topdown", "hammer")


@pytest.mark.parametrize(
    "task", [task if task in QUICK else pytest.param(task, marks=pytest.mark.slow) for task in ENTRY.tasks]
)
def test_the_experts_successes_pass_their_stages_in_order_and_zero_touches_nothing(task):
    simulator, successes = MetaWorld(CONFIG), 0
    for seed in range(5):
        stages, firsts, succeeded = played(simulator, task, seed, simulator.expert_action, 300)
        if succeeded:
            successes += 1
            assert [name for name in firsts if name in stages] == stages, (seed, firsts)
            assert not firsts.keys() & {"wrong object", "fell"}, (seed, firsts)
    assert successes >= 2
    for seed in range(3):
        _, firsts, _ = played(simulator, task, seed, lambda: np.zeros(4, np.float32), 100)
        assert firsts.keys() <= {"stalled"}, (seed, firsts)


def test_letting_go_over_the_bin_is_no_drop():
    simulator = MetaWorld(CONFIG)

    def lets_go_from_above():
        positions, action = simulator.positions(), simulator.expert_action()
        if np.linalg.norm(np.subtract(positions["object"], positions["goal"])[:2]) < 0.05:
            return OPEN_AND_STILL
        return action

    _, firsts, _ = played(simulator, "bin-picking", 1, lets_go_from_above, 200)
    assert "released" in firsts
    assert "dropped" not in firsts


def test_under_lerobots_rules_a_fixture_starts_where_it_is_and_not_where_the_first_frame_shows_it():
    simulator = MetaWorld(CONFIG | {"rules": "lerobot"})
    simulator.reset({"task": "door-open", "seed": 3})
    start = simulator.positions()["object"]
    simulator.step(np.zeros(4))
    assert start == pytest.approx(simulator.positions()["object"], abs=1e-3)


@pytest.mark.parametrize("task", ["conveyor", "waypoints"])
def test_the_arenas_expert_passes_its_stages_in_order_and_zero_passes_no_more_than_seeing(task):
    simulator = Arena({"cameras": ["front"], "resolution": 32, "quality": "fast"})
    for seed in range(3):
        stages, firsts, succeeded = played(simulator, task, seed, simulator.expert_action, 120)
        assert succeeded
        assert [name for name in firsts if name != "finished 3"] == stages
        assert played(simulator, task, seed, lambda: np.zeros(4), 40)[1].keys() <= {"stalled", "seen"}


def test_grasping_the_mug_in_place_of_pressing_the_button_is_the_wrong_object():
    simulator = MetaWorld(CONFIG)

    def takes_the_mug():
        data = simulator._env.data
        if data.body("obj").xpos[1] > 0.55:  # from under the button, which the arm would bump into
            data.joint(simulator._env.model.body("obj").jntadr[0]).qpos[:2] = 0, 0.45
        way = data.body("obj").xpos + np.array([0, 0, 0.03]) - simulator.positions()["hand"]
        above = np.linalg.norm(way[:2]) > 0.01
        return np.r_[10 * way[:2], 0 if above else 10 * way[2], 1 if np.linalg.norm(way) < 0.02 else -1]

    assert "wrong object" in played(simulator, "coffee-button", 0, takes_the_mug, 200)[1]
