"""Meta-World behind the Simulator contract."""

import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from rollyard.env import protocol
from rollyard.env.base import Scene, Simulator, Transition
from rollyard.env.resets import camera_specs, fixed_start, hash_of, task_and_seed
from simulators import gl
from simulators.metaworld.tasks import CAMERAS, INSTRUCTIONS

gl.ensure_backend()

import mujoco  # noqa: E402
from metaworld.env_dict import ALL_V3_ENVIRONMENTS  # noqa: E402
from metaworld.policies import ENV_POLICY_MAP  # noqa: E402

from rollyard.env.mujoco_factors.factors import MujocoFactors  # noqa: E402
from simulators.arm import integration_state  # noqa: E402
from simulators.metaworld.stages import watch  # noqa: E402
from simulators.metaworld.workspace import workspace  # noqa: E402

_STATE_NAMES = ["hand_x", "hand_y", "hand_z", "gripper_opening"]
_ACTION_NAMES = ["dx", "dy", "dz", "grip"]
_MAX_REWARD = 10.0
_LEROBOTS_FIRST_SEED = 1000
# A reset moves goals and fixtures in the model, where the integration state does not see them.
_PLACEMENTS = ("body_pos", "body_quat", "site_pos")

# The experts ask for more than the action bounds allow on most steps; we clip as the environment does.
warnings.filterwarnings("ignore", message=r"Constant\(s\) may be too high")


class MetaWorld(Simulator):
    def __init__(self, config: dict[str, Any]) -> None:
        self._cameras = list(dict.fromkeys(config["cameras"]))
        self._resolution, self._quality = config["resolution"], config["quality"]
        self._as_lerobot = config.get("rules") == "lerobot"  # a stored benchmark may lack it
        self._conditions = {
            "simulator": "metaworld",
            "simulator_version": version("metaworld"),
            "physics_version": f"MuJoCo {mujoco.__version__}",
            "render_quality": self._quality,
            **({"rules": config["rules"]} if self._as_lerobot else {}),
        }
        self._task: str | None = None
        self._renderer: mujoco.Renderer | None = None
        self._factors = MujocoFactors()

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [{protocol.NAME: name, protocol.PROMPT: prompt} for name, prompt in INSTRUCTIONS.items()]

    def reset(self, token: dict[str, Any]) -> Scene:
        task, seed = task_and_seed(token, INSTRUCTIONS, "Meta-World")
        self._factors.undo()
        if task != self._task:
            self._build(task)
        env = self._env
        for name, pristine in self._placements.items():
            getattr(env.model, name)[:] = pristine
        if self._as_lerobot:
            # Its first frame may show a goal at the height at which the last episode left the puck.
            mujoco.mj_resetData(env.model, env.data)
            env.seed(0)
            env.reset()
        if self._as_lerobot and (index := fixed_start(token)) is not None:
            seed = _LEROBOTS_FIRST_SEED + index
        env.seed(seed)  # reset(seed=…) ignores its seed
        self._full_observation, _ = env.reset()
        if not self._as_lerobot:
            self._observe_again()  # or the first frame shows things where they were before
        self._watcher = watch(task, env, lambda: self._full_observation, stale=self._as_lerobot)
        return Scene(
            prompt=INSTRUCTIONS[task],
            specs=self._specs(),
            horizon=env.max_path_length,
            start_hash=self._start_hash(),
            conditions=self._conditions,
            goal_met=not self._as_lerobot and self._goal_met_before_acting(),  # stale positions cannot tell
            stages=self._watcher.stages,
        )

    def perturb(self, levels: Mapping[str, float], seed: int) -> None:
        self._factors.apply(workspace(self._env, self._observe_again), levels, seed)

    def step(self, action: np.ndarray) -> Transition:
        self._env.curr_path_length = 0  # the server counts steps, so a step limit may exceed the package's 500
        self._full_observation, reward, _, _, info = self._env.step(np.clip(action, -1, 1))
        goal_met = bool(info["success"])
        score = 1.0 if goal_met else float(np.clip(reward / _MAX_REWARD, 0, 1))
        return Transition(goal_met=goal_met, reward=reward, score=score, events=self._watcher.step())

    def positions(self) -> dict[str, list[float]]:
        return self._watcher.positions()

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        hand = self._full_observation[: len(_STATE_NAMES)].astype(np.float32)  # the rest tells objects and goal
        frames = {name: self._render(name) for name in cameras}
        return {protocol.STATE: hand, protocol.SIM_STATE: self._integration_state(), **frames}

    def expert_action(self) -> np.ndarray:
        action = self._expert.get_action(self._full_observation.copy())  # some experts write to their input
        return np.clip(action, -1, 1).astype(np.float32)

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def _build(self, task: str) -> None:
        self.close()
        self._task = None
        env = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
        # Observations are clipped to a space that was cached while the goal was hidden, which blinds the experts.
        env._partially_observable = False
        del env.sawyer_observation_space
        env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
        visual = env.model.vis
        visual.global_.offwidth = visual.global_.offheight = self._resolution
        if self._quality == "fast":
            visual.quality.offsamples = visual.quality.shadowsize = 0
        self._placements = {name: getattr(env.model, name).copy() for name in _PLACEMENTS}
        self._env, self._expert, self._task = env, ENV_POLICY_MAP[f"{task}-v3"](), task

    def _observe_again(self) -> None:
        env = self._env
        mujoco.mj_forward(env.model, env.data)
        env._prev_obs = env._get_curr_obs_combined_no_goal()
        self._full_observation = env._get_obs()

    def _render(self, camera: str) -> np.ndarray:
        if self._renderer is None:
            self._renderer = mujoco.Renderer(self._env.model, self._resolution, self._resolution)
            for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
                self._renderer.scene.flags[effect] = self._quality == "high"
        source, upside_down = CAMERAS[camera]
        pixels = self._factors.render(self._renderer, self._env.data, source)
        return np.ascontiguousarray(pixels[::-1, ::-1]) if upside_down else pixels

    def _specs(self) -> dict[str, Any]:
        side = self._resolution
        return {
            "cameras": camera_specs(dict.fromkeys(self._cameras, (side, side))),
            "state": {"names": _STATE_NAMES},
            "action": {"names": _ACTION_NAMES, "low": [-1.0] * 4, "high": [1.0] * 4},
            "control_dt": self._env.dt,
        }

    def _integration_state(self) -> np.ndarray:
        return integration_state(self._env.model, self._env.data)

    def _start_hash(self) -> str:
        placements = [getattr(self._env.model, name) for name in _PLACEMENTS]
        return hash_of(self._integration_state(), np.asarray(self._env._target_pos, np.float64), *placements)

    def _goal_met_before_acting(self) -> bool:
        attributes = dict(vars(self._env))  # some rewards remember their first call
        _, info = self._env.evaluate_state(self._full_observation.copy(), np.zeros(4, np.float32))
        vars(self._env).update(attributes)
        return bool(info["success"])
