"""One episode of an HDF5 file: its datasets, and what attributes, side files and names say about it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np

from episodes.formats import arrays, clocks, key_names, notes
from episodes.formats.hdf5 import layout as hdf5_layout
from episodes.formats.hdf5 import naming
from episodes.formats.hdf5 import values as hdf5_values
from episodes.formats.hdf5.layout import Place
from episodes.formats.hdf5.side_files import SideFiles
from episodes.formats.key_names import Role
from episodes.formats.notes import Notes
from episodes.formats.sources import Frames, Key, Pictures, SourceEpisode, Warnings, as_text, decoded, reading
from rollyard.recording import Orientation, Outcome

Frame = TypeVar("Frame")

NAME_KEYS = ("group_name", "file_name", "folder_name")
_PER_STEP = "_per_step"  # an export's `language` holds the first prompt, and language_per_step all, if they change
_NOTE_GROUPS = ("meta", "metadata", "config", "info")
_MOST_ROWS_PER_STEP = 1.5
_MAX_NOTE_VALUES = 4096
_LONGEST_OFFERED_TEXT = 500


@dataclass
class Collection:
    """What the episodes of one dataset share."""

    root: Path
    warnings: Warnings
    side_files: SideFiles
    several_files: bool
    task_folders: bool  # the files are sorted into folders that are named after different things
    white: dict[str, int] = field(default_factory=dict)  # camera → the value of white, where it is not uint8
    bgr: set[str] = field(default_factory=set)  # cameras whose red and blue are exchanged on reading


def folder_words(root: Path, path: Path) -> str:
    """Of the folders between the two, the one that reads as an instruction, or the outermost that says anything."""
    names = [text for text in map(naming.as_words, path.relative_to(root).parts[:-1]) if text]
    return next(filter(naming.reads_as_instruction, names), names[0] if names else "")


class Hdf5Episode(SourceEpisode):
    def __init__(self, collection: Collection, path: Path, file: h5py.File, place: Place, label: str) -> None:
        self.label, self._collection, self._path, self._place = label, collection, path, place
        group, *parents = hdf5_layout.lineage(file, place.group)
        self.holder = parents[0] if parents else group
        self._datasets = hdf5_layout.datasets(group)
        self._classified: dict[str, Key | str] = {}
        entry, beside = collection.side_files.notes(path, place.group)
        single = {name: each for name, each in self._datasets.items() if each.size == 1}
        self._own = _merged(_notes_of(group), _values_of(single), entry)
        self.notes = _merged(self._own, *map(_notes_of, parents), beside)
        self.own_rate = notes.rate(self._own) if place.group and not place.rows else None
        self.from_libero = any("problem_info" in each.attrs for each in parents)
        # LIBERO's script stores beside each action the observation that follows it.
        self.shifted = self.from_libero and "obs" in group and "next_obs" not in group
        self.task, self.outcome = self._task(), self._outcome()
        if place.rows and place.number == place.total - 1:
            self._check_end(place.rows[1])

    def keys(self) -> dict[str, Key | str]:
        """Each key, or why it can be none."""
        found: dict[str, Key | str] = {}
        for name, dataset in self._datasets.items():
            key = self._classify(name)
            if isinstance(key, Key) and key.kind == "vector" and not self._is_per_step(name):
                key = arrays.NOT_PER_STEP
            elif key == Key("camera") and self._is_faster(name) and not self._paired(name):
                key = (
                    f"it has {len(dataset)} frames for {self._steps} steps, so it follows another clock, "
                    "and no timestamps pair them"
                )
            found[name] = key
        for name in [name for name in found if f"{name}{_PER_STEP}" in found]:
            del found[f"{name}{_PER_STEP}"]
        return {name: Key("text") for name in self._noted_texts} | found

    def prompt_columns(self) -> list[str]:
        texts = (name for name, dataset in self._datasets.items() if h5py.check_string_dtype(dataset.dtype))
        return [name for name in texts if notes.is_prompt(name) or name == "task"]

    def names(self) -> dict[str, str]:
        """Text keys for what the episode lies in, innermost first."""
        groups = " ".join(filter(None, map(naming.as_words, self._place.group.split("/")[:-1])))
        folder = folder_words(self._collection.root, self._path)
        found = dict(zip(NAME_KEYS, (groups, naming.as_words(self._path.stem), folder), strict=True))
        return {key: as_text(text) for key, text in found.items() if text}

    def stated_orientation(self) -> Orientation | None:
        convention = self.notes.get("macros_image_convention", "opengl" if self.from_libero else None)
        return None if convention is None else "flip_vertically" if convention == "opengl" else "as_stored"

    def orientation(self) -> Orientation:
        """LIBERO's regenerated files have no attributes, and still its cameras, which render bottom row first."""
        alike = "obs/agentview_rgb" in self._datasets and "obs/gripper_states" in self._datasets
        return self.stated_orientation() or ("flip_vertically" if alike else "as_stored")

    def measured_rate(self) -> float | None:
        """A camera's clock will do if it ticks about once a step."""
        others = (self._seconds(name) for name in self._clocks if notes.is_timestamps(name) and self._is_per_step(name))
        times = self.step_times if self.step_times is not None else _first(others)
        return None if times is None else clocks.rate(times)

    @cached_property
    def step_times(self) -> np.ndarray | None:
        """In seconds."""
        names = [name for name in self._clocks if abs(len(self._datasets[name]) - self._steps) <= 1]
        if names:
            pictures = [name for name in self._datasets if self._camera(name) is not None]
            theirs = {clock for camera in pictures for clock in clocks.of_camera(camera, names)}
            names = [name for name in names if name not in theirs and _may_time_steps(name)]
        return _first(map(self._seconds, names))

    def is_encoded(self, key: str) -> bool:
        return key in self._datasets and hdf5_values.is_encoded(self._datasets[key])

    def unscaled_frames(self, key: str) -> Iterator[np.ndarray]:
        """A few frames, unless they are uint8 already."""
        dataset = self._camera(key)
        if dataset is not None and not hdf5_values.is_encoded(dataset) and dataset.dtype != np.uint8:
            with reading(f"{key} in {self.label}"):
                yield from hdf5_values.some_frames(dataset, self._rows(key))

    def vector(self, key: str) -> np.ndarray | None:
        dataset = self._datasets.get(key)
        if dataset is None or not dataset.shape or dataset.dtype.kind not in "fiub":
            return None
        with reading(f"{key} in {self.label}"):
            return hdf5_values.vector(dataset, self._rows(key))

    def frames(self, key: str) -> Frames | None:
        return None if self._camera(key) is None else self._read_frames(key)

    def pictures(self, key: str) -> Pictures | None:
        return self._read_pictures(key) if self.is_encoded(key) and self._camera(key) is not None else None

    def texts(self, key: str) -> list[str]:
        name = f"{key}{_PER_STEP}" if f"{key}{_PER_STEP}" in self._datasets else key
        dataset = self._datasets.get(name)
        if dataset is None or not h5py.check_string_dtype(dataset.dtype):
            return [self._noted_texts[key]] if key in self._noted_texts else []
        with reading(f"{key} in {self.label}"):
            per_step = dataset.shape and len(dataset) > 1 and abs(len(dataset) - self._steps) <= 1
            if per_step or self._is_per_episode(name):
                return hdf5_values.texts(dataset, self._rows(name))
            return hdf5_values.texts(dataset, None)[:1]  # any others are other wordings

    @cached_property
    def _steps(self) -> int:
        """The length of the actions, or else of most datasets."""
        lengths = {name: len(dataset) for name, dataset in self._datasets.items() if dataset.shape}
        actions = [length for name, length in lengths.items() if name.partition("/")[0] in ("action", "actions")]
        counts = Counter(actions or lengths.values())
        return max(counts, key=lambda length: (counts[length], length), default=0)

    @cached_property
    def _noted_texts(self) -> dict[str, str]:
        """The likely prompts, and the episode's other short texts, which a user may still choose."""
        short = {
            path: text
            for path, text in self._own.items()
            if isinstance(text, str) and " " in text and len(text) <= _LONGEST_OFFERED_TEXT
        }
        found = self.names() | short | notes.prompts(self.notes)
        if self.prompt_columns():
            found.pop("task", None)  # beside a prompt, it is only the task's name
        return found

    @cached_property
    def _clocks(self) -> list[str]:
        """The keys that may hold times, the most general first."""
        columns = (name for name, each in self._datasets.items() if each.shape and each.size == len(each))
        owners = {name: words for name in columns if (words := clocks.owner(name)) is not None}
        return sorted(owners, key=lambda name: (len(owners[name]), len(name)))

    def _seconds(self, name: str) -> np.ndarray | None:
        return clocks.seconds(self.vector(name))

    def _paired(self, key: str) -> dict[int, int]:
        """Row of the camera → step. Empty unless both have times, by one clock."""
        length = len(self._datasets[key])
        # Where episodes lie end to end, a camera of another length is not divided as the steps are.
        rows = self._rows(key) if length == self._steps else range(length)
        own = [self._datasets[name] for name in clocks.of_camera(key, self._clocks)]
        own = [each for each in own if len(each) == length and each.dtype.kind in "fiu"]
        if not own or self.step_times is None:
            return {}
        with reading(f"the timestamps of {key} in {self.label}"):
            times = clocks.seconds(hdf5_values.vector(own[0], rows))
        return {} if times is None else {rows[row]: step for row, step in clocks.pair(self.step_times, times).items()}

    def _is_faster(self, key: str) -> bool:
        return bool(self._steps) and len(self._datasets[key]) > self._steps * _MOST_ROWS_PER_STEP + 1

    def _is_per_step(self, name: str) -> bool:
        """Keys may differ by some steps. A calibration, or the lengths of compressed frames, differ by more."""
        shape = self._datasets[name].shape
        if not shape or name.rpartition("/")[2] == "compress_len" or self._is_per_episode(name):
            return False
        return not self._steps or self._steps / 2 < shape[0] <= self._steps * _MOST_ROWS_PER_STEP + 1

    def _is_per_episode(self, name: str) -> bool:
        """Beside episodes that lie end to end, such as their outcomes or prompts."""
        return bool(self._place.rows) and self._datasets[name].shape[:1] == (self._place.total,) != (self._steps,)

    def _check_end(self, end: int) -> None:
        if end > self._steps:
            raise ValueError(f"it has {self._steps} rows, and its episodes end at row {end}")
        if end < self._steps:
            self._collection.warnings.about(self._path.name, "The rows after the last episode's end are left out")

    def _by_step(self, key: str, read: Callable[[range], Iterable[Frame | None]]) -> Iterator[Frame | None]:
        """A frame or None for each step, of those that `read` gives for the camera's rows."""
        if not (paired := self._paired(key)):
            self._warn_of_count(key)
            yield from read(self._rows(key))
            return
        rows, step = range(min(paired), max(paired) + 1), 0
        for row, frame in zip(rows, read(rows), strict=True):
            if row in paired:
                yield from [*[None] * (paired[row] - step), frame]
                step = paired[row] + 1

    def _warn_of_count(self, key: str) -> None:
        # Where the vectors are as long, the import warns of keys of unequal length.
        lengths = (len(each) for each in self._datasets.values() if each.ndim == 2 and each.dtype.kind == "f")
        frames = len(self._datasets[key])
        if frames < self._steps or (frames > self._steps + 1 and frames not in lengths):
            problem = (
                f"{key} has {'fewer' if frames < self._steps else 'more'} frames than there are steps, and no "
                "timestamps pair them, so they were paired from the start and may be shifted"
            )
            self._collection.warnings.about(self.label, problem)

    def _rows(self, key: str) -> range:
        rows = range(len(self._datasets[key]))
        if self._is_per_episode(key):
            return rows[self._place.number :][:1]
        if self._place.rows:
            return rows[slice(*self._place.rows)]
        observed = key.startswith("obs/") or key == "robot_states"
        return rows[1:] if self.shifted and not observed else rows

    def _camera(self, key: str) -> h5py.Dataset | None:
        return self._datasets[key] if key in self._datasets and self._classify(key) == Key("camera") else None

    def _classify(self, name: str) -> Key | str:
        """Once for each dataset, since it may read the first rows."""
        if name not in self._classified:
            with reading(f"{name} in {self.label}"):
                self._classified[name] = hdf5_values.classify(name, self._datasets[name])
        return self._classified[name]

    def _read_pictures(self, key: str) -> Pictures:
        with reading(f"{key} in {self.label}"):
            yield from self._by_step(key, partial(hdf5_values.pictures, self._datasets[key]))

    def _read_frames(self, key: str) -> Frames:
        with reading(f"{key} in {self.label}"):
            if self.is_encoded(key):
                yield from decoded(self._read_pictures(key))
                return
            some = list(self.unscaled_frames(key))
            white = self._collection.white.get(key) or arrays.white_level(some) or 255
            if white == 255 and arrays.white_level(some) == 1 and any((each % 1).any() for each in some):
                raise ValueError("its frames have values from 0 to 1, where the others have 0 to 255")
            for pixels in self._by_step(key, partial(hdf5_values.frames, self._datasets[key], white=white)):
                yield pixels[..., ::-1] if pixels is not None and key in self._collection.bgr else pixels

    def _task(self) -> str:
        """Empty where the prompt names it best."""
        if stated := notes.task(self._own) or notes.task(self.notes):
            return stated
        names, own = self.names(), bool(self.prompt_columns() or notes.prompts(self._own))
        if not own and notes.prompts(self.notes):  # one prompt for the file, whose environment many tasks may share
            return ""
        if named := names.get("group_name") or notes.environment(self.notes):
            return named
        if own:
            return ""
        if self._collection.several_files and naming.reads_as_instruction(names.get("file_name", "")):
            return names["file_name"]
        return names.get("folder_name", "") if self._collection.task_folders else ""

    def _outcome(self) -> Outcome | None:
        flags = {name: self.vector(name) for name in self._datasets if notes.is_outcome(name)}
        last = {name: flag[-1, 0].item() for name, flag in flags.items() if flag is not None and flag.size}
        folders = map(naming.outcome_of_folder, reversed(self._path.relative_to(self._collection.root).parts[:-1]))
        return next(filter(None, (*map(notes.outcome, (self._own, last, self.notes)), *folders)), None)


