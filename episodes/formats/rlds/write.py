"""Writes RLDS as TensorFlow Datasets stores it, without TensorFlow."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from episodes.formats import exported
from episodes.formats.exporting import Contents, Demo, ExportError, image_keys
from episodes.formats.rlds.layouts import KINDER_CAMERAS, Layout
from episodes.formats.rlds.tfrecord import build_example, write_record

_VERSION = "1.0.0"
_SHARD_BYTES = 256 * 2**20
_RECORD_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the numbers
_CLASSES = "tensorflow_datasets.core.features."

# A leaf of an episode: its node in features.json, and its values with time flattened in.
_Leaf = tuple[dict[str, Any], list[bytes] | np.ndarray]


def write_rlds(
    folder: Path, contents: Contents, demos: Iterable[Demo], *, layout: Layout = "generic", quality: int | None = None
) -> Path:
    """Returns the folder that `tfds.builder_from_directory` takes. With a `quality` frames are JPEG, else PNG."""
    name = _dataset_name(contents.name) if layout == "generic" else layout
    root = folder / name / _VERSION
    root.mkdir(parents=True)

    def records() -> Iterator[bytes]:
        for number, demo in enumerate(demos):
            steps, metadata = _steps(contents, demo, layout, quality), _metadata(contents, demo, layout, number)
            if number == 0:
                _write_json(root / "features.json", _features(steps, metadata))
            sections = {"steps": steps, "episode_metadata": metadata}
            yield build_example(
                {f"{section}/{key}": values for section, part in sections.items() for key, (_, values) in part.items()}
            )

    shards = _write_shards(root, f"{name}-train.tfrecord", records())
    split = {
        "name": "train",
        "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
        "numBytes": str(sum(map(sum, shards))),
        "shardLengths": [str(len(sizes)) for sizes in shards],
    }
    description = f"Exported from Rollyard. One step lasts {contents.specs.control_dt:g} s."
    info = {"name": name, "version": _VERSION, "description": description, "fileFormat": "tfrecord", "splits": [split]}
    _write_json(root / "dataset_info.json", info)
    cameras = {name: f"observation/{key}" for name, key in _camera_keys(contents, layout).items()}
    (root / exported.FILE).write_text(contents.note(cameras, "observation/state", "action"), encoding="utf-8")
    return root


def _write_shards(root: Path, stem: str, records: Iterator[bytes]) -> list[list[int]]:
    """Returns the sizes of each shard's records."""
    shards: list[list[int]] = []
    for first in records:
        sizes, total = [], 0
        with (root / f"{stem}-{len(shards):05}").open("wb") as file:
            for record in chain([first], records):
                write_record(file, record)
                sizes.append(len(record))
                if (total := total + len(record)) >= _SHARD_BYTES:
                    break
        shards.append(sizes)
    for number in range(len(shards)):  # their number is part of each one's name
        (root / f"{stem}-{number:05}").rename(root / f"{stem}-{number:05}-of-{len(shards):05}")
    return shards


def _camera_keys(contents: Contents, layout: Layout) -> dict[str, str]:
    cameras = contents.specs.camera_names
    return image_keys(cameras) if layout == "generic" else dict(zip(cameras, KINDER_CAMERAS[layout], strict=False))


def _steps(contents: Contents, demo: Demo, layout: Layout, quality: int | None) -> dict[str, _Leaf]:
    info, cameras, keys = demo.info, contents.specs.camera_names, _camera_keys(contents, layout)
    if layout == "generic":
        rewards = demo.rewards if contents.has_rewards else None
        terminal = demo.is_last & (info.outcome == "success")  # any other end may be a time limit
    else:
        terminal = rewards = demo.is_last & (info.outcome != "failure")  # KinDER takes every demo for a success
    leaves: dict[str, _Leaf] = {}
    encoded = _encode(demo, cameras, quality)
    for camera in contents.specs.cameras:
        image = {**_typed((camera.height, camera.width, 3), "uint8"), "encodingFormat": "jpeg" if quality else "png"}
        leaves[f"observation/{keys[camera.name]}"] = _node("image_feature.Image", image=image), encoded[camera.name]
    if contents.specs.state.size:
        leaves["observation/state"] = _tensor(demo.states)
    return leaves | {
        "action": _tensor(demo.actions),
        **({contents.other_action: _tensor(demo.other_actions)} if contents.other_action else {}),
        **({} if rewards is None else {"reward": _tensor(rewards.astype(np.float32))}),
        "discount": _tensor(np.ones(info.steps, np.float32)),
        "is_first": _tensor(np.arange(info.steps) == 0),
        "is_last": _tensor(demo.is_last),
        "is_terminal": _tensor(terminal),
        "language_instruction": _text(*map(info.prompt_at, range(info.steps))),
    }


def _metadata(contents: Contents, demo: Demo, layout: Layout, number: int) -> dict[str, _Leaf]:
    info = demo.info
    if layout != "generic":
        return {"file_path": _text(contents.name), "demo_name": _text(f"demo_{number}")}
    success = {"success": _tensor(np.array([info.outcome == "success"]))} if contents.has_outcomes else {}
    return {"episode_id": _tensor(np.array([number], np.int64)), "task": _text(info.task), **success}


def _encode(demo: Demo, cameras: Iterable[str], quality: int | None) -> dict[str, list[bytes]]:
    encoded: dict[str, list[bytes]] = {name: [] for name in cameras}
    options: dict[str, Any] = {"format": "JPEG", "quality": quality} if quality else {"format": "PNG"}
    total = 0
    for images in demo.frames:
        for name, pixels in images.items():
            Image.fromarray(pixels).save(file := io.BytesIO(), **options)
            encoded[name].append(file.getvalue())
            total += file.tell()
        if total > _RECORD_BYTES:
            raise ExportError(
                f"RLDS holds an episode in one record of at most 2 GB, and the frames of a '{demo.info.task}' episode "
                f"of {demo.info.steps:,} steps take more. Choose fewer cameras, lossy frames or another format."
            )
    return encoded


def _features(steps: dict[str, _Leaf], metadata: dict[str, _Leaf]) -> dict[str, Any]:
    def tree(nodes: dict[str, Any]) -> dict[str, Any]:
        return _node("features_dict.FeaturesDict", featuresDict={"features": nodes})

    step = {key: node for key, (node, _) in steps.items()}
    seen = {key.removeprefix("observation/"): step.pop(key) for key in steps if key.startswith("observation/")}
    sequence = {"feature": tree(step | ({"observation": tree(seen)} if seen else {})), "length": "-1"}
    of_episode = tree({key: node for key, (node, _) in metadata.items()})
    return tree({"steps": _node("dataset_feature.Dataset", sequence=sequence), "episode_metadata": of_episode})


def _node(kind: str, **payload: Any) -> dict[str, Any]:
    return {"pythonClassName": _CLASSES + kind, **payload}


def _typed(shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
    return {"shape": {"dimensions": list(map(str, shape))} if shape else {}, "dtype": dtype}


def _tensor(values: np.ndarray) -> _Leaf:
    kind = "tensor_feature.Tensor" if values.ndim > 1 else "scalar.Scalar"
    return _node(kind, tensor={**_typed(values.shape[1:], values.dtype.name), "encoding": "none"}), values


def _text(*texts: str) -> _Leaf:
    return _node("text_feature.Text", text={}), [text.encode() for text in texts]


def _dataset_name(name: str) -> str:
    """TFDS takes only snake case that starts with a letter."""
    snake = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    return snake if snake[:1].isalpha() else f"dataset_{snake}".rstrip("_")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2))
