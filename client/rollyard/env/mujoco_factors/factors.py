"""`Simulator.perturb` for any MuJoCo model: camera, light, table colour, distractors, arm start, mass and friction."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollyard.env.mujoco_factors import distractors, hand, looks, names, physics
from rollyard.env.mujoco_factors.workspace import Workspace, is_fixed

_LOOKS = {
    names.CAMERA: looks.orbit_cameras,
    names.LIGHT: looks.scale_light,
    names.TABLE_COLOUR: looks.colour_table,
    names.DISTRACTORS: distractors.add_distractors,
}
_PHYSICS = {names.MASS: physics.scale_mass, names.FRICTION: physics.scale_friction}
_MULTIPLES = (names.LIGHT, names.MASS, names.FRICTION)  # 1 changes nothing; of the other factors, 0 does


class MujocoFactors:
    """A simulator keeps one. It calls `undo` first in every reset, `apply` in `perturb`, and draws with `render`."""

    def __init__(self) -> None:
        self._look = looks.Look()
        self._originals: list[tuple[np.ndarray, np.ndarray]] = []  # arrays of the model, and their own values
        # Weak, because a render context that is freed late takes the next one's objects with it.
        self._context: Callable[[], Any] = lambda: None
        self._uploaded: dict[int, np.ndarray] = {}  # the recolourings that this context holds

    def apply(self, space: Workspace, levels: Mapping[str, float], seed: int) -> None:
        _check(space, levels)
        changed = {name: level for name, level in levels.items() if level != (1 if name in _MULTIPLES else 0)}
        for name, restyle in _LOOKS.items():  # before the hand moves, which would change where distractors are seen
            if name in changed:
                restyle(space, changed[name], _stream(seed, name), self._look)
        for name, scale in _PHYSICS.items():
            if name in changed:
                arrays = [getattr(space.model, array) for array in physics.CHANGED]
                self._originals += [(values, values.copy()) for values in arrays]
                scale(space, changed[name])
        if space.hand and names.ARM_START in changed:
            hand.move_hand(space, space.hand, changed[names.ARM_START], _stream(seed, names.ARM_START))

    def undo(self) -> None:
        """Restores the model and the pictures. The arm is left to the reset."""
        self._look = looks.Look()
        while self._originals:
            values, original = self._originals.pop()
            values[:] = original

    def render(self, renderer: Any, data: Any, camera: str) -> np.ndarray:
        """A frame from a `mujoco.Renderer`."""
        renderer.update_scene(data, camera)
        if self.affects_drawing:
            renderer._gl_context.make_current()
            self.edit_scene(renderer.model, renderer.model.camera(camera).id, renderer.scene, renderer._mjr_context)
        return renderer.render()

    @property
    def affects_drawing(self) -> bool:
        return bool(self._look.edits or self._uploaded)

    def edit_scene(self, model: Any, camera: int, scene: Any, context: Any) -> None:
        """For other renderers: call it between mjv_updateScene and mjr_render, with the GL context current."""
        if self._context() is not context:
            self._context, self._uploaded = weakref.ref(context), {}
        for texture in {*self._uploaded, *self._look.textures}:
            wanted = self._look.textures.get(texture)
            if wanted is not self._uploaded.get(texture):
                looks.upload_texture(model, context, texture, wanted)
        self._uploaded = dict(self._look.textures)
        for edit in self._look.edits:
            edit(scene, camera)


def _check(space: Workspace, levels: Mapping[str, float]) -> None:
    offered = [*_LOOKS, *(_PHYSICS if space.objects else ()), *([names.ARM_START] if space.hand else ())]
    if not any(is_fixed(space.model, camera) for camera in range(space.model.ncam)):
        offered.remove(names.CAMERA)
    for name, level in levels.items():
        if name not in offered:
            raise ValueError(f"this task has no factor {name!r}; it has {', '.join(offered)}")
        if isinstance(level, bool) or not isinstance(level, int | float) or not 0 <= level < math.inf:
            raise ValueError(f"the level of {name} must be a number from 0, not {level!r}")
        if name in _PHYSICS and level == 0:
            raise ValueError(f"the level of {name} must be above 0")


def _stream(seed: int, factor: str) -> np.random.Generator:
    """A factor's own, so that it draws the same at every level and beside any other factor."""
    return np.random.default_rng([*factor.encode(), seed])
