"""Reads rows from LeRobot's Parquet files, any of which may be larger than memory."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def open_table(path: Path) -> pq.ParquetFile:
    return pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def episode_rows(path: Path) -> dict[int, range]:
    """Where each episode lies in a file that holds several."""
    with open_table(path) as file:
        indices = numbers(file.read(["episode_index"], use_threads=False)["episode_index"])[:, 0].astype(np.int64)
    found: dict[int, range] = {}
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(indices)) + 1), len(indices)] if len(indices) else []):
        if (index := int(indices[start])) in found:
            raise ValueError(f"it holds episode {index} a second time")
        found[index] = range(start, stop)
    return found


class RowCursor:
    """Parquet can be entered only at a row group, so this goes on from where it last read, if it can."""

    def __init__(self, path: Path, batch_rows: int) -> None:
        self.path, self._file, self._batch_rows = path, open_table(path), batch_rows
        sizes = (self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups))
        self._group_starts = list(accumulate(sizes, initial=0))
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._held: pa.RecordBatch | None = None
        self._position = np.inf  # the row at which `_held`, or else the next batch, begins

    def read(self, rows: range | None) -> pa.Table:
        rows = range(self._group_starts[-1]) if rows is None else rows
        group = int(np.searchsorted(self._group_starts, rows.start, "right")) - 1
        if rows and not self._group_starts[group] <= self._position <= rows.start:
            groups = range(group, self._file.num_row_groups)
            self._batches = self._file.iter_batches(self._batch_rows, row_groups=groups, use_threads=False)
            self._held, self._position = None, self._group_starts[group]
        pieces, wanted = [], rows.start
        while wanted < rows.stop:
            batch = self._held = next(self._batches, None) if self._held is None else self._held
            if batch is None:
                raise ValueError("it holds fewer rows than it says")
            if wanted < self._position + len(batch):
                pieces.append(batch.slice(int(wanted - self._position), rows.stop - wanted))
                wanted += len(pieces[-1])
            if wanted >= self._position + len(batch):
                self._held, self._position = None, self._position + len(batch)
        return pa.Table.from_batches(pieces, self._file.schema_arrow)


def numbers(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """(rows, size), from scalars or lists of any depth."""
    if not len(column):
        return np.zeros((0, 1))
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values, size = getattr(values, "storage", values), 1
    while hasattr(values, "value_lengths"):
        lengths = set(values.value_lengths().to_pylist())
        if len(lengths) != 1 or None in lengths:
            raise ValueError("its rows differ in length")
        values, size = values.flatten(), size * lengths.pop()
    return values.to_numpy(zero_copy_only=False).reshape(len(column), size)
