"""What a controller is cloned from: each step of the teacher, with the feature that a student would hold there."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from policies.controller import bins
from policies.controller.features import FeatureSource
from policies.controller.info import ControllerInfo
from policies.controller.numpy_controller import history_values
from policies.controller.perception import STEPS_HELD
from policies.training import TrainingError
from rollyard.recording import Recording


@dataclass(frozen=True)
class Samples:
    features: np.ndarray  # (calls, tokens, width)
    call: np.ndarray  # (steps,): the feature that is held
    history: np.ndarray  # (steps, 40), of the executed actions
    bins: np.ndarray  # (steps, 3), of the teacher's clean actions


@dataclass(frozen=True)
class CloningJob:
    info: ControllerInfo
    training: Samples
    held_out: Samples | None
    steps: int
    batch_size: int
    learning_rate: float
    seed: int
    folder: Path  # for the checkpoint


def steps_held(recording: Recording) -> np.ndarray:
    if STEPS_HELD not in recording.info.streams:
        raise TrainingError(f"An episode of {recording.info.task} marks no frames. Collect with perceive_every set.")
    return recording.stream(STEPS_HELD)[1]


def perceive_every(recordings: Sequence[Recording]) -> int:
    return 1 + max(int(steps_held(each).max()) for each in recordings)


def cache_features(source: FeatureSource, recording: Recording, camera: str, file: Path) -> None:
    """The file appears whole or not at all."""
    asked, info = set(np.flatnonzero(steps_held(recording) == 0).tolist()), recording.info
    features = [source.ask(frame, info.prompt_at(step)) for step, frame in recording.frames(camera) if step in asked]
    if len(features) != len(asked):
        raise TrainingError(f"An episode of {info.task} lacks some of the frames that its teacher marked.")
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{uuid.uuid4().hex}.npy")
    np.save(partial, [each.feat.reshape(each.tokens, -1) for each in features])
    partial.replace(file)


def samples_of(files: Mapping[Path, Path], tables: dict[str, np.ndarray]) -> Samples:
    """`files` has each recording's features."""
    features, asked, history, labels = [], [], [], []
    for folder, file in files.items():
        recording = Recording(folder)
        camera = recording.actions[:, [recording.specs.action.names.index(name) for name in ("yaw", "pitch")]]
        features.append(np.load(file, allow_pickle=False))
        asked.append(steps_held(recording) == 0)
        history += [history_values(camera[:step]) for step in range(len(camera))]
        labels.append(bins.nearest(recording.labels, tables))
    call = np.cumsum(np.concatenate(asked)) - 1
    return Samples(np.concatenate(features), call, np.stack(history), np.concatenate(labels))
