"""An arm in a MuJoCo scene: its grasp site in its base's frame, and the joints that a command asks for."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from rollyard.env import protocol
from rollyard.env.commands import ArmCommand

_ITERATIONS = 200
_DAMPING = 1e-4
_LONGEST_STRIDE = 0.2  # radians in one iteration
_SOLVED, _NEAR_ENOUGH = 1e-6, 1e-3  # metres and radians


def integration_state(model: Any, data: Any) -> np.ndarray:
    state = np.empty(mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION))
    mujoco.mj_getState(model, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
    return state


class Arm:
    """Computes on a copy of the physics data, so that asking changes nothing."""

    def __init__(self, model: Any, data: Any, joints: Sequence[int], site: int, base: int) -> None:
        """`joints`, `site` and the body `base` are ids in the model."""
        self._model, self._data, self._copy = model, data, mujoco.MjData(model)
        self._site, self._base = site, base
        self._positions, self.dofs = model.jnt_qposadr[list(joints)], model.jnt_dofadr[list(joints)]
        limited = model.jnt_limited[list(joints)].astype(bool)[:, None]
        self._low, self._high = np.where(limited, model.jnt_range[list(joints)], [-np.inf, np.inf]).T
        self._unreachable = False

    @property
    def joints(self) -> np.ndarray:
        return self._data.qpos[self._positions]

    def target(self, command: ArmCommand) -> np.ndarray:
        """Joint positions. A pose that cannot be reached holds the arm, and shows as `arm_error`."""
        joints, self._unreachable = self.joints, False
        if command.kind == protocol.HOLD:
            return joints
        if command.kind in (protocol.JOINT_POS, protocol.JOINT_VEL):
            wanted = command.values + (joints if command.kind == protocol.JOINT_VEL else 0)
            return np.clip(wanted, self._low, self._high)
        position, rotation = command.pose
        if command.kind == protocol.CARTESIAN_DELTA:
            now, turned = self._pose_at(joints)
            position, rotation = now + position, rotation @ turned
        solution = self._solve(position, rotation)
        self._unreachable = solution is None
        return joints if solution is None else solution

    def observation(self, grip: float) -> dict[str, np.ndarray]:
        position, rotation = self._pose_at(self.joints)
        measured = {
            protocol.JOINT_POS: self.joints,
            protocol.JOINT_VEL: self._data.qvel[self.dofs],
            protocol.EEF_POS: position,
            protocol.EEF_QUAT: _quaternion(rotation),
            protocol.GRIP: np.clip(grip, 0, 1),
        }
        return {
            **{name: np.asarray(value, np.float32) for name, value in measured.items()},
            protocol.ARM_ERROR: np.asarray(self._unreachable),
            protocol.SIM_STATE: integration_state(self._model, self._data),
        }

    def _pose_at(self, joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        copy = self._copy
        copy.qpos[:] = self._data.qpos
        copy.mocap_pos[:] = self._data.mocap_pos
        copy.mocap_quat[:] = self._data.mocap_quat
        copy.qpos[self._positions] = joints
        mujoco.mj_kinematics(self._model, copy)
        to_base = copy.xmat[self._base].reshape(3, 3).T
        offset = copy.site_xpos[self._site] - copy.xpos[self._base]
        return to_base @ offset, to_base @ copy.site_xmat[self._site].reshape(3, 3)

    def _solve(self, position: np.ndarray, rotation: np.ndarray) -> np.ndarray | None:
        """Damped least squares from the measured joints, which keeps the solution near them."""
        joints, jacobian, error = self.joints, np.zeros((2, 3, self._model.nv)), np.zeros(6)
        for _ in range(_ITERATIONS):
            now, turned = self._pose_at(joints)
            error[:3] = position - now
            mujoco.mju_quat2Vel(error[3:], _quaternion(rotation @ turned.T), 1.0)
            if np.abs(error).max() < _SOLVED:
                break
            mujoco.mj_comPos(self._model, self._copy)
            mujoco.mj_jacSite(self._model, self._copy, jacobian[0], jacobian[1], self._site)
            in_base = (self._copy.xmat[self._base].reshape(3, 3).T @ jacobian[..., self.dofs]).reshape(6, -1)
            stride = in_base.T @ np.linalg.solve(in_base @ in_base.T + _DAMPING * np.eye(6), error)
            joints = np.clip(joints + shortened(stride, _LONGEST_STRIDE), self._low, self._high)
        return joints if np.abs(error).max() < _NEAR_ENOUGH else None


def shortened(move: np.ndarray, longest: float) -> np.ndarray:
    """Scales a move down as a whole, so that it keeps its direction."""
    return move * longest / max(longest, np.abs(move).max())


def _quaternion(rotation: np.ndarray) -> np.ndarray:
    quaternion = np.zeros(4)
    mujoco.mju_mat2Quat(quaternion, np.ascontiguousarray(rotation).ravel())
    return quaternion
