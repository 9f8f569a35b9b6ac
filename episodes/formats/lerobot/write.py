"""Writes LeRobot v3.0, where episodes share files, and v2.1, where each has its own."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from episodes.formats import exported
from episodes.formats.export_statistics import PixelPool, Statistics, VectorPool, describe
from episodes.formats.exporting import Contents, Demo
from episodes.formats.lerobot.write_video import VideoFile, video_info

Version = Literal["v3.0", "v2.1"]

_CHUNK_SIZE = 1000
_DATA_FILE_MB, _VIDEO_FILE_MB = 100, 200
# LeRobot 0.4 holds a time within the file as float32, which past 1,024 s can miss its own 1e-4 s tolerance.
_VIDEO_FILE_SECONDS = 500
_EPISODES_PER_FILE = 1000

# What pandas needs to read `task` back as the index, which is where LeRobot looks for the text.
_TASKS_AS_PANDAS = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, pandas_type, numpy_type in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}


def write_lerobot(
    folder: Path, contents: Contents, demos: Iterable[Demo], *, version: Version = "v3.0", crf: int | None = None
) -> Path:
    """Returns the dataset's root. With a `crf` the video is lossy."""
    root = folder / contents.name
    (root / "meta").mkdir(parents=True)
    with closing((_SharedFiles if version == "v3.0" else _OwnFiles)(root, contents, crf)) as writer:
        for demo in demos:
            writer.add(demo)
        writer.finish(version)
    cameras = {camera.name: key for key, camera in writer.cameras.items()}
    (root / "meta" / exported.FILE).write_text(contents.note(cameras, "observation.state", "action"), encoding="utf-8")
    return root


