"""Benchmarks on somebody else's env server, and Positronic's client on ours."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import positronic
import pytest
from django.core.management import call_command
from positronic.simulator.env_server import protocol
from positronic.simulator.env_server.client import EnvConnection
from websockets.sync.server import serve

from jobs.catalog import benchmarks
from jobs.launch.launching import launch
from jobs.queue import claims
from jobs.storage import storage
from rollyard import codec
from rollyard.env.handler import RequestHandler
from rollyard.recording import Recording
from simulators.remote.adapter import Remote
from simulators.remote.entry import RemoteConfig
from tests import ROOT
from tests.simulators.serving import served
from tests.support.helpers import closed_port, constant, external_server, run_now, wait_until
from tests.support.peers.environments import python_of

SLIDER = {"tasks": "slide", "spec": '{"room": "lab"}', "token": '{"lights": "on"}', "control": "joint_vel"}


@contextmanager
def listening(*command, **settings):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def is_open():
        assert server.poll() is None
        with socket.socket() as probe:  # a websocket would use up the server's one slot
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*map(str, command), str(port)], env=os.environ | settings) as server:
        try:
            wait_until(is_open, 200)
            yield f"ws://127.0.0.1:{port}"
        finally:
            server.kill()


def slider():
    return listening(sys.executable, Path(__file__).with_name("positronic_slider.py"))


@pytest.mark.usefixtures("runs_in_process")
def test_we_evaluate_against_positronics_server(home):
    with slider() as url, external_server(constant([0.1, 1], 4)) as (policy, requests):
        benchmarks.define("remote", {"name": "theirs"}, {"url": url, **SLIDER})
        run = run_now("evaluate", benchmark="theirs", policy=policy, episodes=3)
    assert (run.error, run.result["successes"], run.fingerprint["horizon"]) == ("", 3, 10)
    assert [each.steps for each in run.episodes.all()] == [5] * 3
    assert len({each.start_hash for each in run.episodes.all()}) == 3
    assert set(requests[1]) == {"observation/image", "observation/state", "prompt"}
    joint, grip = requests[1]["observation/state"]
    assert (joint - requests[0]["observation/state"][0], grip) == (pytest.approx(0.4), 1)

    # Parity: Positronic's own client rolls out the first episode.
    ours = Recording(storage().local_path(run.episodes.get(index=0).path))
    with slider() as url, closing(EnvConnection("127.0.0.1", int(url.rpartition(":")[2]), connect_deadline=5)) as env:
        frames = [env.reset({"room": "lab", "lights": "on", "seed": ours.info.key.reset_seed() % 2**32})]
        while not frames[-1].get("done"):
            frames.append(env.step(protocol.single_arm_action({"type": "joint_vel", "dq": np.float32([0.1])}, 1.0)))
    assert frames[-1]["success"]
    np.testing.assert_array_equal(ours.column("sim_state"), [frame["obs"]["sim_state"] for frame in frames])
    for request, frame in zip(requests, frames[::4], strict=False):
        np.testing.assert_array_equal(request["observation/image"], frame["obs"]["front"])


@pytest.mark.usefixtures("runs_in_process")
def test_we_evaluate_against_one_of_our_own_servers(home):
    with served("toy") as url:
        benchmarks.define("remote", {"name": "far"}, {"url": url, "tasks": "goal-at-20, never"})
        run = run_now("evaluate", benchmark="far", policy="zero", episodes=1)
    assert sorted(run.episodes.values_list("task", "outcome", "steps")) == [
        ("goal-at-20", "success", 20),
        ("never", "failure", 20),
    ]


@pytest.mark.usefixtures("runs_in_process")
def test_the_manuals_minimal_server_works_as_it_is_printed(home, tmp_path):
    section = (ROOT / "docs/protocols.md").read_text().partition("### A minimal server")[2]
    script, command = (re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1] for language in ("python", "sh"))
    (tmp_path / "server.py").write_text(script)

    def homewards(request):
        return {"actions": np.clip(-10 * request["observation/state"], -1, 1)[None]}

    with (
        listening(sys.executable, "-I", tmp_path / "server.py") as url,
        external_server(homewards) as (policy, requests),
    ):
        call_command(*shlex.split(command.replace("ws://127.0.0.1:8002", url))[1:])
        run = run_now("evaluate", benchmark="point", policy=policy, episodes=2)
    assert (run.error, run.result["successes"], requests[0]["prompt"]) == ("", 2, "move to the origin")
    assert requests[0]["observation/image"].sum() == 3 * 255


@pytest.mark.parametrize("with_specs", [False, True], ids=["", "specs"])
@pytest.mark.parametrize("extensions", ["", "render", "render observe"])
def test_a_server_may_have_any_of_the_extensions(extensions, with_specs):
    rendered = []

    def talk(connection):
        steps = 0
        for request in map(codec.decode, connection):
            steps += request["cmd"] == "step"
            seen = {"state": [steps]}
            if request["cmd"] != "tasks" and ("render" not in extensions or request.get("render", ["top"])):
                seen["top"] = np.full((4, 6, 3), steps, np.uint8)
                rendered.append(steps)
            meta = {"specs": {"cameras": [{"name": "top", "height": 4, "width": 6}]}} if with_specs else {}
            reply = {"tasks": [{"name": "t"}], "obs": seen, "meta": meta, "control_dt": 0.1, "done": False}
            unknown = request["cmd"] == "observe" and "observe" not in extensions
            connection.send(codec.encode({"error": "unknown command"} if unknown else reply))

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = RemoteConfig(url=f"ws://127.0.0.1:{server.socket.getsockname()[1]}", tasks="t", action_size=1)
        with closing(Remote(config.model_dump())) as simulator:
            handler = RequestHandler(simulator)
            handler.answer({"cmd": "reset", "token": {"task": "t", "seed": 0, "max_steps": 5}, "render": []})
            seen = handler.answer({"cmd": "step", "actions": np.zeros((3, 1))})["frames"][-1]["obs"]
    assert (seen["state"].tolist(), seen["top"].shape, seen["top"].max()) == ([3], (4, 6, 3), 3)
    assert rendered == ([3] if with_specs and "observe" in extensions else [0, 1, 2, 3])


@pytest.mark.usefixtures("runs_in_process")
def test_a_wrong_address_or_task_fails_the_run_by_name(home):
    with slider() as url, closed_port() as port:
        nobody = f"ws://127.0.0.1:{port}"
        for name, config, cause in (
            ("nobody", {"url": nobody}, f"Cannot reach the env server at {nobody}"),
            ("typo", {"url": url, "tasks": "slid"}, "has no task 'slid'. It has: slide"),
        ):
            benchmarks.define("remote", {"name": name}, SLIDER | config)
            assert cause in run_now("evaluate", benchmark=name, policy="zero", episodes=1).error


def test_only_one_worker_at_a_time_gets_an_external_server(home):
    benchmarks.define("remote", {"name": "theirs"}, {"url": "ws://never.invalid", **SLIDER})
    for benchmark, shared in (("theirs", False), ("toy/point", True)):
        run = launch("evaluate", {"benchmark": benchmark, "policy": "zero", "episodes": 3}, inline=True)
        assert [bool(claims.claim_next(run.pk, worker)) for worker in ("first", "second")] == [True, shared]


@pytest.mark.slow
def test_we_evaluate_against_positronics_libero_server(home, tmp_path):
    folder, task = Path(positronic.__path__[0], "simulator"), "put_the_bowl_on_the_plate"
    command = [python_of("libero-bundled"), folder / "libero/env.py", "--host", "127.0.0.1", "--port"]
    with (
        listening(*command, PYTHONPATH=str(folder / "env_server"), LIBERO_CONFIG_PATH=str(tmp_path)) as url,
        external_server(constant([0, 0, 0.02, 0, 0, 0, 1], 5)) as (policy, requests),
    ):
        config = {
            "url": url,
            "tasks": task,
            "spec": json.dumps({"suite": "libero_goal"}),
            "token": json.dumps({"camera_resolution": 64, "control_mode": "ee"}),
            "control": "cartesian_delta",
            "state": "eef_pos, grip",
            "done_is_success": True,
        }
        benchmarks.define("remote", {"name": "theirs", "max_steps": 11}, config)
        run = run_now("evaluate", benchmark="theirs", policy=policy, episodes=2)
    assert (run.error, run.result["failures"], requests[0]["prompt"]) == ("", 2, "put the bowl on the plate")
    moved = requests[2]["observation/state"] - requests[0]["observation/state"]
    assert (moved[2] > 0.02, np.abs(moved[:2]).max() < 0.01, moved[3] > 0.5) == (True, True, True)


@pytest.mark.slow
@pytest.mark.parametrize(("simulator", "task"), [("robosuite", "Lift"), ("libero", "goal-0")])
def test_positronics_client_drives_our_arm(simulator, task):
    with served(simulator, resolution=32) as url:
        host, port = url.removeprefix("ws://").split(":")
        with closing(EnvConnection(host, int(port), connect_deadline=5)) as env:
            target = env.reset({"task": task, "seed": 0})["obs"][protocol.OBS_JOINT_POS] - np.eye(7)[0] * 0.2
            command = {protocol.COMMAND_TYPE: protocol.JOINT_POS, protocol.COMMAND_JOINT_POS: target}
            *_, last = [env.step(protocol.single_arm_action(command, 1.0)) for _ in range(10)]
            with pytest.raises(RuntimeError, match="unknown command type 'wave'"):
                env.step(protocol.single_arm_action({"type": "wave"}, 0.0))
    np.testing.assert_allclose(last["obs"][protocol.OBS_JOINT_POS], target, atol=2e-3)
    assert (last["obs"][protocol.OBS_GRIP] > 0.9, last["obs"]["wrist"].shape) == (True, (32, 32, 3))
