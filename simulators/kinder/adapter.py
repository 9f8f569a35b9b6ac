"""KinDER behind the Simulator contract."""

import os
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any
from unittest import mock

import numpy as np

from rollyard.env import protocol, resets
from rollyard.env.base import Scene, Simulator, Transition
from simulators import gl
from simulators.kinder import experts
from simulators.kinder.tasks import INSTRUCTIONS

gl.ensure_backend()
os.environ["DISABLE_AUTO_DYNAMIC3D_SCENES_DOWNLOAD"] = "1"

import kinder  # noqa: E402
import mujoco  # noqa: E402, F401 (it must read MUJOCO_GL before KinDER overwrites that)

with mock.patch.dict(os.environ):  # undoes the overwriting
    kinder.register_all_environments()

_PACKAGES = {"mujoco": "mujoco", "pybullet": "pybullet-arm64", "pymunk": "pymunk", "tomsgeoms2d": "tomsgeoms2d"}
_PYBULLET_CAMERAS = {"base": "render_base_camera", "wrist": "render_ee_camera", "overview": "render"}


class Kinder(Simulator):
    def __init__(self, config: dict[str, Any]) -> None:
        self._overview = config["overview"]
        self._task: str | None = None
        self._env: Any = None
        self._shapes: dict[str, tuple[int, ...]] = {}

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [{protocol.NAME: name, protocol.PROMPT: prompt} for name, prompt in INSTRUCTIONS.items()]

    def reset(self, token: dict[str, Any]) -> Scene:
        task, seed = resets.task_and_seed(token, INSTRUCTIONS, "KinDER")
        if task != self._task:
            self._build(task)
        self._vector, _ = self._env.reset(seed=seed)
        self._shapes = self._shapes or {name: self._render(name).shape for name in self._camera_names()}
        space, package = self._env.action_space, _PACKAGES[self._backend]
        return Scene(
            prompt=INSTRUCTIONS[task],
            specs={
                "cameras": resets.camera_specs(self._shapes),
                "state": {"names": list(self._objects()["robot"])},
                "action": resets.bounded(resets.numbered("action", space.shape[0]), space.low, space.high),
                "control_dt": 1 / self._rate(),
            },
            horizon=None,
            start_hash=resets.hash_of(self._vector),
            conditions={
                "simulator": "kinder",
                "simulator_version": version("kindergarden"),
                "physics_version": f"{package} {version(package)}",
            },
        )

    def step(self, action: np.ndarray) -> Transition:
        space = self._env.action_space  # kinematic environments assert that the action lies within it
        inside = np.clip(action.astype(space.dtype), space.low, space.high)
        self._vector, reward, solved, _, _ = self._env.step(inside)
        return Transition(goal_met=bool(solved), reward=float(reward))

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        return {
            protocol.STATE: np.array(list(self._objects()["robot"].values()), np.float32),
            protocol.SIM_STATE: self._vector.astype(np.float64),
            **{name: self._render(name) for name in cameras},
        }

    def expert_action(self) -> np.ndarray:
        if self._family not in experts.BY_FAMILY:
            raise NotImplementedError(f"{self._family} has no scripted expert")
        space = self._env.action_space
        action = np.zeros(space.shape, np.float32)
        action[:2] = experts.BY_FAMILY[self._family](self._objects())
        return np.clip(action, space.low, space.high)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
        self._env = self._task = None

    def _build(self, task: str) -> None:
        self.close()
        self._family = task.partition("-")[0]
        if self._family not in kinder.ENV_CLASSES:  # KinDER drops such families without a word
            raise RuntimeError(f"the physics package of {self._family} does not import on this host")
        self._backend = kinder.ENV_CLASSES[self._family]["backend"]
        plain = {"scene_bg": False} if self._backend == "mujoco" else {}  # the backgrounds are a separate download
        self._env = kinder.make(f"kinder/{task}-v0", render_mode="rgb_array", **plain)
        self._world, self._task = self._env.unwrapped._object_centric_env, task
        self._shapes = {}

    def _objects(self) -> experts.Objects:
        state = self._env.observation_space.devectorize(self._vector)
        return {each.name: dict(zip(state.type_features[each.type], state[each], strict=True)) for each in state}

    def _rate(self) -> float:
        config = self._world.config
        physical = getattr(config, "control_frequency", None) or getattr(config, "control_hz", None)
        return physical or self._env.metadata["render_fps"]

    def _camera_names(self) -> list[str]:
        if self._family.endswith("2D"):
            return ["base"]
        return ["base", "wrist", "overview"] if self._overview else ["base", "wrist"]

    def _render(self, camera: str) -> np.ndarray:
        if self._family.endswith("2D"):
            pixels = self._env.render()
        elif self._backend == "pybullet":
            pixels = getattr(self._world, _PYBULLET_CAMERAS[camera])()
        else:
            pixels = self._render_mujoco(camera)
        return np.ascontiguousarray(pixels, np.uint8)

    def _render_mujoco(self, camera: str) -> np.ndarray:
        """KinDER's own `render` draws every camera to return one. An arm without a base is seen from the overview."""
        robot = self._world._robot_env
        named = [name for name in robot.camera_names if name.endswith(camera)]
        name = named[0] if named else self._world._render_camera_name or robot.camera_names[0]
        return robot.sim.render(width=robot.camera_width, height=robot.camera_height, camera_name=name)
