"""Reads Zarr replay buffers, as Diffusion Policy and UMI write them: data/* end to end, and meta/episode_ends."""

import math
import os
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from episodes.formats import arrays, channels, clocks, notes
from episodes.formats.sources import Frames, Key, Source, SourceEpisode, SourceError, Warnings, inside, reading
from episodes.formats.zarr import store as zarr_arrays
from episodes.formats.zarr.store import ZarrArray

_MAX_DEPTH = 4  # of groups in data/
_SAMPLED_FRAMES = 16


class ZarrSource(Source):
    title = "Zarr"

    def __init__(self, root: Path, store: Path, warnings: Warnings) -> None:
        super().__init__(warnings)
        self._root, self._store = root, store
        self._starts = [0, *self._read_ends()]
        self.count, self.keys = len(self._starts) - 1, {}
        self.arrays: dict[str, ZarrArray] = {}
        self.white: dict[str, int] = {}  # camera → the value of white
        for name, array in self._walk(store / "data", ""):
            with reading(f"data/{name}"):
                key = array if isinstance(array, str) else self._classify(name, array)
            if isinstance(key, str):
                self.unreadable[name] = key
            elif isinstance(array, ZarrArray):
                self.keys[name], self.arrays[name] = key, array
        if not self.keys:
            found = "; ".join(f"{name}: {reason}" for name, reason in self.unreadable.items()) or "it is empty"
            raise SourceError(f"data/ has no array for the {self._starts[-1]} steps of meta/episode_ends ({found}).")
        self.notes: notes.Notes = {}
        for group in (store, store / "meta", store / "data"):
            self.notes |= notes.flatten(zarr_arrays.attributes(root, group))
        self.prompts = notes.prompts(self.notes)
        self.keys = {name: Key("text") for name in self.prompts} | self.keys
        self.prompt_key = next(iter(self.prompts), None)
        times = _Episode(self, 0, range(*self._starts[:2])).step_times()
        self.rate = notes.rate(self.notes) or (None if times is None else clocks.rate(times))
        self.bgr = channels.follow_names(self, compressed=())
        self.outcome_keys = list(filter(notes.is_outcome, self.arrays))
        self.reward_key = next((name for name in ("reward", "rewards") if name in self.keys), "")
        if (store.parent / "videos").is_dir() and all(key.kind != "camera" for key in self.keys.values()):
            self.warnings.add("The folder videos beside the replay buffer is not imported, so there are no cameras.")

    def survey(self) -> int:
        steps = self._starts[-1]
        if longer := [name for name, array in self.arrays.items() if array.shape[0] > steps]:
            self.warnings.add(f"The rows of {', '.join(longer)} after the last episode's end, {steps}, are left out.")
        return self.count

    def files(self) -> Iterator[Path]:
        return (Path(folder, name) for folder, _, names in os.walk(self._store) for name in names)

    def episodes(self, start: int = 0, stop: int | None = None) -> Generator[SourceEpisode, None, None]:
        for number in range(self.count)[start:stop]:
            episode = _Episode(self, number, range(*self._starts[number : number + 2]))
            if (times := episode.step_times()) is not None and clocks.has_pause(times):
                self.warnings.about(episode.label, clocks.PAUSE)
            yield episode

    def _read_ends(self) -> list[int]:
        array = zarr_arrays.open_array(self._root, self._store / "meta/episode_ends")
        with reading("meta/episode_ends"):
            if not isinstance(array, ZarrArray):
                raise ValueError(array or "it is no array")
            arrays.require_vector_size(array.shape)
            ends, stored = array.read(0, array.shape[0])
            if not stored.all():
                raise ValueError("a chunk of it is missing")
            return arrays.checked_ends(ends)

    def _walk(self, group: Path, prefix: str) -> Iterator[tuple[str, ZarrArray | str]]:
        for folder in sorted(filter(Path.is_dir, inside(self._root, group).iterdir())):
            array = zarr_arrays.open_array(self._root, inside(self._root, folder))
            if array is not None:
                yield f"{prefix}{folder.name}", array
            elif prefix.count("/") < _MAX_DEPTH and not folder.is_symlink():
                yield from self._walk(folder, f"{prefix}{folder.name}/")

    def _classify(self, name: str, array: ZarrArray) -> Key | str:
        key, steps = arrays.classify(name, array.shape, array.dtype), self._starts[-1]
        if isinstance(key, str):
            return key
        if array.shape[0] < steps:
            if name != "action" and array.shape[0] <= steps / 2:
                return arrays.NOT_PER_STEP
            raise ValueError(f"it has {array.shape[0]} rows, and meta/episode_ends counts {steps} steps")
        if key.kind == "camera" and array.dtype != np.uint8:
            arrays.frames_per_read(array.shape, array.dtype, 1)
            rows = range(0, steps, math.ceil(steps / _SAMPLED_FRAMES) or 1)
            read = (array.read(row, row + 1) for row in rows)
            if not (white := arrays.white_level(values[0] for values, stored in read if stored[0])):
                return arrays.NOT_COLOURS
            self.white[name] = white
        return key


class _Episode(SourceEpisode):
    def __init__(self, source: ZarrSource, number: int, rows: range) -> None:
        self.label, self._source, self._rows = f"episode {number}", source, rows
        self.task = notes.task(source.notes)
        flags = {name: self.vector(name) for name in source.arrays if notes.is_outcome(name)}
        last = {name: flag[-1, 0].item() for name, flag in flags.items() if flag is not None and flag.size}
        self.outcome = notes.outcome(last)

    def step_times(self) -> np.ndarray | None:
        """In seconds."""
        found = (clocks.seconds(self.vector(name)) for name in self._source.arrays if notes.is_timestamps(name))
        return next((times for times in found if times is not None), None)

    def vector(self, key: str) -> np.ndarray | None:
        if not self._has(key, "vector"):
            return None
        array = self._source.arrays[key]
        with reading(f"data/{key} in {self.label}"):
            arrays.require_vector_size((len(self._rows), *array.shape[1:]))
            values, stored = array.read(self._rows.start, self._rows.stop)
        if not stored.all():  # Zarr may leave out a chunk of zeros, so this need not be damage
            problem = f"Chunks of {key} are missing or hold only the fill value, and are read as that"
            self._source.warnings.about(self.label, problem)
        return values.reshape(len(values), math.prod(array.shape[1:]))

    def frames(self, key: str) -> Frames | None:
        return self._read_frames(key) if self._has(key, "camera") else None

    def texts(self, key: str) -> list[str]:
        return [self._source.prompts[key]] if key in self._source.prompts else []

    def _has(self, key: str, kind: str) -> bool:
        return key in self._source.arrays and self._source.keys[key].kind == kind

    def _read_frames(self, key: str) -> Frames:
        array, white = self._source.arrays[key], self._source.white.get(key, 255)
        self.lossy |= array.lossy
        order = -1 if key in self._source.bgr else 1
        with reading(f"data/{key} in {self.label}"):
            block = arrays.frames_per_read(array.shape, array.dtype, array.file_shape[0])
            for first in range(self._rows.start - self._rows.start % block, self._rows.stop, block):
                values, stored = array.read(max(first, self._rows.start), min(first + block, self._rows.stop))
                for pixels, there in zip(values, stored, strict=True):
                    yield arrays.to_rgb(pixels, white)[..., ::order] if there else None
