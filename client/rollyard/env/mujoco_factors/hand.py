"""Starts the hand somewhere else. Only the arm's joints are set, so no time passes and nothing else moves."""

from typing import Any

import mujoco
import numpy as np

from rollyard.env.mujoco_factors.workspace import Hand, Workspace

_DIRECTIONS = 200
_ITERATIONS, _DAMPING, _SOLVED = 100, 1e-4, 1e-6
_ROOM = 0.01  # m further on, where it must be free too: a hand that is still settling then touches nothing


def move_hand(space: Workspace, hand: Hand, centimetres: float, random: np.random.Generator) -> None:
    """Takes the first drawn direction in which the arm can reach and is free. The hand keeps its orientation."""
    model, posed, metres = space.model, space.posed_copy(), centimetres / 100
    usual, touching = posed.qpos.copy(), _contacts(model, posed, hand.body)
    place, facing = posed.xpos[hand.body].copy(), posed.xquat[hand.body].copy()

    def is_free(offset: np.ndarray) -> bool:
        posed.qpos[:] = usual
        if not _reach(model, posed, hand.body, place + offset, facing):
            return False
        mujoco.mj_fwdPosition(model, posed)
        contacts = _contacts(model, posed, hand.body)
        return all(gap >= touching.get(pair, np.inf) - _SOLVED for pair, gap in contacts.items())

    for drawn in random.normal(size=(_DIRECTIONS, 3)):
        direction = drawn / np.linalg.norm(drawn)
        offset = metres * direction
        if hand.allows(offset) and is_free(offset + _ROOM * direction) and is_free(offset):
            space.data.qpos[:] = posed.qpos
            mujoco.mj_forward(model, space.data)
            hand.moved(offset)
            return
    raise ValueError(f"the hand cannot start {centimetres:g} cm away: it would leave its range or touch something")


def _contacts(model: Any, posed: Any, body: int) -> dict[tuple[int, int], float]:
    """The smallest gap of each pair of touching geoms, of which one at least is the robot's."""
    gaps: dict[tuple[int, int], float] = {}
    for (first, second), gap in zip(posed.contact.geom.tolist(), posed.contact.dist, strict=True):
        if model.body_rootid[body] in model.body_rootid[model.geom_bodyid[[first, second]]]:
            gaps[first, second] = min(gap, gaps.get((first, second), np.inf))
    return gaps


def _reach(model: Any, posed: Any, body: int, place: np.ndarray, facing: np.ndarray) -> bool:
    """Damped least squares within the joints' ranges. Joints that do not carry the body get no share of a stride."""
    jacobian, error, turn = np.zeros((6, model.nv)), np.zeros(6), np.zeros(3)
    limited = model.jnt_limited.astype(bool) & (model.jnt_type != mujoco.mjtJoint.mjJNT_BALL)
    places, start = model.jnt_qposadr[limited], posed.qpos.copy()
    low, high = model.jnt_range[limited].T
    low, high = np.minimum(low, start[places]), np.maximum(high, start[places])  # limits are soft
    for _ in range(_ITERATIONS):
        mujoco.mj_kinematics(model, posed)
        mujoco.mju_subQuat(turn, facing, posed.xquat[body])
        error[:3], error[3:] = place - posed.xpos[body], posed.xmat[body].reshape(3, 3) @ turn
        if np.abs(error).max() < _SOLVED:
            return True
        mujoco.mj_comPos(model, posed)
        mujoco.mj_jacBody(model, posed, jacobian[:3], jacobian[3:], body)
        stride = jacobian.T @ np.linalg.solve(jacobian @ jacobian.T + _DAMPING * np.eye(6), error)
        dofs = np.flatnonzero(stride)
        posed.qpos[model.jnt_qposadr[model.dof_jntid[dofs]]] += stride[dofs]  # hinges and slides
        posed.qpos[places] = np.clip(posed.qpos[places], low, high)
    return False
