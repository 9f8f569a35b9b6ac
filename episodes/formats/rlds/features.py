"""Reads TFDS's features.json: which leaves of an episode are cameras, vectors or texts, and why the others are not."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from episodes.formats.sources import Key, as_text

STEPS = "steps/"

_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_TEXT_AS_NUMBERS = re.compile(r"(.*[/_])?(instruction|prompt)")  # Language Table's is UTF-8, padded with zeros
_SMALLEST_PICTURE = 16  # pixels a side; a smaller array is a matrix or a set of points
_MAX_STEP_VALUES = 2**28


@dataclass(frozen=True)
class Leaf:
    stored_as: str  # its key in the tf.Example
    key: Key
    shape: tuple[int, ...] = ()  # of one step
    dtype: str = "string"
    encoding: str = "none"  # or bytes, zlib or picture


def read_features(root: dict[str, Any]) -> tuple[dict[str, Leaf], dict[str, str]]:
    """Key → its leaf, and key → why it has none."""
    leaves, unreadable = {}, {}
    for path, node in _nodes(root, ""):
        name, leaf = path.removeprefix(STEPS), _leaf(path, node)
        if isinstance(leaf, str):
            unreadable[name] = leaf
        else:
            leaves[name] = leaf
    if not any(leaf.stored_as.startswith(STEPS) for leaf in leaves.values()):
        raise ValueError("it describes no 'steps', so this is not RLDS")
    return leaves | _first_future_step(leaves), unreadable


def _nodes(node: dict[str, Any], path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if "featuresDict" in node:
        for name, child in sorted(node["featuresDict"].get("features", {}).items()):
            yield from _nodes(child, f"{path}/{as_text(name)}".removeprefix("/"))
    elif "sequence" in node and path == "steps":
        yield from _nodes(node["sequence"]["feature"], path)
    else:
        yield path, node


def _leaf(path: str, node: dict[str, Any]) -> Leaf | str:
    array = node.get("tensor") or node.get("image") or {}
    shape = tuple(int(size) for size in array.get("shape", {}).get("dimensions", []))
    dtype = array.get("dtype", "uint8")
    if "text" in node or (dtype == "string" and shape in ((), (1,))):
        return Leaf(path, Key("text"))
    if not path.startswith(STEPS):
        return "it belongs to the whole episode, and not to a step"
    if "sequence" in node:
        inner = _leaf(path, node["sequence"].get("feature", {}))
        pictures = isinstance(inner, Leaf) and inner.key.kind == "camera"
        return f"it is a sequence of {'pictures' if pictures else 'values'} within each step"
    if "image" in node:
        if shape[-1:] == (1,):
            return "it is a picture with one channel, such as depth"
        if dtype != "uint8":
            return f"it is a picture of {dtype}, and only uint8 is read"
        return Leaf(path, Key("camera"), encoding="picture")
    if "tensor" not in node or not _NUMERIC.fullmatch(dtype):
        return "it is neither numbers nor a single text"
    if min(shape, default=1) < 1:
        return "it is a picture of no fixed size" if _is_picture(shape) else "it has no fixed size"
    if math.prod(shape) > _MAX_STEP_VALUES:
        return f"it has more than {_MAX_STEP_VALUES:,} values a step"
    key = _tensor_key(path, shape, dtype)
    return key if isinstance(key, str) else Leaf(path, key, shape, dtype, array.get("encoding", "none"))


def _tensor_key(path: str, shape: tuple[int, ...], dtype: str) -> Key | str:
    if dtype == "uint8" and _is_picture(shape):
        return Key("camera")
    if sum(size >= _SMALLEST_PICTURE for size in shape) >= 2 and not path.startswith(f"{STEPS}action"):
        if _is_picture(shape):
            return f"it is a picture of {dtype}, and only uint8 is read"
        return "it is shaped like a picture without colours, such as depth"
    if "int" in dtype and len(shape) == 1 and shape[0] > 1 and _TEXT_AS_NUMBERS.fullmatch(path):
        return Key("text")
    return Key("vector", math.prod(shape), shape=shape)


def _first_future_step(leaves: dict[str, Leaf]) -> dict[str, Leaf]:
    """BC-Z's action/future/* hold the next ten actions in each row. KEY[0] is the first of them."""
    future = {name: leaf for name, leaf in leaves.items() if name.startswith("action/future/") and leaf.key.size}
    sizes = {leaf.key.size for leaf in future.values()}
    steps = math.gcd(*sizes)
    if len(sizes) < 2 or steps == 1 or steps not in sizes:  # the gripper has one value a step
        return {}
    return {f"{name}[0]": replace(leaf, key=Key("vector", leaf.key.size // steps)) for name, leaf in future.items()}


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and (shape[2] in (3, 4) or shape[0] == 3)
