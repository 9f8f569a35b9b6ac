"""A small summary of the training data, kept in the checkpoint so that the preflight can check live observations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from episodes.loading.survey import Surveyed
from policies.checkpoint import CheckpointError
from policies.samples import Mixture, observations
from policies.transforms import Transforms
from rollyard.recording import Recording

FILE = "training_profile.npz"

_STARTS_PER_PROMPT = 4
_MAX_STARTS = 200
_USUAL_PIXELS, _USUAL_WORDS = 64, 48


@dataclass(frozen=True)
class TrainingProfile:
    prompts: np.ndarray  # (prompts,) text: all that were seen
    state_low: np.ndarray  # (size,) over every step
    state_high: np.ndarray
    start_prompts: np.ndarray  # (starts,) text: a few episodes' first observations
    start_states: np.ndarray  # (starts, size)
    start_frames: np.ndarray  # (starts, cameras, side, side, 3), as the model sees them

    @classmethod
    def of(cls, episodes: Sequence[Surveyed], transforms: Transforms) -> Self:
        seen: Counter[str] = Counter()
        turns = []
        for episode in episodes:
            turns.append((seen[episode.prompt], episode))
            seen[episode.prompt] += 1
        # Every prompt gets its first start before any gets a second.
        chosen = [each for turn, each in sorted(turns, key=lambda pair: pair[0]) if turn < _STARTS_PER_PROMPT]
        starts = [next(observations(Recording(each.folder), transforms.cameras)) for each in chosen[:_MAX_STARTS]]
        extremes = np.concatenate([each.state_range for each in episodes])
        return cls(
            prompts=np.array(sorted(seen), str),
            state_low=extremes.min(0),
            state_high=extremes.max(0),
            start_prompts=np.array([each.prompt for each in starts], str),
            start_states=np.stack([each.state for each in starts]),
            start_frames=np.stack([transforms.inputs(each)["images"] for each in starts]),
        )

    @classmethod
    def of_mixture(cls, data: Mixture) -> Self:
        """For a model whose own transforms are not at hand."""
        return cls.of(data.episodes, data.fit_transforms(_USUAL_PIXELS, _USUAL_WORDS))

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
