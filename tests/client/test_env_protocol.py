from contextlib import closing

import numpy as np
import psutil
import pytest
from positronic.simulator.env_server.client import EnvConnection

from jobs.processes.servers import ServerFailed, start_env_server
from simulators.client import EnvClient, SimulatorError, SimulatorLost
from tests.support.helpers import serving

TOKEN = {"task": "never", "seed": 1}


def test_positronics_own_client_drives_serve_sim(own_home):
    with serving("serve_sim", "metaworld", "--config", '{"resolution": 48}', env=own_home) as port:
        peer = EnvConnection("127.0.0.1", port, connect_deadline=5)
        assert len({task["name"] for task in peer.tasks({})}) == 50
        first = peer.reset({"task": "reach", "seed": 3, "max_steps": 2})
        assert (first["meta"]["task"], first["control_dt"], first["robot_meta"]) == ("reach the goal", 0.0125, {})
        assert first["obs"]["corner"].shape == (48, 48, 3)
        replies = [peer.step([0, 0, 1, 0]) for _ in range(2)]
        assert [(reply["done"], reply["success"]) for reply in replies] == [(False, False), (True, False)]
        assert replies[1]["obs"]["state"][2] > first["obs"]["state"][2]
        peer.close()


def test_only_what_is_asked_for_is_rendered(toy):
    toy.reset(TOKEN)
    frames = toy.step(np.zeros((5, 2))) + toy.step(np.zeros((5, 2)), ["front"])
    assert [len(frame.images) for frame in frames] == [0] * 9 + [1]
    assert frames[-1].sim_state[-1] == 1  # the toy counts its renders there


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"cmd": "dance"}, "unknown command 'dance'"),
        ({"cmd": "step", "action": [0.0, np.nan]}, "NaN"),
        ({"cmd": "step", "action": [0.0]}, "must be 2 numbers"),
        ({"cmd": "step", "action": {"robot_command": {}}}, "must be 2 numbers"),
        ({"cmd": "observe", "render": ["back"]}, "cameras: front"),
        ({"cmd": "reset", "token": {**TOKEN, "max_steps": 0}}, "positive whole number"),
        ({"cmd": "reset", "token": {**TOKEN, "max_steps": float("inf")}}, "positive whole number"),
        ({"cmd": "reset", "token": {**TOKEN, "success_rule": "mostly"}}, "'mostly'"),
    ],
)
def test_a_bad_request_is_explained_and_the_connection_survives(toy, request_, cause):
    toy.reset(TOKEN)
    with pytest.raises(SimulatorError, match=cause):
        toy._ask(request_)
    assert toy.reset(TOKEN).prompt == "do never"


def test_stepping_needs_an_episode_under_way(toy):
    with pytest.raises(SimulatorError, match="reset first"):
        toy.step(np.zeros((1, 2)))
    toy.reset(TOKEN)
    assert len(toy.step(np.zeros((30, 2)))) == 20
    with pytest.raises(SimulatorError, match="episode is over"):
        toy.step(np.zeros((1, 2)))


def test_a_server_that_dies_while_starting_shows_its_error(monkeypatch):
    monkeypatch.setenv("TOY_REFUSES", "the licence has expired")
    with closing(start_env_server("toy_simulator:Toy", {})) as server, pytest.raises(ServerFailed, match="licence"):
        EnvClient(server.url)


def test_a_hung_simulator_is_given_up_at_the_deadline():
    with closing(start_env_server("toy_simulator:Toy", {"height": 8, "width": 8})) as server:
        client = EnvClient(server.url, timeout=0.3)
        psutil.Process(server._process.pid).children()[0].suspend()  # below its keeper
        with pytest.raises(SimulatorLost, match=r"no answer in 0\.3 s"):
            client.reset(TOKEN)
