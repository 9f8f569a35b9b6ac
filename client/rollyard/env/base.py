"""The Simulator contract. An adapter implements it and the env server calls it, on one thread."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollyard.env.commands import ArmCommand


@dataclass(frozen=True)
class Scene:
    """The initial state that a reset built."""

    prompt: str
    specs: dict[str, Any]  # the fields of rollyard.specs.Specs, as plain data
    horizon: int | None  # the task's own step limit, if it has one
    start_hash: str  # equal exactly when state, goal and fixtures are all equal
    conditions: dict[str, Any]  # whatever changes results: versions and render settings
    goal_met: bool = False
    stages: Sequence[str] = ()  # the events that lead up to a success, in order


@dataclass(frozen=True)
class Transition:
    """The result of one step."""

    goal_met: bool  # holds now, after this step
    reward: float = 0.0
    terminated: bool = False  # the task ended by its own rules; never set for a time-out
    score: float | None = None  # partial credit so far; None means 1 for success and else 0
    events: Sequence[str] = ()  # what began in this step, such as "grasped". No policy sees them


class Simulator(ABC):
    """One environment. The server counts steps and applies the step limit and the success rule."""

    @abstractmethod
    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        """A record per task, each with a `name`, and with its `horizon` if the tasks differ in that."""

    @abstractmethod
    def reset(self, token: dict[str, Any]) -> Scene:
        """Builds the initial state for `token["task"]` and `token["seed"]`.

        The same token gives the same episode, bit for bit, whatever ran before.
        """

    @abstractmethod
    def step(self, action: np.ndarray) -> Transition:
        """Advances one control step. The action is finite and has the size of the specs."""

    @abstractmethod
    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        """Fresh arrays: `state`, `sim_state` if it has one, and a frame under each name in `cameras`.

        Observing, with or without cameras, never changes what happens next.
        """

    def prompt(self) -> str | None:
        """What to do now, in a task whose instruction changes as it goes. None keeps the first one."""
        return None

    def truth(self) -> dict[str, float]:
        """Facts for the recording, such as the distance to the goal. No policy sees them. The names stay the same."""
        return {}

    def positions(self) -> Mapping[str, Sequence[float]]:
        """Named points as x, y, z in metres, such as `hand`, `object` and `goal`. They are recorded like `truth`."""
        return {}

    def perturb(self, levels: Mapping[str, float], seed: int) -> None:
        """Changes the episode that has just been reset, drawing only from `seed`. The next reset undoes all of it."""
        raise NotImplementedError(f"{type(self).__name__} cannot change {', '.join(levels)}")

    @property
    def arm_joints(self) -> int:
        """The number of arm joints. If it is above 0, the simulator takes canonical arm commands."""
        return 0

    def command(self, command: ArmCommand) -> Transition:
        """Advances one control step, as `step` does."""
        raise NotImplementedError(f"{type(self).__name__} has no arm")

    def expert_action(self) -> np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} has no scripted expert")

    def close(self) -> None:  # noqa: B027 (optional)
        """Frees renderers and the like."""
