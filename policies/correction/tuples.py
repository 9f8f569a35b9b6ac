"""A2C2's training data: (observation at t+k, the base's chunk at t, k) → label at t+k minus action k of that chunk."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from episodes.loading.loader import Batch
from episodes.loading.survey import sample_steps
from policies.base import ChunkPolicy
from policies.correction.info import CorrectionInfo
from policies.correction.session import BaseChunk, pad_chunk
from policies.samples import observations
from policies.training import TrainingError
from policies.transforms import INPUT_LIMIT
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import resize_with_padding
from rollyard.policy.openpi import PREFIX_Z
from rollyard.recording import Recording


def head_frames(frames: Sequence[np.ndarray], side: int) -> np.ndarray:
    """(cameras, side, side, 3)."""
    return np.array([resize_with_padding(frame, side) for frame in frames], np.uint8).reshape(-1, side, side, 3)


def head_inputs(
    info: CorrectionInfo, states: np.ndarray, images: np.ndarray, chunks: BaseChunk, offsets: np.ndarray
) -> Batch:
    """Every argument has a leading axis. Training and serving both come through here."""
    return {
        "state": np.clip(info.state.normalise(states), -INPUT_LIMIT, INPUT_LIMIT),
        "images": images,
        "chunk": np.clip(info.action.normalise(chunks.chunk), -INPUT_LIMIT, INPUT_LIMIT),
        "latent": chunks.latent.astype(np.float32),
        "mask": chunks.mask,
        "offset": offsets,
    }


def is_cached(file: Path) -> bool:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            return {"steps", *BaseChunk._fields} <= set(arrays)
    except (OSError, ValueError, EOFError, BadZipFile):  # absent or damaged: either way it is made again
        return False


def cache_chunks(base: ChunkPolicy, latent_width: int, recording: Recording, file: Path) -> None:
    """Runs the base at every step that has its frames. The file appears whole or not at all."""
    key = EpisodeKey(task=recording.info.content_hash, split="train", seed=0, index=0)
    found = base.infer_episode(partial(observations, recording, base.specs.camera_names), key.noise_key)
    chunks = [pad_chunk(each.actions, each.extras.get(PREFIX_Z), base.horizon, latent_width) for each in found.values()]
    columns = {name: np.stack([getattr(each, name) for each in chunks]) for name in BaseChunk._fields}
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_name(f"{uuid.uuid4().hex}.partial.npz")
    np.savez(unfinished, allow_pickle=False, steps=list(found), **columns)
    unfinished.rename(file)


@dataclass(frozen=True)
class CachedEpisode:
    recording: Path
    chunks: Path  # from `cache_chunks`


class Tuples:
    """All tuples of some episodes. The large arrays lie in files, so the data may exceed the memory."""

    def __init__(self, info: CorrectionInfo, episodes: Sequence[CachedEpisode], scratch: Path) -> None:
        self._info, self._cameras = info, [info.specs.camera_names[place] for place in info.cameras]
        scratch.mkdir(parents=True)
        columns = {name: _Column(scratch / name) for name in ("state", "label", "images", "row_of", *BaseChunk._fields)}
        for episode in episodes:
            for name, values in self._columns_of(episode, columns["state"].rows).items():
                columns[name].add(values)
        self._columns = {name: column.finish() for name, column in columns.items()}
        self._chunk_of, self._offset_of = np.nonzero(self._columns["row_of"] >= 0)
        if not len(self):
            raise TrainingError("The dataset has no step with frames, and so no tuple to learn from.")

    def __len__(self) -> int:
        return len(self._chunk_of)

    @property
    def latents(self) -> np.ndarray:
        return self._columns["latent"]

    def batch(self, numbers: np.ndarray) -> Batch:
        """`head_inputs`, and the normalised `target`."""
        columns, which, offsets = self._columns, self._chunk_of[numbers], self._offset_of[numbers]
        rows = columns["row_of"][which, offsets]
        chunks = BaseChunk(*(columns[name][which] for name in BaseChunk._fields))
        target = (columns["label"][rows] - chunks.chunk[np.arange(len(numbers)), offsets]) / self._info.action.half_span
        inputs = head_inputs(self._info, columns["state"][rows], columns["images"][rows], chunks, offsets)
        return {**inputs, "target": target.astype(np.float32)}

    def _columns_of(self, episode: CachedEpisode, first_row: int) -> Batch:
        """`row_of` (chunks, horizon) is the row of step t+k, or −1 past the end and where frames are lacking."""
        recording, side = Recording(episode.recording), self._info.config.image_size
        with np.load(episode.chunks, allow_pickle=False) as cached:
            chunks = dict(cached)
        steps = sample_steps(recording, self._cameras)
        row_of_step = np.full(recording.info.steps + self._info.base.horizon, -1)
        row_of_step[steps] = first_row + np.arange(len(steps))
        row_of = row_of_step[np.add.outer(chunks.pop("steps"), np.arange(self._info.base.horizon))]
        frames = [head_frames(list(seen.images.values()), side) for seen in observations(recording, self._cameras)]
        return chunks | {
            "row_of": np.where(chunks["mask"], row_of, -1),
            "state": recording.states[steps],
            "label": recording.labels[steps],
            "images": np.stack(frames),
        }


class _Column:
    def __init__(self, file: Path) -> None:
        self._file, self._like, self.rows = file, np.zeros(0), 0

    def add(self, values: np.ndarray) -> None:
        with self._file.open("ab") as opened:
            opened.write(values.tobytes())
        self._like, self.rows = values[:0], self.rows + len(values)

    def finish(self) -> np.ndarray:
        shape = (self.rows, *self._like.shape[1:])
        if not all(shape):  # an empty file cannot be mapped
            return np.zeros(shape, self._like.dtype)
        return np.memmap(self._file, self._like.dtype, "r", shape=shape)


@dataclass(frozen=True)
class HeadJob:
    info: CorrectionInfo
    training: Tuples
    held_out: Tuples | None
    steps: int
    batch_size: int
    learning_rate: float
    seed: int
    folder: Path
