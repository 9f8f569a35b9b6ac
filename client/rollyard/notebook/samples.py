"""A dataset's steps as a torch Dataset. Frames are decoded once into the cache, where reading one costs a seek."""

import math
import shutil
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from rollyard.console import progress_bar, say
from rollyard.errors import RollyardError
from rollyard.notebook.cache import cache_folder, write_once
from rollyard.policy.observation import resize_with_padding
from rollyard.recording import EpisodeInfo, Recording, RecordingError
from rollyard.specs import CameraSpec

Sample = tuple[dict[str, Any], np.ndarray]


@dataclass(frozen=True)
class Layout:
    """What a sample holds."""

    cameras: Sequence[CameraSpec]
    horizon: int
    image_size: int | None
    history: int | None

    def __post_init__(self) -> None:
        for name in ("horizon", "image_size", "history"):
            if (value := getattr(self, name)) is None and name != "horizon":
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
                raise ValueError(f"{name} must be one whole number of at least 1, not {value!r}.")

    def shape(self, camera: CameraSpec) -> tuple[int, int, int]:
        return self.image_size or camera.height, self.image_size or camera.width, 3

    def window(self, step: Any) -> np.ndarray:
        """The steps that are observed at `step`, oldest first."""
        return np.maximum(step + np.arange(1 - (self.history or 1), 1), 0)

    def decoded_file(self, folder: Path, camera: CameraSpec) -> Path:
        """It holds the camera's frames one after another, as bytes."""
        return folder / "decoded" / f"{camera.name}.{self.image_size or 'full'}.rgb"


@dataclass(frozen=True)
class _Episode:
    folder: Path
    info: EpisodeInfo
    states: np.ndarray
    labels: np.ndarray
    steps: np.ndarray  # those that are samples
    frame_steps: dict[str, np.ndarray]


class Samples(Dataset[Sample]):
    """It holds no open file and no connection, so a DataLoader's workers can be forked or spawned."""

    def __init__(self, name: str, layout: Layout, recordings: Callable[[Sequence[str]], Iterable[Recording]]) -> None:
        """`recordings` yields each one with the frames of the given cameras on disk."""
        self._name, self._layout = name, layout
        found = [self._episode(recording) for recording in recordings(())]  # so that a refusal costs no video
        self._episodes = [episode for episode in found if len(episode.steps)]
        if not self._episodes:
            lacking = "an action and a frame from every chosen camera" if layout.cameras else "an action"
            raise ValueError(f"No step of the {len(found)} episodes of '{name}' has {lacking}.")
        if unusable := len(found) - len(self._episodes):
            say(f"{unusable} of the {len(found)} episodes of '{name}' have no usable step, and are left out.")
        self._starts = [0, *accumulate(len(episode.steps) for episode in self._episodes)]
        self._decode_missing(recordings)

    def __repr__(self) -> str:
        return f"<{len(self)} samples from {len(self._episodes)} episodes of {self._name}>"

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no sample {index}: there are {len(self)}.")
        layout, index = self._layout, int(index) % len(self)
        number = bisect_right(self._starts, index) - 1
        episode = self._episodes[number]
        step = int(episode.steps[index - self._starts[number]])
        window, chunk = layout.window(step), step + np.arange(layout.horizon)
        kept = slice(None) if layout.history else 0
        observation = {
            "images": {camera.name: self._frames(episode, camera, window)[kept] for camera in layout.cameras},
            "state": episode.states[window][kept],
            "prompt": episode.info.prompt_at(step),
            "action_is_pad": chunk >= len(episode.labels),
        }
        return observation, episode.labels[np.minimum(chunk, len(episode.labels) - 1)]

    def _episode(self, recording: Recording) -> _Episode:
        info, layout = recording.info, self._layout
        frame_steps = {each.name: np.array(info.frame_steps.get(each.name, ()), int) for each in layout.cameras}
        steps = np.arange(info.steps)
        rendered = np.ones(info.steps, bool)
        for of_camera in frame_steps.values():
            rendered &= np.isin(steps, of_camera)
        # An import's dropped frames, and the step 0 that an external evaluator's video lacks, cost only a few samples.
        has_runs = bool(info.source) and (rendered[1:] & rendered[:-1]).any()
        if (layout.history or 1) > 1 and rendered.any() and not rendered[1:].all() and not has_runs:
            raise ValueError(
                f"history={layout.history} needs a frame at every step, but an episode of '{self._name}' has frames "
                f"at only {rendered.sum()} of its {info.steps} steps. Collect the dataset with frame_stride=1, leave "
                "out history, or give cameras=[] to use states alone."
            )
        usable = steps[rendered[layout.window(steps[:, None])].all(axis=1)]
        states, labels = (np.asarray(values, np.float32) for values in (recording.states, recording.labels))
        prompts = info.model_copy(update={"frame_steps": {}})  # lists of ints would be copied into each forked worker
        return _Episode(recording.folder, prompts, states, labels, usable, frame_steps)

    def _decode_missing(self, recordings: Callable[[Sequence[str]], Iterable[Recording]]) -> None:
        layout = self._layout
        missing = {
            path: len(episode.frame_steps[camera.name]) * math.prod(layout.shape(camera))
            for episode in self._episodes
            for camera in layout.cameras
            if not (path := layout.decoded_file(episode.folder, camera)).exists()
        }
        if not missing:
            return
        if (needed := sum(missing.values())) > (free := shutil.disk_usage(cache_folder()).free):
            raise RollyardError(
                f"The decoded frames of '{self._name}' take {needed / 1e9:.3g} GB, and {cache_folder()} has "
                f"{free / 1e9:.3g} GB free. Choose a smaller image_size or fewer cameras, or set ROLLYARD_CACHE to a "
                "folder on a larger disk."
            )
        with progress_bar(f"Decoding {self._name}", needed, "B") as bar:
            for recording in recordings([camera.name for camera in layout.cameras]):
                for camera in layout.cameras:
                    if size := missing.pop(path := layout.decoded_file(recording.folder, camera), 0):
                        write_once(path, partial(self._decoded, recording, camera))
                        bar.update(size)

    def _decoded(self, recording: Recording, camera: CameraSpec) -> Iterator[bytes]:
        side = self._layout.image_size
        for _, frame in recording.frames(camera.name):
            pixels = resize_with_padding(frame, int(side)) if side else frame
            if pixels.shape != self._layout.shape(camera):
                raise RecordingError(f"{recording.folder} has frames of shape {pixels.shape}, unlike its dataset.")
            yield pixels.tobytes()

    def _frames(self, episode: _Episode, camera: CameraSpec, steps: np.ndarray) -> np.ndarray:
        frames = np.empty((len(steps), *self._layout.shape(camera)), np.uint8)
        with (path := self._layout.decoded_file(episode.folder, camera)).open("rb") as file:
            for frame, position in zip(frames, np.searchsorted(episode.frame_steps[camera.name], steps), strict=True):
                file.seek(int(position) * frame.nbytes)
                if file.readinto(frame.data) != frame.nbytes:
                    raise RecordingError(f"{path} is cut short. Delete it, and it is decoded again.")
        return frames
