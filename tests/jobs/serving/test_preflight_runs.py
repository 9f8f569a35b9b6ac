"""Policies whose actions or cameras do not fit the benchmark, and waiving a check."""

import importlib
import sys
import threading
from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from django.apps import apps
from openpi_client import msgpack_numpy
from websockets.sync.server import serve

from jobs.catalog import benchmarks
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Run
from policies.base import PolicyUnusable
from policies.samples import fine_tuning_problem, mixing_problem
from policies.serving.layouts import LAYOUTS
from rollyard.keys import EpisodeKey
from rollyard.policy import websocket_server
from rollyard.specs import Specs
from tests.jobs.recipes.setting_up import write_recipes
from tests.support.helpers import remote, run_now
from tests.support.reading import board
from tests.support.scripted_servers import scripted, still
from tests.support.synthetic import checkpoint, recipe_info

pytestmark = pytest.mark.usefixtures("runs_in_process")
TOY = {"benchmark": "toy/never", "episodes": 1, "max_steps": 2}
FRANKA_AT_REST = np.array([0, -0.63, 0, -2.51, 0, 1.88, 0])


def toy_specs(action=("dx", "dy"), control_dt=0.05):
    cameras = [{"name": "front", "height": 32, "width": 32}]
    return {"cameras": cameras, "state": {"names": ["x", "y"]}, "action": {"names": action}, "control_dt": control_dt}


def findings(run, verdict):
    return {check["name"]: check["detail"] for check in run.preflight if check["verdict"] == verdict}


RELAY = """
import socket, sys, threading
def copy(source, target):
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(sys.argv[2])))
    for pair in (ends, ends[::-1]):
        threading.Thread(target=copy, args=pair).start()
"""


@pytest.fixture
def with_statistics(tmp_path, monkeypatch):
    """Gives a recipe's checkpoint whose server passes everything on to a scripted one."""

    def make(server, low, high, layout="rollyard"):
        serve = {"command": ["-c", RELAY, "{port}", str(server.port)]}
        recipe = {"python": sys.executable, "checkpoints": {"finished": ["done"]}, "serve": serve}
        monkeypatch.setenv("ROLLYARD_RECIPES", str(write_recipes(tmp_path / "recipes.toml", relay=recipe)))
        own = {"mapping": LAYOUTS[layout].model_dump(mode="json"), "statistics": {"action": {"low": low, "high": high}}}
        made = checkpoint(f"lab-{server.port}")
        Checkpoint.objects.filter(pk=made.pk).update(info_json=recipe_info("relay") | own)
        return made.name

    return make


def test_one_check_is_waived_by_name_and_the_run_names_what_was_overruled(home, member):
    metadata = {"horizon": 8, "specs": toy_specs(("dy", "dx"), 0.1), "camera_keys": {"front": "image"}}
    with scripted(still, {"rollyard": metadata}) as server:
        partly = run_now("evaluate", policy=server.url, ignore_mismatch="control_rate, Images", **TOY)
        wholly = run_now("evaluate", policy=server.url, ignore_mismatch=True, **TOY)
    assert (partly.status, partly.waived, partly.params["ignore_mismatch"]) == ("failed", [], "Control rate, Image")
    assert "dy is value 1 for the policy and value 2 in the simulator" in partly.error and "Hz" not in partly.error
    assert (wholly.status, wholly.waived) == ("succeeded", ["Action size", "Control rate"])
    assert board(member, "toy/never")["rows"][0]["waived"] == wholly.waived


@pytest.mark.parametrize(
    ("given", "stored"),
    [("on", True), ("false", None), (False, None), (["image: wrist", "CAMERAS"], "Cameras, Image: wrist")],
)
def test_the_ways_to_write_a_waiver(records, given, stored):
    assert launch("evaluate", TOY | {"policy": "zero", "ignore_mismatch": given}).params["ignore_mismatch"] == stored


@pytest.mark.parametrize("given", ["control rat", "cameras: wrist", 7, {"a": 1}])
def test_a_waiver_that_names_no_check_is_refused(records, given):
    with pytest.raises(BadParameters, match=r"ignore_mismatch: .*true"):
        launch("evaluate", TOY | {"policy": "zero", "ignore_mismatch": given})


def test_stored_runs_get_the_names_of_the_checks_that_they_waived(records):
    checks = [{"name": "Image: wrist", "verdict": "mismatch"}, {"name": "Prompts", "verdict": "suspect"}]
    for flag in (True, False):
        Run.objects.create(kind="evaluate", params={"ignore_mismatch": flag}, preflight=checks)
    importlib.import_module("jobs.migrations.0011_stored_homes").name_waived_checks(apps, None)
    assert [run.waived for run in Run.objects.order_by("pk")] == [["Image: wrist"], []]


def test_the_same_names_in_another_order_cannot_be_mixed_or_fine_tuned():
    usual, swapped, renamed = (Specs(**toy_specs(names)) for names in [("dx", "dy"), ("dy", "dx"), ("a", "b")])
    assert "dx is value 1 in 'a' and value 2 in 'b'" in (mixing_problem({"a": usual, "b": swapped}) or "")
    assert "dx is value 1 in the checkpoint" in fine_tuning_problem(usual, "b", swapped)
    assert mixing_problem({"a": usual, "b": renamed}) is fine_tuning_problem(usual, "b", renamed) is None


