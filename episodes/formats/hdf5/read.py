"""Reads HDF5 by its structure: episodes are groups at any level, or whole files."""

import json
import math
import statistics
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Container, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import TypeVar

import h5py
import numpy as np

from episodes.formats import arrays, channels, clocks, exported, notes
from episodes.formats.hdf5 import layout as hdf5_layout
from episodes.formats.hdf5 import naming
from episodes.formats.hdf5 import values as hdf5_values
from episodes.formats.hdf5.episode import NAME_KEYS, Collection, Hdf5Episode, folder_words
from episodes.formats.hdf5.layout import Place
from episodes.formats.hdf5.side_files import SideFiles, video_beside
from episodes.formats.sources import (
    Key,
    Source,
    SourceEpisode,
    SourceError,
    Warnings,
    as_text,
    inside,
    natural_order,
    reading,
)
from rollyard.recording import Orientation

T = TypeVar("T")

_SAMPLED_EPISODES = 50
_SAMPLED_FOR_WHITE = 8  # episodes
_RATE_TOLERANCE = 0.05  # a rate that was measured while recording varies a little
_WHOLE_FILE = [Place("")]
_DIMENSION_NAMES = {"obs/state": "state_names", "actions": "action_names"}  # key → attribute


@dataclass(frozen=True)
class _Settings:
    """What all episodes must agree on."""

    path: Path
    label: str
    rate: float | None
    orientation: Orientation


