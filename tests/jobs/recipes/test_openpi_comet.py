"""openpi-comet's checkout, with stand-ins for BEHAVIOR: ROLLYARD_OPENPI_COMET=/path/to/it bin/test -m slow."""

import json
import shutil
import sys

import numpy as np
import pytest

from jobs.models import Checkpoint
from jobs.storage import storage
from rollyard.recording import Recording
from tests.jobs.recipes.setting_up import HERE
from tests.support.helpers import run_now
from tests.support.peers.small_openpi import killed_after_its_first_save, small_checkout

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("openpi")]


@pytest.fixture
def fork(home, set_up, tmp_path):
    checkout = small_checkout("ROLLYARD_OPENPI_COMET", tmp_path)
    shutil.copy(HERE / "omnigibson_stand_in.py", checkout.directory / "src/omnigibson.py")
    checkout.run(HERE / "omnigibson_stand_in.py", "../DATASETS/behavior/2025-challenge-demos")  # as its configs say
    (evaluator := tmp_path / "behavior/OmniGibson/omnigibson/learning").mkdir(parents=True)
    shutil.copy(HERE / "behavior_stand_in.py", evaluator / "eval.py")
    prompts = {"prompts": checkout.directory / "scripts/task_mapping.json"}
    behavior = {"python": sys.executable, "directory": tmp_path / "behavior", "evaluate": prompts}
    set_up(**{"openpi-comet": checkout.recipe, "behavior-2025": behavior})
    return checkout


def test_it_resumes_to_its_last_step_and_acts_as_its_own_server_does(fork, tmp_path):
    form = {"recipe": "openpi-comet", "batch_size": 2, "num_workers": 1}
    assert "has no config named 'pi05_b1k-bass'" in run_now("train", **form, config="pi05_b1k-bass").error
    assert killed_after_its_first_save(fork, **form).warnings == []
    assert {each.name for each in fork.directory.iterdir()} == {"scripts", "src"}

    task = {"tasks": "turning_on_radio", "instances": 0, "max_steps": 34}
    run = run_now("evaluate", recipe="behavior-2025", policy="pi", timeout=900, **task)
    assert (run.status, run.error, run.result.get("errors")) == ("succeeded", "", 0)
    recorded = Recording(storage().local_path(run.episodes.get().path))
    noise = [np.random.default_rng(recorded.info.key.noise_key(n)).standard_normal((32, 32), "f4") for n in (0, 32)]
    np.save(tmp_path / "noise.npy", noise)
    weights = storage().local_path(Checkpoint.objects.get(name="pi").path) / "weights"
    own = json.loads(fork.run(HERE / "comet_own_eval.py", weights, tmp_path / "noise.npy", 34).splitlines()[-1])
    np.testing.assert_array_equal(recorded.actions, np.float32(own))
