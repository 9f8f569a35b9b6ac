"""RLDS folders with any features."""

import io
import json

import numpy as np
from PIL import Image

from episodes.formats.rlds import tfrecord

TEXT = {"text": {}}


def tensor(*shape, dtype="float32", encoding="none"):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def image(*shape, dtype="uint8"):
    return {"image": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype}}


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def rlds(root, steps, shards=((),), of_episode=None, declared=None):
    """`steps` maps each key to its node, and each shard lists episodes as {stored key: values}."""
    root.mkdir(parents=True, exist_ok=True)
    tree = {"steps": {"sequence": {"feature": _tree(steps), "length": "-1"}}, **(of_episode or {})}
    (root / "features.json").write_text(json.dumps({"featuresDict": {"features": tree}}))
    split = {"name": "train", "shardLengths": [str(length) for length in declared or map(len, shards)]}
    (root / "dataset_info.json").write_text(json.dumps({"splits": [split]}))
    for index, episodes in enumerate(shards):
        with (root / f"set-train.tfrecord-{index:05}-of-{len(shards):05}").open("wb") as file:
            for episode in episodes:
                tfrecord.write_record(file, tfrecord.build_example(episode))
    return root


def action_map(root, frame=None):
    """Three steps in RT-1's layout. Every value of a part is that part's number."""
    parts = {
        "action/world_vector": (3, 1),
        "action/rotation_delta": (3, 2),
        "action/gripper_closedness_action": (1, 3),
        "action/base_displacement_vector": (2, 4),
        "action/terminate_episode": (3, 0),
        "observation/base_pose_tool_reached": (7, 5),
        "observation/gripper_closed": (1, 6),
        "observation/vector_to_go": (3, 7),
        "observation/episode_success": (1, 1),
        "observation/natural_language_embedding": (512, 8),
    }
    frame = np.full((24, 32, 3), (200, 90, 30), np.uint8) if frame is None else frame
    nodes = {key: tensor(size) for key, (size, _) in parts.items()} | {
        "observation/image": image(*frame.shape),
        "observation/depth": image(24, 32, 1, dtype="float32"),
        "observation/natural_language_instruction": tensor(dtype="string"),
        "observation/structured_language_instruction": TEXT,
    }
    values = {key: np.full((3, size), number, np.float32) for key, (size, number) in parts.items()} | {
        "observation/image": [encoded(frame)] * 3,
        "observation/natural_language_instruction": [b"pick the can"] * 3,
        "observation/structured_language_instruction": [b"pick_<can>"] * 3,
    }
    return rlds(root, nodes, [[{f"steps/{key}": value for key, value in values.items()}]])


def _tree(nodes):
    children, groups = {}, {}
    for key, node in nodes.items():
        group, nested, rest = key.partition("/")
        if nested:
            groups.setdefault(group, {})[rest] = node
        else:
            children[key] = node
    return {"featuresDict": {"features": children | {name: _tree(inner) for name, inner in groups.items()}}}
