"""Reads LeRobot v2.0, v2.1 and v3.0."""

from collections.abc import Collection, Generator, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from episodes.formats import exported, sources
from episodes.formats.lerobot.files import Folder, HubRepository
from episodes.formats.lerobot.layout import INFO_FILE, Layout, Rows
from episodes.formats.lerobot.tables import RowCursor, numbers, open_table
from episodes.formats.lerobot.video import decoded_span, find_span
from episodes.formats.sources import (
    Frames,
    Key,
    Pictures,
    Source,
    SourceEpisode,
    SourceError,
    Warnings,
    as_text,
    reading,
)
from episodes.kept_frames import VideoSpan

_TASK = "task"  # not a column: the text that task_index refers to
_BOOKKEEPING = ("index", "episode_index", "frame_index", "task_index", "timestamp")
_SMALLEST_PICTURE_SIDE = 16


class LeRobotSource(Source):
    reward_key = "next.reward"
    outcome_keys = ("next.success",)

    def __init__(self, store: Folder | HubRepository, warnings: Warnings) -> None:
        super().__init__(warnings)
        self.store, self.layout = store, Layout(store, warnings)
        self.title, self.rate = f"LeRobot {self.layout.version}", sources.as_rate(self.layout.info.get("fps"))
        self.count = len(self.layout.listed if self.layout.shared_files else self.layout.indices)
        self.revision = store.revision
        self._cursor: RowCursor | None = None
        with reading(INFO_FILE):
            self.keys = {_TASK: Key("text"), **dict(self._keys())}
        if (note := f"meta/{exported.FILE}") in store.names:
            with reading(note):
                self.exported = exported.Exported.model_validate(sources.read_json(store.get(note)))

    def files(self) -> list[Path]:
        return self.store.local_files()

    def download_bytes(self, cameras: Collection[str]) -> int:
        unused = self.layout.info["features"].keys() - cameras  # a camera's files lie in a folder of its name
        return sum(size for name, size in self.store.remote_sizes.items() if unused.isdisjoint(name.split("/")[1:]))

    def survey(self) -> int:
        self.layout.warn_of_differences()
        return len(self.layout.indices)

    def episodes(self, start: int = 0, stop: int | None = None) -> Generator[SourceEpisode, None, None]:
        for index in self.layout.indices[start:stop]:
            if not (places := self.layout.rows_of(index)):
                self.warnings.about(f"episode {index}", "Listed, but missing")
                continue
            with reading(places[0][0]):
                episode = _Episode(self, index, places[0][0], pa.concat_tables(map(self._read, places)))
            if self.layout.listed.get(index, {}).get("length") not in (None, episode.length):
                self.warnings.about(episode.label, "Listed with another length than the data has")
            yield episode

    def picture_file(self, key: str, index: int, path: str) -> str | None:
        """The file that an image column names. Recorders leave their own machine's path there, or just the name."""
        parts = PurePosixPath(path.replace("\\", "/")).parts
        tails = ["/".join(parts[first:]) for first in range(len(parts))]
        usual = [f"images/{key}/episode{dash}{index:06}/{parts[-1]}" for dash in "_-" if len(parts) == 1]
        found = next((name for name in (*usual, *tails) if name in self.store.names), None)
        if found is None and (path.startswith("/") or ".." in parts):
            raise SourceError(f"The frames of {key} are stored as paths, and {path} is outside the dataset's folder.")
        return found

    def _read(self, place: Rows) -> pa.Table:
        path = self.store.get(place[0])
        if self._cursor is None or self._cursor.path != path:
            pictures = any(feature["dtype"] == "image" for feature in self.layout.info["features"].values())
            self._cursor = RowCursor(path, 32 if pictures else 4096)
        return self._cursor.read(place[1])

    def _keys(self) -> Iterator[tuple[str, Key]]:
        name = self.layout.data_files[0]
        with reading(name), open_table(self.store.get(name)) as file:
            first = next(file.iter_batches(1), None)
        row, features = first.to_pylist()[0] if first else {}, self.layout.info["features"]
        for key in row.keys() - features.keys() - {*_BOOKKEEPING, _TASK}:
            self.unreadable[key] = f"{INFO_FILE} does not declare it"
        for key, feature in features.items():
            if key in _BOOKKEEPING:
                continue
            if feature["dtype"] in ("video", "image") and _is_depth(feature):
                self.unreadable[key] = "it is depth, or another picture of one channel"
            elif feature["dtype"] == "video":
                indices = self.layout.listed if self.layout.shared_files else self.layout.indices
                if present := sum(self.layout.video_of(key, index) is not None for index in indices):
                    yield key, Key("camera", common=present > self.count / 2 or self.layout.shared_files)
                else:
                    self.warnings.add(f"The camera {key} is declared, but has no video.")
            elif key not in row:
                self.warnings.add(f"{key} is declared, but the data has no such column.")
            elif feature["dtype"] == "image":
                yield key, Key("camera")
            elif isinstance(row[key], str):
                yield key, Key("text")
            elif (values := np.asarray(row[key])).dtype.kind not in "fiub":
                self.unreadable[key] = "it holds neither numbers nor one text"
            elif sum(side >= _SMALLEST_PICTURE_SIDE for side in values.shape) >= 2:
                self.unreadable[key] = f"it is shaped like a picture, {values.shape}, but is no image or video"
            else:
                yield key, Key("vector", values.size, _dimension_names(feature.get("names")))


