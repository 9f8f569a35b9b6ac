"""A Panda in a robosuite environment, 1.4 or 1.5: what the robosuite and LIBERO adapters share."""

import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np

from rollyard.env import commands, protocol, resets
from rollyard.env.base import Scene, Simulator, Transition
from simulators import gl

gl.ensure_backend()
# robosuite reads this as the numbers of EGL devices, and fails if it is empty or holds ids such as GPU-… or MIG-….
if not re.fullmatch(r"\d+(,\d+)*", os.environ.get("CUDA_VISIBLE_DEVICES", "")):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)

import mujoco  # noqa: E402
from robosuite.utils.binding_utils import MjSim  # noqa: E402
from robosuite.utils.transform_utils import quat2axisangle  # noqa: E402

from rollyard.env.mujoco_factors.factors import MujocoFactors  # noqa: E402
from simulators.arm import Arm, integration_state, shortened  # noqa: E402
from simulators.robosuite.tasks import CAMERAS  # noqa: E402
from simulators.robosuite.workspace import Table, sample_again, workspace  # noqa: E402
from simulators.stages.parts import Part  # noqa: E402
from simulators.stages.watcher import HandlingWatcher  # noqa: E402

JOINTS = 7
_STATE_NAMES = ["eef_x", "eef_y", "eef_z", "eef_rx", "eef_ry", "eef_rz", "finger_left", "finger_right"]
_NATIVE_ACTION = {"names": ["dx", "dy", "dz", "drx", "dry", "drz", "gripper"], "low": [-1.0] * 7, "high": [1.0] * 7}
_OPEN_METRES = 0.08
# The joint servo of canonical commands, critically damped. It covers most of a small move within one control step.
_STIFFNESS = 14_400.0  # 1/s²
_FASTEST = 1.0  # rad/s; faster, and the motors could not brake in time
# All that a picture depends on and a step can change.
_POSES = ("xpos", "xmat", "xquat", *(f"{kind}_x{part}" for kind in ("geom", "site", "cam") for part in ("pos", "mat")))
_LIGHTS, _COLOURS = ("light_xpos", "light_xdir"), ("site_rgba", "geom_rgba")

_render_now = MjSim.render


def _visual_state(sim: Any) -> list[np.ndarray]:
    return [
        *(getattr(sim.data._data, name) for name in (*_POSES, *_LIGHTS)),
        *(getattr(sim.model._model, name) for name in _COLOURS),
    ]


def _render_later(sim: Any, width: int, height: int, *, camera_name: str, **_: Any) -> np.ndarray:
    """robosuite renders within each step, just before its end. This notes that moment, to draw it only if asked."""
    vars(sim).setdefault("moments", {})[camera_name] = [values.copy() for values in _visual_state(sim)]
    return np.zeros((height, width, 3), np.uint8)


MjSim.render = _render_later


@contextmanager
def _as_when_rendered(sim: Any, camera: str) -> Iterator[None]:
    present = [values.copy() for values in _visual_state(sim)]
    for values, then in zip(_visual_state(sim), sim.moments[camera], strict=True):
        values[:] = then
    try:
        yield
    finally:
        for values, now in zip(_visual_state(sim), present, strict=True):
            values[:] = now


def _render_perturbed(sim: Any, side: int, camera: str, factors: MujocoFactors) -> np.ndarray:
    """What robosuite's `render` does, which has no hook between building the scene and drawing it."""
    model, data, context = sim.model._model, sim.data._data, sim._render_context_offscreen
    if side > min(context.con.offWidth, context.con.offHeight):
        context.update_offscreen_size(max(side, model.vis.global_.offwidth), max(side, model.vis.global_.offheight))
    context.cam.type, context.cam.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(camera).id
    mujoco.mjv_updateScene(model, data, context.vopt, None, context.cam, mujoco.mjtCatBit.mjCAT_ALL, context.scn)
    factors.edit_scene(model, context.cam.fixedcamid, context.scn, context.con)
    mujoco.mjr_render(mujoco.MjrRect(0, 0, side, side), context.scn, context.con)
    return context.read_pixels(side, side)


