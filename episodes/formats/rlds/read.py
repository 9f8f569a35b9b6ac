"""Reads RLDS as TFDS stores it, without TensorFlow."""

import math
import os
import re
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from episodes.formats import arrays, channels, exported, notes, sources
from episodes.formats.exported import Exported
from episodes.formats.rlds import tfrecord
from episodes.formats.rlds.features import Leaf, read_features
from episodes.formats.sources import (
    Frames,
    Pictures,
    Source,
    SourceEpisode,
    SourceError,
    Warnings,
    as_text,
    inside,
    reading,
)

_FEATURES, _INFO = "features.json", "dataset_info.json"
_SHARD = re.compile(r".*-(?P<split>[^-]+)\.tfrecord(?:-(?P<index>[0-9]+)(?:-of-[0-9]+)?)?")
_OUR_RATE = re.compile(r"One step lasts ([0-9.e-]+) s\.")  # in the description of an export without a note
_OUTCOMES = ("episode_metadata/success", "episode_metadata/is_success", "success")
_STEP_OUTCOMES = ("steps/observation/episode_success", "steps/episode_success")  # the same at every step


@dataclass
class _Shard:
    root: Path
    name: str
    declared: int | None  # episodes, by dataset_info.json

    @property
    def path(self) -> Path:
        return inside(self.root, self.root / self.name)

    @cached_property
    def offsets(self) -> list[int]:
        with reading(self.name):
            offsets = tfrecord.record_offsets(self.path)
            if not offsets and self.declared:
                raise ValueError("it is empty")
        return offsets


class RldsSource(Source):
    title = "RLDS"
    reward_key = "reward"

    def __init__(self, root: Path, warnings: Warnings, splits: Sequence[str] | None = None) -> None:
        super().__init__(warnings)
        self._root = root
        with reading(_FEATURES):
            self._leaves, unreadable = read_features(sources.read_json(inside(root, root / _FEATURES)))
        self.keys = {name: leaf.key for name, leaf in self._leaves.items()}
        self.unreadable = {name: reason for name, reason in unreadable.items() if name not in _OUTCOMES}
        with reading(_INFO):
            info = sources.read_json(inside(root, root / _INFO))
            if info.get("fileFormat", "tfrecord") != "tfrecord":
                raise ValueError(f"the dataset is stored as {info['fileFormat']}, and only tfrecord can be read")
            declared = {
                as_text(split["name"]): [int(length) for length in split.get("shardLengths", [])]
                for split in info.get("splits", [])
            }
            listed = _listed_shards(info)
            step = _OUR_RATE.search(info.get("description") or "")
            self.rate = sources.as_rate(1 / float(step[1])) if step else None
        if (root / exported.FILE).exists():
            with reading(exported.FILE):
                self.exported = Exported.model_validate(sources.read_json(inside(root, root / exported.FILE)))
            self.rate = 1 / self.exported.control_dt
        channels.follow_names(self, compressed=self.keys)
        self.outcome_keys = [
            name for name, leaf in self._leaves.items() if leaf.stored_as in _OUTCOMES + _STEP_OUTCOMES
        ]
        self._shards = self._find_shards(declared, listed, splits)
        self.count = sum(shard.declared or 0 for shard in self._shards)
        self._firsts = [0]  # the number of each shard's first episode, as far as the shards have been counted

    def files(self) -> Sequence[Path]:
        described = [_FEATURES, _INFO, *([exported.FILE] if self.exported else [])]
        return [*(self._root / name for name in described), *(shard.path for shard in self._shards)]

    def survey(self) -> int:
        for shard in self._shards:
            if shard.declared not in (None, held := len(shard.offsets)):
                self.warnings.add(f"{shard.name} should hold {shard.declared} episodes and holds {held}.")
        return sum(len(shard.offsets) for shard in self._shards)

    def episodes(self, start: int = 0, stop: int | None = None) -> Generator[SourceEpisode, None, None]:
        wanted, number = {*_OUTCOMES, *(leaf.stored_as for leaf in self._leaves.values())}, start
        while (stop is None or number < stop) and (found := self._locate(number)):
            shard, place = found
            with reading(shard.name):
                payload = tfrecord.read_record(shard.path, shard.offsets[place], place + 1)
                features = tfrecord.parse_example(payload, wanted)
            del payload  # an episode may take gigabytes
            yield _Record(f"record {place + 1} of {shard.name}", features, self._leaves, self.warnings)
            number += 1

    def _locate(self, number: int) -> tuple[_Shard, int] | None:
        """The declared lengths may be wrong, so the shards up to this episode are counted, each once."""
        while self._firsts[-1] <= number:
            if len(self._firsts) > len(self._shards):
                return None
            self._firsts.append(self._firsts[-1] + len(self._shards[len(self._firsts) - 1].offsets))
        index = bisect_right(self._firsts, number) - 1
        return self._shards[index], number - self._firsts[index]

    def _find_shards(
        self, declared: dict[str, list[int]], listed: dict[str, tuple[str, int]], wanted: Sequence[str] | None
    ) -> list[_Shard]:
        with reading(_INFO):
            found = {name: at for name, at in listed.items() if inside(self._root, self._root / name).is_file()}
        for name in sorted(path.name for path in self._root.iterdir() if not path.name.startswith(".")):
            if match := _SHARD.fullmatch(name):
                found.setdefault(name, (match["split"], int(match["index"] or 0)))
        if not found:
            example = f", such as {next(iter(listed))}, which {_INFO} lists" if listed else ""
            raise SourceError(f"{self._root.name} holds no .tfrecord shard{example}.")
        held = Counter(split for split, _ in found.values())
        self.splits = tuple(sorted(held, key=lambda name: (name != "train", name)))
        if unknown := set(wanted or ()).difference(self.splits):
            raise SourceError(f"There is no split '{min(unknown)}'. There are: {', '.join(self.splits)}.")
        if not wanted and len(self.splits) > 1:
            self.doubts["splits"] = f"The splits {', '.join(self.splits)} all go into one dataset."
        for split, lengths in declared.items():
            present = held[split]
            if present < len(lengths) and (not wanted or split in wanted):
                self.warnings.add(f"The split '{split}' lists {len(lengths)} shards, and {present} are there.")
        shards = []
        for split in self.splits:
            by_index = dict(enumerate(declared.get(split, [])))
            shards += [
                _Shard(self._root, name, by_index.get(index))
                for name, (its_split, index) in sorted(found.items(), key=lambda pair: pair[1])
                if its_split == split and (not wanted or split in wanted)
            ]
        return shards


