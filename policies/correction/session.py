"""A2C2 online: the base infers as usual, and a residual head corrects each action from its step's observation."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from policies.base import Decision, Needs, Policy, PolicyError, PolicyUnusable, PolicyWrapper, Session
from policies.correction.info import CorrectionInfo
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.policy.openpi import PREFIX_Z
from rollyard.specs import Specs

BASE_ACTION, RESIDUAL = "base_action", "residual"


class BaseChunk(NamedTuple):
    """One chunk of the base, as a head takes it, offline and online alike."""

    chunk: np.ndarray  # (horizon, size), padded with its last action
    latent: np.ndarray  # (width,), or empty
    mask: np.ndarray  # (horizon,): the actions that the base really gave


def pad_chunk(actions: np.ndarray, latent: np.ndarray | None, horizon: int, latent_width: int) -> BaseChunk:
    if len(actions) > horizon:
        raise PolicyUnusable(f"The base now gives chunks of {len(actions)}, and the head knows those of {horizon}.")
    if latent_width and (latent is None or latent.size != latent_width):
        raise PolicyUnusable(f"The head needs a latent of {latent_width} values, which the base does not give.")
    offsets = np.arange(horizon)
    kept = latent.ravel() if latent_width and latent is not None else np.zeros(0, np.float32)
    return BaseChunk(actions[np.minimum(offsets, len(actions) - 1)], kept, offsets < len(actions))


class Head(Protocol):
    info: CorrectionInfo

    def delta(self, state: np.ndarray, frames: Sequence[np.ndarray], chunk: BaseChunk, offset: int) -> np.ndarray:
        """What to add to action `offset` of the chunk, in the simulator's units."""


@dataclass(frozen=True)
class Correction:
    head: Head
    residual_scale: float = 1.0
    delta_clip: float | None = None

    def wrap(self, base: Session) -> Session:
        return _CorrectedSession(base, self)


class CorrectedPolicy(PolicyWrapper):
    def __init__(self, base: Policy, correction: Correction) -> None:
        super().__init__(base)
        self._correction = correction

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        return self._correction.wrap(self._inner.session(key, specs))


class _Queued(NamedTuple):
    action: np.ndarray
    chunk: BaseChunk
    origin: tuple[int, int]


class _CorrectedSession(Session):
    def __init__(self, base: Session, correction: Correction) -> None:
        self._base, self._correction, self._base_needs = base, correction, base.first_needs
        # By place, because an observation mapping may have bound the base to cameras of other names.
        self._cameras = tuple(base.first_needs.cameras[place] for place in correction.head.info.cameras)
        self._queue: deque[_Queued] = deque()
        self._inferences = 0
        self._chunks: deque[BaseChunk] = deque(maxlen=2)  # under a delay, the one before the newest is still executed
        self.first_needs = base.first_needs

    def act(self, observation: Observation) -> Decision:
        decision = None if self._queue else self._infer_base(observation)
        action, chunk, origin = self._queue.popleft()
        correction, frames = self._correction, [observation.images[camera] for camera in self._cameras]
        delta = correction.head.delta(observation.state, frames, chunk, origin[1])
        if not np.isfinite(delta).all():
            raise PolicyError("The residual head gave NaN or infinity")
        if correction.delta_clip is not None:
            delta = np.clip(delta, -correction.delta_clip, correction.delta_clip)
        residual = (correction.residual_scale * delta).astype(np.float32)
        return Decision(
            np.where(residual == 0, action, action + residual)[None],  # adding a zero could flip a zero's sign
            Needs(self._cameras) if self._queue else self._base_needs,
            [origin],
            extras={**(decision.extras if decision else {}), BASE_ACTION: action, RESIDUAL: residual},
            inference_seconds=decision.inference_seconds if decision else None,
        )

    def _infer_base(self, observation: Observation) -> Decision:
        images = {camera: observation.images[camera] for camera in self._base_needs.cameras}
        decision, base = self._base.act(replace(observation, images=images)), self._correction.head.info.base
        actions, latent = decision.extras["chunk"], decision.extras.get(PREFIX_Z)
        self._chunks.append(pad_chunk(actions, latent, base.horizon, base.latent_width))
        self._base_needs, origins = decision.needs, decision.origins or ()
        self._inferences += 1
        for action, origin in zip(decision.actions, origins, strict=True):
            self._queue.append(_Queued(action, self._chunks[origin[0] - self._inferences], origin))
        return decision
