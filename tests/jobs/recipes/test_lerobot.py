"""The recipe against the real lerobot, and vla-eval's own model server on the checkpoint that it trains."""

import json
import os
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from jobs.launch.launching import launch
from jobs.models import Checkpoint, Dataset
from jobs.recipes import config
from jobs.storage import storage
from rollyard.recording import Recording
from tests.jobs.recipes.setting_up import HERE
from tests.support.helpers import closed_port, command_of, listens, run_now, run_processes, wait_until, workers
from tests.support.peers.environments import OFFLINE, python_of, run_in

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("lerobot")]
SMALL = {"recipe": "lerobot", "dataset": "points", "batch_size": 4, "num_workers": 0, "log_every": 5}


@pytest.fixture(params=["lerobot-0.4", "lerobot-0.7"])
def python(request, home, set_up, tmp_path):
    python = python_of(request.param)
    set_up(lerobot={"python": python, "environment": OFFLINE | {"HF_HOME": str(tmp_path / "hugging-face")}})
    assert run_now("collect", benchmark="toy/point", episodes=10, frame_stride=1, name="points").status == "succeeded"
    return python


def executed_actions(policy, **more):
    run = run_now("evaluate", policy=policy, benchmark="toy/point", episodes=2, **more)
    assert (run.status, run.error, run.result["errors"]) == ("succeeded", "", 0)
    return [Recording(storage().local_path(each.path)).actions for each in run.episodes.order_by("index")]


def losses(run):
    return list(run.metrics.filter(name="loss").order_by("step").values_list("step", flat=True))


def test_act_resumes_after_a_kill_and_every_checkpoint_is_registered(python):
    run = launch("train", SMALL | {"small_act": True, "steps": 60, "save_every": 20, "name": "act"}, inline=True)
    with workers(run):
        wait_until(lambda: run.checkpoints.exists() or run.log.filter(text__startswith="Traceback").exists(), 300)
        next(each for each in run_processes() if "rollyard.shims.lerobot_train" in command_of(each)).kill()
    assert (run.status, run.error) == ("succeeded", "")
    assert run.log.filter(text__startswith="Resuming from step").exists()
    assert list(run.checkpoints.order_by("step").values_list("name", flat=True)) == ["act@20", "act@40", "act"]
    assert losses(run) == list(range(5, 61, 5))
    statistics = Checkpoint.objects.get(name="act").info_json["statistics"]
    assert statistics["state"]["low"] <= [0, 0] and len(statistics["action"]["high"]) == 2
    assert len(executed_actions("act")) == 2


def test_a_policy_with_a_history_is_served_step_by_step_and_repeats(python):
    options = "down_dims=[16,32] num_inference_steps=2 drop_n_last_frames=0"
    options += " use_group_norm=true pretrained_backbone_weights=null"
    run = run_now("train", **SMALL, policy_type="diffusion", options=options, steps=5, name="diffusion")
    assert run.status == "succeeded", run.error
    first, again = executed_actions("diffusion"), executed_actions("diffusion")
    np.testing.assert_array_equal(np.concatenate(first), np.concatenate(again))
    assert not np.array_equal(first[0][:3], first[1][:3])


@pytest.mark.parametrize("python", ["lerobot-0.7"], indirect=True)
def test_two_hosts_train_together_and_vla_evals_server_acts_as_our_shim_does(python):
    run = launch("train", SMALL | {"small_act": True, "steps": 10, "hosts": 2, "name": "act"}, inline=True)
    with workers(run, 2):
        pass
    assert (run.status, run.error, losses(run)) == ("succeeded", "", [5, 10])
    assert run.log.filter(text__contains="4 x 2").exists()
    with vla_eval_server(python, storage().local_path(run.checkpoints.get().path) / "weights/pretrained_model") as url:
        theirs = executed_actions(url, protocol="vla_eval")
    np.testing.assert_allclose(np.concatenate(theirs), np.concatenate(executed_actions("act")), atol=1e-5)


@pytest.mark.parametrize("python", ["lerobot-0.7"], indirect=True)
def test_a_base_with_other_cameras_is_fine_tuned_and_served_as_lerobot_itself_infers(python, tmp_path):
    run_now("collect", benchmark="metaworld/reach", episodes=1, frame_stride=1, name="reaches")
    specs = Dataset.objects.get(name="reaches").typed_specs
    run_in("lerobot-0.7", HERE / "lerobot_base.py", tmp_path / "base", specs.state.size, 4, scratch=tmp_path)
    form = SMALL | {"dataset": "reaches", "cameras": "wrist,corner", "pretrained": str(tmp_path / "base")}
    training = run_now("train", **form, steps=2, name="tuned")
    assert (training.status, training.error) == ("succeeded", "")
    weights = storage().local_path(training.checkpoints.get().path) / "weights/pretrained_model"
    assert json.loads((weights / "train_config.json").read_text())["rename_map"] == {
        "observation.images.wrist": "observation.images.camera1",
        "observation.images.corner": "observation.images.camera2",
    }

    run = run_now("evaluate", policy="tuned", benchmark="metaworld/reach", episodes=1, max_steps=4)
    assert (run.status, run.error, run.result["errors"]) == ("succeeded", "", 0)
    assert not run.log.filter(text__contains="could not be warmed up").exists()
    recorded = Recording(storage().local_path(run.episodes.get().path))
    seen = {f"observation.images.{camera}": next(recorded.frames(camera))[1] for camera in specs.camera_names}
    np.savez(case := tmp_path / "case.npz", **seen, **{"observation.state": recorded.states[0]})
    run_in("lerobot-0.7", HERE / "lerobot_own_infer.py", weights, case, scratch=tmp_path)
    np.testing.assert_allclose(recorded.stream("chunk")[1][0], np.load(case)["chunk"], atol=1e-5)


@pytest.mark.parametrize("python", ["lerobot-0.7"], indirect=True)
@pytest.mark.parametrize("hosts", [1, 2])
def test_each_gpu_of_each_host_gets_a_process(python, set_up, hosts):
    """With no GPU here, the recipe is given the number that a slot with two would fill in."""
    shipped = config.find("lerobot", "train")
    command = shipped.train.model_dump(mode="json", exclude_none=True)["command"]
    command[command.index("--processes={gpus}")] = "--processes=2"
    set_up(lerobot={"python": python, "environment": shipped.environment, "train": {"command": command}})
    run = launch("train", SMALL | {"small_act": True, "steps": 5, "hosts": hosts, "name": "act"}, inline=True)
    with workers(run, hosts):
        pass
    assert (run.status, run.error, losses(run)) == ("succeeded", "", [5])
    assert run.log.filter(text__contains=f"4 x {2 * hosts}").exists()


@contextmanager
def vla_eval_server(python, checkpoint):
    with closed_port() as port:
        settings = ["--args.policy_type=act", f"--args.checkpoint={checkpoint}", "--args.device=cpu"]
    command = [python, "-m", "vla_eval.model_servers.lerobot", "--host=127.0.0.1", f"--port={port}", *settings]
    with subprocess.Popen(command, env=os.environ | OFFLINE | {"PYTHONPATH": ""}) as server:
        try:
            wait_until(lambda: server.poll() is not None or listens(port), 200)
            yield f"ws://127.0.0.1:{port}"
        finally:
            server.kill()
