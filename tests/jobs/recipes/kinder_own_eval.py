"""In kinder-openpi's virtualenv, with none of Rollyard's code: its scripts/eval.py on recorded observations.

The script's two sockets are replaced, by the recording and by the fork's own policy with the given noise.
"""

import json
import runpy
import sys
from unittest import mock

import cv2
import numpy as np
from kinder_openpi.policies.policy_config_adapter import create_trained_policy
from kinder_openpi.training.config import get_config

checkpoint, case, prompt = sys.argv[1], dict(np.load(sys.argv[2])), sys.argv[3]
policy = create_trained_policy(get_config("pi05_kinder_finetune"), checkpoint)
requests, actions = [], []


def observation(step):
    """In 3-D the script sends the wrist's frame only for this form, in which the state comes in three parts."""
    state, encoded = case["states"][step], lambda camera: cv2.imencode(".png", case[camera][step])[1]
    if "wrist" not in case:
        return {"image": encoded("base"), "robot_state": state}
    parts = dict(zip(("base_pose", "arm_qpos", "gripper_pos"), np.split(state, [3, 10]), strict=True))
    return {"base_image": encoded("base"), "wrist_image": encoded("wrist"), **parts}


def infer(request):
    requests.append(request)
    return policy.infer(request, noise=case["noise"][len(requests) - 1])


def execute(reply):
    reply["action"].pop("inference_time", None)
    actions.append(np.concatenate(list(reply["action"].values())).tolist())


steps = len(case["states"])
simulator = mock.Mock(recv_pyobj=iter({"obs": observation(step)} for step in range(steps)).__next__, send_pyobj=execute)
with (
    mock.patch("zmq.Context", return_value=mock.Mock(socket=lambda _: simulator)),
    mock.patch("openpi_client.websocket_client_policy.WebsocketClientPolicy", return_value=mock.Mock(infer=infer)),
    mock.patch("builtins.input", return_value="n"),
):
    script = runpy.run_path("scripts/eval.py")
    script["main"](script["Args"](max_timesteps=steps, instruction=prompt))

first = policy.infer(requests[0], noise=case["noise"][0])["actions"]
requests[0]["observation"].pop("left_wrist_0_rgb", None)
blind = policy.infer(requests[0], noise=case["noise"][0])["actions"]
print(json.dumps({"actions": actions, "first_chunk": first.tolist(), "without_the_wrist": blind.tolist()}))
