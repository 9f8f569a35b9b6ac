"""Reads the one episode format that every rollout shares. docs/recordings.md describes it."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, ValidationError

from rollyard.env.events import LONGEST_NAME, MOST_EVENT_NAMES, MOST_POSITIONS, MOST_REPEATS, MOST_STAGES
from rollyard.extras import import_extra
from rollyard.keys import EpisodeKey
from rollyard.lfs import pointer_problem
from rollyard.specs import Specs, StreamName, read_versioned

FORMAT_VERSION = 2
INFO_FILE = "episode.json"
STEPS_FILE = "steps.parquet"
POSTER_FILE = "poster.jpg"
# Every name that a file of a recording can have. None leads out of its folder.
FILE_NAME = r"episode\.json|steps\.parquet|poster\.jpg|(frames|videos|streams)/[A-Za-z0-9][A-Za-z0-9_.-]{0,110}"
TRUTH = "truth."  # begins the names of the streams that hold the simulator's own facts
POSITIONS = "positions"  # a column of steps.parquet
_MOST_CONDITION_BYTES = 1000  # with its task and its cause, it must fit an entry of a PostgreSQL index


def _short(condition: str) -> str:
    if len(condition.encode()) > _MOST_CONDITION_BYTES:
        raise ValueError(f"A condition has at most {_MOST_CONDITION_BYTES:,} bytes")
    return condition


Outcome = Literal["success", "failure", "error"]
Orientation = Literal["as_stored", "flip_vertically", "rotate_180", "mirror"]
Channels = Literal["rgb", "bgr"]
_Name = Annotated[str, Field(max_length=LONGEST_NAME, pattern=r"^[^\x00]*$")]
_Condition = Annotated[str, Field(pattern=r"^[^\x00]*$"), AfterValidator(_short)]
_Step = Annotated[int, Field(ge=0, lt=2**31)]

_FLIPS: dict[Orientation, tuple[slice, ...]] = {
    "as_stored": np.s_[:, :],
    "flip_vertically": np.s_[::-1, :],
    "rotate_180": np.s_[::-1, ::-1],
    "mirror": np.s_[:, ::-1],
}


def upright_rgb(pixels: np.ndarray, orientation: Orientation, channels: Channels) -> np.ndarray:
    """A source's frame as a policy sees it."""
    return np.ascontiguousarray(pixels[_FLIPS[orientation]][..., :: -1 if channels == "bgr" else 1])


def frames_file(camera: str) -> str:
    return f"frames/{camera}.mp4"


def video_file(camera: str) -> str:
    return f"videos/{camera}.mp4"


def stream_file(name: str) -> str:
    return f"streams/{name}.parquet"


class RecordingError(ValueError):
    """A recording that is missing, damaged or from a newer Rollyard."""


class KeptFrames(BaseModel):
    """How to read the frames of a camera that an import has kept as its source encoded them."""

    orientation: Orientation = "as_stored"
    channels: Channels = "rgb"
    playable: bool = False  # a browser shows them as they are, so there is no copy in videos/


class EpisodeInfo(BaseModel):
    """The contents of episode.json."""

    format_version: int = FORMAT_VERSION
    task: str
    prompt: str = ""
    prompts: dict[int, str] = {}  # step → the instruction that takes over there, in a task that changes it
    specs: Specs | None = None  # None only when the simulator failed to reset
    steps: int = 0  # executed actions; steps.parquet has one more row if the final observation is known
    outcome: Outcome | None = None
    score: float | None = None
    error: str = ""
    solved_at_reset: bool = False
    perturb: _Condition = ""  # such as "light:0.5", with the levels drawn
    stages: list[_Name] = Field([], max_length=MOST_STAGES + 1)  # in order, ending with "succeeded", or else empty
    # An event's step is that of the observation after the action.
    events: list[tuple[_Step, _Name]] = Field([], max_length=MOST_EVENT_NAMES * MOST_REPEATS)
    stage: _Name = ""  # the furthest of `stages` that it reached, or "started"
    cause: str = Field("", max_length=100, pattern=r"^[^\x00]*$")  # of a failure, such as "dropped"
    cause_step: _Step | None = None
    position_names: list[_Name] = Field([], max_length=MOST_POSITIONS)  # of the column `positions`, in its order
    object_start: list[FiniteFloat] | None = Field(None, min_length=2, max_length=2)  # x and y, in metres
    key: EpisodeKey | None = None
    reset_token: dict[str, Any] | None = None
    start_hash: str = ""
    conditions: dict[str, Any] = {}  # the simulator's part of the fingerprint
    frame_steps: dict[StreamName, list[int]] = {}  # camera → the step of each of its frames
    kept_frames: dict[StreamName, KeptFrames] = {}  # by camera
    streams: dict[StreamName, list[int]] = {}  # name → shape of one value
    metrics: dict[str, float] = {}
    content_hash: str = ""
    flaws: list[str] = []  # its quality flags
    lossy_frames: bool = False  # the frames passed through a lossy codec before they came here
    source: dict[str, Any] = {}  # where an import came from, and how it was read

    def browser_file(self, camera: str) -> str:
        playable = camera in self.kept_frames and self.kept_frames[camera].playable
        return frames_file(camera) if playable else video_file(camera)

    def prompt_at(self, step: int) -> str:
        begun = [start for start in self.prompts if start <= step]
        return self.prompts[max(begun)] if begun else self.prompt


