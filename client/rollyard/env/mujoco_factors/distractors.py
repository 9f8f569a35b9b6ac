"""Objects that lie on the table to be seen. They exist only in the drawn scene, so the state keeps its size."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import mujoco
import numpy as np

from rollyard.env.mujoco_factors.looks import Look, vivid_colour
from rollyard.env.mujoco_factors.workspace import Workspace

_SHAPES = (mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_CYLINDER, mujoco.mjtGeom.mjGEOM_ELLIPSOID)
_TRIES = 3000
# In units of a distractor's size, from its centre: to the outline of anything else, and to another's centre.
_CLEARANCE, _SPACING = 2.5, 2.9
_HEADROOM = 4.0  # what hangs higher above the table is not in the way
_CORNERS = np.array([[1, 1, 0], [1, -1, 0], [-1, 1, 0], [-1, -1, 0]])
_DOWN = np.array([0.0, 0.0, -1.0])


def add_distractors(space: Workspace, count: float, random: np.random.Generator, look: Look) -> None:
    """A larger count keeps those of a smaller one."""
    if count != int(count):
        raise ValueError(f"distractors must be a whole number, not {count}")
    posed, lying = space.posed_copy(), []
    candidates = space.centre[:2] + random.uniform(-1, 1, (_TRIES, 2)) * space.half_size
    for support, foot in _free_places(space, posed, candidates):
        shape, yaw = _SHAPES[random.integers(len(_SHAPES))], random.uniform(0, np.pi)
        size = space.distractor_size * random.uniform(0.6, 1, 3)
        half_height = size[1] if shape == mujoco.mjtGeom.mjGEOM_CYLINDER else size[2]
        turn = np.array([np.cos(yaw), -np.sin(yaw), 0, np.sin(yaw), np.cos(yaw), 0, 0, 0, 1])
        offset = foot + np.array([0, 0, half_height]) - posed.geom_xpos[support]  # so that it rides on a belt
        lying.append((support, offset, shape, size, turn, np.append(vivid_colour(random), 1).astype(np.float32)))
        if len(lying) == count:
            break
    else:
        raise ValueError(f"this table has room for only {len(lying)} distractors, not {count:g}")

    def edit(scene: Any, camera: int) -> None:
        if scene.ngeom + len(lying) > scene.maxgeom:
            raise ValueError(f"the renderer's {scene.maxgeom} geoms leave no room for distractors")
        for support, offset, shape, size, turn, rgba in lying:
            geom = scene.geoms[scene.ngeom]
            mujoco.mjv_initGeom(geom, shape, size, space.data.geom_xpos[support] + offset, turn, rgba)
            geom.category, geom.objtype = mujoco.mjtCatBit.mjCAT_DYNAMIC, mujoco.mjtObj.mjOBJ_UNKNOWN
            scene.ngeom += 1

    look.edits.append(edit)


def _free_places(space: Workspace, posed: Any, candidates: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the table's geom and the point on it, for each candidate (x, y) at which one more fits."""
    size, top = space.distractor_size, space.centre[2]
    middles, halves = _obstacles(space, posed)
    shown = np.zeros(mujoco.mjNGROUP, np.uint8)
    shown[space.model.geom_group[list(space.table)]] = 1
    taken: list[np.ndarray] = []

    def ray(start: np.ndarray, direction: np.ndarray) -> tuple[int, float]:
        hit = np.zeros(1, np.int32)
        distance = mujoco.mj_ray(space.model, posed, start, direction, shown, 1, -1, hit)
        return int(hit[0]), distance

    for place in candidates:
        gaps = np.linalg.norm(np.maximum(np.abs(place - middles) - halves, 0), axis=1)
        if (gaps < _CLEARANCE * size).any() or any(np.linalg.norm(place - other) < _SPACING * size for other in taken):
            continue
        above = np.append(place, top + size)
        geoms, depths = zip(*(ray(above + size * corner, _DOWN) for corner in _CORNERS), strict=True)
        if not set(geoms) <= set(space.table) or np.abs(np.array(depths) - size).max() > size / 2:
            continue  # over an edge or a hole
        if space.camera is not None:
            eye = posed.cam_xpos[space.camera]
            if not _in_view(space, posed, above) or 0 <= ray(eye, above - eye)[1] < 1:
                continue
        taken.append(place)
        yield geoms[0], above + depths[0] * _DOWN


def _obstacles(space: Workspace, posed: Any) -> tuple[np.ndarray, np.ndarray]:
    """The middles and half sizes, each (n, 2), of boxes round all that stands on the table or is to be kept clear."""
    model, size, top = space.model, space.distractor_size, space.centre[2]
    turns = posed.geom_xmat.reshape(-1, 3, 3)
    middles = posed.geom_xpos + np.einsum("gij,gj->gi", turns, model.geom_aabb[:, :3])
    halves = np.einsum("gij,gj->gi", np.abs(turns), model.geom_aabb[:, 3:])
    lowest, highest = middles[:, 2] - halves[:, 2] - top, middles[:, 2] + halves[:, 2] - top
    of_table = np.isin(model.geom_bodyid, model.geom_bodyid[list(space.table)])  # may collide above its visible top
    standing = (highest > np.where(of_table, size, size / 5)) & (lowest < _HEADROOM * size)
    standing &= ~(halves[:, :2] > space.half_size).all(axis=1)  # the floor, or a whole room
    standing[list(space.table)] = False
    ends = [np.array(point[:2]) for point in space.keep_clear]
    points = np.vstack([np.empty((0, 2)), *ends, *(np.linspace(a, b, 10) for a, b in combinations(ends, 2))])
    return np.vstack([middles[standing, :2], points]), np.vstack([halves[standing, :2], np.full_like(points, size)])


def _in_view(space: Workspace, posed: Any, point: np.ndarray) -> bool:
    """Whether the point lies well inside the camera's square picture."""
    *aside, back = (point - posed.cam_xpos[space.camera]) @ posed.cam_xmat[space.camera].reshape(3, 3)
    return bool(np.abs(aside).max() < -0.9 * back * np.tan(np.radians(space.model.cam_fovy[space.camera]) / 2))
