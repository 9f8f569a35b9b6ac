"""Reads LIBERO's initial states: one float64 array, pickled inside a torch archive. Nothing is unpickled."""

import pickletools
import zipfile
from pathlib import Path

import numpy as np


def read_starts(path: Path, size: int) -> np.ndarray:
    """(starts, size). Pickle's protocol 2 spells the array's bytes as one long Latin-1 text."""
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        texts = [value for _, value, _ in pickletools.genops(archive.read(name)) if isinstance(value, str)]
    return np.frombuffer(max(texts, key=len).encode("latin-1"), "<f8").reshape(-1, size)
