"""The adapter against the real package. The native side here shares no code with it."""

import pickle
from contextlib import closing

import metaworld
import mujoco
import numpy as np
import pytest
from metaworld.env_dict import ALL_V3_ENVIRONMENTS, MT10_V3
from metaworld.policies import ENV_POLICY_MAP

from jobs.processes.servers import start_env_server
from simulators.client import EnvClient
from simulators.metaworld.adapter import MetaWorld
from simulators.metaworld.entry import ENTRY

CONFIG = {"cameras": ["corner"], "resolution": 64, "quality": "fast"}


def native_episode(name, seed):
    """Yields (observation, frame, success) from the reset to the expert's success."""
    env = ALL_V3_ENVIRONMENTS[name]()
    settings = {"env_cls": type(env), "rand_vec": None, "partially_observable": False}
    env.set_task(metaworld.Task(name, pickle.dumps(settings)))
    env._freeze_rand_vec, env.seeded_rand_vec = False, True
    env.seed(seed)
    env.reset()
    env.model.camera("corner2").pos = [0.75, 0.075, 0.7]
    mujoco.mj_forward(env.model, env.data)
    env.model.vis.quality.offsamples = 0
    observation, success, expert = env._get_obs(), False, ENV_POLICY_MAP[name]()
    with mujoco.Renderer(env.model, 64, 64) as renderer:
        renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = 0
        renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = 0
        for _ in range(500):
            renderer.update_scene(env.data, "corner2")
            yield observation[:4], env.data.qpos.copy(), np.rot90(renderer.render(), 2), success
            if success:
                return
            observation, _, _, _, info = env.step(np.clip(expert.get_action(observation.copy()), -1, 1))
            success = bool(info["success"])


def expert_episode(simulator, task, seed, steps=500):
    scene = simulator.reset({"task": task, "seed": seed})
    for _ in range(steps):
        if simulator.step(simulator.expert_action()).goal_met:
            return scene, True
    return scene, False


def test_the_suites_are_the_packages():
    assert {f"{task}-v3" for task in ENTRY.suites["mt50"].tasks} == set(ALL_V3_ENVIRONMENTS)
    assert [f"{task}-v3" for task in ENTRY.suites["mt10"].tasks] == list(MT10_V3)
    assert len(set(ENTRY.tasks.values())) == 50


@pytest.mark.parametrize("task", ["pick-place", "drawer-open"])
def test_the_env_server_gives_the_native_states_frames_and_verdict(task):
    expected = list(native_episode(f"{task}-v3", seed=5))
    with closing(start_env_server(ENTRY.adapter, CONFIG)) as server, closing(EnvClient(server.url)) as env:
        env.reset({"task": task, "seed": 5})
        frame = env.observe(["corner"], expert=True)
        for step, (hand, qpos, pixels, success) in enumerate(expected):
            np.testing.assert_array_equal(frame.state, hand.astype(np.float32))
            np.testing.assert_array_equal(frame.sim_state[1 : 1 + len(qpos)], qpos)  # after the time
            assert (frame.done, frame.success) == (success, success)
            if step % 8 == 0:
                np.testing.assert_array_equal(frame.images["corner"], pixels)
            if not frame.done:
                (frame,) = env.step(frame.expert_action[None], ["corner"] * (step % 8 == 7), expert=True)
    assert frame.success


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=() if f"{task}-v3" in MT10_V3 else pytest.mark.slow) for task in ENTRY.tasks]
)
def test_an_episode_does_not_depend_on_the_one_before(task):
    def roll_out(seed):
        scene = simulator.reset({"task": task, "seed": seed})
        first = simulator.observe(["corner"])["corner"]
        for _ in range(25):
            simulator.step(simulator.expert_action())
        return scene.start_hash, first.tobytes(), simulator.observe([])["sim_state"].tobytes(), scene.goal_met

    with closing(MetaWorld(CONFIG)) as simulator:
        fresh, other, again = roll_out(1), roll_out(2), roll_out(1)
    assert again == fresh
    assert other[0] != fresh[0]
    assert not fresh[3]


@pytest.mark.parametrize("task", ["reach", "push", "pick-place"])
def test_the_experts_see_their_goal(task):
    with closing(MetaWorld(CONFIG)) as simulator:
        assert sum(expert_episode(simulator, task, seed)[1] for seed in range(5)) >= 4


def test_the_horizon_may_pass_the_packages_own():
    with closing(start_env_server(ENTRY.adapter, CONFIG)) as server, closing(EnvClient(server.url)) as env:
        assert env.reset({"task": "reach", "seed": 0}).conditions["horizon"] == 500
        env.reset({"task": "reach", "seed": 0, "max_steps": 510})
        assert len(env.step(np.zeros((600, 4)))) == 510


@pytest.mark.slow
def test_the_experts_solve_all_fifty_tasks():
    with closing(MetaWorld(CONFIG)) as simulator:
        wins = {task: sum(expert_episode(simulator, task, seed)[1] for seed in range(10)) for task in ENTRY.tasks}
    print(f"{sum(wins.values())} of 500;", {task: count for task, count in wins.items() if count < 10})
    assert min(wins.values()) >= 5
    assert sum(wins.values()) >= 0.94 * 500


def test_under_lerobots_rules_the_first_frame_does_not_depend_on_the_episode_before():
    with closing(MetaWorld(CONFIG | {"rules": "lerobot"})) as simulator:
        markers = []
        for _ in range(2):
            simulator.reset({"task": "push", "seed": 1})
            markers.append(simulator._env.data.site("goal").xpos.tolist())
            simulator._env._set_obj_xyz(np.array([0, 0.6, 0.3]))  # as if the episode had lifted the puck
    assert markers[0] == markers[1]
