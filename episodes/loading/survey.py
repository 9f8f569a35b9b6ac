"""One pass over a dataset's tables, keeping only what does not grow with its frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollyard.recording import Recording

_MAX_ROWS = 200_000  # kept per dataset, for statistics


@dataclass(frozen=True)
class Source:
    """A dataset, and its weight in a mixture: its share of the samples is its weight over the sum of weights."""

    name: str
    folders: Sequence[Path]
    weight: float = 1.0


@dataclass(frozen=True)
class Surveyed:
    folder: Path
    task: str
    prompt: str
    samples: int
    finite: bool
    lossy: bool
    state_range: np.ndarray  # (2, size): lowest and highest
    states: np.ndarray  # evenly spaced rows, which stand for `steps` rows
    labels: np.ndarray
    steps: int
    prompts: frozenset[str]  # all that held at some step


def sample_steps(recording: Recording, cameras: Sequence[str]) -> list[int]:
    """The steps that have an action, and a frame from every camera."""
    steps = set(range(recording.info.steps))
    return sorted(steps.intersection(*(recording.info.frame_steps.get(camera, ()) for camera in cameras)))


def survey(source: Source, cameras: Sequence[str]) -> list[Surveyed]:
    """Summarises each episode that has samples."""
    found: list[Surveyed] = []
    rows_each = math.ceil(_MAX_ROWS / len(source.folders))
    for folder in source.folders:
        recording = Recording(folder)
        if not (samples := len(sample_steps(recording, cameras))):
            continue
        info, labels = recording.info, recording.labels
        states = recording.states[: info.steps]
        stride = math.ceil(info.steps / rows_each)
        rows = np.arange(len(found) % min(stride, info.steps), info.steps, stride)  # not only first steps
        episode = Surveyed(
            folder=folder,
            task=info.task,
            prompt=info.prompt,
            samples=samples,
            finite=bool(np.isfinite(states).all() and np.isfinite(labels).all()),
            lossy=info.lossy_frames,
            state_range=np.stack([states.min(0), states.max(0)]),
            states=states[rows],
            labels=labels[rows],
            steps=info.steps,
            prompts=frozenset({info.prompt_at(0), *info.prompts.values()}),
        )
        found.append(episode)
    return found


def pooled(
    datasets: Sequence[Sequence[Surveyed]], weights: Sequence[float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """States, labels, and a weight per row that gives each dataset its share of the mixture."""
    row_weights = []
    for episodes, weight in zip(datasets, weights, strict=True):
        steps = sum(each.steps for each in episodes)
        row_weights += [np.full(len(each.states), weight * each.steps / steps / len(each.states)) for each in episodes]
    every = [each for episodes in datasets for each in episodes]
    states, labels = (np.concatenate([getattr(each, name) for each in every]) for name in ("states", "labels"))
    return states, labels, np.concatenate(row_weights)