class Hdf5Source(Source):
    title = "HDF5"
    usual_rate = 20.0  # robosuite's and ManiSkill's
    sim_state_key = "states"
    made_keys = NAME_KEYS

    def __init__(self, root: Path, files: Sequence[Path], warnings: Warnings) -> None:
        super().__init__(warnings)
        self._root, self._files = root, files
        folders = {folder_words(root, path) for path in {path.parent: path for path in files}.values()}
        self._collection = Collection(root, warnings, SideFiles(root, warnings), len(files) > 1, len(folders) > 1)
        self._unique_names = len({path.name for path in files}) == len(files)
        self._settings: _Settings | None = None
        self._listed: dict[Path, list[Place]] = {}
        # Where a sample of the files is one episode each, the others are not opened until they are read.
        whole = all(self._list(path) == _WHOLE_FILE for path in _spread(files, _SAMPLED_EPISODES))
        self._places = [_WHOLE_FILE if whole else self._list(path) for path in files]
        self._starts = [0, *accumulate(map(len, self._places))]
        self.count = self._starts[-1]
        self._read_sample()
        if all(key.kind != "camera" for key in self.keys.values()) and (video := video_beside(root, files[0])):
            self.warnings.add(
                f"Videos beside the HDF5 files, such as {video}, are not imported, so there are no cameras."
            )

    def survey(self) -> int:
        for path, places in zip(self._files, self._places, strict=True):
            with self._open(path) as file:
                self._check_totals(path, file, self._episode(path, file, places[0]).holder, places)
        return self.count

    def files(self) -> list[Path]:
        beside = (side for path in self._files for side in self._collection.side_files.of(path))
        return list(dict.fromkeys([*self._files, *beside]))

    def episodes(self, start: int = 0, stop: int | None = None) -> Generator[SourceEpisode, None, None]:
        for episode in self._numbered(range(self.count)[start:stop]):
            if episode.shifted:
                self.warnings.add(_REALIGNED)
            if episode.step_times is not None and clocks.has_pause(episode.step_times):
                self.warnings.about(episode.label, clocks.PAUSE)
            measured = episode.measured_rate() if self._timed else None
            if measured and self.rate and not math.isclose(measured, self.rate, rel_tol=0.15):
                self.warnings.about(episode.label, f"The timestamps give another rate than {self.rate:g} per second")
            if (
                episode.own_rate
                and self.rate
                and not math.isclose(episode.own_rate, self.rate, rel_tol=_RATE_TOLERANCE)
            ):
                self.warnings.about(episode.label, f"States another rate than {self.rate:g} per second")
            yield episode

    @contextmanager
    def _open(self, path: Path) -> Iterator[h5py.File]:
        # No locking: datasets often lie on read-only or network file systems.
        with reading(self._name(path)), h5py.File(inside(self._root, path), "r", locking=False) as file:
            yield file

    def _name(self, path: Path) -> str:
        return as_text(path.name if self._unique_names else path.relative_to(self._root))

    def _list(self, path: Path) -> list[Place]:
        if path not in self._listed:
            with self._open(path) as file:
                self._listed[path] = hdf5_layout.find_episodes(file, alone=len(self._files) == 1)
        return self._listed[path]

    def _numbered(self, numbers: Sequence[int]) -> Iterator[Hdf5Episode]:
        for index, within in groupby(numbers, lambda number: bisect_right(self._starts, number) - 1):
            path, places = self._files[index], self._places[index]
            with self._open(path) as file:
                for number in within:
                    yield self._episode(path, file, places[number - self._starts[index]])

    def _episode(self, path: Path, file: h5py.File, place: Place) -> Hdf5Episode:
        if path not in self._listed and hdf5_layout.find_episodes(file, alone=False) != _WHOLE_FILE:
            raise ValueError("it is not one episode, as the other files are. Import it by itself")
        part = f"rows {place.rows[0]} to {place.rows[1] - 1}" if place.rows else place.group.removeprefix("data/")
        label = f"{part} of {self._name(path)}" if part else self._name(path)
        episode = Hdf5Episode(self._collection, path, file, place, label)
        settings = _Settings(path, label, notes.rate(episode.notes), episode.orientation())
        self._settings = self._settings or settings
        if episode.own_rate and (path == self._settings.path or self._settings.rate):
            settings = replace(settings, rate=self._settings.rate)  # one episode of a file cannot be imported by itself
        _require_alike(self._settings, settings)
        return episode

    def _read_sample(self) -> None:
        numbers = _spread(range(self.count), _SAMPLED_EPISODES)
        seen: dict[str, list[Key]] = defaultdict(list)  # as each episode has it
        prompts: Counter[str] = Counter()  # key → in how many episodes it is a likely prompt
        names: dict[str, list[str]] = {}
        rates, encoded, exports, columns = [], set(), set(), False
        for position, episode in enumerate(self._numbered(numbers)):
            for name, key in episode.keys().items():
                if isinstance(key, str):
                    self.unreadable.setdefault(name, key)
                else:
                    seen[name].append(_with_names(episode, name, key))
                    encoded |= {name} if key.kind == "camera" and episode.is_encoded(name) else set()
            if not position:
                self._describe(episode, seen)
            columns |= bool(episode.prompt_columns())
            prompts.update(notes.prompts(episode.notes).keys())
            for name, text in episode.names().items():
                names.setdefault(name, []).append(text)
            rates.append(episode.measured_rate())
            exports.add(as_text(episode.holder.attrs.get(exported.ATTRIBUTE)))
        self.keys = {name: _usual(found, len(numbers)) for name, found in seen.items()}
        self.outcome_keys = [name for name in (*self.keys, *self.unreadable) if notes.is_outcome(name)]
        taken = {*self.keys, *self.outcome_keys}
        self.unreadable = {name: reason for name, reason in self.unreadable.items() if name not in taken}
        if all(key.kind == "text" for key in self.keys.values()):
            found = ", ".join(list(self.unreadable)[:10]) or "nothing"
            raise SourceError(f"{self._name(self._files[0])} has no episodes with a row for each step, only {found}.")
        self._find_white(numbers)
        self._timed = self.rate is None and any(rates)
        if self._timed:
            self.rate = statistics.median_low(filter(None, rates))
        if len(exports) == 1 and (note := exports.pop()):
            with reading(f"the attribute '{exported.ATTRIBUTE}' of {self._name(self._files[0])}"):
                self.exported = exported.Exported.model_validate_json(note)
        self.reward_key = next((name for name in ("rewards", "reward") if name in self.keys), "")
        if not columns:
            self._guess_prompt(prompts, names, len(numbers))
        self._guess_channels(sorted(encoded))

    def _describe(self, first: Hdf5Episode, keys: Container[str]) -> None:
        self.rate, self.orientation = notes.rate(first.notes), first.orientation()
        if first.from_libero:
            self.title = "HDF5 (LIBERO)"
        elif "data_type" in first.holder.attrs:
            self.title, self.usual_rate = "HDF5 (KinDER)", 15.0  # what its training code assumes
        elif "observations/qpos" in keys:
            self.usual_rate = 50.0  # ALOHA's
        if self.orientation != "as_stored" and not first.stated_orientation():
            self.doubts["orientation"] = (
                "The frames are flipped upright, because their keys are LIBERO's, which stores them upside down. "
                "If they were upright already, set orientation=as_stored."
            )

    def _find_white(self, numbers: Sequence[int]) -> None:
        for name in [name for name, key in self.keys.items() if key.kind == "camera"]:
            episodes = self._numbered(_spread(numbers, _SAMPLED_FOR_WHITE))
            if white := arrays.white_level(frame for each in episodes for frame in each.unscaled_frames(name)):
                self._collection.white[name] = white
            else:
                del self.keys[name]
                self.unreadable[name] = arrays.NOT_COLOURS

    def _guess_prompt(self, prompts: Counter[str], names: dict[str, list[str]], sampled: int) -> None:
        if prompts:
            self.prompt_key = prompts.most_common(1)[0][0]
            return
        for key, texts in names.items():
            instructions = list(filter(naming.reads_as_instruction, texts))
            if len(instructions) >= sampled / 2:
                self.prompt_key = key
                self.doubts["prompt_key"] = (
                    f"The source records no prompt, so each {key.replace('_', ' ')} is taken as one, "
                    f"such as '{instructions[0]}'. If that is no instruction, give a prompt or set prompt_key=none."
                )
                return

    def _guess_channels(self, encoded: list[str]) -> None:
        self._collection.bgr = channels.follow_names(self, encoded)
        if encoded and "channels" not in self.doubts:
            self.doubts["channels"] = (
                f"The frames of {', '.join(encoded)} are compressed, and recorders that do so with OpenCV, such as "
                "ALOHA's, often exchange red and blue. If the colours look wrong, set channels=bgr."
            )

    def _check_totals(self, path: Path, file: h5py.File, holder: h5py.Group, places: list[Place]) -> None:
        held = {place.group.rpartition("/")[2] for place in places if f"/{place.group}".startswith(holder.name)}
        for total in ("num_demos", "total_episodes"):
            if places[0].group and total in holder.attrs and int(holder.attrs[total]) != len(held):
                self.warnings.add(f"{self._name(path)} claims {holder.attrs[total]} episodes and holds {len(held)}.")
        masks = hdf5_layout.member(file, "mask")
        lists = hdf5_layout.datasets(masks).values() if isinstance(masks, h5py.Group) else ()
        listed = {
            name for each in lists if h5py.check_string_dtype(each.dtype) for name in hdf5_values.texts(each, None)
        }
        for name in sorted(listed - held, key=natural_order):
            self.warnings.about(name, f"Listed in a mask of {self._name(path)}, but missing")


