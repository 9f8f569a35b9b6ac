"""Camera, light and table colour. They edit the scene that is about to be drawn, and never the physics."""

import colorsys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mujoco
import numpy as np

from rollyard.env.mujoco_factors.workspace import Workspace, is_fixed

_BYTES = np.arange(256.0)[:, None]


@dataclass
class Look:
    edits: list[Callable[[Any, int], None]] = field(default_factory=list)  # each takes an MjvScene and its camera
    textures: dict[int, np.ndarray] = field(default_factory=dict)  # (256, 3): what each value of R, G and B becomes


def orbit_cameras(space: Workspace, degrees: float, random: np.random.Generator, look: Look) -> None:
    angle, centre = np.radians(degrees) * random.choice([-1, 1]), np.array(space.centre)
    turn = np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])

    def edit(scene: Any, camera: int) -> None:
        if not is_fixed(space.model, camera):
            return
        for eye in scene.camera:
            eye.pos, eye.forward, eye.up = centre + turn @ (eye.pos - centre), turn @ eye.forward, turn @ eye.up
        for light in scene.lights[: scene.nlight]:
            if light.headlight:
                light.pos, light.dir = centre + turn @ (light.pos - centre), turn @ light.dir

    look.edits.append(edit)


def scale_light(space: Workspace, multiple: float, random: np.random.Generator, look: Look) -> None:
    def edit(scene: Any, camera: int) -> None:
        for light in scene.lights[: scene.nlight]:
            for part in (light.ambient, light.diffuse, light.specular):
                part[:] *= multiple

    look.edits.append(edit)
    for sky in np.flatnonzero(space.model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX):  # no light falls on it
        look.textures[int(sky)] = _BYTES * np.full(3, multiple)


def colour_table(space: Workspace, share: float, random: np.random.Generator, look: Look) -> None:
    """A geom's colour only filters its texture, and cannot turn wood blue. So the texture itself is blended."""
    model, colour = space.model, vivid_colour(random)
    wanted = {}
    for geom in space.table:
        material = model.geom_matid[geom]
        texture = model.mat_texid[material, mujoco.mjtTextureRole.mjTEXROLE_RGB] if material >= 0 else -1
        wanted[geom] = colour if texture < 0 else np.ones(3)
        if texture >= 0:
            look.textures[int(texture)] = (1 - share) * _BYTES + share * 255 * colour

    def edit(scene: Any, camera: int) -> None:
        for geom in scene.geoms[: scene.ngeom]:
            if geom.objid in wanted and geom.objtype == mujoco.mjtObj.mjOBJ_GEOM:
                geom.rgba[:3] = (1 - share) * geom.rgba[:3] + share * wanted[geom.objid]

    look.edits.append(edit)


def vivid_colour(random: np.random.Generator) -> np.ndarray:
    return np.array(colorsys.hsv_to_rgb(*random.uniform([0, 0.5, 0.5], [1, 0.9, 0.9])))


def upload_texture(model: Any, context: Any, texture: int, recolouring: np.ndarray | None) -> None:
    """Gives the render context a recoloured texture, or its own again. The model is left as it was."""
    start, channels = model.tex_adr[texture], model.tex_nchannel[texture]
    size = model.tex_height[texture] * model.tex_width[texture] * channels
    pixels = model.tex_data[start : start + size].reshape(-1, channels)
    original = pixels.copy()
    try:
        if recolouring is not None:
            for channel, values in enumerate(recolouring.T[:channels]):
                pixels[:, channel] = values.round().clip(0, 255).astype(np.uint8)[original[:, channel]]
        mujoco.mjr_uploadTexture(model, context, texture)
    finally:
        pixels[:] = original