@pytest.mark.parametrize(
    "hello",
    [{"observation_params": {"absolute_action": True}}, {"action_spec": {"position": {"format": "absolute_xyz"}}}],
)
def test_absolute_poses_are_refused_unless_the_benchmark_takes_them(hello):
    key = EpisodeKey(task="never", split="test", seed=0, index=0)
    with scripted(still, hello, "vla_eval") as server, closing(remote(server.url, protocol="vla_eval")) as policy:
        policy.session(key, Specs(**toy_specs(("x", "y", "z", "rx", "ry", "rz", "grip"))))
        with pytest.raises(PolicyUnusable, match=r"absolute poses .* as dx, dy"):
            policy.session(key, Specs(**toy_specs()))


def test_absolute_poses_are_executed_only_if_that_check_is_waived_by_name(home):
    with scripted(still, {"observation_params": {"absolute_action": True}}, "vla_eval") as server:
        stopped, waived = (
            run_now("evaluate", policy=server.url, protocol="vla_eval", ignore_mismatch=waiver, **TOY)
            for waiver in (True, "server requests")
        )
    assert (stopped.status, stopped.episodes.count()) == ("failed", 0) and "absolute poses" in stopped.error
    assert (waived.status, waived.waived) == ("succeeded", ["Server requests"])


def test_other_unmet_requests_of_a_vla_eval_server_show_in_the_preflight(home):
    asked = {"send_state": True, "send_wrist_image": True, "max_episode_steps": 160, "absolute_action": False}
    with scripted(still, {"observation_params": asked}, "vla_eval") as server:
        run = run_now("evaluate", policy=server.url, protocol="vla_eval", **TOY)
    assert run.status == "succeeded"
    assert "asks for send_wrist_image=True, max_episode_steps=160," in findings(run, "suspect")["Server requests"]


@contextmanager
def pi05_behind_the_shim(cameras, renamed):
    """The real shim. LeRobot takes gigabytes, so a mock stands in for it, with the fields of its π0.5 config."""
    import torch

    features = {f"observation.images.{name}": SimpleNamespace(shape=(3, 32, 32)) for name in cameras}
    features["observation.state"] = SimpleNamespace(shape=(2,))
    config = {"type": "pi05", "chunk_size": 4, "n_action_steps": 4, "n_obs_steps": 1, "empty_cameras": 1}
    lerobot = mock.MagicMock()
    lerobot.PreTrainedConfig.from_pretrained.return_value = SimpleNamespace(input_features=features, **config)
    before = mock.Mock(steps=[SimpleNamespace(rename_map=renamed)])
    lerobot.make_pre_post_processors.return_value = before, mock.Mock(return_value=torch.zeros(1, 4, 2))
    with mock.patch.dict(sys.modules, dict.fromkeys(["lerobot.configs.policies", "lerobot.policies.factory"], lerobot)):
        shim = importlib.import_module("rollyard.shims.lerobot_serve")
    loaded = shim.LoadedPolicy(mock.MagicMock())
    loaded.warm_up()
    assert before.call_count == 2  # so its blank requests reached the model
    with websocket_server.listen(lambda: nullcontext(shim.Connection(loaded)), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def test_a_camera_that_lerobot_would_mask_is_a_mismatch(home):
    with pi05_behind_the_shim(["front", "wrist", "empty_camera_0"], {}) as url:
        refused = run_now("evaluate", policy=url, layout="lerobot", **TOY)
        assert refused.status == "failed"
        waived = run_now("evaluate", policy=url, layout="lerobot", ignore_mismatch="cameras", **TOY)
    assert "Cameras: The policy needs observation.images.wrist; it would get observation.images.front" in refused.error
    assert (waived.result["failures"], waived.waived) == (1, ["Cameras"])

    fine_tuned = pi05_behind_the_shim(["base", "left"], {"observation.images.front": "observation.images.base"})
    with fine_tuned as url, closing(remote(url, layout="lerobot")) as policy:
        assert [check.verdict for check in policy.check_requests(Specs(**toy_specs()))] == ["ok"]


@contextmanager
def franka():
    """An env server whose arm takes joint positions, and never moves."""

    def talk(connection):
        picture = np.zeros((16, 16, 3), np.uint8)
        seen = {"joint_pos": FRANKA_AT_REST, "grip": 0.0, "exterior": picture, "wrist": picture}
        for _ in connection:
            reply = {"tasks": [{"name": "pick"}], "obs": seen, "meta": {}, "control_dt": 0.066, "done": False}
            connection.send(msgpack_numpy.packb(reply))

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def test_joint_velocities_are_not_executed_as_positions(home, with_statistics):
    def evaluated(action):
        with scripted(lambda server, request: np.tile([*action, 0], (15, 1))) as server:
            policy = with_statistics(server, [-0.8] * 7 + [0], [0.8] * 7 + [1], layout="droid")
            return run_now("evaluate", **TOY | {"policy": policy, "benchmark": "franka"})

    with franka() as url:
        benchmarks.define("remote", {"name": "franka"}, {"url": url, "tasks": "pick", "control": "joint_pos"})
        velocities = evaluated(np.full(7, 0.1))
        positions = evaluated(FRANKA_AT_REST + 0.1)  # OpenPI's position models keep statistics of offsets
    assert (velocities.status, positions.status) == ("failed", "succeeded")
    assert "q4 starts at -2.51" in velocities.error and "runs from -0.8 to 0.8" in velocities.error


@pytest.mark.parametrize(("action", "verdict"), [(200, "mismatch"), (0.5, "suspect")], ids=["raw", "transformed"])
def test_action_statistics_are_compared_with_the_action_space(home, with_statistics, action, verdict):
    with scripted(lambda server, request: [[0, action]]) as server:
        run = run_now("evaluate", policy=with_statistics(server, [-1, 90], [1, 400]), **TOY)
    assert "dy ran from 90 to 400; the benchmark takes -1 to 1" in findings(run, verdict)["Action range"]
    assert (run.status == "failed") == (verdict == "mismatch")
