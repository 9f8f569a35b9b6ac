"""A small summary of the training data, kept in the checkpoint so that a live scene can be checked against it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from episodes.recording import Recording
from policies.checkpoint import CheckpointError
from policies.transforms import Transforms, resize_with_padding

FILE = "training_profile.npz"

_STARTS_PER_PROMPT = 4
_MAX_STARTS = 200


@dataclass(frozen=True)
class TrainingProfile:
    prompts: np.ndarray  # (prompts,) text: all that were seen
    state_low: np.ndarray  # (size,) over every step
    state_high: np.ndarray
    start_prompts: np.ndarray  # (starts,) text: a few episodes' first observations
    start_states: np.ndarray  # (starts, size)
    start_frames: np.ndarray  # (starts, cameras, side, side, 3), as the model sees them

    @classmethod
    def of(cls, recordings: Sequence[Recording], transforms: Transforms) -> Self:
        seen: Counter[str] = Counter()
        turns = []
        for recording in recordings:
            turns.append((seen[recording.info.prompt], recording))
            seen[recording.info.prompt] += 1
        # Every prompt gets its first start before any gets a second.
        starts = [each for turn, each in sorted(turns, key=lambda pair: pair[0]) if turn < _STARTS_PER_PROMPT]
        starts = starts[:_MAX_STARTS]
        states = np.concatenate([recording.states for recording in recordings])
        frames = [
            [resize_with_padding(next(each.frames(camera))[1], transforms.image_size) for camera in transforms.cameras]
            for each in starts
        ]
        return cls(
            prompts=np.array(sorted(seen), str),
            state_low=states.min(0),
            state_high=states.max(0),
            start_prompts=np.array([each.info.prompt for each in starts], str),
            start_states=np.stack([each.states[0] for each in starts]),
            start_frames=np.array(frames, np.uint8),
        )

    def save(self, folder: Path) -> None:
        np.savez_compressed(folder / FILE, **vars(self))

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None for a checkpoint that has no profile."""
        if not (folder / FILE).exists():
            return None
        try:
            with np.load(folder / FILE, allow_pickle=False) as arrays:
                return cls(**{field.name: arrays[field.name] for field in fields(cls)})
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise CheckpointError(f"Cannot read {folder / FILE}: {error}") from error
