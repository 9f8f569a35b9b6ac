"""The request keys that foreign policies expect, by the data that they were trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodes.specs import Specs
from policies.base import Observation
from policies.serving import openpi
from policies.transforms import resize_with_padding

_SIDE = 224


@dataclass(frozen=True)
class Layout:
    request: Callable[[Observation, Sequence[str]], dict[str, Any]]  # given the cameras that `cameras` chose
    cameras: Callable[[Specs], Sequence[str]]  # raises ValueError if the benchmark does not fit
    execute: int | None = None  # as in the layout's own evaluation script
    actions: Callable[[np.ndarray], np.ndarray] = lambda chunk: chunk


def _rollyard(seen: Observation, cameras: Sequence[str]) -> dict[str, Any]:
    keys = openpi.camera_keys(cameras)
    frames = {keys[camera]: pixels for camera, pixels in seen.images.items()}
    return frames | {openpi.STATE: seen.state, openpi.PROMPT: seen.prompt}


def _libero(seen: Observation, cameras: Sequence[str]) -> dict[str, Any]:
    # OpenPI turns the upside-down render by 180°, which is the upright picture mirrored.
    frames = {
        key: resize_with_padding(np.ascontiguousarray(seen.images[camera][:, ::-1]), _SIDE)
        for camera, key in openpi.camera_keys(cameras).items()
    }
    return frames | {openpi.STATE: seen.state, openpi.PROMPT: seen.prompt}


def _droid(seen: Observation, cameras: Sequence[str]) -> dict[str, Any]:
    exterior, wrist = (resize_with_padding(seen.images[camera], _SIDE) for camera in cameras)
    return {
        "observation/exterior_image_1_left": exterior,
        "observation/wrist_image_left": wrist,
        "observation/joint_position": seen.state[:7],
        "observation/gripper_position": seen.state[7:],
        openpi.PROMPT: seen.prompt.lower(),
    }


def _droid_actions(chunk: np.ndarray) -> np.ndarray:
    return np.column_stack([chunk[:, :-1], chunk[:, -1] > 0.5]).astype(np.float32)


def _droid_cameras(specs: Specs) -> Sequence[str]:
    if specs.state.names[-1:] != ("grip",):
        raise ValueError("a state of seven joints and the grip")
    return _two_cameras_and_eight_values(specs)


def _two_cameras_and_eight_values(specs: Specs) -> Sequence[str]:
    if len(specs.cameras) < 2 or specs.state.size != 8:
        raise ValueError("an exterior camera, a wrist camera and 8 state values")
    return specs.camera_names[:2]


def _kinder(keys: dict[str, str]) -> Layout:
    def request(seen: Observation, cameras: Sequence[str]) -> dict[str, Any]:
        frames = {keys[camera]: resize_with_padding(seen.images[camera], _SIDE) for camera in cameras}
        return {"observation": frames | {"state": seen.state}, openpi.PROMPT: seen.prompt, "batch_size": None}

    def cameras(specs: Specs) -> Sequence[str]:
        if "base" not in specs.camera_names:
            raise ValueError("a camera named base")
        return [camera for camera in keys if camera in specs.camera_names]

    return Layout(request, cameras, execute=8)


LAYOUTS = {
    "rollyard": Layout(_rollyard, lambda specs: specs.camera_names),
    "libero": Layout(_libero, _two_cameras_and_eight_values, execute=5),
    "droid": Layout(_droid, _droid_cameras, execute=8, actions=_droid_actions),
    "kinder": _kinder({"base": "base_0_rgb", "overview": "right_wrist_0_rgb"}),
    "kinder_wrist": _kinder({"base": "base_0_rgb", "wrist": "left_wrist_0_rgb", "overview": "right_wrist_0_rgb"}),
}
