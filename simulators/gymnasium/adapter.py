"""A Gymnasium environment behind the Simulator contract."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from rollyard.env import protocol
from rollyard.env.base import Scene, Simulator, Transition
from simulators import gl, resets

gl.ensure_backend()
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")

import gymnasium  # noqa: E402
from gymnasium import spaces  # noqa: E402

_CAMERA = "render"
_INSTRUCTION = "instruction|prompt|mission|task|language|goal"

_Path = tuple[str | int, ...]


class Gymnasium(Simulator):
    def __init__(self, config: dict[str, Any]) -> None:
        self._config, options = config, json.loads(config["options"])
        self._env = gymnasium.make(config["env_id"], render_mode="rgb_array", max_episode_steps=-1, **options)
        registered = gymnasium.spec(self._env.spec.id)
        self._own_limit, self._name = registered.max_episode_steps, registered.id.replace("/", "-")
        self._threshold = registered.reward_threshold if config["threshold"] is None else config["threshold"]
        if config["success"] == "return" and self._threshold is None:
            raise ValueError(f"{registered.id} registers no return threshold. Set one, or another meaning of success.")
        if not isinstance(self._env.action_space, spaces.Box | spaces.Discrete):
            raise ValueError(f"Only Box and Discrete actions are supported, not {self._env.action_space}.")

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        instructs = any(_is_text(space) for _, space in _parts(self._env.observation_space))
        return [{protocol.NAME: self._name} if instructs else {protocol.NAME: self._name, protocol.PROMPT: self._name}]

    def reset(self, token: dict[str, Any]) -> Scene:
        _, seed = resets.task_and_seed(token | {protocol.TASK: self._name}, [self._name], "Gymnasium")
        self._seen, _ = self._env.reset(seed=seed)
        self._steps, self._return = 0, 0.0
        # A registered threshold belongs to the registered length: cut short, a negative return would clear it.
        own_rules = self._config["threshold"] is None and self._own_limit
        self._judged_at = own_rules or token.get(protocol.MAX_STEPS) or self._own_limit
        frame, rate = self._env.render(), self._env.metadata.get("render_fps") or 10
        rule, instruction = self._config["success"], self.prompt()
        start = [self._state() if len(self._state()) else frame]
        if instruction is not None:
            start.append(np.array(instruction))
        return Scene(
            prompt=instruction or self._name,
            specs={
                "cameras": resets.camera_specs({_CAMERA: frame.shape}),
                "state": {"names": resets.numbered("observation", len(self._state()))},
                "action": self._action_spec(),
                "control_dt": getattr(self._env.unwrapped, "dt", 1 / rate),
            },
            horizon=self._own_limit,
            start_hash=resets.hash_of(*start),
            conditions={
                "simulator": "gymnasium",
                "simulator_version": gymnasium.__version__,
                "options": json.dumps(json.loads(self._config["options"]), sort_keys=True),
                "success": f"return of {self._threshold:g}" if rule == "return" else rule,
                **({} if instruction is None else {"prompt": "from the observation"}),
            },
        )

    def step(self, action: np.ndarray) -> Transition:
        space = self._env.action_space
        if isinstance(space, spaces.Discrete):
            native: Any = int(space.start + action.argmax())
        else:
            native = action.reshape(space.shape).astype(space.dtype)
        self._seen, reward, terminated, truncated, info = self._env.step(native)
        self._steps, self._return = self._steps + 1, self._return + float(reward)
        if self._config["success"] == "return":
            # Only at the end: where rewards are negative, every episode starts above the threshold.
            goal_met = (terminated or truncated or self._steps == self._judged_at) and self._return >= self._threshold
        elif self._config["success"] == "terminated":
            goal_met = terminated
        elif (goal_met := info.get("is_success", info.get("success"))) is None:
            raise ValueError(f"The info of {self._name} has no is_success or success, only {list(info)}.")
        return Transition(goal_met=bool(goal_met), reward=float(reward), terminated=bool(terminated or truncated))

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        state, frames = self._state(), {name: np.ascontiguousarray(self._env.render()) for name in cameras}
        return {protocol.STATE: state.astype(np.float32), protocol.SIM_STATE: np.r_[state, self._return], **frames}

    def prompt(self) -> str | None:
        """The observation's text: the parts that are named like an instruction, or else all of them."""
        texts = {path: str(value) for path, space, value in self._observed() if _is_text(space)}
        named = [text for path, text in texts.items() if re.search(_INSTRUCTION, str(path), re.IGNORECASE)]
        return " ".join(named or texts.values()) if texts else None

    def close(self) -> None:
        self._env.close()

    def _observed(self) -> Iterator[tuple[_Path, spaces.Space, Any]]:
        for path, space in _parts(self._env.observation_space):
            yield path, space, reduce(getitem, path, self._seen)

    def _state(self) -> np.ndarray:
        """The observation, flattened, without its pictures and text."""
        numbers = [(space, value) for _, space, value in self._observed() if not _is_text(space)]
        vectors = [spaces.flatten(space, value) for space, value in numbers if len(space.shape or ()) < 3]
        return np.concatenate([np.zeros(0), *vectors])

    def _action_spec(self) -> dict[str, Any]:
        space = self._env.action_space
        if isinstance(space, spaces.Discrete):
            return resets.bounded(resets.numbered("choice", int(space.n)), np.zeros(space.n), np.ones(space.n))
        return resets.bounded(resets.numbered("action", space.low.size), space.low, space.high)


def _parts(space: spaces.Space, path: _Path = ()) -> Iterator[tuple[_Path, spaces.Space]]:
    """The leaves of nested Dict and Tuple spaces, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, each in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _parts(each, (*path, key))
    else:
        yield path, space


def _is_text(space: spaces.Space) -> bool:
    """Text, or an environment's own space of strings, such as MiniGrid's missions."""
    return space.dtype is not None and space.dtype.kind == "U"