_REALIGNED = (
    "LIBERO stores with each action the observation that follows it. Each observation is paired with the next action "
    "instead, so every episode loses its first action."
)


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced, from the first to the last."""
    if len(items) <= most:
        return list(items)
    return [items[place * (len(items) - 1) // (most - 1)] for place in range(most)]


def _usual(found: list[Key], sampled: int) -> Key:
    """As most episodes have it, so that an odd one is left out, and not all the others."""
    kind, size = statistics.mode((key.kind, key.size) for key in found)
    alike = [key for key in found if key.kind == kind]
    return replace(next(key for key in alike if key.size == size), common=len(alike) > sampled / 2)


def _with_names(episode: Hdf5Episode, name: str, key: Key) -> Key:
    stored = episode.holder.attrs.get(_DIMENSION_NAMES[name]) if name in _DIMENSION_NAMES else None
    if isinstance(stored, str | bytes):
        with reading(f"the attribute '{_DIMENSION_NAMES[name]}' of {episode.label}"):
            stored = json.loads(as_text(stored).removeprefix("\ufeff"))
    return replace(key, names=tuple(map(as_text, stored))) if isinstance(stored, list | np.ndarray) else key


def _require_alike(first: _Settings, other: _Settings) -> None:
    same_rate = math.isclose(first.rate or 0, other.rate or 0, rel_tol=_RATE_TOLERANCE)
    if not same_rate or first.orientation != other.orientation:
        one, two = (
            f"{each.label} has {f'{each.rate:g} steps per second' if each.rate else 'no rate'} and needs "
            f"orientation={each.orientation}"
            for each in (first, other)
        )
        raise SourceError(f"These HDF5 files differ in rate or orientation: {one}, but {two}. Import them one by one.")
