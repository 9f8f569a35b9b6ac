"""What the native scripts share: the evaluation loop of OpenPI's examples, and its picture size."""

import json
import sys

import numpy as np
from PIL import Image

CHUNKS, RESULT, EPISODE = np.load(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])


def padded(pixels, side=224):
    ratio = max(pixels.shape[:2]) / side
    size = int(pixels.shape[1] / ratio), int(pixels.shape[0] / ratio)
    square = Image.new("RGB", (side, side))
    square.paste(
        Image.fromarray(np.ascontiguousarray(pixels)).resize(size, Image.BILINEAR), [(side - n) // 2 for n in size]
    )
    return np.asarray(square)


def roll_out(request, physics, step, execute):
    """`step` returns (won, over). Every step is rendered by the simulator, or by `request`, as it would be natively."""
    saved, states, won = {}, [physics()], False
    for number in range(EPISODE["steps"]):
        seen = request()
        if number % execute == 0:
            saved |= {f"{number // execute}:{key}": value for key, value in seen.items()}
        won, over = step(CHUNKS[number // execute, number % execute])
        states.append(physics())
        if won or over:
            break
    np.savez(RESULT, physics=np.array(states), won=won, **saved)


def integration_state(model, data):
    import mujoco

    state = np.zeros(mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION))
    mujoco.mj_getState(model, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
    return state


def panda_state(seen):
    *axis, w = seen["robot0_eef_quat"]
    w = min(1.0, max(-1.0, w))
    turn = np.array(axis) * 2 * np.arccos(w) / np.sqrt(1 - w * w)
    return np.concatenate([seen["robot0_eef_pos"], turn, seen["robot0_gripper_qpos"]]).astype(np.float32)
