"""Which episodes a LeRobot dataset has, and in which files. Its metadata is often wrong, so the files decide."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from episodes.formats import sources
from episodes.formats.lerobot.files import Folder, HubRepository
from episodes.formats.lerobot.tables import episode_rows, open_table
from episodes.formats.lerobot.video import Place
from episodes.formats.sources import SourceError, Warnings, as_text, reading

INFO_FILE = "meta/info.json"
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_UNNAMED = "__index_level_0__"  # in v3.0 a task's text is a pandas index, which older releases leave unnamed
_PLACEHOLDER = re.compile(r"\{(\w+)(?::0?([0-9]{1,2})d)?\}")
_SHARED_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_OWN_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_LEFT_OVER = "Not read, since data_path or the list of episodes does not name them"

Rows = tuple[str, range | None]  # a file, and some or all of its rows


class Layout:
    def __init__(self, files: Folder | HubRepository, warnings: Warnings) -> None:
        if INFO_FILE not in files.names:
            raise SourceError(f"There is no {INFO_FILE}, so this is not a LeRobot dataset.")
        self._files, self._warnings = files, warnings
        self._rows_in: dict[str, dict[int, range]] = {}
        with reading(INFO_FILE):
            self.info = sources.read_json(files.get(INFO_FILE))
            self.version = self.info["codebase_version"]
            if self.version not in _VERSIONS:
                raise ValueError(f"it has version {self.version}, and Rollyard reads {', '.join(_VERSIONS)}")
            self.shared_files = self.version == "v3.0"
            self._data_path = as_text(self.info.get("data_path") or (_SHARED_DATA if self.shared_files else _OWN_DATA))
            self._chunk_size = int(self.info.get("chunks_size") or 1000)
            self._claimed_episodes = self.info.get("total_episodes")
        self.tasks, self.listed = self._read_tasks(), self._read_episode_list()
        self._by_ending = {PurePosixPath(name).parts[-2:]: name for name in files.names if name.endswith(".mp4")}
        self.data_files = self._find_data_files()

    @cached_property
    def indices(self) -> list[int]:
        """The episodes' numbers. A list that agrees with the total is believed, which spares reading every file."""
        if not self.shared_files:
            return sorted(self._own_files)
        if self._trusts_list:
            return sorted(self.listed)
        return sorted({index for name in self.data_files for index in self._episodes_in(name)})

    def warn_of_differences(self) -> None:
        for index in sorted(self.listed.keys() - set(self.indices)):
            self._warnings.about(f"episode {index}", "Listed, but missing")
        named = {self._listed_file(index) for index in self.listed}
        for name in (name for name in self.data_files if self._trusts_list and name not in named):
            if not any(name in dict(self.rows_of(index)) for index in self._episodes_in(name).keys() & self.listed):
                self._warnings.about(name, _LEFT_OVER)
        lengths: list[Any] = [self.listed.get(index, {}).get("length") for index in self.indices]
        steps = sum(lengths) if all(isinstance(length, int) for length in lengths) else None
        for total, found in (("episodes", len(self.indices)), ("frames", steps)):
            if found is not None and (claimed := self.info.get(f"total_{total}")) not in (None, found):
                self._warnings.add(f"{INFO_FILE} claims {claimed} {total}, and there are {found}.")

    def rows_of(self, index: int) -> list[Rows]:
        if not self.shared_files:
            return [(self._own_files[index], None)]
        length, listed = self.listed.get(index, {}).get("length"), self._listed_file(index)
        own = self._episodes_in(listed).get(index) if listed in self._files.names else None
        if own and len(own) == length:
            return [(listed, own)]
        found = [(name, rows) for name in self.data_files if (rows := self._episodes_in(name).get(index))]
        if len(found) < 2 or sum(len(rows) for _, rows in found) == length:
            return list(found)
        if own:
            return [(listed, own)]
        raise SourceError(f"Episode {index} is in both {found[0][0]} and {found[1][0]}. Remove the left-over file.")

    def video_of(self, key: str, index: int) -> Place | None:
        name = self._video_file(key, index)
        if name not in self._files.names:
            return None
        if not self.shared_files:
            return Place(name)
        start, end = (self.listed[index].get(f"videos/{key}/{side}_timestamp") for side in ("from", "to"))
        starts = self._video_starts[name]
        following = starts[bisect_right(starts, start or 0.0) :][:1]
        return Place(name, start or 0.0, min([*following, np.inf if end is None else end]))

    def _video_file(self, key: str, index: int) -> str:
        entry = self.listed.get(index, {})
        values = {"video_key": key, "episode_index": index, "episode_chunk": index // self._chunk_size}
        values |= {name: entry.get(f"videos/{key}/{name}") for name in ("chunk_index", "file_index")}
        name = _filled(self.info.get("video_path") or "", values)
        if name.startswith("/") or ".." in name.split("/"):
            raise SourceError(f"The video_path in {INFO_FILE} leads outside the dataset's folder.")
        if name not in self._files.names and not self.shared_files:  # some put every chunk's files in the first
            return self._by_ending.get((key, f"episode_{index:06}.mp4"), "")
        return name

    @cached_property
    def _video_starts(self) -> dict[str, list[float]]:
        """Where the episodes begin in each shared video. An episode ends no later than the next begins."""
        starts = defaultdict(list)
        for key in (key for key, feature in self.info["features"].items() if feature["dtype"] == "video"):
            for index, entry in self.listed.items():
                starts[self._video_file(key, index)].append(entry.get(f"videos/{key}/from_timestamp") or 0.0)
        return {name: sorted(times) for name, times in starts.items()}

    @property
    def _list_is_whole(self) -> bool:
        named = all(self._listed_file(index) in self._files.names for index in self.listed)
        return bool(self.listed) and named and len(self.listed) == self._claimed_episodes

    def _listed_file(self, index: int) -> str:
        values = {name: self.listed.get(index, {}).get(f"data/{name}") for name in ("chunk_index", "file_index")}
        return _filled(self._data_path, values | {"episode_index": index, "episode_chunk": index // self._chunk_size})

    def _episodes_in(self, name: str) -> dict[int, range]:
        if name not in self._rows_in:
            with reading(name):
                self._rows_in[name] = episode_rows(self._files.get(name))
            if self._trusts_list:
                for index in sorted(self._rows_in[name].keys() - self.listed.keys()):
                    self._warnings.about(f"episode {index}", "Left out, for not being listed in meta/episodes")
        return self._rows_in[name]

    def _find_data_files(self) -> list[str]:
        if self._data_path.startswith("/") or ".." in self._data_path.split("/"):
            raise SourceError(f"The data_path in {INFO_FILE} leads outside the dataset's folder.")
        present = self._named(self._data_path.split("/")[0], ".parquet")
        if not present:
            raise SourceError("The dataset has no data/…/*.parquet file.")
        pattern = re.compile("[0-9]+".join(map(re.escape, _PLACEHOLDER.split(self._data_path)[::3])))
        used = [name for name in present if pattern.fullmatch(name)]
        if not used:
            self._warnings.add(f"No file fits the data_path in {INFO_FILE}, so every Parquet file there is read.")
            used = present
        self._trusts_list = self.shared_files and self._list_is_whole
        if not self.shared_files:
            found = self._one_file_each(used)
            whole = self.listed and self.listed.keys() <= found.keys() and len(self.listed) == self._claimed_episodes
            self._own_files = {index: name for index, name in found.items() if index in self.listed or not whole}
            used = [name for _, name in sorted(self._own_files.items())]
        for name in sorted(set(present).difference(used), key=sources.natural_order):
            self._warnings.about(name, _LEFT_OVER)
        return used

    def _one_file_each(self, names: list[str]) -> dict[int, str]:
        found: dict[int, str] = {}
        for name in names:
            if not (number := re.search(r"([0-9]{1,9})\.parquet$", name)):
                raise SourceError(f"Cannot read {name}: its name has no episode number.")
            index = int(number[1])
            if index in found and self._listed_file(index) not in (name, found[index]):
                raise SourceError(f"Episode {index} is in both {found[index]} and {name}. Remove the left-over file.")
            if index not in found or name == self._listed_file(index):
                found[index] = name
        return found

    def _read_tasks(self) -> dict[int, str]:
        name = "meta/tasks.parquet" if self.shared_files else "meta/tasks.jsonl"
        with reading(name):
            return {
                int(row["task_index"]): as_text(row[_UNNAMED if _UNNAMED in row and "task" not in row else "task"])
                for row in self._records(name)
            }

    def _read_episode_list(self) -> dict[int, dict[str, Any]]:
        listed: dict[int, dict[str, Any]] = {}
        for name in self._named("meta/episodes", ".parquet") if self.shared_files else ["meta/episodes.jsonl"]:
            with reading(name):  # a file that is left over from a larger push comes later
                listed = {int(row["episode_index"]): row for row in self._records(name)} | listed
        return listed

    def _records(self, name: str) -> list[dict[str, Any]]:
        if name not in self._files.names:
            self._warnings.add(f"{name} is missing.")
            return []
        if name.endswith(".parquet"):
            with open_table(self._files.get(name)) as file:
                return file.read([key for key in file.schema_arrow.names if not key.startswith("stats/")]).to_pylist()
        data, rows = self._files.get(name).read_bytes(), []
        for number, line in enumerate(re.split(r"\r\n|\r|\n", data.decode(json.detect_encoding(data))), start=1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                raise ValueError(f"line {number} is not JSON") from error
        return rows

    def _named(self, folder: str, ending: str) -> list[str]:
        found = (name for name in self._files.names if name.startswith(f"{folder}/") and name.endswith(ending))
        return sorted(found, key=sources.natural_order)


def _filled(template: str, values: Mapping[str, Any]) -> str:
    """Unlike str.format, it evaluates nothing that the file says."""
    return _PLACEHOLDER.sub(lambda match: str(values.get(match[1])).zfill(int(match[2] or 0)), template)