class _Writer(ABC):
    data_path: str
    video_path: str

    def __init__(self, root: Path, contents: Contents, crf: int | None) -> None:
        self.root, self.crf = root, crf
        self.rate = Fraction(1 / contents.specs.control_dt).limit_denominator(1001)  # 29.97 is 30000/1001
        self.cameras = {f"observation.images.{camera.name}": camera for camera in contents.specs.cameras}
        self.episodes = self.rows = 0
        self.tasks: dict[str, int] = {}
        self.videos: dict[str, VideoFile] = {}
        self._fps = int(self.rate) if self.rate.denominator == 1 else float(self.rate)
        self._columns, self._other_action = _column_features(contents), contents.other_action
        self._video_features = {
            key: {
                **_feature("video", [camera.height, camera.width, 3], ["height", "width", "channels"]),
                "info": video_info(camera, self._fps, crf),
            }
            for key, camera in self.cameras.items()
        }
        self._pixels = {key: PixelPool() for key in self.cameras}
        self._vectors = {key: VectorPool(feature["shape"][0]) for key, feature in self._columns.items()}

    @abstractmethod
    def open_videos(self) -> None:
        """Makes `videos` hold the files for the next episode."""

    @abstractmethod
    def store(self, table: pa.Table, episode: dict[str, Any], statistics: Mapping[str, Statistics]) -> None:
        """Writes an episode's rows, and its line in the list of episodes."""

    @abstractmethod
    def finish_lists(self) -> dict[str, Any]:
        """Completes the lists of episodes and tasks, and returns this version's own fields of info.json."""

    def add(self, demo: Demo) -> None:
        # The text is all that tells LeRobot's tasks apart.
        prompts = [demo.info.prompt_at(step) for step in range(demo.info.steps)]
        tasks = [prompt or demo.info.task for prompt in prompts]
        columns = self._values(demo, [self.tasks.setdefault(task, len(self.tasks)) for task in tasks])
        for key, values in columns.items():
            self._vectors[key].add(values)
        statistics = {key: describe(values) for key, values in columns.items()} | self._encode(demo)
        table = pa.table({key: _to_arrow(values) for key, values in columns.items()})
        episode = {"episode_index": self.episodes, "tasks": list(dict.fromkeys(tasks)), "length": len(table)}
        ours = {exported.TASK: demo.info.task, exported.TASK_AS_PROMPT: "" in prompts}
        self.store(table, episode | ours, statistics)
        self.episodes += 1
        self.rows += len(table)

    def finish(self, version: Version) -> None:
        info = {
            "codebase_version": version,
            "robot_type": None,
            "total_episodes": self.episodes,
            "total_frames": self.rows,
            "total_tasks": len(self.tasks),
            "chunks_size": _CHUNK_SIZE,
            **self.finish_lists(),
            "fps": self._fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": self.data_path,
            "video_path": self.video_path if self.cameras else None,
            "features": self._video_features | self._columns,
        }
        pools: dict[str, VectorPool | PixelPool] = {**self._vectors, **self._pixels}
        statistics = {key: pool.describe() for key, pool in pools.items()}
        for name, content in (("info.json", info), ("stats.json", statistics)):
            (self.root / "meta" / name).write_text(json.dumps(content, indent=4))

    def close(self) -> None:
        while self.videos:
            self.videos.popitem()[1].close()

    def open_video(self, key: str, **place: int) -> None:
        if key in self.videos:
            self.videos.pop(key).close()
        path = self.root / self.video_path.format(video_key=key, **place)
        self.videos[key] = VideoFile(path, self.cameras[key], self.rate, self.crf)

    def new_file(self, name: str) -> Path:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def _encode(self, demo: Demo) -> dict[str, Statistics]:
        self.open_videos()
        pools = {key: PixelPool() for key in self.cameras}
        for step, images in enumerate(demo.frames):
            for key, camera in self.cameras.items():
                self.videos[key].add(images[camera.name], starts_episode=step == 0)
                pools[key].add(images[camera.name])
        for key, pool in pools.items():
            self._pixels[key].absorb(pool)
        return {key: pool.describe() for key, pool in pools.items()}

    def _values(self, demo: Demo, task_indices: list[int]) -> dict[str, np.ndarray]:
        """Each column as (steps, width)."""
        steps = np.arange(demo.info.steps)
        known = {
            "observation.state": demo.states,
            "action": demo.actions,
            self._other_action: demo.other_actions,
            "next.reward": demo.rewards,
            "next.done": demo.is_last,
            "next.success": demo.is_last & (demo.info.outcome == "success"),
            "timestamp": steps / self._fps,
            "frame_index": steps,
            "episode_index": np.full_like(steps, self.episodes),
            "index": self.rows + steps,
            "task_index": np.array(task_indices, steps.dtype),
        }
        return {
            key: np.asarray(known[key], feature["dtype"]).reshape(len(steps), *feature["shape"])
            for key, feature in self._columns.items()
        }


