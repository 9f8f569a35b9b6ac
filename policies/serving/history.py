"""Shows a policy the last few steps, also those within a chunk at which it was not asked."""

from dataclasses import replace
from itertools import pairwise

from policies.base import Decision, Session
from rollyard.policy.observation import Observation


class HistorySession(Session):
    """Pauses at the last `history` − 1 steps of each chunk to look, and hands what it saw to the next inference."""

    def __init__(self, inner: Session, history: int) -> None:
        self._inner, self._history, self.first_needs = inner, history, inner.first_needs
        self._parts: list[Decision] = []
        self._earlier: list[Observation] = []

    def act(self, observation: Observation) -> Decision:
        if self._parts:
            self._earlier.append(observation)
        else:
            self._parts = self._split(self._inner.act(replace(observation, earlier=tuple(self._earlier))))
            self._earlier = []
        return self._parts.pop(0)

    def _split(self, whole: Decision) -> list[Decision]:
        steps, origins = len(whole.actions), whole.origins or ()
        ends = range(max(1, steps - self._history + 1), steps + 1)
        first, *rest = (Decision(whole.actions[a:b], whole.needs, origins[a:b]) for a, b in pairwise([0, *ends]))
        return [replace(first, extras=whole.extras, inference_seconds=whole.inference_seconds), *rest]
