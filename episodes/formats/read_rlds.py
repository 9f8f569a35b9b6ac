"""Reads RLDS as TFDS stores it, without TensorFlow."""

import math
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from episodes.formats import sources, tfrecord
from episodes.formats.sources import Frames, Key, Source, SourceEpisode, SourceError, Warnings, as_text, reading

_STEPS = "steps/"
_SHARD = re.compile(r".*-(?P<split>[^-]+)\.tfrecord(?:-(?P<index>[0-9]+)-of-(?P<total>[0-9]+))?")
_OUR_RATE = re.compile(r"One step lasts ([0-9.e-]+) s\.")


@dataclass(frozen=True)
class _Leaf:
    stored_as: str  # its key in the tf.Example
    key: Key
    shape: tuple[int, ...] = ()
    dtype: str = ""
    encoding: str = "none"  # or bytes, zlib or picture


class RldsSource(Source):
    title = "RLDS"
    reward_key = "reward"

    def __init__(self, root: Path, warnings: Warnings, splits: Sequence[str] | None = None) -> None:
        super().__init__(warnings)
        with reading("features.json"):
            self._leaves = {
                leaf.stored_as.removeprefix(_STEPS): leaf
                for leaf in _leaves(sources.read_json(root / "features.json"), "")
            }
            if not any(leaf.stored_as.startswith(_STEPS) for leaf in self._leaves.values()):
                raise ValueError("it describes no 'steps', so this is not RLDS")
        self.keys = {name: leaf.key for name, leaf in self._leaves.items()}
        with reading("dataset_info.json"):
            info = sources.read_json(root / "dataset_info.json")
            if info.get("fileFormat", "tfrecord") != "tfrecord":
                raise ValueError(f"the dataset is stored as {info['fileFormat']}, and only tfrecord can be read")
            self._declared = {
                as_text(split["name"]): [int(length) for length in split.get("shardLengths", [])]
                for split in info.get("splits", [])
            }
            step = _OUR_RATE.search(info.get("description") or "")
            self.rate = sources.as_rate(1 / float(step[1])) if step else None
        self._find_shards(root, splits)

    def _find_shards(self, root: Path, wanted: Sequence[str] | None) -> None:
        matches = [_SHARD.fullmatch(path.name) for path in sorted(root.iterdir()) if not path.name.startswith(".")]
        shards = [match for match in matches if match]
        if not shards:
            raise SourceError(f"{root.name} holds no .tfrecord shard.")
        self.splits = tuple(sorted({shard["split"] for shard in shards}, key=lambda name: (name != "train", name)))
        if unknown := set(wanted or ()).difference(self.splits):
            raise SourceError(f"There is no split '{min(unknown)}'. There are: {', '.join(self.splits)}.")
        if not wanted and len(self.splits) > 1:
            self.warnings.add(f"The splits {', '.join(self.splits)} all go into one dataset.")
        for split, lengths in self._declared.items():
            present = sum(shard["split"] == split for shard in shards)
            if present < len(lengths) and (not wanted or split in wanted):
                self.warnings.add(f"The split '{split}' lists {len(lengths)} shards, and {present} are there.")
        self._shards = [
            (root / shard[0], split, int(shard["index"] or 0))
            for split in self.splits
            for shard in shards
            if shard["split"] == split and (not wanted or split in wanted)
        ]
        self.count = sum(self._declared_length(split, index) or 0 for _, split, index in self._shards)

    def _declared_length(self, split: str, index: int) -> int | None:
        lengths = self._declared.get(split, [])
        return lengths[index] if index < len(lengths) else None

    def files(self) -> Sequence[Path]:
        return [path for path, _, _ in self._shards]

    def survey(self) -> int:
        return sum(1 for _ in self._every_episode())

    def episodes(self, start: int = 0, stop: int | None = None) -> Generator[SourceEpisode, None, None]:
        yield from islice(self._every_episode(), start, stop)

    def _every_episode(self) -> Iterator[SourceEpisode]:
        for path, split, index in self._shards:
            held = 0
            with reading(path.name):
                for held, payload in enumerate(tfrecord.read_records(path), start=1):
                    yield _Record(f"record {held} of {path.name}", tfrecord.parse_example(payload), self._leaves)
                if not held and self._declared_length(split, index):
                    raise ValueError("it is empty")
            if (declared := self._declared_length(split, index)) not in (None, held):
                self.warnings.add(f"{path.name} should hold {declared} episodes and holds {held}.")


class _Record(SourceEpisode):
    def __init__(self, label: str, features: dict[str, tfrecord.Feature], leaves: dict[str, _Leaf]) -> None:
        self.label, self._leaves = label, leaves
        self._values = {name: features[leaf.stored_as] for name, leaf in leaves.items() if leaf.stored_as in features}
        self.task = "".join(self.texts("episode_metadata/task")[:1])
        success = features.get("episode_metadata/success")
        if isinstance(success, np.ndarray) and len(success) == 1:
            self.outcome = "success" if success[0] else "failure"

    def vector(self, key: str) -> np.ndarray | None:
        if key not in self._values:
            return None
        with reading(f"{key} in {self.label}"):
            return self._array(key).reshape(-1, self._leaves[key].key.size)

    def frames(self, key: str) -> Frames | None:
        return self._read_frames(key) if len(self._values.get(key, ())) else None

    def texts(self, key: str) -> list[str]:
        values = self._values.get(key, [])
        return [as_text(value) for value in values] if isinstance(values, list) else []

    def _read_frames(self, key: str) -> Frames:
        leaf = self._leaves[key]
        with reading(f"{key} in {self.label}"):
            if leaf.encoding != "picture":
                yield from map(sources.as_rgb, self._array(key).astype(np.uint8, copy=False).reshape(-1, *leaf.shape))
            else:
                yield from self._decoded(self._values[key])

    def _array(self, key: str) -> np.ndarray:
        leaf, values = self._leaves[key], self._values[key]
        if isinstance(values, np.ndarray):
            return values
        dtype = np.dtype(leaf.dtype)
        if leaf.encoding == "zlib":
            values = [zlib.decompressobj().decompress(step, math.prod(leaf.shape) * dtype.itemsize) for step in values]
        return np.frombuffer(b"".join(values), dtype)


def _leaves(node: dict[str, Any], path: str) -> Iterator[_Leaf]:
    """Leaves out what has no fixed size per step, and numbers that belong to the whole episode."""
    per_step = path.startswith(_STEPS)
    if "featuresDict" in node:
        for name, child in sorted(node["featuresDict"].get("features", {}).items()):
            yield from _leaves(child, f"{path}/{as_text(name)}".removeprefix("/"))
    elif "sequence" in node and path == "steps":
        yield from _leaves(node["sequence"]["feature"], path)
    elif "text" in node or node.get("tensor", {}).get("dtype") == "string":
        yield _Leaf(path, Key("text"))
    elif "image" in node and per_step:
        if node["image"].get("dtype", "uint8") == "uint8" and _shape(node["image"])[-1:] != (1,):
            yield _Leaf(path, Key("camera"), encoding="picture")
    elif "tensor" in node and per_step:
        tensor, shape = node["tensor"], _shape(node["tensor"])
        if min(shape, default=1) > 0 and re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", tensor["dtype"]):
            camera = tensor["dtype"] == "uint8" and sources.is_picture(shape)
            key = Key("camera") if camera else Key("vector", math.prod(shape))
            yield _Leaf(path, key, shape, tensor["dtype"], tensor.get("encoding", "none"))


def _shape(feature: dict[str, Any]) -> tuple[int, ...]:
    return tuple(int(size) for size in feature.get("shape", {}).get("dimensions", []))
