"""The loader for torch. Nothing else in this package imports torch."""

from collections.abc import Iterator

import torch
from torch.utils.data import IterableDataset, get_worker_info

from episodes.loading.loader import Loader


class TorchBatches(IterableDataset[dict[str, torch.Tensor]]):
    """Whole batches, so give a DataLoader `batch_size=None`."""

    def __init__(self, loader: Loader, start: int, stop: int) -> None:
        self._loader, self._start, self._stop = loader, start, stop

    def __len__(self) -> int:
        return self._stop - self._start

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        if get_worker_info() is not None:
            raise RuntimeError("Use num_workers=0: the loader has its own threads, and each worker would repeat it.")
        for batch in self._loader.batches(self._start, self._stop):
            yield {name: torch.from_numpy(values) for name, values in batch.items()}