def _first(found: Iterable[np.ndarray | None]) -> np.ndarray | None:
    return next((each for each in found if each is not None), None)


def _may_time_steps(name: str) -> bool:
    whose = "_".join(sorted(clocks.owner(name) or ()))
    return notes.is_timestamps(name) or not whose or key_names.role(whose) in (Role.ROBOT, Role.ACTION)


def _merged(*layers: Notes) -> Notes:
    """The earlier layer wins."""
    merged: Notes = {}
    for layer in layers:
        merged |= {path: value for path, value in layer.items() if path not in merged}
    return merged


def _notes_of(group: h5py.Group) -> Notes:
    """Its attributes, those of a group of metadata in it, and the single values that it holds under a telling name."""
    found = _attributes(group)
    for name in (*_NOTE_GROUPS, *notes.NAMES):
        member = hdf5_layout.member(group, name) if group.id.links.exists(name.encode()) else None
        if isinstance(member, h5py.Dataset):
            found |= _values_of({name: member})
        elif isinstance(member, h5py.Group) and name in _NOTE_GROUPS:
            found |= notes.flatten({name: _attributes(member) | _values_of(hdf5_layout.datasets(member))})
    return found


def _attributes(group: h5py.Group) -> Notes:
    usable = (name for name in group.attrs if _is_note(group.attrs.get_id(name), _MAX_NOTE_VALUES))
    return notes.flatten({name: group.attrs[name] for name in usable})


def _values_of(datasets: dict[str, h5py.Dataset]) -> Notes:
    return notes.flatten({name: dataset[()] for name, dataset in datasets.items() if _is_note(dataset, 1)})


def _is_note(stored: Any, most_values: int) -> bool:
    plain = stored.dtype.kind in "fiub" or h5py.check_string_dtype(stored.dtype)
    small = stored.shape is not None and math.prod(stored.shape) <= most_values and stored.dtype.itemsize <= 2**20
    return bool(plain) and small
