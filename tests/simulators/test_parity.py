"""A pinned episode, rolled out natively and through both protocols. Rerun these whenever a pin changes.

The native scripts render every step and share no code with the adapters. Rollyard renders once per chunk.
"""

import json
import os
import pickle
import runpy
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from simulators.client import EnvClient
from simulators.libero.starts import read_starts
from simulators.libero.tasks import TASKS
from simulators.registry import simulators
from tests.simulators.serving import installed, run_script, served
from tests.support.helpers import external_server, remote

pytestmark = pytest.mark.slow


def wandering(size, reach=1.0, chunks=3):
    return np.random.default_rng(0).uniform(-reach, reach, (chunks, 10, size)).astype(np.float32)


def assert_parity(tmp_path, simulator, task, config, chunks, steps, **pinned):
    """Returns the verdict. `chunks` may be a function of the env and the token."""
    key, requests = EpisodeKey(task=task, split="test", seed=0, index=3), []
    settings = EpisodeSettings(key, steps)

    def answer(request):
        nested = request.pop("observation", {})
        assert request.pop("batch_size", "absent") == (None if nested else "absent")
        requests.append(request | {f"observation.{name}": value for name, value in nested.items()})
        return {"actions": chunks[len(requests) - 1]}

    with served(simulator, **config) as url, closing(EnvClient(url, timeout=300)) as env:
        chunks = chunks(env, settings.token()) if callable(chunks) else chunks
        with (
            external_server(answer) as (address, _),
            closing(remote(address, layout=simulators.get(simulator).layout)) as policy,
        ):
            info = run_episode(env, policy, settings, tmp_path / "ours")
    assert not info.error

    np.save(tmp_path / "chunks.npy", chunks)
    episode = json.dumps({"task": task, "seed": key.reset_seed(), "index": key.index, "steps": steps, **pinned})
    run_script(
        installed(simulator).folder / "bin/python",
        f"native/on_{simulator}.py",
        *(tmp_path / "chunks.npy", tmp_path / "native.npz", episode),
        PYTHONPATH=str(Path(__file__).parent / "native"),
        LIBERO_CONFIG_PATH=str(tmp_path),
    )
    native = dict(np.load(tmp_path / "native.npz"))
    assert_array_equal(Recording(tmp_path / "ours").column("sim_state"), native.pop("physics"))
    assert (info.outcome == "success") == native.pop("won")
    ours = {f"{number}:{name}": value for number, request in enumerate(requests) for name, value in request.items()}
    assert (set(ours), len(requests) > 1) == (set(native), True)
    for name, value in ours.items():
        assert_array_equal(value, native[name], name)
    return info.outcome


def expert_chunks(env, token):
    size, actions = env.reset(token).specs.action.size, []
    frame = env.observe([], expert=True)
    while not frame.done:
        actions.append(frame.expert_action / (4 if size == 11 else 1))  # slowly enough for a second chunk
        (frame,) = env.step(actions[-1][None], expert=True)
    padded = np.pad(actions, ((0, -len(actions) % 8), (0, 0)))
    return np.pad(padded.reshape(-1, 8, size), ((0, 0), (0, 2), (0, 0)))


def test_libero(tmp_path):
    file = "libero_spatial/pick_up_the_black_bowl_on_the_ramekin_and_place_it_on_the_plate"
    assert assert_parity(tmp_path, "libero", "spatial-5", {}, wandering(7), 12, file=file) == "failure"


def test_liberos_fixtures_do_not_depend_on_the_resets_before():
    """This task begins with an open drawer."""
    with served("libero", resolution=16) as url, closing(EnvClient(url, timeout=300)) as env:
        first, other, again = (env.reset({"task": "10-3", "seed": n, "fixed_start": n}).start_hash for n in (1, 2, 1))
    assert first == again != other


def test_liberos_tasks_are_the_packages_in_its_order_and_each_has_fifty_starts():
    (package,) = installed("libero").folder.glob("lib/*/*/libero/libero")
    theirs = runpy.run_path(str(package / "benchmark/libero_suite_task_map.py"))["libero_task_map"]
    assert len(TASKS) == sum(map(len, theirs.values())) == 130
    for name, task in TASKS.items():
        assert theirs[task.folder][int(name.partition("-")[2])] == task.file
        path = package / "init_files" / task.folder / f"{task.file}.pruned_init"
        with zipfile.ZipFile(path) as archive:  # the pinned package's own file, read as the package reads it
            starts = pickle.loads(archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl"))))  # noqa: S301
        assert len(starts) == 50
        assert_array_equal(read_starts(path, starts.shape[1]), starts)


def test_robosuite_through_to_a_lifted_cube(tmp_path):
    def lifting(env, token):
        cube = env.reset(token).frame.sim_state[10:13]  # after the time, seven joints and two fingers
        frame, actions = env.observe([]), []
        for height, gripper, steps in ((0.08, -1, 15), (-0.005, -1, 15), (-0.005, 1, 10), (0.2, 1, 20)):
            for _ in range(steps):
                move = np.clip(20 * (cube + np.array([0, 0, height]) - frame.state[:3]), -1, 1)
                actions.append(np.float32([*move, 0, 0, 0, gripper]))
                frame = frame if frame.done else env.step(actions[-1][None])[0]
        return np.reshape(actions, (-1, 10, 7))

    assert assert_parity(tmp_path, "robosuite", "Lift", {"resolution": 96}, lifting, 60) == "success"


@pytest.mark.parametrize(
    ("task", "prompt"), [("Motion2D-p2", "move to the target region"), ("BaseMotion3D", "drive to the target")]
)
def test_kinder(tmp_path, task, prompt):
    assert assert_parity(tmp_path, "kinder", task, {"overview": True}, expert_chunks, 200, prompt=prompt) == "success"


@pytest.mark.parametrize(("threshold", "outcome"), [(11, "success"), (475, "failure")])
def test_gymnasium(tmp_path, threshold, outcome):
    config, chunks = {"env_id": "CartPole-v1", "threshold": threshold}, np.tile(np.eye(2, dtype="f"), (10, 5, 1))
    assert assert_parity(tmp_path, "gymnasium", "CartPole-v1", config, chunks, 100, threshold=threshold) == outcome


@pytest.mark.skipif("ROLLYARD_MOLMO_BENCHMARK" not in os.environ, reason="needs MolmoSpaces' scenes and a benchmark")
def test_molmospaces(tmp_path):
    folder = os.environ["ROLLYARD_MOLMO_BENCHMARK"]
    chunks = np.float32([0, -0.6, 0, -2.4, 0, 1.8, 0.2, 0.5]) + wandering(8, 0.05)
    assert_parity(tmp_path, "molmospaces", "episodes", {"folder": folder}, chunks, 20, folder=folder)


@pytest.mark.parametrize("task", [*(f"Motion2D-p{walls}" for walls in range(6)), "BaseMotion3D"])
def test_kinders_experts_solve_their_tasks(task):
    wins, limit = 0, simulators.get("kinder").suites[task].max_steps
    with served("kinder") as url, closing(EnvClient(url)) as env:
        for seed in range(20):
            env.reset({"task": task, "seed": seed, "max_steps": limit})
            frame = env.observe([], expert=True)
            while not frame.done:
                (frame,) = env.step(frame.expert_action[None], expert=True)
            wins += frame.success
    assert wins >= 19
