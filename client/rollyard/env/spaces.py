"""Reads observations and writes actions in Gymnasium's spaces, or in any that look like them."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from rollyard.env import resets

_INSTRUCTION = "instruction|prompt|mission|task|language|goal"


@dataclass(frozen=True)
class Part:
    """One array, number or text of an observation."""

    path: tuple[str | int, ...]  # the keys that lead to it; none if it is the whole observation
    space: Any = None

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path)) or "observation"

    def of(self, observation: Any) -> Any:
        return reduce(getitem, self.path, observation)

    def vector(self, observation: Any) -> np.ndarray:
        """As Gymnasium flattens it, so a discrete value is one-hot."""
        value, gymnasium = self.of(observation), sys.modules.get("gymnasium")
        if gymnasium and isinstance(self.space, gymnasium.Space):
            return gymnasium.spaces.flatten(self.space, value if np.isscalar(value) else as_array(value))
        return as_array(value).ravel()


def parts_of(space: Any, observation: Any = None, path: tuple[str | int, ...] = ()) -> Iterator[Part]:
    """In the order in which Gymnasium flattens the space. Keys that only the observation has come after those."""
    declared = dict(enumerate(space)) if isinstance(space, Sequence) else space if isinstance(space, Mapping) else {}
    found = observation if isinstance(observation, Mapping) else {}
    if declared and isinstance(observation, Sequence):
        found = dict(enumerate(observation))
    for key in dict.fromkeys([*(key for key in declared if key in found or observation is None), *found]):
        yield from parts_of(dict(declared).get(key), found.get(key), (*path, key))
    if not declared and not found:
        yield Part(path, space)


def instruction_among(texts: Sequence[Part]) -> Sequence[Part]:
    """Those that are named like an instruction, or else all."""
    return [part for part in texts if re.search(_INSTRUCTION, part.name, re.IGNORECASE)] or texts


def as_array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def as_picture(value: Any, scale: float = 1) -> np.ndarray:
    """uint8 RGB of shape (height, width, 3), from grey, RGB or RGBA, with the channels first or last."""
    pixels = np.atleast_3d(as_array(value))
    if pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.dtype != np.uint8:
        pixels = np.rint(pixels * scale)
        if not ((pixels >= 0) & (pixels <= 255)).all():
            raise ValueError(f"A picture has values outside 0 to {255 / scale:g}.")
    return np.ascontiguousarray(np.repeat(pixels, 3, 2) if pixels.shape[2] == 1 else pixels[..., :3], np.uint8)


class Actions:
    """A Box is a flat vector. For a Discrete space a policy gives a score per choice, and the highest is executed."""

    def __init__(self, space: Any) -> None:
        self._space, self.discrete = space, hasattr(space, "n") and not getattr(space, "shape", ())
        self._first = getattr(space, "start", 0)
        if self.discrete:
            self.spec = resets.bounded(resets.numbered("choice", int(space.n)), np.zeros(space.n), np.ones(space.n))
        elif all(hasattr(space, name) for name in ("low", "high", "shape")):
            low, high = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
            self.spec = resets.bounded(resets.numbered("action", low.size), low, high)
        else:
            raise ValueError(f"Only Box and Discrete actions are supported, not {space}.")
        self.size = len(self.spec["names"])

    def native(self, vector: np.ndarray) -> Any:
        if self.discrete:
            return int(self._first + vector.argmax())
        return vector.reshape(self._space.shape).astype(getattr(self._space, "dtype", np.float32))

    def vector(self, native: Any) -> np.ndarray:
        """The inverse of `native`, for an expert's action."""
        values = as_array(native).ravel()
        if values.dtype.kind in "fiub" and np.isfinite(values).all():
            if values.size == self.size:  # clipped as the executed action is, since it becomes a label
                low, high = self.spec.get("low", -np.inf), self.spec.get("high", np.inf)
                clipped = np.eye(self.size)[values.argmax()] if self.discrete else np.clip(values, low, high)
                return clipped.astype(np.float32)
            if self.discrete and values.size == 1 and (chosen := np.arange(self.size) + self._first == values).any():
                return chosen.astype(np.float32)
        raise ValueError(f"The expert returned {native!r:.100}, which is no action of {self._space}.")