class PandaSimulator(Simulator):
    """A subclass's `reset` undoes `self._factors`, prepares `self._env`, and returns `self._begin(…)`."""

    _env: Any = None

    def __init__(self, config: dict[str, Any]) -> None:
        self._side, self._control = config["resolution"], config["control"]
        self._factors = MujocoFactors()
        self._camera_options = {
            "camera_names": list(CAMERAS.values()),
            "camera_heights": self._side,
            "camera_widths": self._side,
        }

    @property
    def arm_joints(self) -> int:
        return JOINTS

    def perturb(self, levels: Mapping[str, float], seed: int) -> None:
        self._factors.apply(workspace(self._env, self._table(), CAMERAS["exterior"], self._hand_moved), levels, seed)

    def step(self, action: np.ndarray) -> Transition:
        if self._control != protocol.NATIVE:
            return self.command(commands.from_vector(self._control, action))
        return self._advance(action.astype(np.float64))

    def command(self, command: commands.ArmCommand) -> Transition:
        """Drives the arm with a joint servo for one step, so that commands and native actions can be mixed."""
        controller, target = self._controller, self._arm.target(command)
        controller.run_controller = lambda: self._torques(target)
        try:
            return self._advance(np.r_[np.zeros(6), self._finger_action(command.grip)])
        finally:
            del controller.run_controller
            controller.update(force=True)
            controller.reset_goal()

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        seen, fingers = self._seen, self._seen["robot0_gripper_qpos"]
        state = np.r_[seen["robot0_eef_pos"], quat2axisangle(seen["robot0_eef_quat"].copy()), fingers]
        return {
            **self._arm.observation(grip=1 - (fingers[0] - fingers[1]) / _OPEN_METRES),
            protocol.STATE: state.astype(np.float32),
            **{name: self._render(CAMERAS[name]) for name in cameras},
        }

    def positions(self) -> dict[str, list[float]]:
        return self._watcher.positions()

    def close(self) -> None:
        if self._env is not None:
            self._make_current()  # or freeing this context's objects would free another's
            self._env.close()
            self._env = None

    def _begin(
        self, seen: dict[str, Any], prompt: str, horizon: int, conditions: dict[str, Any], parts: Sequence[Part]
    ) -> Scene:
        sim, robot = self._env.sim, self._env.robots[0]
        model, data = sim.model._model, sim.data._data
        is_1_5 = hasattr(robot, "part_controllers")
        self._controller = robot.part_controllers["right"] if is_1_5 else robot.controller
        self._gripper = robot.gripper["right"] if is_1_5 else robot.gripper
        site = model.site(self._gripper.important_sites["grip_site"]).id
        self._arm = Arm(model, data, robot._ref_joint_indexes, site, model.body("robot0_link0").id)
        self._seen = seen
        pads = (self._gripper.important_geoms[f"{side}_fingerpad"][0] for side in ("left", "right"))
        left, right = (int(model.geom(pad).bodyid[0]) for pad in pads)
        hand, control_dt = data.site_xpos[site].tolist, self._env.control_timestep
        self._watcher = HandlingWatcher(model, data, hand, (left, right), parts, control_dt)
        native = self._control == protocol.NATIVE
        return Scene(
            prompt=prompt,
            specs={
                "cameras": resets.camera_specs(dict.fromkeys(CAMERAS, (self._side, self._side))),
                "state": {"names": _STATE_NAMES},
                "action": _NATIVE_ACTION if native else commands.vector_spec(self._control, JOINTS),
                "control_dt": self._env.control_timestep,
            },
            horizon=horizon,
            start_hash=resets.hash_of(integration_state(model, data), model.body_pos, model.body_quat, model.geom_size),
            conditions={
                **conditions,
                "physics_version": f"MuJoCo {mujoco.__version__}, robosuite {version('robosuite')}",
                "control": self._control,
            },
            goal_met=bool(self._env._check_success()),
            stages=self._watcher.stages,
        )

    @abstractmethod
    def _table(self) -> Table: ...

    def _hand_moved(self, offset: np.ndarray) -> None:
        self._controller.update_initial_joints(self._arm.joints)  # or it would pull the arm back to its usual pose
        self._seen = sample_again(self._env)

    def _advance(self, action: np.ndarray) -> Transition:
        self._seen, reward, _, _ = self._env.step(action)
        return Transition(bool(self._env._check_success()), float(reward), events=self._watcher.step())

    def _torques(self, target: np.ndarray) -> np.ndarray:
        controller, damping = self._controller, 2 * np.sqrt(_STIFFNESS)
        controller.update(force=True)
        speed = shortened((target - controller.joint_pos) * _STIFFNESS / damping, _FASTEST)
        return controller.mass_matrix @ (damping * (speed - controller.joint_vel)) + controller.torque_compensation

    def _finger_action(self, grip: float) -> float:
        """robosuite's gripper action is only a direction, in which the fingers' target creeps. This sets the target."""
        self._gripper.current_action = np.array([-1.0, 1.0]) * (2 * grip - 1)
        return 0.0

    def _make_current(self) -> None:
        self._env.sim._render_context_offscreen.gl_ctx.make_current()

    def _render(self, camera: str) -> np.ndarray:
        self._make_current()
        sim = self._env.sim
        with _as_when_rendered(sim, camera):
            if self._factors.affects_drawing:
                pixels = _render_perturbed(sim, self._side, camera, self._factors)
            else:
                pixels = _render_now(sim, self._side, self._side, camera_name=camera)
        return np.ascontiguousarray(pixels[::-1])  # OpenGL's rows run upwards
