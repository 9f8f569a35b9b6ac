"""MolmoSpaces behind the Simulator contract: its own sampler builds the scene, and its own task steps and judges."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from rollyard.env import commands, protocol, resets
from rollyard.env.base import Scene, Simulator, Transition
from simulators import gl
from simulators.molmospaces import benchmark

gl.ensure_backend()

import molmo_spaces.evaluation.json_eval_runner  # noqa: E402, F401 (the sampler cannot be imported before it)
from molmo_spaces.configs.policy_configs import DummyPolicyConfig  # noqa: E402
from molmo_spaces.configs.robot_configs import FrankaRobotConfig  # noqa: E402
from molmo_spaces.evaluation.benchmark_schema import EpisodeSpec  # noqa: E402
from molmo_spaces.evaluation.configs.evaluation_configs import JsonBenchmarkEvalConfig  # noqa: E402
from molmo_spaces.tasks.json_eval_task_sampler import JsonEvalTaskSampler  # noqa: E402

from simulators.arm import Arm, integration_state  # noqa: E402

_JOINTS = 7
_CLOSED_RADIANS, _CLOSED_COMMAND = 0.824033, 255.0  # of the Robotiq gripper


def experiment(seed: int) -> Any:
    """The package's config for one episode. The env server counts steps, so its own limit is out of reach."""
    config = JsonBenchmarkEvalConfig(
        robot_config=FrankaRobotConfig(),
        policy_config=DummyPolicyConfig(),
        policy_dt_ms=benchmark.STEP_MS,
        task_horizon=2**31,
        seed=seed,
    )
    config.robot_config.action_noise_config.enabled = False
    return config


class MolmoSpaces(Simulator):
    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._episodes = config, benchmark.read_episodes(Path(config["folder"]))
        self._chosen = benchmark.selected(config["episodes"], len(self._episodes))
        self._horizon = benchmark.horizon([self._episodes[number] for number in self._chosen])
        self._sampler: Any = None

    @property
    def arm_joints(self) -> int:
        return _JOINTS

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [{protocol.NAME: benchmark.TASK, protocol.HORIZON: self._horizon}]

    def reset(self, token: dict[str, Any]) -> Scene:
        place = resets.fixed_start(token) or 0  # the preflight asks for any episode
        if place >= len(self._chosen):
            raise ValueError(f"the benchmark has only {len(self._chosen)} episodes")
        number = self._chosen[place]
        self._cameras = benchmark.cameras(self._episodes[number], self._config)
        episode = EpisodeSpec.model_validate(self._episodes[number])
        self.close()
        self._sampler = JsonEvalTaskSampler(experiment(number if episode.seed is None else episode.seed), episode)
        self._task = self._sampler.sample_task(house_index=episode.house_index)  # a task's reset restores no scene
        self._task.reset()
        self._view = self._task.env.current_robot.robot_view
        group = self._view.get_move_group("arm")
        model, data = group.mj_model, group.mj_data
        self._arm = Arm(model, data, group._joint_ids, group.leaf_frame_id, group.root_body_id)
        width, height = episode.img_resolution
        joints = commands.vector_spec(protocol.JOINT_POS, _JOINTS)
        return Scene(
            prompt=episode.language.task_description,
            specs={
                "cameras": resets.camera_specs(dict.fromkeys(self._cameras, (height, width))),
                "state": joints,
                "action": joints,
                "control_dt": benchmark.STEP_MS / 1000,
            },
            horizon=self._horizon,
            start_hash=resets.hash_of(integration_state(model, data), model.body_pos),
            conditions={
                "simulator": "molmospaces",
                "simulator_version": version("molmo-spaces"),
                "physics_version": f"MuJoCo {version('mujoco')}",
                "scenes": resets.hash_of(np.array(repr([self._episodes[each] for each in self._chosen])))[:12],
                "camera_variants": [self._config["exterior"], self._config["wrist"]],
            },
            goal_met=bool(self._task.judge_success()),
        )

    def step(self, action: np.ndarray) -> Transition:
        return self._advance(action[:_JOINTS].astype(np.float64), float(np.clip(action[_JOINTS], 0, 1)))

    def command(self, command: commands.ArmCommand) -> Transition:
        return self._advance(self._arm.target(command), command.grip)

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        seen = self._arm.observation(self._view.get_move_group("gripper").joint_pos[0] / _CLOSED_RADIANS)
        frames = {name: np.ascontiguousarray(self._task.env.render_rgb_frame(self._cameras[name])) for name in cameras}
        return {**seen, protocol.STATE: np.append(seen[protocol.JOINT_POS], seen[protocol.GRIP]), **frames}

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.close()
            self._sampler = None

    def _advance(self, joints: np.ndarray, grip: float) -> Transition:
        # As within the package's own `step_chunk`: `step` would also render every camera, and keep the frames.
        self._task._apply_action({"arm": joints, "gripper": np.array([grip * _CLOSED_COMMAND])})
        return Transition(goal_met=bool(self._task.judge_success()), terminated=bool(self._task.is_done()[0]))
