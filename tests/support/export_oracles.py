"""Reads exports from the formats' descriptions alone, with none of Rollyard's code. Each gives a dict per episode."""

import io
import json
import struct

import av
import numpy as np
import pyarrow.parquet as pq
from PIL import Image


def read_lerobot(root):
    info = json.loads((root / "meta/info.json").read_text())
    cameras = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    if info["codebase_version"] == "v2.1":
        listed, tasks = json_lines(root / "meta/episodes.jsonl"), json_lines(root / "meta/tasks.jsonl")
    else:
        listed = [row for file in sorted(root.glob("meta/episodes/*/*")) for row in pq.read_table(file).to_pylist()]
        tasks = pq.read_table(root / "meta/tasks.parquet").to_pylist()
    texts, episodes = {task["task_index"]: task["task"] for task in tasks}, []

    def place(entry, section):
        chunk = {"episode_chunk": entry["episode_index"] // info["chunks_size"]}
        return chunk | {key.removeprefix(f"{section}/"): value for key, value in entry.items()}

    for entry in listed:
        rows = pq.read_table(root / info["data_path"].format(**place(entry, "data"))).to_pylist()
        if "dataset_from_index" in entry:
            rows = [row for row in rows if entry["dataset_from_index"] <= row["index"] < entry["dataset_to_index"]]
        episode = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        for key in cameras:
            where = place(entry, f"videos/{key}")
            with av.open(str(root / info["video_path"].format(video_key=key, **where))) as file:
                times, frames = zip(*((f.time, f.to_ndarray(format="rgb24")) for f in file.decode()), strict=True)
            gaps = np.abs(np.subtract.outer(where.get("from_timestamp", 0) + episode["timestamp"], times))
            assert gaps.min(1).max() < 1e-4, "LeRobot's tolerance"
            episode[key] = np.array(frames)[gaps.argmin(1)]
        episodes.append(episode | {"task": {texts[index] for index in episode["task_index"]}, "entry": entry})
    return info, episodes


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_rlds(root, name="train"):
    """Decodes each leaf as features.json declares it."""
    info, features = (json.loads((root / name).read_text()) for name in ("dataset_info.json", "features.json"))
    [split] = [each for each in info["splits"] if each["name"] == name]
    leaves, records = dict(_leaves(features)), []
    for number, length in enumerate(split["shardLengths"]):
        shard = root / f"{info['name']}-{name}.tfrecord-{number:05}-of-{len(split['shardLengths']):05}"
        records += (found := list(_records(shard.read_bytes())))
        assert len(found) == int(length)
    assert sum(map(len, records)) == int(split["numBytes"])
    episodes = []
    for record in records:
        entries = [dict(_fields(entry)) for _, entry in _fields(dict(_fields(record))[1])]
        stored = {entry[1].decode(): next(_fields(entry[2])) for entry in entries}
        assert stored.keys() == leaves.keys()
        episodes.append({key: _decode(leaves[key], *stored[key]) for key in stored})
    return info, episodes


def _leaves(node, path=()):
    if "sequence" in node:
        yield from _leaves(node["sequence"]["feature"], path)
    elif "featuresDict" in node:
        for name, child in node["featuresDict"]["features"].items():
            yield from _leaves(child, (*path, name))
    else:
        yield "/".join(path), node


def _decode(node, kind, message):
    values = [value for _, value in _fields(message)]
    if "text" in node:
        return [value.decode() for value in values]
    declared = node.get("image") or node["tensor"]
    shape = (-1, *map(int, declared["shape"].get("dimensions", [])))
    if "image" in node:
        images = [Image.open(io.BytesIO(value)) for value in values]
        assert {(image.format.lower(), image.height, image.width) for image in images} == {
            (declared["encodingFormat"], *shape[1:3])
        }
        return np.array(images)
    assert kind == (2 if declared["dtype"] == "float32" else 3)
    packed, numbers = io.BytesIO(values[0]), []
    while kind == 3 and packed.tell() < len(values[0]):
        numbers.append(_varint(packed))
    return np.array(numbers or np.frombuffer(values[0], "<f4"), declared["dtype"]).reshape(shape)


def _records(data):
    """tests/peers has TensorFlow verify the checksums."""
    while data:
        [length] = struct.unpack_from("<Q", data)
        yield data[12 : 12 + length]
        data = data[16 + length :]


def _fields(message):
    """(number, bytes). Every field of a tf.Example is delimited by its length."""
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, wire_type = divmod(_varint(stream), 8)
        assert wire_type == 2
        yield number, stream.read(_varint(stream))


def _varint(stream):
    [byte] = stream.read(1)
    return byte if byte < 128 else byte - 128 + (_varint(stream) << 7)
