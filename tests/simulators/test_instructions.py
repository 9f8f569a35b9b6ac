"""The instruction that an environment gives reaches the policy as its prompt."""

import threading
from contextlib import closing
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from openpi_client import msgpack_numpy
from websockets.sync.server import serve

from rollyard.env.handler import RequestHandler
from simulators.gymnasium.adapter import Gymnasium
from simulators.remote.adapter import Remote
from simulators.remote.entry import RemoteConfig

TEXT, POSITION = spaces.Text(24, charset="abcdefghijklmnopqrstuvwxyz "), spaces.Box(-9, 9, (2,))
SHAPES = {
    "flat": (spaces.Dict(instruction=TEXT, position=POSITION), lambda text, xy: {"instruction": text, "position": xy}),
    "nested": (
        spaces.Dict(agent=spaces.Tuple([TEXT, POSITION]), goal=spaces.Dict(mission=TEXT)),
        lambda text, xy: {"agent": ("tired", xy), "goal": {"mission": text}},
    ),
}


class Instructed(gymnasium.Env):
    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    action_space = POSITION

    def __init__(self, shape, render_mode):
        (self.observation_space, self._seen), self.render_mode = SHAPES[shape], render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._seen(["go left", "go right"][seed], np.float32([1, 2])), {}

    def step(self, action):
        return self._seen("now stop", np.float32([3, 4])), 0.0, False, False, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


gymnasium.register("Instructed-v0", Instructed, max_episode_steps=5)


@pytest.mark.parametrize("shape", SHAPES)
def test_gymnasium_text_is_the_prompt_and_no_part_of_the_state(shape):
    config = {
        "env_id": "Instructed-v0",
        "options": f'{{"shape": "{shape}"}}',
        "success": "terminated",
        "threshold": None,
    }
    handler = RequestHandler(Gymnasium(config))
    starts = [handler.answer({"cmd": "reset", "token": {"seed": seed}}) for seed in (0, 1)]
    assert [(each["meta"]["task"], each["obs"]["state"].tolist()) for each in starts] == [
        ("go left", [1, 2]),
        ("go right", [1, 2]),
    ]
    assert starts[0]["meta"]["start_hash"] != starts[1]["meta"]["start_hash"]
    stepped = handler.answer({"cmd": "step", "action": [0, 0]})
    assert (stepped["task"], stepped["obs"]["state"].tolist()) == ("now stop", [3, 4])


def test_an_env_servers_instruction_comes_from_its_task_record_and_may_change():
    def talk(connection):
        steps = iter([{}, {"task": "let go", "truth": {"gap": 0.5}}, {"meta": {"task": "back off"}}])
        for frame in connection:
            reply = {"obs": {"joint_pos": np.zeros(1), "grip": 0.0}, "control_dt": 0.1, "done": False}
            more = {"tasks": {"tasks": [{"name": "t1", "task": "open the drawer"}]}, "reset": {"meta": {}}}
            command = msgpack_numpy.unpackb(frame)["cmd"]
            connection.send(msgpack_numpy.packb(reply | (more.get(command) or next(steps))))

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = RemoteConfig(url=f"ws://127.0.0.1:{server.socket.getsockname()[1]}", tasks="t1", control="joint_pos")
        with closing(Remote(config.model_dump())) as simulator:
            handler, reset = (
                RequestHandler(simulator),
                {"cmd": "reset", "token": {"task": "t1", "seed": 0, "max_steps": 5}},
            )
            assert handler.answer(reset)["meta"]["task"] == "open the drawer"
            frames = [handler.answer({"cmd": "step", "action": [0, 0]}) for _ in range(3)]
            assert [each.get("task") for each in frames] == [None, "let go", "back off"]
            assert frames[1]["truth"] == {"gap": 0.5} and "task" not in handler.answer(reset)
