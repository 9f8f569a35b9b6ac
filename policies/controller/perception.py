"""When the model is asked for a feature. The teacher and the controller keep the same schedule."""

from dataclasses import dataclass

import numpy as np

from policies.base import Decision, Needs, Policy, PolicyError, Session
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.specs import Specs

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
        """Whether the next step asks the model. It also will if the name changes, which cannot be known yet."""
        return self._held + 1 == self.every


class Teacher(Policy):
    """The expert, on the student's schedule: it looks where a student would ask, and holds its action in between.

    So each of its actions follows from the frame that the student's feature comes from.
    """

    privileged = True

    def __init__(self, perceive_every: int) -> None:
        self._every = perceive_every

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        return _TeacherSession(Perception(self._every), specs.camera_names)


class _TeacherSession(Session):
    def __init__(self, perception: Perception, cameras: tuple[str, ...]) -> None:
        self._perception, self._cameras = perception, cameras
        self._action: np.ndarray | None = None
        self.first_needs = Needs(cameras, expert_action=True)

    def act(self, observation: Observation) -> Decision:
        if not (held := self._perception.steps_held(observation.prompt)):
            self._action = observation.expert_action
        if self._action is None:
            raise PolicyError("The simulator sent no expert action")
        cameras = self._cameras if self._perception.asks_next else ()
        needs = Needs(cameras, expert_action=True, on_new_prompt=self._cameras)
        return Decision(self._action[None], needs, extras={STEPS_HELD: np.array(held, np.int32)})
