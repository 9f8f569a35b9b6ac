"""A2C2 online: the base plans as ever, and a head corrects each action with that step's own observation."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from policies.base import Decision, Needs, Policy, PolicyError, PolicyUnusable, Session
from policies.correction.info import CorrectionInfo
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.policy.openpi import PREFIX_Z
from rollyard.specs import Specs

BASE_ACTION, RESIDUAL = "base_action", "residual"


class Plan(NamedTuple):
    """One chunk of the base, as a head takes it, offline and online alike."""

    chunk: np.ndarray  # (horizon, size), padded with its last row
    latent: np.ndarray  # (width,), or empty
    mask: np.ndarray  # (horizon,): the rows that the base really gave


def as_plan(actions: np.ndarray, latent: np.ndarray | None, horizon: int, latent_width: int) -> Plan:
    if len(actions) > horizon:
        raise PolicyUnusable(f"The base now gives chunks of {len(actions)}, and the head knows those of {horizon}.")
    if latent_width and (latent is None or latent.size != latent_width):
        raise PolicyUnusable(f"The head needs a latent of {latent_width} values, which the base does not give.")
    rows = np.arange(horizon)
    kept = latent.ravel() if latent_width and latent is not None else np.zeros(0, np.float32)
    return Plan(actions[np.minimum(rows, len(actions) - 1)], kept, rows < len(actions))


class Head(Protocol):
    info: CorrectionInfo

    def delta(self, state: np.ndarray, frames: Sequence[np.ndarray], plan: Plan, offset: int) -> np.ndarray:
        """What to add to row `offset` of the chunk, in the simulator's units."""


@dataclass(frozen=True)
class Correction:
    head: Head
    residual_scale: float = 1.0
    delta_clip: float | None = None

    def wrap(self, base: Session) -> Session:
        return _CorrectedSession(base, self)


class CorrectedPolicy(Policy):
    def __init__(self, base: Policy, correction: Correction) -> None:
        self._base, self._correction = base, correction
        self.privileged, self.repeatable = base.privileged, base.repeatable

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        return self._correction.wrap(self._base.session(key, specs))

    def end_episode(self) -> None:
        self._base.end_episode()

    def close(self) -> None:
        self._base.close()


class _Queued(NamedTuple):
    action: np.ndarray
    plan: Plan
    origin: tuple[int, int]


class _CorrectedSession(Session):
    def __init__(self, base: Session, correction: Correction) -> None:
        self._base, self._correction, self._base_needs = base, correction, base.first_needs
        # By place, because a key mapping may have bound the base to cameras of other names.
        self._cameras = tuple(base.first_needs.cameras[place] for place in correction.head.info.cameras)
        self._queue: deque[_Queued] = deque()
        self._planned = 0
        self._plans: deque[Plan] = deque(maxlen=2)  # under a delay, the one before the newest still plays
        self.first_needs = base.first_needs

    def act(self, observation: Observation) -> Decision:
        planned = None if self._queue else self._replan(observation)
        action, plan, origin = self._queue.popleft()
        correction, frames = self._correction, [observation.images[camera] for camera in self._cameras]
        delta = correction.head.delta(observation.state, frames, plan, origin[1])
        if not np.isfinite(delta).all():
            raise PolicyError("The correction head gave NaN or infinity")
        if correction.delta_clip is not None:
            delta = np.clip(delta, -correction.delta_clip, correction.delta_clip)
        residual = (correction.residual_scale * delta).astype(np.float32)
        return Decision(
            np.where(residual == 0, action, action + residual)[None],  # adding a zero could flip a zero's sign
            Needs(self._cameras) if self._queue else self._base_needs,
            [origin],
            extras={**(planned.extras if planned else {}), BASE_ACTION: action, RESIDUAL: residual},
            inference_seconds=planned.inference_seconds if planned else None,
        )

    def _replan(self, observation: Observation) -> Decision:
        images = {camera: observation.images[camera] for camera in self._base_needs.cameras}
        planned, base = self._base.act(replace(observation, images=images)), self._correction.head.info.base
        self._plans.append(
            as_plan(planned.extras["chunk"], planned.extras.get(PREFIX_Z), base.horizon, base.latent_width)
        )
        self._base_needs, origins = planned.needs, planned.origins or ()
        self._planned += 1
        for action, origin in zip(planned.actions, origins, strict=True):
            self._queue.append(_Queued(action, self._plans[origin[0] - self._planned], origin))
        return planned
