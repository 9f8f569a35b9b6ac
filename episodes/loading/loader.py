"""Streams batches of NumPy arrays, for any framework, while holding only a window of each dataset in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from episodes.loading.order import Clip, Order, Shard
from episodes.loading.spill import Spill

Batch = dict[str, np.ndarray]

_BATCHES_AHEAD = 2


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(32, cores)


class Loader:
    """Give it one `Order` of its own, and close it after use."""

    def __init__(
        self,
        order: Order,
        decode: Callable[[Clip], Batch],
        *,
        host: int = 0,
        hosts: int = 1,
        threads: int | None = None,
        adjust: Callable[[Batch, int, range], Batch] | None = None,
        scratch: Path | None = None,
    ) -> None:
        """`decode` gives a row per sample of a clip. `adjust` gets each batch with its number and its slots.

        With a `scratch` folder, what does not fit in memory is kept there for the next pass.
        """
        per_host, left_over = divmod(order.batch_size, hosts)
        if left_over:
            raise ValueError(f"A batch of {order.batch_size} cannot be split over {hosts} hosts")
        self._order, self._decode, self._adjust = order, decode, adjust
        self._slots = range(host * per_host, (host + 1) * per_host)
        # One queue serves all datasets, so each gets threads in step with what is drawn from it.
        self._decoders = ThreadPoolExecutor(threads or default_threads(), "decode")
        self._assembler = ThreadPoolExecutor(1, "assemble")
        self._windows: dict[Shard, int] = {}
        self._held: dict[Shard, dict[Clip, Future[Batch]]] = {}
        self._spill = Spill(scratch) if scratch and not order.all_fits else None

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        """This host's part of the batches with these numbers."""
        coming: deque[Future[Batch]] = deque()
        for number in range(start, stop):
            coming.append(self._assembler.submit(self._assemble, number))
            if len(coming) > _BATCHES_AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()

    def close(self) -> None:
        self._assembler.shutdown(cancel_futures=True)
        self._decoders.shutdown(cancel_futures=True)
        self._held.clear()
        if self._spill:
            self._spill.close()

    def _assemble(self, number: int) -> Batch:
        wanted, moved_on = [], []
        for slot in self._slots:
            shard, window, clip, row = self._order.pick(number, slot)
            if self._windows.get(shard) != window:
                self._windows[shard] = window
                self._keep_only(shard, {*shard.clips_of(window), *shard.clips_of(window + 1)})
                moved_on.append(shard)
            wanted.append((self._request(shard, clip), row))
        for ahead in (0, 1):  # what this batch needs is already first in the queue
            for shard in moved_on:
                for clip in shard.clips_of(self._windows[shard] + ahead):
                    self._request(shard, clip)
        rows = [(decoded.result(), row) for decoded, row in wanted]
        batch = {name: np.stack([decoded[name][row] for decoded, row in rows]) for name in rows[0][0]}
        return self._adjust(batch, number, self._slots) if self._adjust else batch

    def _keep_only(self, shard: Shard, clips: set[Clip]) -> None:
        self._held[shard] = {clip: decoded for clip, decoded in self._held.get(shard, {}).items() if clip in clips}

    def _request(self, shard: Shard, clip: Clip) -> Future[Batch]:
        if clip not in self._held[shard]:
            self._held[shard][clip] = self._decoders.submit(self._load, clip)
        return self._held[shard][clip]

    def _load(self, clip: Clip) -> Batch:
        if self._spill is None:
            return self._decode(clip)
        if (rows := self._spill.get(clip)) is None:
            self._spill.put(clip, rows := self._decode(clip))
        return rows
