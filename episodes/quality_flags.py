"""Quality flags: problems with one episode's data, which are found while it is recorded."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

NOT_FINITE = "not finite"
FROZEN = "frozen video"
LARGEST_REWARD = 1e100  # so that a return can be squared, as its statistics need

_STILL_GREY_LEVELS = 2  # a repeated frame differs by this much once a lossy codec has been over it
_MIN_STILL_FRAMES = 5
# The state moved if a dimension covered this share of its range in the episode, and more than sensor noise.
_MOVED_SHARE, _NOISE = 0.2, 0.02


class FreezeDetector:
    """Notes which of a camera's frames show just what the last different one showed."""

    def __init__(self) -> None:
        self._reference: np.ndarray | None = None
        self._steps: list[int] = []
        self.changed: list[bool] = []

    def see(self, step: int, pixels: np.ndarray) -> None:
        self._steps.append(step)
        stride = max(1, min(pixels.shape[:2]) // 64)
        sparse = pixels.transpose(2, 0, 1)[:, ::stride, ::stride].astype(np.int16, order="C")  # long rows copy faster
        changed = self._reference is None or bool(np.abs(sparse - self._reference).max() > _STILL_GREY_LEVELS)
        if changed:
            self._reference = sparse
        self.changed.append(changed)

    def frozen(self, states: np.ndarray) -> bool:
        """Whether the picture stood still for half of the frames or more while `states`, one per step, moved."""
        states = states[self._steps]
        starts = np.flatnonzero(self.changed)
        lengths = np.diff(starts, append=len(self.changed))
        start, length = starts[lengths.argmax()], lengths.max()
        if length < max(_MIN_STILL_FRAMES, len(self.changed) / 2):
            return False
        if length == len(self.changed) and not states.shape[1]:
            return True
        finite = np.nan_to_num(states, posinf=0, neginf=0)
        moved = np.ptp(finite[start : start + length], axis=0)
        return bool(np.any(moved > np.maximum(_MOVED_SHARE * np.ptp(finite, axis=0), _NOISE)))


def quality_flags(
    states: np.ndarray,
    vectors: Sequence[np.ndarray],
    detectors: Mapping[str, FreezeDetector],
) -> list[str]:
    """`vectors` are the actions and the labels."""
    flags = [] if all(np.isfinite(values).all() for values in (states, *vectors)) else [NOT_FINITE]
    frozen = (camera for camera, each in detectors.items() if each.frozen(states))
    return [*flags, *(f"{FROZEN}: {camera}" for camera in frozen)]


def content_hash(prompt: str, states: np.ndarray, actions: np.ndarray) -> str:
    """Equal for an episode and its copy in another format, so it leaves out frames and the final observation."""
    return hashlib.sha256(prompt.encode() + states[: len(actions)].tobytes() + actions.tobytes()).hexdigest()[:32]