class _Episode(SourceEpisode):
    def __init__(self, source: LeRobotSource, index: int, file: str, rows: pa.Table) -> None:
        self._source, self._index, self._file = source, index, file
        self._listed = source.layout.listed.get(index, {})
        self.label, self.length = f"episode {index}", len(rows)
        self.task = as_text(self._listed.get(exported.TASK))
        if "frame_index" in rows.column_names:
            order = np.argsort(numbers(rows["frame_index"])[:, 0], kind="stable")
            rows = rows.take(order) if np.any(np.diff(order) < 0) else rows
        self._rows = rows
        if (success := self.vector("next.success")) is not None:
            self.outcome = "success" if success.any() else "failure"

    def vector(self, key: str) -> np.ndarray | None:
        with reading(f"{key} in {self._file}"):
            return numbers(self._rows[key]) if key in self._rows.column_names else None

    def frames(self, key: str) -> Frames | None:
        return self._frames(key)

    def pictures(self, key: str) -> Pictures | None:
        is_image = self._source.layout.info["features"][key]["dtype"] == "image"
        return self._pictures(key) if is_image and key in self._rows.column_names else None

    def video(self, key: str) -> VideoSpan | None:
        is_video = self._source.layout.info["features"][key]["dtype"] == "video"  # or its videos are left over
        if not is_video or (place := self._source.layout.video_of(key, self._index)) is None:
            return None
        with reading(place.name):
            span, doubt = find_span(self._source.store.get(place.name), place, self._seconds, self._period)
        if doubt:
            self._source.warnings.about(self.label, doubt)
        return span

    def texts(self, key: str) -> list[str]:
        if key in self._rows.column_names:
            return [as_text(text) for text in self._rows[key].to_pylist()]
        indices = self.vector("task_index") if key == _TASK else None
        known = [] if indices is None else [self._source.layout.tasks.get(each, "") for each in indices[:, 0].tolist()]
        if self._listed.get(exported.TASK_AS_PROMPT):
            return ["" if text == self.task else text for text in known]
        return known if any(known) else [as_text(text) for text in np.ravel(self._listed.get("tasks") or [])[:1]]

    @property
    def _period(self) -> float:
        return 1 / (self._source.rate or self._source.usual_rate)

    @cached_property
    def _seconds(self) -> np.ndarray:
        timestamps = self.vector("timestamp")
        return np.arange(self.length) * self._period if timestamps is None else timestamps[:, 0].astype(float)

    def _frames(self, key: str) -> Frames:
        if (pictures := self.pictures(key)) is not None:
            with reading(f"{key} in {self._file}"):
                yield from sources.decoded(pictures)
        elif span := self.video(key):
            with reading(span.name):
                yield from decoded_span(span)

    def _pictures(self, key: str) -> Pictures:
        missing = False
        with reading(f"{key} in {self._file}"):
            for value in (each.as_py() for each in self._rows[key]):
                cell = value if isinstance(value, dict) else {"path" if isinstance(value, str) else "bytes": value}
                if cell.get("bytes") or not cell.get("path"):
                    yield cell.get("bytes")
                elif name := self._source.picture_file(key, self._index, cell["path"]):
                    yield self._source.store.get(name).read_bytes()
                else:
                    missing = True
                    yield None
        if missing:
            self._source.warnings.about(self.label, f"The frames of {key} are stored as paths, and files are missing")


def _is_depth(feature: dict[str, Any]) -> bool:
    info = feature.get("info") or feature.get("video_info") or {}
    marks = [info[mark] for mark in ("is_depth_map", "video.is_depth_map") if mark in info]
    shape = feature.get("shape") or ()
    return any(marks) or (not marks and (1 in shape or len(shape) == 2))


def _dimension_names(names: Any) -> tuple[str, ...]:
    """They come as a list, a nested list, or {"motors": […]}."""
    if isinstance(names, dict):
        names = list(names.values()) if all(isinstance(each, list) for each in names.values()) else list(names)
    if isinstance(names, list):
        return tuple(name for each in names for name in _dimension_names(each))
    return (as_text(names),) if names else ()
