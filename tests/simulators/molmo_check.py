"""Runs in MolmoSpaces' virtualenv: all that loads without a scene. No socket may be opened."""

import json
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def refuse(*arguments):
    raise AssertionError("this check must stay offline")


socket.socket.connect = socket.getaddrinfo = refuse

from molmo_spaces import molmo_spaces_constants  # noqa: E402

# One import downloads the assets, and reads two lists of textures from them.
molmo_spaces_constants.get_resource_manager = lambda: None
(textures := molmo_spaces_constants.ASSETS_DIR / "objects/thor").mkdir(parents=True, exist_ok=True)
for name in ("material-database.json", "material_to_textures.json"):
    (textures / name).write_text("{}")

from simulators.molmospaces import adapter  # noqa: E402, I001
from molmo_spaces.env.env import CPUMujocoEnv  # noqa: E402
from molmo_spaces.evaluation.benchmark_schema import load_all_episodes  # noqa: E402
from molmo_spaces.evaluation.configs.evaluation_configs import PiPolicyEvalConfig  # noqa: E402
from molmo_spaces.evaluation.eval_main import determine_task_horizon  # noqa: E402
from molmo_spaces.policy.learned_policy.pi_policy import PI_Policy  # noqa: E402
from molmo_spaces.tasks.pick_task import PickTask  # noqa: E402

folder, exchange = Path(sys.argv[1]), sys.argv[2]
episodes, theirs, ours = load_all_episodes(folder), PiPolicyEvalConfig(), adapter.experiment(3)
for name in ("policy_dt_ms", "ctrl_dt_ms", "sim_dt_ms", "robot_config"):
    assert getattr(ours, name) == getattr(theirs, name), name
assert all(map(callable, (PickTask._apply_action, PickTask.judge_success, CPUMujocoEnv.render_rgb_frame)))
assert adapter.MolmoSpaces({"folder": str(folder), "episodes": ""}).tasks({})[0]["name"] == "episodes"

given = np.load(exchange)
policy = SimpleNamespace(
    task=SimpleNamespace(get_task_description=lambda: "Pick up the Cup"),
    grasping_type=theirs.policy_config.grasping_type,
    grasping_threshold=theirs.policy_config.grasping_threshold,
)
seen = {
    "qpos": {"arm": given["state"][:7], "gripper": [given["state"][7] * adapter._CLOSED_RADIANS]},
    "exo_camera_1": given["exterior"],
    "wrist_camera": given["wrist"],
}
actions = [PI_Policy.model_output_to_action(policy, row) for row in given["chunk"][: theirs.policy_config.chunk_size]]
rows = [np.r_[each["arm"], each["gripper"] / adapter._CLOSED_COMMAND] for each in actions]
np.savez(exchange, actions=rows, **PI_Policy.obs_to_model_input(policy, seen))
timed = all("task_horizon_sec" in each.task for each in episodes)
order = [[each.house_index, each.language.task_description] for each in episodes]
print(
    json.dumps(
        {"order": order, "horizon": determine_task_horizon(episodes, None, theirs.policy_dt_ms) if timed else None}
    )
)
