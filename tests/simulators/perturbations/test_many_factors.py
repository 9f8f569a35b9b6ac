"""The generic factors beside the MuJoCo ones, in robosuite and LIBERO, each in its own virtualenv."""

from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jobs.rollout.loop import run_episode
from jobs.rollout.replay import replay_frames
from jobs.rollout.settings import EpisodeSettings
from policies.baselines import ZeroPolicy
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from simulators.perturbations.client import PerturbedClient
from tests.simulators.serving import served

pytestmark = pytest.mark.slow

MANY = "action_noise:0.01,arm_start:3,light:0.5,noise:0.05,prompt:swap,state_noise:0.01,swap:exterior"


@pytest.mark.parametrize(
    ("simulator", "task", "control"), [("robosuite", "Lift", "cartesian_delta"), ("libero", "spatial-0", "native")]
)
def test_many_factors_at_once_pair_replay_and_leave_nothing_behind(simulator, task, control, tmp_path):
    def played(name, perturb=""):
        key = EpisodeKey(task=task, split="test", seed=0, index=0)
        run_episode(env, ZeroPolicy(), EpisodeSettings(key, 4, frame_stride=2, perturb=perturb), tmp_path / name)
        return Recording(tmp_path / name)

    with served(simulator, resolution=64, control=control) as url, closing(PerturbedClient(url, {})) as env:
        before, perturbed, after = played("before"), played("perturbed", MANY), played("after")
        replayed = list(replay_frames(env, perturbed))
    assert (perturbed.info.error, perturbed.info.steps) == ("", 4)
    assert perturbed.info.start_hash == before.info.start_hash and perturbed.info.prompt != before.info.prompt
    assert 0 < np.abs(perturbed.actions - perturbed.labels).max() < 0.05
    assert after.info.content_hash == before.info.content_hash
    for camera in ("exterior", "wrist"):
        clean, shown, again = (dict(each.frames(camera)) for each in (before, perturbed, after))
        for step in (0, 2, 4):
            assert shown[step].mean() < 0.9 * clean[step].mean()
            assert_array_equal(replayed[step][camera], shown[step])
            assert_array_equal(again[step], clean[step])
