"""What the arena's tasks share: a MuJoCo model, its renderer, and the conditions that they report."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollyard.env import protocol
from rollyard.env.base import Simulator
from rollyard.env.resets import camera_specs
from simulators import gl
from simulators.arena.tasks import INSTRUCTIONS

gl.ensure_backend()

import mujoco  # noqa: E402

from rollyard.env.mujoco_factors.factors import MujocoFactors  # noqa: E402
from rollyard.env.mujoco_factors.workspace import Hand as Hand  # noqa: E402
from rollyard.env.mujoco_factors.workspace import Workspace  # noqa: E402


class ArenaTask(Simulator):
    name: str  # of the task, and of its XML file
    version: str  # raise it with any change that alters results

    def __init__(self, config: dict[str, Any]) -> None:
        self._cameras, self._side = list(dict.fromkeys(config["cameras"])), config["resolution"]
        self._quality = config["quality"]
        self._model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name(f"{self.name}.xml")))
        visual = self._model.vis
        visual.global_.offwidth = visual.global_.offheight = self._side
        if self._quality == "fast":
            visual.quality.offsamples = visual.quality.shadowsize = 0
        self._data = mujoco.MjData(self._model)
        self._renderer: mujoco.Renderer | None = None
        self._factors = MujocoFactors()

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [{protocol.NAME: self.name, protocol.PROMPT: INSTRUCTIONS[self.name]}]

    def perturb(self, levels: Mapping[str, float], seed: int) -> None:
        self._factors.apply(self._workspace(), levels, seed)

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    @abstractmethod
    def _workspace(self) -> Workspace: ...

    def _clear(self) -> None:
        """Leaves nothing of the last episode."""
        self._factors.undo()
        mujoco.mj_resetData(self._model, self._data)

    def _camera_specs(self) -> list[dict[str, Any]]:
        return camera_specs(dict.fromkeys(self._cameras, (self._side, self._side)))

    def _conditions(self) -> dict[str, Any]:
        return {
            "simulator": "arena",
            "simulator_version": self.version,
            "physics_version": f"MuJoCo {mujoco.__version__}",
            "render_quality": self._quality,
        }

    def _render(self, camera: str) -> np.ndarray:
        if self._renderer is None:
            self._renderer = mujoco.Renderer(self._model, self._side, self._side)
            self._renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = self._quality == "high"
        return self._factors.render(self._renderer, self._data, camera)
