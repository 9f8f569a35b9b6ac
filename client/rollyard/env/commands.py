"""The canonical arm commands: parsed from protocol messages, or from a policy's action vector."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollyard.env import protocol

_POSE_TYPES = (protocol.CARTESIAN, protocol.CARTESIAN_DELTA)
_ROTATION_TOLERANCE = 1e-3  # leaves room for float32 and for rounded decimals


@dataclass(frozen=True)
class ArmCommand:
    kind: str
    values: np.ndarray  # a pose is translation (3) and row-major rotation (9); joints are one each; `hold` has none
    grip: float  # 0 open, 1 closed

    @property
    def pose(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values[:3], self.values[3:].reshape(3, 3)

    def as_message(self) -> dict[str, Any]:
        field = protocol.COMMAND_FIELDS[self.kind]
        command = {protocol.TYPE: self.kind, **({field: self.values} if field else {})}
        return {protocol.ROBOT_COMMAND: command, protocol.TARGET_GRIP: self.grip}


def parse(action: dict[str, Any], joints: int) -> ArmCommand:
    if set(action) != {protocol.ROBOT_COMMAND, protocol.TARGET_GRIP}:
        raise ValueError(f"an arm's action has {protocol.ROBOT_COMMAND} and {protocol.TARGET_GRIP}, not {list(action)}")
    command = action[protocol.ROBOT_COMMAND]
    kind = command.get(protocol.TYPE) if isinstance(command, dict) else None
    if not isinstance(kind, str) or kind not in protocol.COMMAND_FIELDS:
        raise ValueError(f"unknown command type {kind!r}; known: {', '.join(protocol.COMMAND_FIELDS)}")
    field = protocol.COMMAND_FIELDS[kind]
    if unknown := [name for name in command if name not in (protocol.TYPE, protocol.MODE, field)]:
        raise ValueError(f"a {kind} command has no {unknown[0]!r}")
    if command.get(protocol.MODE) is not None:
        raise ValueError(f"the control law is fixed, so leave out {protocol.MODE!r}")
    grip = float(_numbers(np.ravel(action[protocol.TARGET_GRIP]), 1, protocol.TARGET_GRIP)[0])
    if not 0 <= grip <= 1:
        raise ValueError(f"{protocol.TARGET_GRIP} runs from 0 (open) to 1 (closed), not {grip:g}")
    values = _numbers(command.get(field), 12 if kind in _POSE_TYPES else joints, field) if field else np.zeros(0)
    checked = ArmCommand(kind, values, grip)
    if kind in _POSE_TYPES:
        rotation = checked.pose[1]
        if np.abs(rotation @ rotation.T - np.eye(3)).max() > _ROTATION_TOLERANCE or np.linalg.det(rotation) < 0:
            raise ValueError(f"the last nine numbers of {field} are no rotation matrix")
    return checked


def vector_spec(kind: str, joints: int) -> dict[str, Any]:
    """The action spec of a benchmark whose policies output this type of command."""
    names = ["x", "y", "z", "rx", "ry", "rz"] if kind in _POSE_TYPES else [f"q{n}" for n in range(1, joints + 1)]
    prefix = "d" if kind in (protocol.CARTESIAN_DELTA, protocol.JOINT_VEL) else ""
    return {"names": [*(prefix + name for name in names), protocol.GRIP]}


def from_vector(kind: str, vector: np.ndarray) -> ArmCommand:
    """A pose is a translation and a rotation vector here. The grip comes last."""
    values, grip = vector[:-1].astype(np.float64), float(np.clip(vector[-1], 0, 1))
    if kind in _POSE_TYPES:
        values = np.concatenate([values[:3], _rotation_matrix(values[3:]).ravel()])
    return ArmCommand(kind, values, grip)


def _rotation_matrix(vector: np.ndarray) -> np.ndarray:
    """Rodrigues' formula; a simulator's virtualenv may lack SciPy."""
    angle, cross = np.linalg.norm(vector), np.cross(np.eye(3), vector)
    return np.eye(3) + np.sinc(angle / np.pi) * cross + 0.5 * np.sinc(angle / (2 * np.pi)) ** 2 * cross @ cross


def _numbers(value: Any, size: int, name: str) -> np.ndarray:
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "fiu" or numbers.shape != (size,) or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be {size} finite {'numbers' if size > 1 else 'number'}")
    return numbers.astype(np.float64)
