"""Tells from its name, shape and type what an array with a row per step holds, and turns pixels into uint8 RGB."""

import math
import re
from collections.abc import Iterable

import numpy as np

from episodes.formats.sources import Key

MAX_VECTOR_VALUES = 2**26  # in one episode; a file can declare any shape without holding it
MAX_READ_BYTES = 2**30  # of what has to be decoded in one piece
NOT_NUMBERS = "it does not hold plain numbers"
NOT_PER_STEP = "it does not have a row for each step"
NOT_COLOURS = "it is shaped like a picture, but its values are neither 0 to 1 nor 0 to 255"
GREY = "it is a picture with one channel, such as depth or grey"

_MAX_SIDE = 8192
_SMALLEST_SIDE = 8  # below which an array is a stack of matrices
_LARGEST_MATRIX = 64  # in values
_BLOCK_BYTES = 2**27
_OTHER_PICTURES = {
    "it is depth": r"depths?|disparity",
    "it is a segmentation": r"seg|segs|segmentations?|masks?|semantics?",
    "it is a point cloud": r"pointclouds?|clouds?|pcd|xyzw?",
    "it is a map of normals or flow": r"normals?|flow",
}


def words(name: str) -> list[str]:
    """Of snake_case, camelCase and paths, in lower case and without numbers."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def other_picture(name: str) -> str | None:
    """Why a picture of this name is no camera. The innermost part decides: depth_camera/rgb is one."""
    for part in map(words, reversed(name.split("/"))):
        for reason, pattern in _OTHER_PICTURES.items():
            if any(re.fullmatch(pattern, word) for word in part) and part[-1] not in ("rgb", "color"):
                return reason
        if {"rgb", "color"}.intersection(part):
            break
    return None


def classify(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Key | str:
    """The key, or why it can be none."""
    if dtype.kind not in "fiub":
        return NOT_NUMBERS
    row, size = _without_batch(shape[1:]), math.prod(shape[1:])
    if len(row) == 3 and (row[2] in (3, 4) or row[0] in (3, 4)) and dtype.kind != "b":
        sides = row[:2] if row[2] in (3, 4) else row[1:]
        if dtype == np.uint8:  # whatever it shows, a user may choose it
            return Key("camera")
        if min(sides) >= _SMALLEST_SIDE:
            return other_picture(name) or Key("camera")
    long_sides = [side for side in row if side >= _SMALLEST_SIDE]
    if (size > _LARGEST_MATRIX or len(long_sides) > 1) and (reason := other_picture(name)):
        return reason
    if len(long_sides) == 2 and size == math.prod(long_sides):
        return GREY
    if len(row) == 2 and row[0] >= _LARGEST_MATRIX and row[1] > 1:
        return "it is a point cloud"
    if len(row) > 2 and size > _LARGEST_MATRIX:
        return f"its steps have the shape {row}, which is neither a vector's nor a colour picture's"
    return Key("vector", size, shape=row) if size else "it is empty"


def require_vector_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_VECTOR_VALUES:
        raise ValueError(f"its shape {shape} is too large for one episode")


def checked_ends(ends: np.ndarray) -> list[int]:
    """`episode_ends` holds, for each episode of a replay buffer, the row after its last."""
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or not len(ends):
        raise ValueError("episode_ends must list at least one whole number")
    if ends[0] < 0 or (ends[1:] < ends[:-1]).any():
        raise ValueError("episode_ends must not be negative or fall")
    return ends.tolist()


def frames_per_read(shape: tuple[int, ...], dtype: np.dtype, chunk_rows: int) -> int:
    """Whole chunks where memory allows, so that none is decompressed twice. Refuses frames past the limit."""
    size = math.prod(shape[1:]) * dtype.itemsize
    if max(shape[1:]) > _MAX_SIDE or size > MAX_READ_BYTES:
        raise ValueError(f"frames of shape {shape[1:]} are too large")
    return max(1, min(chunk_rows * math.ceil(16 / chunk_rows), _BLOCK_BYTES // max(size, 1)))


def white_level(frames: Iterable[np.ndarray]) -> int | None:
    """1 or 255, by frames from all over a dataset, since a dark one alone would mislead. None if neither fits."""
    low, high, whole = 0.0, 0.0, True
    for pixels in map(_colours, frames):
        if not np.isfinite(pixels).all():
            return None
        low, high = min(low, float(pixels.min(initial=0))), max(high, float(pixels.max(initial=0)))
        whole &= pixels.dtype.kind != "f"
    white = 255 if whole or high > 1.5 else 1
    centred = low < -0.25 * high  # as after normalising by a mean
    return white if _within(low, high, white) and not centred else None


def to_rgb(frame: np.ndarray, white: int) -> np.ndarray:
    pixels = _colours(frame)
    if pixels.dtype == np.uint8:
        return pixels
    low, high = float(pixels.min(initial=0)), float(pixels.max(initial=0))
    if not _within(low, high, white):
        raise ValueError(f"a frame has values from {low:g} to {high:g}, where the others have 0 to {white}")
    return np.rint(pixels.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)


def _within(low: float, high: float, white: int) -> bool:
    return -0.2 * white <= low and high <= 1.2 * white  # resizing overshoots


def _without_batch(row: tuple[int, ...]) -> tuple[int, ...]:
    return row[1:] if len(row) == 4 and row[0] == 1 else row


def _colours(frame: np.ndarray) -> np.ndarray:
    pixels = frame.reshape(_without_batch(frame.shape))
    return (pixels if pixels.shape[2] in (3, 4) else pixels.transpose(1, 2, 0))[..., :3]
