"""A registered Gymnasium environment, by its id."""

import json
import os
from typing import Any

from rollyard.env import protocol
from rollyard.env.base import Scene
from rollyard.env.spaces import instruction_among, parts_of
from rollyard.env.wrapped import RENDER, Camera, Moment, Setup, WrappedEnv, text_of
from simulators import gl

gl.ensure_backend()
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")

import gymnasium  # noqa: E402


class Gymnasium(WrappedEnv):
    def __init__(self, config: dict[str, Any]) -> None:
        self._config, options, rule = config, json.loads(config["options"]), config["success"]
        env = gymnasium.make(config["env_id"], render_mode="rgb_array", max_episode_steps=-1, **options)
        registered = gymnasium.spec(env.spec.id)
        self._threshold = registered.reward_threshold if config["threshold"] is None else config["threshold"]
        if rule == "return" and self._threshold is None:
            raise ValueError(f"{registered.id} registers no return threshold. Set one, or another meaning of success.")
        parts = list(parts_of(env.observation_space))
        self._texts = [part for part in parts if _is_text(part.space)]
        state = [part for part in parts if not _is_text(part.space) and len(part.space.shape or ()) < 3]
        setup = Setup(
            task=registered.id.replace("/", "-"),
            cameras={RENDER: Camera()},
            state={"observation": state},
            hashed_cameras=[] if state else [RENDER],
            instruction=text_of(instruction_among(self._texts)),
            success=self._goal_met,
            step_limit=registered.max_episode_steps,
            conditions={
                "simulator": "gymnasium",
                "simulator_version": gymnasium.__version__,
                "options": json.dumps(options, sort_keys=True),
                "success": f"return of {self._threshold:g}" if rule == "return" else rule,
                **({"prompt": "from the observation"} if self._texts else {}),
            },
        )
        super().__init__(env, setup)

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [record | ({} if self._texts else {protocol.PROMPT: self.setup.task}) for record in super().tasks(spec)]

    def reset(self, token: dict[str, Any]) -> Scene:
        # A registered threshold belongs to the registered length: cut short, a negative return would clear it.
        own_rules = self._config["threshold"] is None and self.setup.step_limit
        self._judged_at = own_rules or token.get(protocol.MAX_STEPS) or self.setup.step_limit
        return super().reset(token)

    def _goal_met(self, now: Moment) -> bool:
        rule = self._config["success"]
        if rule == "return":
            # Only at the end: where rewards are negative, every episode starts above the threshold.
            ended = now.terminated or now.truncated or now.steps == self._judged_at
            return ended and now.total_reward >= self._threshold
        if rule != "info":
            return rule == "terminated" and now.terminated
        if (goal_met := now.info.get("is_success", now.info.get("success"))) is None:
            raise ValueError(f"The info of {self.setup.task} has no is_success or success, only {list(now.info)}.")
        return goal_met


def _is_text(space: gymnasium.Space) -> bool:
    """Text, or an environment's own space of strings, such as MiniGrid's missions."""
    return space.dtype is not None and space.dtype.kind == "U"
