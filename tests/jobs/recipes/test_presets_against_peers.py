"""Each preset, launched as a user would, against its peer's own evaluation code. The policy always gives one chunk."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jobs.models import Benchmark
from jobs.recipes import config
from jobs.storage import storage
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from simulators.libero.tasks import TASKS
from tests.simulators.serving import SIMULATORS, installed
from tests.support.helpers import external_server, run_now
from tests.support.peers import environments
from tests.support.peers.simulator_layers import layer_of

pytestmark = pytest.mark.slow

SCRIPTS = Path(environments.__file__).parent
ONE_OF_EACH_SUITE = ["spatial-3", "object-3", "goal-3", "10-3"]
SUITES = "libero_spatial,libero_object,libero_goal,libero_10"
# LeRobot first draws this goal at the height at which its reset before left the puck, which is micrometres from ours.
UNLIKE_PIXELS = {"Push the puck to a goal": 20}


def chunk_of(size, drift=0.0):
    """Every five actions nearly cancel out, so that the arm keeps moving. Some are out of bounds."""
    actions = np.random.default_rng(0).uniform(-1, 1, (10, 5, size))
    return (1.2 * (actions - actions.mean(1, keepdims=True)).reshape(50, size) + drift).astype(np.float32)


@pytest.fixture
def peer(home, tmp_path, monkeypatch):
    """Runs Python in LeRobot's virtualenv, with that simulator and without Rollyard."""
    monkeypatch.setenv("ROLLYARD_SIMULATORS", str(SIMULATORS))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # on which robosuite fails, unless it is given an EGL device

    def run(simulator, *arguments):
        layer = layer_of(simulator)
        if simulator == "libero" and not (assets := layer / "libero/libero/assets").exists():
            assets.symlink_to(next(installed("libero").folder.glob("lib/*/*/libero/libero/assets")))
        settings = {"PYTHONPATH": str(layer), "LIBERO_CONFIG_PATH": str(tmp_path), "HF_HOME": str(tmp_path / "hub")}
        command = list(map(str, [environments.python_of("lerobot-0.7"), *arguments]))
        env = {"MUJOCO_EGL_DEVICE_ID": "0", **os.environ} | environments.OFFLINE | settings
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run


def evaluated(preset, benchmark, tasks, **params):
    Benchmark.objects.filter(name=benchmark).update(tasks=tasks)
    run = run_now("evaluate", preset=preset, **params)
    assert (run.status, run.error, run.result.get("errors")) == ("succeeded", "", 0), run.error
    return list(run.episodes.order_by("pk"))


def assert_moved_alike(episodes, file):
    theirs = list(np.load(file).values())
    assert [each.steps for each in episodes] == list(map(len, theirs))
    for episode, positions in zip(episodes, theirs, strict=True):
        ours = Recording(storage().local_path(episode.path)).column("sim_state")[1:, 1 : 1 + positions.shape[1]]
        assert np.ptp(positions, axis=0).max() > 1e-3
        assert_allclose(ours, positions, rtol=0, atol=1e-9, err_msg=str(episode))


@pytest.mark.skipif("ROLLYARD_OPENPI" not in os.environ, reason="needs an OpenPI checkout")
def test_openpi_on_libero(peer, tmp_path):
    chunk = chunk_of(7)[:10].astype(np.float64)
    with external_server(lambda request: {"actions": chunk}) as (address, requests):
        episodes = evaluated("openpi-libero", "libero/openpi", ONE_OF_EACH_SUITE, policy=address, episodes=1)
        ours, keys = (
            requests.copy(),
            [EpisodeKey(task=task, split="test", seed=0, index=0) for task in ONE_OF_EACH_SUITE],
        )
        seeds = json.dumps({key.task: key.reset_seed() % 2**32 for key in keys})  # which place the fixtures
        port = address.rpartition(":")[2]
        peer("libero", SCRIPTS / "openpi_evaluate.py", os.environ["ROLLYARD_OPENPI"], port, seeds, "states.npz")
    assert [each.steps for each in episodes] == [220, 280, 300, 520]
    assert_moved_alike(episodes, tmp_path / "states.npz")
    for our, their in zip(ours, requests[len(ours) :], strict=True):
        assert set(our) == set(their)
        assert our["prompt"] == their["prompt"]
        for key in ("observation/image", "observation/wrist_image"):
            assert_array_equal(our[key], their[key], key, strict=True)
        assert_allclose(our["observation/state"], their["observation/state"], rtol=2e-7, atol=1e-8)


def test_every_libero_task_has_the_packages_prompt(peer):
    code = f"""
from libero.libero.benchmark import get_benchmark
import json
suites = [get_benchmark(name)() for name in {SUITES.split(",")}]
print(json.dumps([suite.get_task(number).language for suite in suites for number in range(suite.n_tasks)]))"""
    theirs = json.loads(peer("libero", "-c", code).splitlines()[-1])
    assert [TASKS[task].prompt for task in Benchmark.objects.get(name="libero/lerobot").tasks] == theirs