class _SharedFiles(_Writer):
    data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    _list_path = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"

    def __init__(self, root: Path, contents: Contents, crf: int | None) -> None:
        super().__init__(root, contents, crf)
        self._video_numbers = dict.fromkeys(self.cameras, -1)
        self._data: pq.ParquetWriter | None = None
        self._data_number, self._data_bytes, self._list_number = -1, 0, 0
        self._listed: list[dict[str, Any]] = []

    def open_videos(self) -> None:
        for key in self.cameras:
            video = self.videos.get(key)
            if not video or video.bytes >= _VIDEO_FILE_MB * 2**20 or video.frames >= _VIDEO_FILE_SECONDS * self.rate:
                self._video_numbers[key] += 1
                self.open_video(key, **_place(self._video_numbers[key]))

    def store(self, table: pa.Table, episode: dict[str, Any], statistics: Mapping[str, Statistics]) -> None:
        if self._data is None or self._data_bytes >= _DATA_FILE_MB * 2**20:
            self._close_data()
            self._data_number, self._data_bytes = self._data_number + 1, 0
            path = self.new_file(self.data_path.format(**_place(self._data_number)))
            self._data = pq.ParquetWriter(path, table.schema, write_page_checksum=True)
        self._data.write_table(table)
        self._data_bytes += table.nbytes
        sections: dict[str, Mapping[str, Any]] = {"data": _place(self._data_number)}
        for key, video in self.videos.items():
            start, end = (float(frame / self.rate) for frame in (video.frames - len(table), video.frames))
            span = {"from_timestamp": start, "to_timestamp": end}
            sections[f"videos/{key}"] = _place(self._video_numbers[key]) | span
        sections |= {f"stats/{key}": figures for key, figures in statistics.items()}
        sections["meta/episodes"] = _place(self._list_number)
        fields = {f"{section}/{name}": value for section, part in sections.items() for name, value in part.items()}
        rows = {"dataset_from_index": self.rows, "dataset_to_index": self.rows + len(table)}
        self._listed.append(episode | rows | fields)
        if len(self._listed) == _EPISODES_PER_FILE:
            self._write_list()

    def finish_lists(self) -> dict[str, Any]:
        if self._listed:
            self._write_list()
        columns = {"task_index": list(self.tasks.values()), "task": list(self.tasks)}
        tasks = pa.table(columns, metadata={"pandas": json.dumps(_TASKS_AS_PANDAS)})
        pq.write_table(tasks, self.root / "meta/tasks.parquet", write_page_checksum=True)
        return {"data_files_size_in_mb": _DATA_FILE_MB, "video_files_size_in_mb": _VIDEO_FILE_MB}

    def close(self) -> None:
        self._close_data()
        super().close()

    def _close_data(self) -> None:
        if self._data is not None:
            self._data.close()

    def _write_list(self) -> None:
        path = self.new_file(self._list_path.format(**_place(self._list_number)))
        pq.write_table(pa.Table.from_pylist(self._listed), path, write_page_checksum=True)
        self._listed, self._list_number = [], self._list_number + 1


class _OwnFiles(_Writer):
    data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"

    def open_videos(self) -> None:
        for key in self.cameras:
            self.open_video(key, **self._place)

    def store(self, table: pa.Table, episode: dict[str, Any], statistics: Mapping[str, Statistics]) -> None:
        pq.write_table(table, self.new_file(self.data_path.format(**self._place)), write_page_checksum=True)
        self._append("episodes.jsonl", [episode])
        self._append("episodes_stats.jsonl", [{"episode_index": self.episodes, "stats": statistics}])

    def finish_lists(self) -> dict[str, Any]:
        self._append("tasks.jsonl", [{"task_index": index, "task": task} for task, index in self.tasks.items()])
        return {"total_videos": self.episodes * len(self.cameras), "total_chunks": -(-self.episodes // _CHUNK_SIZE)}

    @property
    def _place(self) -> dict[str, int]:
        return {"episode_chunk": self.episodes // _CHUNK_SIZE, "episode_index": self.episodes}

    def _append(self, name: str, lines: list[dict[str, Any]]) -> None:
        with (self.root / "meta" / name).open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)


def _place(file_number: int) -> dict[str, Any]:
    return {"chunk_index": file_number // _CHUNK_SIZE, "file_index": file_number % _CHUNK_SIZE}


def _feature(dtype: str, shape: list[int], names: list[str] | None = None) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape, "names": names}


def _column_features(contents: Contents) -> dict[str, dict[str, Any]]:
    vectors = {"observation.state": contents.specs.state, "action": contents.specs.action}
    if contents.other_action:
        vectors[contents.other_action] = contents.specs.action
    scalars = {
        **({"next.reward": "float32"} if contents.has_rewards else {}),
        "next.done": "bool",
        **({"next.success": "bool"} if contents.has_outcomes else {}),
        "timestamp": "float32",
        **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64"),
    }
    return {
        **{key: _feature("float32", [spec.size], list(spec.names)) for key, spec in vectors.items() if spec.size},
        **{key: _feature(dtype, [1]) for key, dtype in scalars.items()},
    }


def _to_arrow(values: np.ndarray) -> pa.Array:
    """LeRobot stores the shape [1] as a scalar."""
    flat = pa.array(values.ravel())
    return flat if values.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
