"""The package's own π policy turns observations into requests, and replies into actions."""

from pathlib import Path

import molmo_spaces.evaluation.json_eval_runner  # noqa: F401
import numpy as np
from molmo_spaces.evaluation.benchmark_schema import load_all_episodes
from molmo_spaces.evaluation.configs.evaluation_configs import PiPolicyEvalConfig
from molmo_spaces.policy.learned_policy.pi_policy import PI_Policy
from molmo_spaces.tasks.json_eval_task_sampler import JsonEvalTaskSampler
from peer import EPISODE, integration_state, roll_out

episode = load_all_episodes(Path(EPISODE["folder"]))[EPISODE["index"]]
config = PiPolicyEvalConfig(seed=EPISODE["index"] if episode.seed is None else episode.seed)
task = JsonEvalTaskSampler(config, episode).sample_task(house_index=episode.house_index)
policy, seen, data = PI_Policy(config), [task.reset()[0]], task.env.current_robot.robot_view.mj_data
policy.task = task


def request():
    inputs = policy.obs_to_model_input(seen[-1])
    return {key: np.float32(value) if "position" in key else value for key, value in inputs.items()}


def step(action):
    seen.append(task.step(policy.model_output_to_action(action.astype(np.float64)))[0])
    return task.judge_success(), task.is_done()[0]


roll_out(request, lambda: integration_state(data.model, data), step, execute=8)
