"""Notes which inputs a policy is given in an episode, and which of them its condition has changed."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from jobs.kinds.stress.trials import Seen, input_name
from policies.base import Decision, Policy, PolicyWrapper, Session
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.recording import Recording
from rollyard.specs import Specs
from simulators.perturbations.factor import CAMERA, INSTRUCTION, STATE, Input


@dataclass
class _Notes:
    given: set[Input] = field(default_factory=set)
    changed: set[Input] = field(default_factory=set)
    changed_from_start: set[Input] = field(default_factory=set)


class Witness(PolicyWrapper):
    """It changes nothing of what the policy does."""

    def __init__(self, inner: Policy, altered: Callable[[], Collection[Input]]) -> None:
        """`altered` gives the inputs that differ from the truth in the latest observation."""
        super().__init__(inner)
        self._altered, self._notes = altered, _Notes()

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        self._notes = _Notes()  # an episode may start again
        return _WatchedSession(self._inner.session(key, specs), self._altered, self._notes)

    def seen(self, folder: Path) -> Seen:
        """Of its latest episode, which was recorded in `folder`."""
        names = {name: sorted(input_name(*each) for each in inputs) for name, inputs in vars(self._notes).items()}
        return Seen(actions=hash_of_actions(folder), **names)


class _WatchedSession(Session):
    def __init__(self, inner: Session, altered: Callable[[], Collection[Input]], notes: _Notes) -> None:
        self._inner, self._altered, self._notes, self.first_needs = inner, altered, notes, inner.first_needs

    def act(self, observation: Observation) -> Decision:
        given = {Input(INSTRUCTION), Input(STATE), *(Input(CAMERA, name) for name in observation.images)}
        changed = given.intersection(self._altered())
        self._notes.given |= given
        self._notes.changed |= changed
        if observation.step == 0:
            self._notes.changed_from_start = changed
        return self._inner.act(observation)


def hash_of_actions(folder: Path) -> str:
    return hashlib.sha256(Recording(folder).actions.tobytes()).hexdigest()[:32]
