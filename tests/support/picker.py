"""A scripted pick and place for the Panda, which robosuite and LIBERO have no expert for."""

from collections.abc import Iterator

import numpy as np

from policies.base import Decision, Policy, Session
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.specs import Specs
from simulators.client import EnvClient

_OPEN, _CLOSED = -1, 1
_GRIP = np.array([0, 0, 0.01])  # m from an object's centre
_METRES_PER_ACTION, _ABOVE, _PATIENCE = 0.05, 0.2, 45


class Picker(Policy, Session):
    """Asks the simulator where things are."""

    privileged = True

    def __init__(self, env: EnvClient) -> None:
        self._env = env

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        self._actions = self._script()
        return self

    def act(self, observation: Observation) -> Decision:
        return Decision(next(self._actions)[None])

    def _script(self) -> Iterator[np.ndarray]:
        up = np.array([0, 0, _ABOVE])
        for _ in range(2):
            seen = self._env.observe([]).positions
            source, target = seen["object"] + _GRIP, seen["goal"] + _GRIP
            yield from self._go(source + up, _OPEN)
            yield from self._go(source, _OPEN)
            yield from self._hold(_CLOSED, 12)
            yield from self._go(source + up, _CLOSED)
            yield from self._go(target + up, _CLOSED)
            yield from self._go(target + up / 3, _CLOSED)
            yield from self._hold(_OPEN, 12)
            yield from self._go(target + up, _OPEN)
        while True:
            yield from self._hold(_OPEN, 1)

    def _go(self, place: np.ndarray, fingers: int) -> Iterator[np.ndarray]:
        for _ in range(_PATIENCE):
            way = (place - self._env.observe([]).positions["hand"]) / _METRES_PER_ACTION
            if np.abs(way).max() < 0.15:
                return
            yield np.r_[way / max(1, np.abs(way).max()), 0, 0, 0, fingers]

    def _hold(self, fingers: int, steps: int) -> Iterator[np.ndarray]:
        yield from [np.r_[np.zeros(6), fingers]] * steps