@pytest.fixture
def against_lerobot(peer, set_up, tmp_path):
    """Returns our episodes, and the pairs of prompts that were not equal."""

    def compare(simulator, tasks, checkpoint, chunk, execute, options, episodes, steps=None):
        script, folder = SCRIPTS / "lerobot_watched.py", tmp_path / "checkpoint"
        np.save(tmp_path / "chunk.npy", chunk)
        peer(simulator, script, "make", folder, json.dumps(checkpoint))
        serve = [script, "serve", tmp_path / "ours", tmp_path / "chunk.npy"]
        serve += config.shipped("lerobot")["serve"]["command"][1:]  # after its -m
        offline = environments.OFFLINE | {"HF_HOME": str(tmp_path / "hub")}
        python = environments.python_of("lerobot-0.7")
        set_up(lerobot={"python": python, "environment": offline, "serve": {"command": list(map(str, serve))}})
        assert run_now("register", recipe="lerobot", path=str(folder), name="known").error == ""
        params = {"policy": "known", "episodes": episodes, "max_steps": steps}
        done = evaluated(f"lerobot-{simulator}", f"{simulator}/lerobot", tasks, **params)

        options = [*options, f"--policy.path={folder}", f"--env.type={simulator}", f"--eval.n_episodes={episodes}"]
        options += ["--eval.batch_size=1", "--eval.use_async_envs=false", f"--rename_map={json.dumps(checkpoint[1])}"]
        options += [f"--eval.max_episode_steps={steps}"] if steps else []
        peer(simulator, script, "evaluate", "theirs", "chunk.npy", simulator, execute, *options)
        assert_moved_alike(done, tmp_path / "theirs/states.npz")

        ours, theirs = (sorted((tmp_path / side).glob("seen-*")) for side in ("ours", "theirs"))
        assert len(theirs) == sum(-(-each.steps // execute) for each in done)
        prompts = set()
        for files in zip(ours[-len(theirs) :], theirs, strict=True):  # after the warm-up and the preflight
            our, their = (dict(np.load(file)) for file in files)
            prompts.add((our.pop("task").item(), prompt := their.pop("task").item()))
            assert {key: (each.shape, each.dtype) for key, each in our.items()} == {
                key: (each.shape, each.dtype) for key, each in their.items()
            }
            # LeRobot computes LIBERO's rotation vector in float32, and Rollyard in float64.
            assert_allclose(our.pop("observation.state"), their.pop("observation.state"), rtol=0, atol=2e-6)
            for key, pixels in our.items():
                unlike = (pixels != their[key]).any(1).sum()
                assert unlike <= UNLIKE_PIXELS.get(prompt, 0), f"{files[1].name} {key}"
        return done, {pair for pair in prompts if pair[0] != pair[1]}

    return compare


@pytest.mark.parametrize(
    ("episodes", "steps", "lengths"), [(1, None, [280, 280, 300, 520]), (2, 12, [12] * 8)], ids=["whole", "starts"]
)
def test_lerobot_on_libero(against_lerobot, episodes, steps, lengths):
    checkpoint = [["observation.images.image", "observation.images.image2"], {}, 8, 7, 50]
    options = [f"--env.task={SUITES}", "--env.task_ids=[3]", "--policy.n_action_steps=10"]  # as in its docs
    options += ["--env.observation_height=256", "--env.observation_width=256"]  # its default when they were written
    done, reworded = against_lerobot("libero", ONE_OF_EACH_SUITE, checkpoint, chunk_of(7), 10, options, episodes, steps)
    assert ([each.steps for each in done], reworded) == (lengths, set())


def on_metaworld(against_lerobot, tasks, *extent):
    """The checkpoint renames its camera, as a fine-tuning of SmolVLA does."""
    checkpoint = [["observation.images.camera1"], {"observation.image": "observation.images.camera1"}, 4, 4, 50]
    options = [f"--env.task={','.join(f'{task}-v3' for task in tasks)}"]
    return against_lerobot("metaworld", tasks, checkpoint, chunk_of(4, [0, 0.2, -0.1, 0]), 50, options, *extent)


def test_lerobot_on_metaworld(against_lerobot):
    done, reworded = on_metaworld(against_lerobot, ["drawer-close", "hammer", "pick-place", "shelf-place"], 2)
    assert {(each.outcome, each.steps == 500) for each in done} == {("success", False), ("failure", True)}
    assert reworded == set()


def test_lerobots_starts_and_prompts_of_all_fifty_metaworld_tasks(against_lerobot):
    _, reworded = on_metaworld(against_lerobot, Benchmark.objects.get(name="metaworld/lerobot").tasks, 1, 5)
    assert reworded == {("Push the puck to a goal", "Push the puck back toward the robot to the goal")}
