"""What each of robosuite's tasks handles, and where that has to go."""

from typing import Any

import numpy as np

from simulators.stages.parts import CARRY, Part

_LIFT = 0.04  # m from the table to the cube's centre, at which Lift succeeds


def _lift(env: Any) -> Part:
    cube = env.sim.data._data.xpos[env.cube_body_id]
    height = float(env.model.mujoco_arena.table_offset[2]) + _LIFT
    return Part(CARRY, env.cube_body_id, cube.tolist, lambda: [*cube[:2].tolist(), height])


def _pick_place(env: Any) -> Part:
    can = env.objects[env.object_id]
    body, goal = env.obj_body_id[can.name], env.target_bin_placements[env.object_id] - can.bottom_offset
    return Part(CARRY, body, env.sim.data._data.xpos[body].tolist, goal.tolist, np.max(env.bin_size[:2]) / 4)


PARTS = {"Lift": _lift, "PickPlaceCan": _pick_place}
