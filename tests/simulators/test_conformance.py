"""What every adapter promises, checked through the env protocol."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from rollyard.keys import EpisodeKey
from simulators.client import EnvClient, SimulatorError
from tests.simulators.serving import served
from tests.support.helpers import external_server, remote

STEP_LIMITS = {"reach": 500, "Lift": 1000, "PickPlaceCan": 1000, "spatial-3": 220, "10-2": 520, "CartPole-v1": 500}
STEP_LIMITS |= {"Reacher-v5": 50, "push": 500, "conveyor": 80, "waypoints": 120}
ELSEWHERE = [
    ("remote", "push", {"tasks": "push"}),
    ("robosuite", "Lift", {"resolution": 64}),
    ("robosuite", "PickPlaceCan", {"resolution": 64, "control": "cartesian_delta"}),
    ("libero", "spatial-3", {"resolution": 64}),
    ("libero", "10-2", {"resolution": 64, "control": "joint_vel"}),
    ("kinder", "Motion2D-p1", {}),
    ("kinder", "DynObstruction2D-o1", {}),
    ("kinder", "BaseMotion3D", {"overview": True}),
    ("kinder", "Shelf3D-o1", {}),
    ("gymnasium", "CartPole-v1", {"env_id": "CartPole-v1"}),
    ("gymnasium", "Reacher-v5", {"env_id": "Reacher-v5", "options": '{"width": 64, "height": 48}'}),
]


def case(simulator, task, config, *marks):
    return pytest.param((simulator, task, config), id=task, marks=[*marks, pytest.mark.xdist_group(f"conform {task}")])


@pytest.fixture(
    scope="module",
    params=[
        case("metaworld", "reach", {"resolution": 64}),
        case("arena", "conveyor", {"resolution": 64}),
        case("arena", "waypoints", {"resolution": 64}),
        *(case(*each, pytest.mark.slow) for each in ELSEWHERE),
    ],
)
def world(request):
    simulator, task, config = request.param
    with ExitStack() as stack:
        if simulator == "remote":
            config = config | {"url": stack.enter_context(served("metaworld", resolution=64))}
        url = stack.enter_context(served(simulator, **config))
        yield stack.enter_context(closing(EnvClient(url, timeout=300))), task


def small_actions(spec, count):
    reach = 0.5 * np.array(spec.high) if spec.high else np.full(spec.size, 0.01)
    return (np.random.default_rng(0).random((count, spec.size)) * reach).astype(np.float32)


def test_specs_hold_and_a_seed_repeats_whatever_ran_or_was_rendered_before(world):
    env, task = world
    assert task in [record["name"] for record in env.tasks()]
    token = {"task": task, "seed": 2**62 + 5, "max_steps": 4}
    start = env.reset(token)
    specs, actions = start.specs, small_actions(start.specs.action, 4)
    before = env.observe(specs.camera_names)
    watched = [env.step(action[None], specs.camera_names)[0] for action in actions]
    assert (bool(start.prompt), start.frame.goal_met) == (True, False)
    for frame in (before, *watched):
        assert (frame.state.dtype, frame.state.shape) == (np.float32, (specs.state.size,))
        for camera in specs.cameras:
            pixels = frame.images[camera.name]
            assert (pixels.dtype, pixels.shape) == (np.uint8, (camera.height, camera.width, 3))
    assert all(pixels.std() > 3 for pixels in before.images.values())
    assert not np.array_equal(before.state, watched[-1].state)
    assert any(not np.array_equal(before.images[name], watched[-1].images[name]) for name in before.images)
    assert [frame.done for frame in watched] == [False, False, False, True]
    with pytest.raises(SimulatorError, match="episode is over"):
        env.step(actions[:1])

    other = env.reset(token | {"seed": 1})
    env.step(actions[::-1][:2])
    again = env.reset(token)
    unwatched = env.step(actions, specs.camera_names)
    assert other.start_hash != start.start_hash == again.start_hash
    assert_array_equal([frame.sim_state for frame in unwatched], [frame.sim_state for frame in watched])
    for name, pixels in watched[-1].images.items():
        assert_array_equal(unwatched[-1].images[name], pixels)


def test_the_horizon_is_the_override_else_the_benchmarks_own_else_an_error(world):
    env, task = world
    if task in STEP_LIMITS:
        assert env.reset({"task": task, "seed": 0}).conditions["horizon"] == STEP_LIMITS[task]
    else:
        with pytest.raises(SimulatorError, match="no step limit of its own"):
            env.reset({"task": task, "seed": 0})
    with pytest.raises(SimulatorError, match="positive whole number, not inf"):
        env.reset({"task": task, "seed": 0, "max_steps": float("inf")})


def test_a_policy_gets_frames_state_and_prompt_and_the_state_shows_no_object(world, tmp_path):
    env, task = world
    settings, requests = EpisodeSettings(EpisodeKey(task=task, split="train", seed=0, index=0), 2), []
    start = env.reset(settings.token())

    def answer(request):
        requests.append(request)
        return {"actions": small_actions(start.specs.action, 2)}

    with external_server(answer) as (url, _), closing(remote(url)) as policy:
        assert run_episode(env, policy, settings, tmp_path).outcome == "failure"
    (request,) = requests
    frames = {key for key, value in request.items() if np.ndim(value) == 3}
    assert (set(request) - frames, len(frames)) == ({"observation/state", "prompt"}, len(start.specs.cameras))
    assert_array_equal(request["observation/state"], start.frame.state)
    assert start.frame.state.size < start.frame.sim_state.size
    assert not [name for name in start.specs.state.names if any(word in name for word in ("obj", "goal", "target"))]
