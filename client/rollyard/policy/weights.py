"""Tells one set of weights from another."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollyard.errors import RollyardError
from rollyard.lfs import pointer_within

_HASH = re.compile(r"(\w+:)?[0-9a-fA-F-]{7,}")  # a word such as "latest" would stay the same while the weights change


def weights_hash(weights: Any) -> str:
    """Of a file, a folder, a torch module or a dict of arrays. The user's own hash is taken as it is."""
    if isinstance(weights, str) and not os.path.exists(weights):
        if not _HASH.fullmatch(weights):
            raise RollyardError(f"weights='{weights}' is no hash of 7 or more hex digits, and there is no such file.")
        return weights
    digest = hashlib.sha256()
    if isinstance(weights, str | os.PathLike):
        if problem := pointer_within(Path(weights)):
            raise RollyardError(problem)
        _add_files(digest, Path(weights))
    else:
        _add_arrays(digest, weights.state_dict() if hasattr(weights, "state_dict") else weights)
    return f"sha256:{digest.hexdigest()}"


def check_for_changes(weights: Any) -> Callable[[], None]:
    """Gives a function that raises once the files at `weights` have been written to. An instance may load them."""
    if not (isinstance(weights, str | os.PathLike) and os.path.exists(weights)):
        return lambda: None

    def state() -> list[tuple[Path, int, int]]:
        return [(path, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in _files_at(top)]

    def check() -> None:
        if state() != first:
            raise RollyardError(f"weights={weights} has changed during the evaluation. Evaluate a copy of it.")

    top = Path(weights).absolute()
    first = state()
    return check


def _files_at(top: Path) -> list[Path]:
    files = [Path(folder, name) for folder, _, names in os.walk(top, followlinks=True) for name in names]
    if not files and not top.is_file():
        raise RollyardError(f"There is no file at weights={top}.")
    return sorted(files) or [top]


def _add_files(digest: Any, top: Path) -> None:
    for path in _files_at(top):
        digest.update(f"{path.relative_to(top)} {path.stat().st_size}\n".encode(errors="replace"))
        with path.open("rb") as file:
            while block := file.read(2**22):
                digest.update(block)


def _add_arrays(digest: Any, value: Any) -> None:
    if isinstance(value, Mapping) and value:
        for name in sorted(value, key=str):
            digest.update(f"{name}\n".encode())
            _add_arrays(digest, value[name])
        return
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    if (array := np.asarray(value)).dtype.kind in "OU":  # of a list of paths, only the names would be hashed
        raise RollyardError(f"weights must be a hash, a path, a torch module or a dict of arrays, not {value!r:.80}.")
    digest.update(f"{array.dtype} {array.shape}\n".encode() + array.tobytes())
