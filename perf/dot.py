"""A hand that moves towards a dot. NumPy draws it, so models can be checked on a host that cannot render."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollyard.env import protocol
from rollyard.env.base import Scene, Simulator, Transition
from rollyard.env.resets import camera_specs, hash_of

ADAPTER, TASK = "perf.dot:Dot", "reach"
_PROMPT, _STEP_LIMIT, _SPEED = "reach the dot", 32, 0.03
_JOINTS = [f"joint_{number}" for number in range(7)]  # an arm's number, since rounding errors add up over them


class Dot(Simulator):
    def __init__(self, config: dict[str, Any]) -> None:
        self._side = config["resolution"]

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [{protocol.NAME: TASK, protocol.PROMPT: _PROMPT}]

    def reset(self, token: dict[str, Any]) -> Scene:
        dot = np.random.default_rng(token[protocol.SEED]).uniform(0.3, 0.9, 2)
        self._hand, self._goal = np.zeros(len(_JOINTS)), np.resize(dot, len(_JOINTS))
        specs = {
            "cameras": camera_specs({"front": (self._side, self._side)}),
            "state": {"names": _JOINTS},
            "action": {"names": _JOINTS, "low": [-1.0] * len(_JOINTS), "high": [1.0] * len(_JOINTS)},
            "control_dt": 0.05,
        }
        return Scene(_PROMPT, specs, _STEP_LIMIT, hash_of(self._goal), {"simulator": "dot"})

    def step(self, action: np.ndarray) -> Transition:
        self._hand += _SPEED * np.clip(action, -1, 1)
        return Transition(goal_met=bool(np.abs(self._goal - self._hand).max() < _SPEED))

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        pixels, radius = np.zeros((self._side, self._side, 3), np.uint8), self._side // 16
        for channel, place in enumerate((self._goal, self._hand)):
            column, row = (self._side * np.clip(place[:2], 0.1, 0.9)).astype(int)
            pixels[row - radius : row + radius, column - radius : column + radius, channel] = 255
        return {protocol.STATE: self._hand.astype(np.float32), **dict.fromkeys(cameras, pixels)}

    def expert_action(self) -> np.ndarray:
        return np.clip(5 * (self._goal - self._hand), -1, 1).astype(np.float32)
