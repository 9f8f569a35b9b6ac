"""kinder-openpi's checkout with KinDER's simulator: ROLLYARD_KINDER_OPENPI=/path/to/it bin/test -m slow."""

import json

import numpy as np
import pytest

from jobs.models import Checkpoint
from jobs.storage import storage
from rollyard.recording import Recording
from tests.jobs.recipes.setting_up import HERE
from tests.simulators.serving import installed
from tests.support.helpers import run_now
from tests.support.peers.small_openpi import killed_after_its_first_save, small_checkout

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("openpi")]


@pytest.fixture
def fork(home, set_up, tmp_path, monkeypatch):
    checkout = small_checkout("ROLLYARD_KINDER_OPENPI", tmp_path)
    set_up(**{"kinder-openpi": checkout.recipe})
    monkeypatch.setenv("ROLLYARD_SIMULATORS", str(installed("kinder").folder.parent))
    return checkout


@pytest.mark.parametrize(
    ("task", "cameras", "size"), [("Motion2D-p0", ["base"], 5), ("BaseMotion3D", ["base", "wrist"], 11)]
)
def test_it_resumes_to_its_last_step_and_acts_as_its_own_evaluation_script_does(fork, tmp_path, task, cameras, size):
    benchmark = f"kinder/{task}"
    assert run_now("collect", benchmark=benchmark, episodes=2, name="demos").status == "succeeded"
    training = killed_after_its_first_save(
        fork, recipe="kinder-openpi", dataset="demos", batch_size=2, shuffle_buffer=8
    )
    assert training.warnings == []

    run = run_now("evaluate", policy="pi", benchmark=benchmark, episodes=1, max_steps=10, frame_stride=1, timeout=900)
    assert (run.status, run.error, run.result.get("errors"), run.repeatable) == ("succeeded", "", 0, True)
    recorded = Recording(storage().local_path(run.episodes.get().path))
    assert recorded.actions.shape == (10, size)
    noise = [np.random.default_rng(recorded.info.key.noise_key(n)).standard_normal((10, 32), "f4") for n in (0, 8)]
    frames = {name: [pixels for _, pixels in recorded.frames(name)][:10] for name in cameras}
    np.savez(case := tmp_path / "case.npz", states=recorded.states[:10], noise=noise, **frames)
    weights = storage().local_path(Checkpoint.objects.get(name="pi").path) / "weights"
    own = json.loads(fork.run(HERE / "kinder_own_eval.py", weights, case, recorded.info.prompt).splitlines()[-1])
    np.testing.assert_array_equal(recorded.stream("chunk")[1][0], np.float32(own["first_chunk"])[:, :size])
    space = recorded.specs.action
    np.testing.assert_array_equal(recorded.actions, np.clip(own["actions"], space.low, space.high).astype(np.float32))
    if "wrist" in cameras:
        assert own["first_chunk"] != own["without_the_wrist"]
