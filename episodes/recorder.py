"""Writes an episode's folder as the episode goes."""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from pydantic import TypeAdapter

from episodes.kept_frames import keyframe_steps, plays_in_browsers
from episodes.quality_flags import FreezeDetector, content_hash, quality_flags
from episodes.video import VideoWriter
from rollyard import recording
from rollyard.recording import EpisodeInfo, KeptFrames, upright_rgb
from rollyard.specs import CameraSpec, Specs, StreamName
from rollyard.video import read_frames, read_steps

_POSTER_PIXELS = 320
_BROWSER_COPY_SHARE, _LEAST_KBPS = 0.3, 24  # a copy of kept frames is held to this share of their size
_CHECKED_PIXELS, _CHECKED_KEYFRAMES = 5_000_000, 10  # of a longer video that needs no copy, only so many are decoded
_stream_name = TypeAdapter(StreamName)


class Recorder:
    """Call `add_observation`, then `add_action` and `add_observation` per step, then `finish`.

    An import whose source lacks the final observation leaves it out.
    """

    def __init__(self, folder: Path, specs: Specs, *, may_freeze: Sequence[str] = ()) -> None:
        """The cameras in `may_freeze` are not flagged for it, because that was asked for."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._specs, self._may_freeze = folder, specs, may_freeze
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._streams: dict[str, list[tuple[int, np.ndarray]]] = defaultdict(list)
        self._frame_steps: dict[str, list[int]] = defaultdict(list)
        self._writers: dict[str, list[VideoWriter]] = {}
        self._latest_frames: dict[str, np.ndarray] = {}
        self._detectors: dict[str, FreezeDetector] = defaultdict(FreezeDetector)
        self._kept: dict[str, KeptFrames] = {}

    @property
    def step(self) -> int:
        """The step of the latest observation."""
        return len(self._columns["state"]) - 1

    def add_observation(
        self, state: np.ndarray, sim_state: np.ndarray | None = None, positions: Sequence[float] = ()
    ) -> None:
        self._columns["state"].append(np.array(state, np.float32))
        if sim_state is not None:
            self._columns["sim_state"].append(np.array(sim_state, np.float64))
        if positions:
            self._columns[recording.POSITIONS].append(np.array(positions, np.float32))

    def add_frames(self, images: Mapping[str, np.ndarray]) -> None:
        """Frames of the latest observation. One that is already stored is skipped."""
        for camera, pixels in images.items():
            if self._frame_steps[camera][-1:] == [self.step]:
                continue
            for writer in self._writers_for(camera):
                writer.add(self.step, pixels)
            self._frame_steps[camera].append(self.step)
            self._latest_frames[camera] = pixels
            if camera not in self._may_freeze:
                self._detectors[camera].see(self.step, pixels)

    def add_action(
        self,
        action: np.ndarray,
        *,
        label: np.ndarray | None = None,
        reward: float | None = None,
        goal_met: bool | None = None,
        chunk: int | None = None,
        offset: int | None = None,
    ) -> None:
        """The executed action and what came of it. Give an optional value at every step or at none."""
        self._columns["action"].append(np.array(action, np.float32))
        clean = None if label is None else np.array(label, np.float32)
        optional = {"label": clean, "reward": reward, "goal_met": goal_met, "chunk": chunk, "offset": offset}
        for name, value in optional.items():
            if value is not None:
                self._columns[name].append(value)

    def add_extra(self, name: str, value: np.ndarray) -> None:
        """A value of a sparse stream, at the latest observation."""
        entries = self._streams[_stream_name.validate_python(name)]
        value = np.array(value)
        if entries and entries[0][1].shape != value.shape:
            raise ValueError(f"'{name}' changed shape from {entries[0][1].shape} to {value.shape}")
        entries.append((self.step, value))

    def add_video(self, camera: str, file: Path) -> None:
        """Adds a camera from a compressed video whose frame i shows the outcome of action i. Call it last."""
        frames = islice(read_frames(file), self.step)
        if (pixels := next(frames, None)) is None:
            return
        spec = CameraSpec(name=camera, height=pixels.shape[0], width=pixels.shape[1])
        shown = self._folder / recording.video_file(camera)
        try:
            with closing(VideoWriter(shown, spec.height, spec.width, self._specs.control_dt, lossless=False)) as writer:
                for step, pixels in enumerate(chain([pixels], frames), start=1):  # noqa: B020
                    writer.add(step, pixels)
        except Exception:
            shown.unlink(missing_ok=True)
            raise
        # An exact copy of frames that were already compressed would cost gigabytes and keep nothing.
        (self._folder / recording.frames_file(camera)).parent.mkdir(exist_ok=True)
        shutil.copyfile(shown, self._folder / recording.frames_file(camera))
        even = spec.model_copy(update={"height": spec.height + spec.height % 2, "width": spec.width + spec.width % 2})
        self._specs = self._specs.model_copy(update={"cameras": (*self._specs.cameras, even)})
        self._frame_steps[camera], self._latest_frames[camera] = list(range(1, step + 1)), pixels

    def add_kept_frames(self, camera: str, steps: list[int], kept: KeptFrames) -> None:
        """Takes in a file that is in frames/ already. Call it last."""
        path, control_dt = self._folder / recording.frames_file(camera), self._specs.control_dt
        spec, sample = self._specs.cameras[self._specs.camera_names.index(camera)], None
        playable = kept == KeptFrames() and plays_in_browsers(path)
        with ExitStack() as opened:
            if not playable:
                kbps = _BROWSER_COPY_SHARE * 8e-3 * path.stat().st_size / ((steps[-1] + 1) * control_dt + 0.5)
                shown, limit = self._folder / recording.video_file(camera), int(max(kbps, _LEAST_KBPS))
                writer = VideoWriter(shown, spec.height, spec.width, control_dt, lossless=False, most_kbps=limit)
                opened.callback(writer.close)
            elif len(steps) * spec.height * spec.width > _CHECKED_PIXELS:
                sample = _spread(sorted(set(keyframe_steps(path, control_dt)).intersection(steps)))
            frames = opened.enter_context(
                closing(read_steps(path, sample or steps, control_dt, seek_each=bool(sample)))
            )
            for step, stored in zip(sample or steps, frames, strict=True):
                if stored.shape[:2] != (spec.height, spec.width):
                    raise ValueError("its frames change size")
                pixels = self._latest_frames[camera] = upright_rgb(stored, kept.orientation, kept.channels)
                self._detectors[camera].see(step, pixels)
                if not playable:
                    writer.add(step, pixels)
        self._frame_steps[camera], self._kept[camera] = steps, kept.model_copy(update={"playable": playable})

    def finish(self, info: EpisodeInfo) -> EpisodeInfo:
        """Writes the remaining files, and returns `info` completed with what was recorded."""
        with ExitStack() as videos:
            for writer in chain(*self._writers.values()):
                videos.enter_context(closing(writer)).end()
            self._write_tables()
            self._write_poster()
        states, actions, labels = (np.array(self._columns[name], np.float32) for name in ("state", "action", "label"))
        recorded = {
            "specs": self._specs,
            "steps": len(actions),
            "content_hash": content_hash(info.prompt, states, actions),
            "flaws": quality_flags(states, (actions, labels), self._detectors),
            "kept_frames": self._kept,
            "frame_steps": dict(self._frame_steps),
            "streams": {name: list(rows[0][1].shape) for name, rows in self._streams.items()},
        }
        return write_info(self._folder, info.model_copy(update=recorded))

    def _writers_for(self, camera: str) -> list[VideoWriter]:
        if camera not in self._writers:
            spec = self._specs.cameras[self._specs.camera_names.index(camera)]
            files = {recording.frames_file(camera): True, recording.video_file(camera): False}
            self._writers[camera] = [
                VideoWriter(self._folder / name, spec.height, spec.width, self._specs.control_dt, lossless=exact)
                for name, exact in files.items()
            ]
        return self._writers[camera]

    def _write_tables(self) -> None:
        rows = self.step + 1
        columns = {"step": pa.array(range(rows), pa.int32())}
        columns |= {name: _to_arrow(values, rows) for name, values in self._columns.items() if values}
        _write_table(self._folder / recording.STEPS_FILE, columns)
        for name, entries in self._streams.items():
            steps = pa.array([step for step, _ in entries], pa.int32())
            values = _to_arrow([value.ravel() for _, value in entries], len(entries))
            _write_table(self._folder / recording.stream_file(name), {"step": steps, "value": values})

    def _write_poster(self) -> None:
        shown = [name for name in self._specs.camera_names if name in self._latest_frames]
        if shown:
            poster = Image.fromarray(self._latest_frames[shown[0]])
            poster.thumbnail((_POSTER_PIXELS, _POSTER_PIXELS))
            poster.save(self._folder / recording.POSTER_FILE, quality=88)


def write_info(folder: Path, info: EpisodeInfo) -> EpisodeInfo:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / recording.INFO_FILE).write_text(info.model_dump_json(), encoding="utf-8")
    return info


def _spread(keyframes: list[int]) -> list[int] | None:
    """Evenly spaced ones with the last, or None if they are too few to tell a frozen camera."""
    if len(keyframes) < _CHECKED_KEYFRAMES:
        return None
    return [keyframes[round(place)] for place in np.linspace(0, len(keyframes) - 1, _CHECKED_KEYFRAMES)]


def _write_table(path: Path, columns: dict[str, pa.Array]) -> None:
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, compression="zstd", use_dictionary=False, write_page_checksum=True)


def _to_arrow(values: Sequence[Any], rows: int) -> pa.Array:
    """`values` followed by nulls up to `rows`."""
    stacked = np.asarray(values)
    if stacked.ndim == 1:
        filled = pa.array(stacked)
    else:
        offsets = np.arange(len(stacked) + 1, dtype=np.int32) * stacked.shape[1]
        filled = pa.ListArray.from_arrays(offsets, pa.array(stacked.ravel()))
    return pa.concat_arrays([filled, pa.nulls(rows - len(values), filled.type)])
