"""Faults planted in real Meta-World observations."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from jobs.processes.servers import start_env_server
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.baselines import ExpertPolicy
from policies.preflight import check_data, check_specs
from policies.profile import TrainingProfile
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.recording import Recording
from simulators.client import EnvClient
from simulators.metaworld.entry import ENTRY, MetaWorldConfig
from tests.support.training import mixture

pytestmark = pytest.mark.xdist_group("preflight")


def trained_and_live(tasks, root):
    """Per task: (profile, specs, first observations of unseen episodes)."""
    config = MetaWorldConfig().model_dump()
    with closing(start_env_server(ENTRY.adapter, config)) as server, closing(EnvClient(server.url)) as env:
        for task in tasks:
            recordings, starts = [], []
            for index in range(4):
                settings = EpisodeSettings(
                    EpisodeKey(task=task, split="train", seed=0, index=index), 60, frame_stride=60
                )
                run_episode(env, ExpertPolicy(), settings, root / f"{task}{index}")
                recordings.append(Recording(root / f"{task}{index}"))
                start = env.reset({"task": task, "seed": index})
                frame = env.observe(start.specs.camera_names)
                starts.append(Observation(0, start.prompt, frame.state, frame.images))
            data = mixture(recordings)
            yield TrainingProfile.of(data.episodes, data.fit_transforms(64, 16)), start.specs, starts


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    return list(trained_and_live(["pick-place", "door-open"], tmp_path_factory.mktemp("worlds")))


def findings(world, start):
    profile, specs, _ = world
    checks = check_data(profile, specs, [start], [start.prompt])[0] + check_specs(specs, specs)
    return {check.name: (check.verdict, check.detail) for check in checks if check.verdict != "ok"}


def with_frames(start, change):
    return replace(start, images={name: np.ascontiguousarray(change(frame)) for name, frame in start.images.items()})


FAULTS = {
    "flipped upside down": lambda start: with_frames(start, np.flipud),
    "flipped left to right": lambda start: with_frames(start, np.fliplr),
    "rotated by 180°": lambda start: with_frames(start, lambda frame: np.rot90(frame, 2)),
    "is channel-swapped (BGR": lambda start: with_frames(start, lambda frame: frame[..., ::-1]),
    "upside down and channel-swapped": lambda start: with_frames(start, lambda frame: frame[::-1, :, ::-1]),
    "blank": lambda start: with_frames(start, np.zeros_like),
    "view of the wrist camera": lambda start: replace(
        start, images=dict(zip(start.images, reversed(start.images.values()), strict=True))
    ),
    "scaled by 1000": lambda start: replace(start, state=start.state * 1000),
    "scaled by 2": lambda start: replace(start, state=start.state * 2),
    "scaled by 0.1": lambda start: replace(start, state=start.state / 10),
}


def named_as_mismatch(world, start, fault):
    return any(
        verdict == "mismatch" and fault in detail for verdict, detail in findings(world, FAULTS[fault](start)).values()
    )


def alarms(world, start):
    return [finding for finding in findings(world, start).values() if finding[0] != "unchecked"]


def test_a_clean_scene_raises_nothing(worlds):
    assert [alarms(world, start) for world in worlds for start in world[2]] == [[]] * 8


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named(worlds, fault):
    assert all(named_as_mismatch(world, start, fault) for world in worlds for start in world[2])


def test_an_unseen_task_is_only_ever_a_suspicion(worlds):
    found = findings(worlds[0], with_frames(worlds[1][2][0], np.flipud))
    assert found["Prompts"] == ("suspect", "The policy was never trained on “open the door”.")
    assert (found["Image: corner"][0], "mismatch" in {verdict for verdict, _ in found.values()}) == ("suspect", False)


def test_specs_that_cannot_work_are_mismatches(worlds):
    specs = worlds[0][1]
    seven = specs.action.model_copy(update={"names": tuple("abcdefg")})
    live = specs.model_copy(update={"action": seven, "control_dt": 0.05, "cameras": specs.cameras[:1]})
    assert {check.name: check.detail for check in check_specs(specs, live) if check.verdict == "mismatch"} == {
        "Cameras": "The policy needs wrist; the benchmark has corner.",
        "Action size": "The policy has 4 values; the simulator has 7.",
        "Control rate": "The policy was trained at 80 Hz; the simulator runs at 20 Hz.",
    }


def test_what_cannot_be_checked_is_said_so(worlds):
    _, specs, starts = worlds[0]
    checks = check_data(None, None, starts, [])[0] + check_specs(None, specs)
    assert [check.verdict for check in checks] == ["unchecked"] * 7


@pytest.mark.slow
def test_all_fifty_tasks_raise_no_false_alarm_and_miss_no_planted_fault(tmp_path):
    false_alarms, missed = [], []
    for task, world in zip(ENTRY.tasks, trained_and_live(ENTRY.tasks, tmp_path), strict=True):
        for start in world[2]:
            false_alarms += [(task, alarm) for alarm in alarms(world, start)]
            missed += [(task, fault) for fault in FAULTS if not named_as_mismatch(world, start, fault)]
    assert (false_alarms, missed) == ([], [])
