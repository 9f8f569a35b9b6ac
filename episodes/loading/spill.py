"""Keeps decoded clips on disk, where they do not fit in memory. Reading one back costs a small part of decoding it."""

import logging
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np

from episodes.loading.order import Clip

logger = logging.getLogger(__name__)


class _Place(NamedTuple):
    offset: int
    size: int  # bytes
    dtype: np.dtype
    shape: tuple[int, ...]


class Spill:
    """Leaves half of the space that was free at first. Its file has no name, and so ends with its process."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._reserve = folder, shutil.disk_usage(folder).free // 2
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._places: dict[Clip, dict[str, _Place]] = {}
        self._writing = threading.Lock()
        self._full = False

    def get(self, clip: Clip) -> dict[str, np.ndarray] | None:
        if (places := self._places.get(clip)) is None:
            return None
        return {
            name: np.frombuffer(os.pread(self._file.fileno(), size, offset), dtype).reshape(shape)
            for name, (offset, size, dtype, shape) in places.items()
        }

    def put(self, clip: Clip, rows: dict[str, np.ndarray]) -> None:
        with self._writing:
            if self._full or clip in self._places:
                return None
            if shutil.disk_usage(self._folder).free - sum(values.nbytes for values in rows.values()) < self._reserve:
                return self._give_up("it would take more than half of the free space")
            try:
                self._places[clip] = {name: self._append(values) for name, values in rows.items()}
            except OSError as error:
                self._give_up(str(error))

    def close(self) -> None:
        self._file.close()

    def _append(self, values: np.ndarray) -> _Place:
        place, left = _Place(self._file.tell(), values.nbytes, values.dtype, values.shape), memoryview(values.tobytes())
        while left:
            left = left[self._file.write(left) :]
        return place

    def _give_up(self, cause: str) -> None:
        self._full = True
        logger.warning("No more decoded samples are kept on disk: %s. The rest are decoded in every pass.", cause)
