"""Executes a chunked policy with a receding horizon, and optionally as if inference took time."""

import time
from collections.abc import Callable

import numpy as np

from policies.base import Chunk, Decision, Needs, Observation, PolicyUnusable, Session


def schedule_problem(horizon: int, execute: int, delay: int) -> str | None:
    """Why chunks of `horizon` actions cannot be played this way, or None if they can."""
    if delay <= execute <= horizon - delay:
        return None
    if not delay:
        return f"Cannot execute {execute} actions of a chunk that has {horizon}."
    return (
        f"With chunks of {horizon} actions and a delay of {delay}, execute must be at least the delay "
        f"and at most {horizon} − {delay}; it is {execute}."
    )


class ChunkSession(Session):
    """Plans every `execute` steps. For `delay` steps after that, the previous chunk is still playing.

    The first chunk has no predecessor, so it plays at once. `execute=None` uses all that the delay leaves.
    """

    def __init__(
        self, plan: Callable[[Observation], Chunk], cameras: tuple[str, ...], execute: int | None, delay: int = 0
    ) -> None:
        self.first_needs = Needs(cameras)
        self._plan, self._execute, self._delay = plan, execute, delay
        self._count = 0
        self._still_playing: list[tuple[np.ndarray, tuple[int, int]]] = []

    def act(self, observation: Observation) -> Decision:
        began = time.perf_counter()
        chunk = self._plan(observation)
        seconds = time.perf_counter() - began
        horizon = len(chunk.actions)
        execute = self._execute or horizon - self._delay
        if problem := schedule_problem(horizon, execute, self._delay):
            raise PolicyUnusable(problem)
        fresh = [(action, (self._count, offset)) for offset, action in enumerate(chunk.actions)]
        actions, origins = zip(*self._still_playing, *fresh[len(self._still_playing) : execute], strict=True)
        self._still_playing = fresh[execute : execute + self._delay]
        self._count += 1
        extras = {**chunk.extras, "chunk": chunk.actions}
        return Decision(np.stack(actions), self.first_needs, origins, extras=extras, inference_seconds=seconds)