class _Record(SourceEpisode):
    def __init__(
        self, label: str, features: dict[str, tfrecord.Feature], leaves: dict[str, Leaf], warnings: Warnings
    ) -> None:
        self.label, self._leaves, self._warnings = label, leaves, warnings
        self._values = {name: features[leaf.stored_as] for name, leaf in leaves.items() if leaf.stored_as in features}
        self.task = "".join(self.texts("episode_metadata/task")[:1])
        success = next((features[key] for key in _OUTCOMES if key in features), None)
        if isinstance(success, np.ndarray) and len(success) == 1:
            self.outcome = "success" if success[0] else "failure"
        elif isinstance(labels := next((features[key] for key in _STEP_OUTCOMES if key in features), None), np.ndarray):
            self.outcome = notes.outcome({"success": labels[-1].item()}) if len(labels) else None

    def vector(self, key: str) -> np.ndarray | None:
        if not self._holds(key, "vector"):
            return None
        with reading(f"{key} in {self.label}"):
            return self._rows(key)[:, : self._leaves[key].key.size]

    def frames(self, key: str) -> Frames | None:
        return self._read_frames(key) if self._holds(key, "camera") and len(self._values[key]) else None

    def pictures(self, key: str) -> Pictures | None:
        values = self._values.get(key)
        if not isinstance(values, list) or not values or self._leaves[key].encoding != "picture":
            return None
        return (picture or None for picture in values)

    def texts(self, key: str) -> list[str]:
        if not self._holds(key, "text"):
            return []
        if self._leaves[key].dtype == "string":
            values = self._values[key]
            return [as_text(value) for value in values] if isinstance(values, list) else []
        with reading(f"{key} in {self.label}"):
            rows = self._rows(key)
        if ((rows < 0) | (rows > 255)).any():
            self._warnings.about(self.label, f"{key} holds numbers that are no text, and gives no prompt")
            return []
        return [as_text(row.tobytes().partition(b"\0")[0]) for row in rows.astype(np.uint8)]

    def _holds(self, key: str, kind: str) -> bool:
        return key in self._values and self._leaves[key].key.kind == kind

    def _read_frames(self, key: str) -> Frames:
        leaf, values = self._leaves[key], self._values[key]
        with reading(f"{key} in {self.label}"):
            if leaf.encoding == "picture":
                yield from sources.decoded(values)
            elif isinstance(values, np.ndarray):
                yield from (arrays.to_rgb(each, 255) for each in values.astype(np.uint8).reshape(-1, *leaf.shape))
            else:  # one at a time, since they may be compressed
                yield from (arrays.to_rgb(_step_values(leaf, step).reshape(leaf.shape), 255) for step in values)

    def _rows(self, key: str) -> np.ndarray:
        """(steps, values of a step)"""
        leaf, values = self._leaves[key], self._values[key]
        if not isinstance(values, np.ndarray):
            arrays.require_vector_size((len(values), *leaf.shape))
            values = np.array([_step_values(leaf, step) for step in values], leaf.dtype)
        return values.reshape(-1, math.prod(leaf.shape))


def _listed_shards(info: dict[str, Any]) -> dict[str, tuple[str, int]]:
    """File → its split and its index, by each split's filepathTemplate."""
    listed = {}
    for split in info.get("splits", []):
        name, total = as_text(split["name"]), len(split.get("shardLengths", []))
        width = max(5, len(str(total)))
        for index in range(total if split.get("filepathTemplate") else 0):
            values = {"DATASET": as_text(info.get("name")), "SPLIT": name, "FILEFORMAT": "tfrecord"}
            values |= {"SHARD_INDEX": f"{index:0{width}}", "NUM_SHARDS": f"{total:0{width}}"}
            file = split["filepathTemplate"].replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
            for variable, value in values.items():
                file = file.replace(f"{{{variable}}}", value)
            listed[os.path.normpath(file)] = (name, index)
    return listed


def _step_values(leaf: Leaf, data: bytes) -> np.ndarray:
    dtype, size = np.dtype(leaf.dtype), math.prod(leaf.shape)
    if leaf.encoding == "zlib":
        data = zlib.decompressobj().decompress(data, size * dtype.itemsize)
    if len(data) != size * dtype.itemsize:
        raise ValueError(f"a step does not hold {size} values of {dtype}")
    return np.frombuffer(data, dtype)
