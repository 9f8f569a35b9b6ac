"""A Panda's episode as the MuJoCo factors see it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollyard.env.mujoco_factors.workspace import Hand, Point, Workspace, movable_bodies


class Table(NamedTuple):
    material: str  # of its visible geoms
    centre: tuple[float, float, float]  # of its top
    half_size: tuple[float, float] = (0.35, 0.4)
    goals: Sequence[Point] = ()  # places on it that have no geom


def workspace(env: Any, table: Table, camera: str, hand_moved: Callable[[np.ndarray], None]) -> Workspace:
    model, data = env.sim.model._model, env.sim.data._data
    hand = model.body("robot0_right_hand").id
    return Workspace(
        model,
        data,
        table=np.flatnonzero(model.geom_matid == model.material(table.material).id).tolist(),
        centre=table.centre,
        half_size=table.half_size,
        camera=model.camera(camera).id,
        objects=movable_bodies(model, robot=hand),
        hand=Hand(hand, hand_moved),
        keep_clear=table.goals,
        distractor_size=0.02,
    )


def sample_again(env: Any) -> dict[str, Any]:
    """Fresh observations. robosuite's own `force_update` would also shift the moment of every later sample."""
    for observable in env._observables.values():
        sampled = observable._sampled
        observable.update(timestep=0, obs_cache=env._obs_cache, force=True)
        observable._sampled = sampled
    return env._get_observations()
