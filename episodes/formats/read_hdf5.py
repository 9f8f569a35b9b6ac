"""Reads HDF5 as robomimic, LIBERO, KinDER and Rollyard write it: data/demo_<n>/{actions, obs/…}."""

import json
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from episodes.formats import sources
from episodes.formats.sources import Frames, Key, Source, SourceEpisode, SourceError, Warnings, as_text, reading

_INSTRUCTION = "problem_info/language_instruction"  # LIBERO's, in a JSON attribute of the whole file
_SURVEYED_DEMOS = 50  # per file
_MAX_VECTOR_VALUES = 2**26  # in one episode; a file can declare any shape without holding it
_FRAMES_PER_READ = 16


class Hdf5Source(Source):
    title = "HDF5"
    usual_rate = 20.0  # robosuite's
    reward_key, sim_state_key = "rewards", "states"

    def __init__(self, files: Sequence[Path], warnings: Warnings) -> None:
        super().__init__(warnings)
        self._files, self.keys, self.count = files, {}, 0
        seen: Counter[str] = Counter()
        surveyed, settings = 0, set()
        for path in files:
            with _demos_of(path) as (data, names):
                self.count += len(names)
                self._read_attributes(path, data, names)
                settings.add((self.rate, self.orientation))
                for name in names[:: math.ceil(len(names) / _SURVEYED_DEMOS) or 1]:
                    keys = _Demo(path, data, name).keys()
                    self.keys |= {key: found for key, found in keys.items() if key not in self.keys}
                    seen.update(keys.keys())
                    surveyed += 1
        if len(settings) > 1:
            raise SourceError("These HDF5 files differ in rate or orientation. Import them one by one.")
        self.keys = {name: replace(key, common=seen[name] > surveyed / 2) for name, key in self.keys.items()}

    def files(self) -> Sequence[Path]:
        return self._files

    def episodes(self, start: int = 0, stop: int | None = None) -> Generator[SourceEpisode, None, None]:
        yield from islice(self._every_episode(), start, stop)

    def _every_episode(self) -> Iterator[SourceEpisode]:
        for path in self._files:
            with _demos_of(path) as (data, names):
                for name in names:
                    yield _Demo(path, data, name)

    def _read_attributes(self, path: Path, data: h5py.Group, names: list[str]) -> None:
        arguments = _json_attribute(data, "env_args", dict).get("env_kwargs") or {}
        self.rate = sources.as_rate(arguments.get("control_freq"))
        self.orientation = "as_stored"
        if "problem_info" in data.attrs:
            self.title = "HDF5 (LIBERO)"
            if as_text(data.attrs.get("macros_image_convention", "opengl")) == "opengl":
                self.orientation = "flip_vertically"
        elif "data_type" in data.attrs:
            self.title, self.usual_rate = "HDF5 (KinDER)", 15.0  # what its training code assumes
        for total in ("num_demos", "total_episodes"):
            if total in data.attrs and int(data.attrs[total]) != len(names):
                self.warnings.add(f"{path.name} claims {data.attrs[total]} episodes and holds {len(names)}.")
        masks = _member(data.file, "mask")
        listed = {as_text(name) for _, mask in _datasets(masks) for name in mask[()]} if masks else set()
        for name in sorted(listed.difference(names), key=sources.natural_order):
            self.warnings.about(name, f"Listed in a mask of {path.name}, but missing")


