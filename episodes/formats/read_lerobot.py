"""Reads LeRobot v2.0, v2.1 and v3.0. The rows say which episodes there are; the metadata is often wrong."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import groupby, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from episodes.formats import sources
from episodes.formats.lerobot_files import Folder, HubRepository
from episodes.formats.lerobot_video import Video
from episodes.formats.sources import Frames, Key, Source, SourceEpisode, SourceError, Warnings, as_text, reading

INFO_FILE = "meta/info.json"
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_UNNAMED = "__index_level_0__"  # in v3.0 a task's text is a pandas index, which older releases leave unnamed
_TASK = "task"  # not a column: the text that task_index refers to
_BOOKKEEPING = ("index", "episode_index", "frame_index", "task_index", "timestamp")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::0?([0-9]{1,2})d)?\}")


class LeRobotSource(Source):
    reward_key = "next.reward"

    def __init__(self, files: Folder | HubRepository, warnings: Warnings) -> None:
        super().__init__(warnings)
        if INFO_FILE not in files.names:
            raise SourceError(f"There is no {INFO_FILE}, so this is not a LeRobot dataset.")
        self.store = files
        with reading(INFO_FILE):
            self._info = sources.read_json(files.get(INFO_FILE))
            version = self._info["codebase_version"]
            if version not in _VERSIONS:
                raise ValueError(f"it has version {version}, and Rollyard reads {', '.join(_VERSIONS)}")
            self.title, self.shared_files = f"LeRobot {version}", version == "v3.0"
            self.rate = sources.as_rate(self._info.get("fps"))
            self._data_files = self._named(as_text(self._info.get("data_path") or "data/").split("/")[0], ".parquet")
        if not self._data_files:
            raise SourceError("The dataset has no data/…/*.parquet file.")
        self.tasks, self.listed = self._read_tasks(), self._read_episode_list()
        self._by_ending = {PurePosixPath(name).parts[-2:]: name for name in files.names}
        self.count = len(self.listed) if self.shared_files else len(self._data_files)
        with reading(INFO_FILE):
            self.keys = {_TASK: Key("text"), **dict(self._keys())}

    def files(self) -> list[Path]:
        return []

    def episodes(self, start: int = 0, stop: int | None = None) -> Generator[SourceEpisode, None, None]:
        seen, steps = set(), 0
        for index, group in groupby(self._pieces(), key=lambda piece: piece[0]):
            _, names, batches = zip(*group, strict=True)
            if index in seen:
                raise SourceError(f"Cannot read {names[0]}: it holds episode {index} a second time.")
            with reading(names[0]):
                episode = _Episode(self, index, names[0], pa.Table.from_batches(batches))
            seen.add(index)
            steps += episode.length
            if self.listed.get(index, {}).get("length") not in (None, episode.length):
                self.warnings.about(episode.label, "Listed with another length than the data has")
            yield episode
        for index in sorted(self.listed.keys() - seen):
            self.warnings.about(f"episode {index}", "Listed, but missing")
        for total, found in (("episodes", len(seen)), ("frames", steps)):
            if (claimed := self._info.get(f"total_{total}")) not in (None, found):
                self.warnings.add(f"{INFO_FILE} claims {claimed} {total}, and there are {found}.")

    def video_of(self, key: str, index: int) -> tuple[str, float] | None:
        """(file, where the episode starts in it, in seconds)."""
        entry = self.listed.get(index, {})
        values = {"video_key": key, "episode_index": index}
        if self.shared_files:
            values |= {name: entry.get(f"videos/{key}/{name}") for name in ("chunk_index", "file_index")}
        else:
            values["episode_chunk"] = index // int(self._info.get("chunks_size") or 1000)
        name = _PLACEHOLDER.sub(
            lambda match: str(values.get(match[1])).zfill(int(match[2] or 0)), self._info.get("video_path") or ""
        )
        if name not in self.store.names and not self.shared_files:  # some put every chunk's files in the first
            name = self._by_ending.get((key, f"episode_{index:06}.mp4"), "")
        return (name, entry.get(f"videos/{key}/from_timestamp") or 0.0) if name in self.store.names else None

    def _keys(self) -> Iterator[tuple[str, Key]]:
        with reading(self._data_files[0]):
            first = next(self._parquet(self._data_files[0]).iter_batches(1), None)
        row = first.to_pylist()[0] if first else {}
        indices = self.listed if self.shared_files else [_number_in(name) for name in self._data_files]
        for key, feature in self._info["features"].items():
            if feature["dtype"] == "video":
                present = sum(self.video_of(key, index) is not None for index in indices)
                if not present:
                    self.warnings.add(f"The camera {key} is declared, but has no video.")
                elif not (feature.get("info") or feature.get("video_info") or {}).get("video.is_depth_map"):
                    yield key, Key("camera", common=present > self.count / 2 or self.shared_files)
            elif key not in row:
                if key not in _BOOKKEEPING:
                    self.warnings.add(f"{key} is declared, but the data has no such column.")
            elif feature["dtype"] == "image":
                if 1 not in (feature.get("shape") or ()):  # one channel is depth
                    yield key, Key("camera")
            elif isinstance(row[key], str):
                yield key, Key("text")
            elif key not in _BOOKKEEPING and np.asarray(row[key]).dtype.kind in "fiub":
                yield key, Key("vector", np.size(row[key]), _dimension_names(feature.get("names")))

    def _pieces(self) -> Iterator[tuple[int, str, pa.RecordBatch]]:
        """Rows in small batches, cut where the episode changes: one file may be larger than memory."""
        pictures = any(feature["dtype"] == "image" for feature in self._info["features"].values())
        for name in self._data_files:
            with reading(name), self._parquet(name) as file:
                for batch in file.iter_batches(32 if pictures else 4096, use_threads=False):
                    if self.shared_files:
                        indices = _numbers(batch["episode_index"])[:, 0].astype(np.int64)
                    else:
                        indices = np.full(len(batch), _number_in(name))
                    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(indices)) + 1), len(batch)]):
                        yield int(indices[start]), name, batch.slice(start, stop - start)

    def _read_tasks(self) -> dict[int, str]:
        name = "meta/tasks.parquet" if self.shared_files else "meta/tasks.jsonl"
        with reading(name):
            return {
                int(row["task_index"]): as_text(row[_UNNAMED if _UNNAMED in row and "task" not in row else "task"])
                for row in self._rows(name)
            }

    def _read_episode_list(self) -> dict[int, dict[str, Any]]:
        listed: dict[int, dict[str, Any]] = {}
        for name in self._named("meta/episodes", ".parquet") if self.shared_files else ["meta/episodes.jsonl"]:
            with reading(name):
                listed |= {int(row["episode_index"]): row for row in self._rows(name)}
        return listed

    def _rows(self, name: str) -> list[dict[str, Any]]:
        if name not in self.store.names:
            self.warnings.add(f"{name} is missing.")
            return []
        if name.endswith(".parquet"):
            file = self._parquet(name)
            return file.read([key for key in file.schema_arrow.names if not key.startswith("stats/")]).to_pylist()
        data, rows = self.store.get(name).read_bytes(), []
        for number, line in enumerate(re.split(r"\r\n|\r|\n", data.decode(json.detect_encoding(data))), start=1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                raise ValueError(f"line {number} is not JSON") from error
        return rows

    def _parquet(self, name: str) -> pq.ParquetFile:
        path = self.store.get(name)
        return pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)

    def _named(self, folder: str, ending: str) -> list[str]:
        found = (name for name in self.store.names if name.startswith(f"{folder}/") and name.endswith(ending))
        return sorted(found, key=sources.natural_order)


class _Episode(SourceEpisode):
    def __init__(self, source: LeRobotSource, index: int, file: str, rows: pa.Table) -> None:
        self._source, self._index, self._file = source, index, file
        self.label, self.length = f"episode {index}", len(rows)
        if "frame_index" in rows.column_names:
            order = np.argsort(_numbers(rows["frame_index"])[:, 0], kind="stable")
            rows = rows.take(order) if np.any(np.diff(order) < 0) else rows
        self._rows = rows
        if (success := self.vector("next.success")) is not None:
            self.outcome = "success" if success.any() else "failure"

    def vector(self, key: str) -> np.ndarray | None:
        with reading(f"{key} in {self._file}"):
            return _numbers(self._rows[key]) if key in self._rows.column_names else None

    def frames(self, key: str) -> Frames | None:
        if key in self._rows.column_names and pa.types.is_struct(self._rows[key].type):
            return self._pictures(key)
        video = self._source.video_of(key, self._index)
        return self._video_frames(*video) if video else None

    def texts(self, key: str) -> list[str]:
        if key in self._rows.column_names:
            return [as_text(text) for text in self._rows[key].to_pylist()]
        indices = self.vector("task_index") if key == _TASK else None
        known = [self._source.tasks.get(index) for index in indices[:, 0].tolist()] if indices is not None else []
        listed = self._source.listed.get(self._index, {}).get("tasks") or []
        return [text for text in known if text] or [as_text(text) for text in np.ravel(listed)[:1]]

    def _pictures(self, key: str) -> Frames:
        with reading(f"{key} in {self._file}"):
            yield from self._decoded((cell.as_py() or {}).get("bytes") for cell in self._rows[key])

    def _video_frames(self, name: str, start: float) -> Frames:
        period = 1 / (self._source.rate or self._source.usual_rate)
        with reading(name), closing(Video(self._source.store.get(name))) as video:
            self.lossy |= video.lossy
            if video.count == self.length and not start:  # right also where the timestamps do not start at zero
                yield from video.every_frame()
            else:
                timestamps = self.vector("timestamp")
                seconds = np.arange(self.length) * period if timestamps is None else timestamps[:, 0].astype(float)
                yield from video.frames_at(start + seconds, tolerance=0.6 * period)


def _numbers(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """(rows, size), from scalars or lists of any depth."""
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values, size = getattr(values, "storage", values), 1
    while hasattr(values, "value_lengths"):
        lengths = set(values.value_lengths().to_pylist())
        if len(lengths) != 1 or None in lengths:
            raise ValueError("its rows differ in length")
        values, size = values.flatten(), size * lengths.pop()
    return values.to_numpy(zero_copy_only=False).reshape(len(column), size)


def _dimension_names(names: Any) -> tuple[str, ...]:
    """They come as a list, a nested list, or {"motors": […]}."""
    if isinstance(names, dict):
        names = list(names.values()) if all(isinstance(each, list) for each in names.values()) else list(names)
    if isinstance(names, list):
        return tuple(name for each in names for name in _dimension_names(each))
    return (as_text(names),) if names else ()


def _number_in(name: str) -> int:
    found = re.search(r"([0-9]{1,9})\.parquet$", name)
    if found is None:
        raise SourceError(f"Cannot read {name}: its name has no episode number.")
    return int(found[1])
