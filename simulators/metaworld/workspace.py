"""A Meta-World episode as the MuJoCo factors see it."""

from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from rollyard.env.mujoco_factors.workspace import Hand, Workspace, movable_bodies
from simulators.metaworld.tasks import CAMERAS


def workspace(env: Any, observe_again: Callable[[], None]) -> Workspace:
    model, data = env.model, env.data
    table, hand = model.body("tablelink"), model.body("hand").id
    wood = np.flatnonzero(model.geom_matid == model.material("table_wood").id)
    boxes = wood[model.geom_type[wood] == mujoco.mjtGeom.mjGEOM_BOX]
    top = (model.geom_pos[boxes, 2] + model.geom_size[boxes, 2]).max()  # higher where the table has a hole

    def allows(offset: np.ndarray) -> bool:
        """Every step clips the hand's target to these bounds, which would pull it back."""
        target = np.clip(data.mocap_pos[0], env.mocap_low, env.mocap_high) + offset
        return bool(((env.mocap_low <= target) & (target <= env.mocap_high)).all())

    def moved(offset: np.ndarray) -> None:
        data.mocap_pos[0] = np.clip(data.mocap_pos[0], env.mocap_low, env.mocap_high) + offset
        observe_again()

    return Workspace(
        model,
        data,
        table=wood.tolist(),
        centre=table.pos + np.array([0, 0, top]),
        half_size=(0.55, 0.35),
        camera=model.camera(CAMERAS["corner"][0]).id,
        objects=movable_bodies(model, robot=hand),
        hand=Hand(hand, moved, allows),
        keep_clear=(env._get_pos_objects()[:3], env._target_pos),
    )
