"""The arena: builds the task that a reset names, and hands everything else on to it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollyard.env import protocol
from rollyard.env.base import Scene, Simulator, Transition
from rollyard.env.resets import task_and_seed
from simulators.arena.base import ArenaTask
from simulators.arena.conveyor import Conveyor
from simulators.arena.tasks import CONVEYOR, INSTRUCTIONS
from simulators.arena.waypoints import Waypoints

_TASKS: dict[str, type[ArenaTask]] = {task.name: task for task in (Conveyor, Waypoints)}


class Arena(Simulator):
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._task = _TASKS[CONVEYOR](config)

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [{protocol.NAME: name, protocol.PROMPT: prompt} for name, prompt in INSTRUCTIONS.items()]

    def reset(self, token: dict[str, Any]) -> Scene:
        name, _ = task_and_seed(token, _TASKS, "The arena")
        if name != self._task.name:
            self._task.close()
            self._task = _TASKS[name](self._config)
        return self._task.reset(token)

    def perturb(self, levels: Mapping[str, float], seed: int) -> None:
        self._task.perturb(levels, seed)

    def step(self, action: np.ndarray) -> Transition:
        return self._task.step(action)

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        return self._task.observe(cameras)

    def prompt(self) -> str | None:
        return self._task.prompt()

    def truth(self) -> dict[str, float]:
        return self._task.truth()

    def positions(self) -> Mapping[str, Sequence[float]]:
        return self._task.positions()

    def expert_action(self) -> np.ndarray:
        return self._task.expert_action()

    def close(self) -> None:
        self._task.close()
