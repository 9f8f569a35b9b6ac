"""BEHAVIOR's protocol, in its 2025 and 2026 forms: one action per observation, and a reset that gets no reply."""

from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from policies.base import Decision, Session
from rollyard.policy import openpi
from rollyard.policy.observation import Observation
from rollyard.specs import VectorSpec

RESET, ACTION, ACTION_CHUNK, CHUNK_SIZE = "reset", "action", "action_chunk", "__action_chunk_size__"
PROPRIO = "robot_r1::proprio"
CONTROL_DT = 1 / 30

R1_PRO_ACTION = VectorSpec(
    names=(
        *(f"base_{axis}" for axis in ("x", "y", "yaw")),
        *(f"torso_{joint}" for joint in range(4)),
        *(name for side in ("left", "right") for name in (*(f"{side}_arm_{j}" for j in range(7)), f"{side}_gripper")),
    )
)


def environments(request: dict[str, Any]) -> tuple[list[dict[str, Any]], bool]:
    """A request for each environment, and whether they came with the leading axis of the 2026 form."""
    if np.ndim(state := request.get(PROPRIO, request.get(openpi.STATE, ()))) != 2:
        return [request], False
    count = len(state)
    arrays = {key: value for key, value in request.items() if isinstance(value, np.ndarray) and value.ndim}
    if not count or any(len(value) != count for value in arrays.values()):
        raise ValueError(f"the state has {count} rows, so every array needs a leading axis of that length, above 0")
    return [request | {key: value[row] for key, value in arrays.items()} for row in range(count)], True


class Move(NamedTuple):
    action: np.ndarray
    origin: tuple[int, int] | None
    decision: Decision | None  # if the Session was asked at this step


class ActionQueue:
    """Hands out a Session's actions one by one, and asks it again when they have run out."""

    def __init__(self, session: Session) -> None:
        self._session, self.needs, self.step = session, session.first_needs, 0
        self._queue: deque[Move] = deque()

    @property
    def queued(self) -> int:
        return len(self._queue)

    def move(self, seen: Observation) -> Move:
        if not self._queue:
            images = {camera: seen.images[camera] for camera in self.needs.cameras}
            decision = self._session.act(replace(seen, step=self.step, images=images))
            self.needs = decision.needs
            for place, action in enumerate(decision.actions):
                origin = decision.origins[place] if decision.origins else None
                self._queue.append(Move(action, origin, None if place else decision))
        self.step += 1
        return self._queue.popleft()


def chunk_size(request: dict[str, Any]) -> int:
    size = request.get(CHUNK_SIZE, 1)
    if not isinstance(size, int | np.integer) or size < 1:
        raise ValueError(f"{CHUNK_SIZE} must be a whole number above 0, not {size!r}")
    return int(size)


def other_arrays(request: dict[str, Any]) -> dict[str, np.ndarray]:
    """The other arrays, such as depth, camera poses and the task's id, which a server in this protocol may read."""
    return {
        key: value
        for key, value in request.items()
        if isinstance(value, np.ndarray) and key not in (PROPRIO, openpi.STATE) and not key.endswith("::rgb")
    }
