"""What the MuJoCo factors must know about one episode's model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

Point = Sequence[float] | np.ndarray  # in the world's frame, in metres


@dataclass(frozen=True)
class Hand:
    body: int  # the joints between the world and this body move it
    # Called with the offset, once the joints are set. It brings mocap bodies, controllers and observations in line.
    moved: Callable[[np.ndarray], None] = lambda offset: None
    allows: Callable[[np.ndarray], bool] = lambda offset: True  # for limits other than those of the joints


@dataclass(frozen=True)
class Workspace:
    """Geoms, bodies and cameras are ids in the model."""

    model: Any
    data: Any
    table: Sequence[int]  # the visible geoms of whatever the task's objects stand on
    centre: Point  # of the table's top
    half_size: tuple[float, float]  # along x and y, of the part of the table on which distractors may lie
    camera: int | None = None  # one that must see every distractor
    objects: Sequence[int] = ()  # bodies, with every part listed. Without them, there is no `mass` or `friction`
    hand: Hand | None = None  # without it, there is no `arm_start`
    keep_clear: Sequence[Point] = ()  # no distractor lies at or between these, such as an object and its goal
    distractor_size: float = 0.025  # m, from its centre to its side

    def posed_copy(self) -> Any:
        """Fresh data in the same pose. Computing on the episode's own would change what happens next."""
        copy = mujoco.MjData(self.model)
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            getattr(copy, name)[:] = getattr(self.data, name)
        mujoco.mj_fwdPosition(self.model, copy)
        return copy


def movable_bodies(model: Any, robot: int) -> list[int]:
    """All that a joint can move, apart from the robot to which the body `robot` belongs."""
    return np.flatnonzero((model.body_weldid != 0) & (model.body_rootid != model.body_rootid[robot])).tolist()


def is_fixed(model: Any, camera: int) -> bool:
    """Whether the camera stands in the room, and does not ride on anything that moves."""
    body = model.cam_bodyid[camera]
    return bool(model.body_weldid[body] == 0 and model.body_mocapid[model.body_rootid[body]] < 0)
