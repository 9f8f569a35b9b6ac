"""What every adapter needs to build a Scene."""

import hashlib
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from rollyard.env import protocol


def task_and_seed(token: dict[str, Any], tasks: Container[str], simulator: str) -> tuple[str, int]:
    task, seed = token.get(protocol.TASK), token.get(protocol.SEED)
    if not isinstance(task, str) or task not in tasks:
        raise ValueError(f"{simulator} has no task {task!r}")
    if type(seed) is not int or seed < 0:
        raise ValueError(f"the seed must be a whole number from 0, not {seed!r}")
    return task, seed


def fixed_start(token: dict[str, Any]) -> int | None:
    index = token.get(protocol.FIXED_START)
    if index is not None and (type(index) is not int or index < 0):
        raise ValueError(f"{protocol.FIXED_START} must be a whole number from 0, not {index!r}")
    return index


def hash_of(*parts: np.ndarray) -> str:
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:32]


def camera_specs(shapes: Mapping[str, tuple[int, ...]]) -> list[dict[str, Any]]:
    return [{"name": name, "height": int(shape[0]), "width": int(shape[1])} for name, shape in shapes.items()]


def numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{place}" for place in range(count)]


def bounded(names: list[str], low: np.ndarray, high: np.ndarray) -> dict[str, Any]:
    """A vector's spec. Bounds are given only if all are finite."""
    finite = np.isfinite([low, high]).all()
    return {"names": names, **({"low": np.ravel(low).tolist(), "high": np.ravel(high).tolist()} if finite else {})}


def listed(text: str) -> list[str]:
    """The values of a comma-separated setting."""
    return [part.strip() for part in text.split(",") if part.strip()]
