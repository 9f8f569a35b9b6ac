"""ARRAYS FILE…: steps LIBERO's own environment on these tasks, and saves rows as OpenVLA's RLDS datasets hold them."""

import os
import sys

import numpy as np
from libero.libero import get_libero_path
from libero.libero.envs import OffScreenRenderEnv
from robosuite.utils.transform_utils import quat2axisangle

EPISODES, STEPS = 2, 12


def rows(file):
    path = os.path.join(get_libero_path("bddl_files"), f"{file}.bddl")
    env = OffScreenRenderEnv(bddl_file_name=path, camera_heights=256, camera_widths=256)
    for episode in range(EPISODES):
        env.seed(episode)
        env.reset()
        for _ in range(10):
            seen = env.step([0.0] * 6 + [-1.0])[0]
        random = np.random.default_rng(episode)
        for step in range(STEPS):
            action = np.r_[random.uniform(-0.6, 0.6, 6), 1 if step > STEPS / 2 else -1]
            pose = seen["robot0_eef_pos"], quat2axisangle(seen["robot0_eef_quat"].copy())
            yield {
                "image": seen["agentview_image"][::-1, ::-1],
                "wrist_image": seen["robot0_eye_in_hand_image"][::-1, ::-1],
                "state": np.float32(np.concatenate([*pose, seen["robot0_gripper_qpos"]])),
                "actions": np.float32(action),
                "task": os.path.basename(file).replace("_", " "),
                "is_last": step == STEPS - 1,
            }
            seen = env.step(action)[0]
    env.close()


if __name__ == "__main__":
    every = [row for file in sys.argv[2:] for row in rows(file)]
    np.savez(sys.argv[1], **{key: [row[key] for row in every] for key in every[0]})