class _Demo(SourceEpisode):
    def __init__(self, path: Path, data: h5py.Group, name: str) -> None:
        self.label, self._data = f"{name} of {path.name}", data
        group = _member(data, name)
        self._datasets = dict(_datasets(group))
        self.task = as_text(group.attrs.get("task", ""))
        if "success" in group.attrs:
            self.outcome = "success" if group.attrs["success"] else "failure"
        instruction = _json_attribute(data, "problem_info", dict).get("language_instruction")
        # LIBERO's collection script leaves the instruction as a list of characters, or in quotes.
        self._instruction = as_text("".join(instruction).strip('"')) if instruction else ""

    def keys(self) -> dict[str, Key]:
        found = {_INSTRUCTION: Key("text")} if self._instruction else {}
        for name, dataset in self._datasets.items():
            if h5py.check_string_dtype(dataset.dtype):
                found[name] = Key("text")
            elif dataset.dtype == np.uint8 and sources.is_picture(dataset.shape[1:]):
                found[name] = Key("camera")
            elif dataset.dtype.kind in "fiub" and dataset.ndim in (1, 2, 3):
                attribute = {"obs/state": "state_names", "actions": "action_names"}.get(name, "")
                names = _json_attribute(self._data, attribute, list) if attribute else []
                found[name] = Key("vector", math.prod(dataset.shape[1:]), tuple(map(as_text, names)))
        return found

    def vector(self, key: str) -> np.ndarray | None:
        dataset = self._datasets.get(key)
        if dataset is None or not dataset.shape or dataset.dtype.kind not in "fiub":
            return None
        with reading(f"{key} in {self.label}"):
            if dataset.size > _MAX_VECTOR_VALUES:
                raise ValueError(f"its shape {dataset.shape} is too large for one episode")
            return dataset[()].reshape(len(dataset), math.prod(dataset.shape[1:]))

    def frames(self, key: str) -> Frames | None:
        dataset = self._datasets.get(key)
        usable = dataset is not None and dataset.dtype == np.uint8 and sources.is_picture(dataset.shape[1:])
        return self._read_frames(key) if usable else None

    def texts(self, key: str) -> list[str]:
        if key == _INSTRUCTION:
            return [self._instruction]
        with reading(f"{key} in {self.label}"):
            return [as_text(text) for text in np.ravel(self._datasets[key][()])] if key in self._datasets else []

    def _read_frames(self, key: str) -> Frames:
        dataset = self._datasets[key]
        with reading(f"{key} in {self.label}"):
            if max(dataset.shape[1:]) > 8192:
                raise ValueError(f"frames of shape {dataset.shape[1:]} are too large")
            written = _written_rows(dataset)
            for start in range(0, len(dataset), _FRAMES_PER_READ):
                for row, pixels in enumerate(dataset[start : start + _FRAMES_PER_READ], start):
                    yield sources.as_rgb(pixels) if written(row) else None


def _written_rows(dataset: h5py.Dataset) -> Callable[[int], bool]:
    """HDF5 reads as zeros what was never written, such as the end of an interrupted recording."""
    if dataset.chunks is None:
        stored = bool(dataset.id.get_storage_size())
        return lambda _: stored
    starts, length = set(), dataset.chunks[0]
    dataset.id.chunk_iter(lambda chunk: starts.add(chunk.chunk_offset[0]))
    return lambda row: row - row % length in starts


@contextmanager
def _demos_of(path: Path) -> Iterator[tuple[h5py.Group, list[str]]]:
    # No locking: datasets often lie on read-only or network file systems.
    with reading(path.name), h5py.File(path, "r", locking=False) as file:
        data = _member(file, "data")
        if not isinstance(data, h5py.Group):
            found = ", ".join(list(file)[:10]) or "nothing"
            raise ValueError(f"it has no group 'data' of demonstrations, only {found}")
        names = [name for name in data if isinstance(_member(data, name), h5py.Group)]
        yield data, sorted(names, key=sources.natural_order)


def _member(group: h5py.Group, name: str) -> Any:
    """HDF5 can point into other files, which would let an upload read this machine's."""
    link = group.get(name, getlink=True)
    if link is None:
        return None
    member = None if isinstance(link, h5py.ExternalLink) else group[name]
    elsewhere = member is None or member.id.fileno != group.id.fileno
    if elsewhere or (isinstance(member, h5py.Dataset) and (member.external or member.is_virtual)):
        raise ValueError(f"{group.name}/{name} refers to another file")
    return member


def _datasets(group: h5py.Group, depth: int = 3) -> Iterator[tuple[str, h5py.Dataset]]:
    for name in group:
        member = None if name == "next_obs" else _member(group, name)  # it repeats obs, a step later
        if isinstance(member, h5py.Dataset):
            if member.shape is not None:
                yield name, member
        elif isinstance(member, h5py.Group) and depth:
            yield from ((f"{name}/{inner}", dataset) for inner, dataset in _datasets(member, depth - 1))


def _json_attribute(group: h5py.Group, name: str, kind: type) -> Any:
    if name not in group.attrs:
        return kind()
    try:
        value = json.loads(as_text(group.attrs[name]).removeprefix("\ufeff"))
    except ValueError as error:
        raise ValueError(f"its attribute '{name}' is not JSON ({error})") from error
    return value if isinstance(value, kind) else kind()