class Recording:
    """One episode's folder. Files are read when first used."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        path = self.file(INFO_FILE)
        try:
            self.info = EpisodeInfo.model_validate(read_versioned(path, FORMAT_VERSION, RecordingError))
        except ValidationError as error:
            raise RecordingError(f"Cannot read {path}: {error}") from error

    def __repr__(self) -> str:
        return f"<Recording of {self.info.task}: {self.info.steps} steps, {self.info.outcome or 'no outcome'}>"

    def file(self, name: str) -> Path:
        """The path of one of its files, such as `videos/corner.mp4`."""
        if not re.fullmatch(FILE_NAME, name):
            raise RecordingError(f"No file of a recording is named {name!r}.")
        if name.startswith("videos/") and name.endswith(".mp4"):
            name = self.info.browser_file(name[len("videos/") : -len(".mp4")])
        if problem := pointer_problem(path := self.folder / name, path):
            raise RecordingError(problem)
        return path

    @property
    def specs(self) -> Specs:
        if self.info.specs is None:
            raise RecordingError(f"{self.folder} holds no observation: {self.info.error}")
        return self.info.specs

    @cached_property
    def _steps(self) -> pa.Table:
        return self._read_table(STEPS_FILE)

    def column(self, name: str) -> np.ndarray | None:
        """A column of steps.parquet, or None if the episode lacks it.

        A column that belongs to actions has `steps` rows. `state` and `sim_state` have one more, except in an
        import whose source lacks the final observation.
        """
        if name not in self._steps.column_names:
            return None
        return _to_numpy(self._steps[name].combine_chunks().drop_null())

    @property
    def states(self) -> np.ndarray:
        return self._required("state", self.specs.state.size)

    @property
    def actions(self) -> np.ndarray:
        return self._required("action", self.specs.action.size)

    @property
    def labels(self) -> np.ndarray:
        """What to imitate: the clean label where one was kept, else the executed action."""
        labels = self.column("label")
        return self.actions if labels is None else labels

    @property
    def positions(self) -> dict[str, np.ndarray]:
        """Name → (steps + 1, 3), in metres. Empty if the simulator reported none."""
        if not (names := self.info.position_names):
            return {}
        table, shape = self.column(POSITIONS), (self.info.steps + 1, 3 * len(names))
        if table is None or table.shape != shape or table.dtype.kind != "f" or not np.isfinite(table).all():
            raise RecordingError(f"{self.file(STEPS_FILE)} lacks the positions of {', '.join(names)} at some step.")
        return dict(zip(names, np.hsplit(table, len(names)), strict=True))

    def frames(self, camera: str, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """(step, pixels), exactly as they were rendered or imported, from step `start` and before step `stop`."""
        av = import_extra("av", "video")  # only here: the web process reads no frames, and saves 16 MB without it
        from rollyard.video import read_frames, read_steps

        every = self.info.frame_steps.get(camera, [])
        if steps := every[bisect_left(every, start) : None if stop is None else bisect_left(every, stop)]:
            path = self.file(frames_file(camera))
            try:
                if kept := self.info.kept_frames.get(camera):
                    with closing(read_steps(path, steps, self.specs.control_dt)) as frames:
                        for step, pixels in zip(steps, frames, strict=True):
                            yield step, upright_rgb(pixels, kept.orientation, kept.channels)
                    return
                with closing(read_frames(path, (steps[0] - 0.5) * self.specs.control_dt)) as frames:
                    yield from zip(steps, frames if stop is None else islice(frames, len(steps)), strict=True)
            except (OSError, ValueError, av.FFmpegError) as error:
                raise RecordingError(f"Cannot read the {len(steps)} frames of {path}: {error}") from error

    def stream(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """(steps, values) of a sparse stream such as `prefix_z`."""
        table = self._read_table(stream_file(name))
        values = _to_numpy(table["value"].combine_chunks())
        return table["step"].to_numpy(), values.reshape(len(table), *self.info.streams[name])

    def _required(self, name: str, width: int) -> np.ndarray:
        values = self.column(name)
        return np.zeros((0, width), np.float32) if values is None else values

    def _read_table(self, name: str) -> pa.Table:
        path = self.file(name)
        try:
            return pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise RecordingError(f"Cannot read {path}: {error}") from error


def _to_numpy(column: pa.Array) -> np.ndarray:
    """A copy, which the caller may change, and which torch takes without a warning."""
    if pa.types.is_list(column.type):
        flat = column.flatten().to_numpy(zero_copy_only=False, writable=True)
        return flat.reshape(len(column), len(flat) // max(len(column), 1))
    return column.to_numpy(zero_copy_only=False, writable=True)
