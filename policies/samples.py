"""Training samples: each step that has frames, with the labels of the steps that follow it."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np

from episodes.recording import Recording
from policies.base import Observation
from policies.training import TrainingError
from policies.transforms import QuantileScale, Tokenizer, Transforms

logger = logging.getLogger(__name__)

Batch = dict[str, np.ndarray]

_HELD_OUT_EVERY = 20
_DECODING_THREADS = 4


def hold_out(recordings: Sequence[Recording]) -> tuple[list[Recording], list[Recording]]:
    """(training, validation). Whole episodes are held out, since neighbouring steps are nearly equal."""
    held = set(range(_HELD_OUT_EVERY - 1, len(recordings), _HELD_OUT_EVERY))
    if not held and [recording.info.task for recording in recordings].count(recordings[-1].info.task) > 2:
        held = {len(recordings) - 1}
    training = [recording for position, recording in enumerate(recordings) if position not in held]
    return training, [recordings[position] for position in sorted(held)]


def fit_transforms(recordings: Sequence[Recording], image_size: int, max_prompt_words: int) -> Transforms:
    return Transforms(
        cameras=recordings[0].specs.camera_names,
        image_size=image_size,
        tokenizer=Tokenizer.fit({recording.info.prompt for recording in recordings}, max_prompt_words),
        state=QuantileScale.fit(np.concatenate([recording.states for recording in recordings])),
        action=QuantileScale.fit(np.concatenate([recording.labels for recording in recordings])),
    )


def observations(recording: Recording, cameras: Sequence[str]) -> Iterator[Observation]:
    """What a policy would have seen at each step that has an action and a frame from every camera."""
    frames = {camera: dict(recording.frames(camera)) for camera in cameras}
    states = recording.states
    for step in range(recording.info.steps):
        if all(step in by_step for by_step in frames.values()):
            images = {camera: by_step[step] for camera, by_step in frames.items()}
            yield Observation(step, recording.info.prompt, states[step], images)


class Samples:
    """Held in memory at the model's image size."""

    def __init__(self, recordings: Sequence[Recording], transforms: Transforms, horizon: int) -> None:
        def load(recording: Recording) -> list[Batch]:
            labels = transforms.action.normalise(recording.labels)
            return [
                {
                    **transforms.inputs(observation),
                    # Past the episode's end, the last label repeats.
                    "actions": labels[np.minimum(observation.step + np.arange(horizon), len(labels) - 1)],
                }
                for observation in observations(recording, transforms.cameras)
            ]

        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            self._rows = [row for rows in pool.map(load, recordings) for row in rows]
        if not self._rows:
            raise TrainingError("The dataset has no step with both an action and frames.")

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, ids: Sequence[int] | np.ndarray) -> Batch:
        return {name: np.stack([self._rows[sample][name] for sample in ids]) for name in self._rows[0]}


def sample_ids(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The batch of a step. Each epoch is a fresh shuffle, and no state is kept, so resuming repeats nothing."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), count)
    return np.array([_shuffle(count, seed, int(epoch))[place] for epoch, place in zip(epochs, places, strict=True)])


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
