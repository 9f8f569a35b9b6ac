"""Events and stages in robosuite and LIBERO, each in its own virtualenv."""

from contextlib import closing

import numpy as np
import pytest

from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from simulators.client import EnvClient
from simulators.libero.tasks import TASKS
from tests.simulators.serving import served
from tests.support.picker import Picker

pytestmark = pytest.mark.slow

CARRIED = ["approached", "touched", "grasped", "lifted"]


@pytest.fixture(scope="module")
def libero():
    with served("libero", resolution=64) as url, closing(EnvClient(url)) as env:
        yield env


def picked(env, policy, task, folder, steps=400):
    run_episode(env, policy, EpisodeSettings(EpisodeKey(task=task, split="test", seed=0, index=0), steps), folder)
    return Recording(folder)


def in_order(info):
    return list(dict.fromkeys(name for _, name in info.events))


@pytest.mark.parametrize("task", ["Lift", "PickPlaceCan"])
def test_a_scripted_success_in_robosuite_passes_its_stages_and_has_no_mishap(task, tmp_path):
    with served("robosuite", resolution=64) as url, closing(EnvClient(url)) as env:
        recording = picked(env, Picker(env), task, tmp_path)
    assert (recording.info.stage, recording.info.stages[:-1]) == ("succeeded", CARRIED), recording.info.events
    assert [name for name in in_order(recording.info) if name not in ("released", "placed")] == CARRIED
    assert np.linalg.norm(recording.positions["object"][-1] - recording.positions["goal"][-1]) < 0.08


def test_a_task_with_two_objects_numbers_them_as_they_are_done(libero, tmp_path):
    info = picked(libero, Picker(libero), "10-0", tmp_path, 520).info
    assert info.stages == [*CARRIED, "placed", *(f"{stage} 2" for stage in CARRIED), "succeeded"]
    assert info.outcome == "success", info.events
    assert [name for name in in_order(info) if name != "released"] == [*info.stages[:-1], "placed 2"]


def test_taking_another_object_is_the_cause(libero, tmp_path):
    class Mistaken:
        """Tells the picker that the soup is where the tomato sauce is, which another task of this scene asks for."""

        def observe(self, cameras):
            frame = libero.observe(cameras)
            frame.positions["object"] = other
            return frame

    key = EpisodeKey(task="90-49", split="test", seed=0, index=0)
    other = libero.reset(EpisodeSettings(key).token()).frame.positions["object"]
    info = picked(libero, Picker(Mistaken()), "90-46", tmp_path, 120).info
    assert (info.stage, info.cause) == ("started", "wrong object"), info.events


@pytest.mark.parametrize("task", TASKS)
def test_every_libero_task_has_stages_and_a_way_to_go_and_an_idle_arm_passes_none(libero, task):
    start = libero.reset({"task": task, "seed": 0})
    assert start.stages[:2] == ["approached", "touched"]
    prompt, positions = TASKS[task].prompt, start.frame.positions
    assert ("grasped" in start.stages) <= any(verb in prompt for verb in ("put", "pick", "stack"))
    assert ("moved" in start.stages) <= any(verb in prompt for verb in ("open", "close", "turn", "push"))
    way = np.linalg.norm(np.subtract(positions["object"], positions["goal"]))
    assert way < 1
    assert way > 0.05 or "turn" in prompt
    assert not any(frame.events for frame in libero.step(np.zeros((2, 7))))
