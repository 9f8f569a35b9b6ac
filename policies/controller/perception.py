"""When the model is asked for a feature. The teacher and the controller keep the same schedule."""

from dataclasses import dataclass, replace

import numpy as np

from episodes.keys import EpisodeKey
from episodes.specs import Specs
from policies.base import Decision, Observation, Policy, Session

STEPS_HELD = "steps_held"  # a stream: 0 at each step on which the model is asked


@dataclass
class Perception:
    """Asks on the first step, when the name changes, and `every` steps after the last call."""

    every: int
    _name: str | None = None
    _held: int = 0

    def steps_held(self, name: str) -> int:
        """Call it once per step. 0 means: ask now."""
        self._held = 0 if name != self._name else (self._held + 1) % self.every
        self._name = name
        return self._held

    @property
    def asks_next(self) -> bool:
        """Unless the name changes, which nobody can know beforehand."""
        return self._held + 1 == self.every


class Teacher(Policy):
    """Plays as its inner policy does, one action at a time, and has a frame rendered wherever a student would ask."""

    def __init__(self, inner: Policy, perceive_every: int) -> None:
        self._inner, self._every = inner, perceive_every
        self.privileged, self.repeatable = inner.privileged, inner.repeatable

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        return _TeacherSession(self._inner.session(key, specs), Perception(self._every), specs.camera_names)


class _TeacherSession(Session):
    def __init__(self, inner: Session, perception: Perception, cameras: tuple[str, ...]) -> None:
        self._inner, self._perception, self._cameras = inner, perception, cameras
        self.first_needs = replace(inner.first_needs, cameras=cameras)

    def act(self, observation: Observation) -> Decision:
        held, decision = self._perception.steps_held(observation.prompt), self._inner.act(observation)
        cameras = self._cameras if self._perception.asks_next else ()
        needs = replace(decision.needs, cameras=cameras, on_new_prompt=self._cameras)
        return replace(decision, needs=needs, extras={**decision.extras, STEPS_HELD: np.array(held, np.int32)})
