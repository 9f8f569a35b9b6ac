"""Which sample fills which slot of which batch. It is all arithmetic, so any step can be reached at the same cost.

The slots of a batch are split into lanes. Each lane owns a fixed shard of every dataset and shuffles it anew each
epoch, a window of clips at a time. A host reads only the lanes of its slots, so hosts get disjoint data, and the
global batch is the same however many hosts there are.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CLIP_SAMPLES = 32
_MAX_LANES = 32
_MIXING_PERIOD = 4096  # each dataset gets exactly its share over this many samples of a lane


class Clip(NamedTuple):
    """Consecutive samples of one episode, which are decoded together."""

    dataset: int
    episode: int
    start: int
    length: int


class Pick(NamedTuple):
    shard: "Shard"
    window: int
    clip: Clip
    row: int


class Shard:
    """One lane's part of one dataset, as an endless series of windows."""

    def __init__(self, clips: Sequence[Clip], clips_per_window: int, seed: Sequence[int]) -> None:
        self._clips, self._seed = clips, seed
        self._lengths = np.array([clip.length for clip in clips])
        self._size = int(self._lengths.sum())
        self._per_epoch = math.ceil(len(clips) / clips_per_window)
        self._epochs: dict[int, tuple[list[np.ndarray], np.ndarray]] = {}
        self._shuffled: tuple[int, np.ndarray, np.ndarray] | None = None

    def clips_of(self, window: int) -> list[Clip]:
        epoch, place = divmod(window, self._per_epoch)
        return [self._clips[number] for number in self._epoch(epoch)[0][place]]

    def pick(self, position: int) -> Pick:
        epoch, position = divmod(position, self._size)
        groups, starts = self._epoch(epoch)
        place = int(starts.searchsorted(position, "right")) - 1
        window = epoch * self._per_epoch + place
        if self._shuffled is None or self._shuffled[0] != window:
            lengths = self._lengths[groups[place]]
            order = np.random.default_rng([*self._seed, 1, window]).permutation(lengths.sum())
            rows = np.concatenate([np.arange(length) for length in lengths])
            self._shuffled = window, np.repeat(groups[place], lengths)[order], rows[order]
        _, numbers, rows = self._shuffled
        within = position - starts[place]
        return Pick(self, window, self._clips[numbers[within]], int(rows[within]))

    def _epoch(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The clips of each window, and the position at which each window starts."""
        if epoch not in self._epochs:
            shuffled = np.random.default_rng([*self._seed, 0, epoch]).permutation(len(self._clips))
            groups = np.array_split(shuffled, self._per_epoch)
            sizes = np.array([self._lengths[group].sum() for group in groups])
            self._epochs = {near: kept for near, kept in self._epochs.items() if abs(near - epoch) == 1}
            self._epochs[epoch] = groups, sizes.cumsum() - sizes
        return self._epochs[epoch]


class Order:
    def __init__(
        self, counts: Sequence[Sequence[int]], weights: Sequence[float], batch_size: int, seed: int, buffer_samples: int
    ) -> None:
        """`counts` are the samples of each episode of each dataset. `buffer_samples` may be held at once."""
        self.batch_size = batch_size
        lanes = math.gcd(batch_size, _MAX_LANES)
        self._slots_per_lane = batch_size // lanes
        shares = np.divide(weights, np.sum(weights))
        self._turns, self._earlier_turns = _mixing_pattern(shares)
        self._phases = np.random.default_rng([seed, 2]).integers(_MIXING_PERIOD, size=lanes).tolist()
        self.all_fits = sum(map(sum, counts)) <= buffer_samples
        self._shards = []
        for dataset, (episodes, share) in enumerate(zip(counts, shares, strict=True)):
            # Half of the buffer is being read while the other half is decoded.
            window = max(1, int(buffer_samples / 2 * share / lanes / CLIP_SAMPLES))
            self._shards.append(
                [
                    Shard(clips, len(clips) if self.all_fits else window, (seed, 3, dataset, lane))
                    for lane, clips in enumerate(_cut(dataset, episodes, lanes, seed))
                ]
            )

    def pick(self, batch: int, slot: int) -> Pick:
        lane, place = divmod(slot, self._slots_per_lane)
        phase = self._phases[lane]
        periods, turn = divmod(phase + batch * self._slots_per_lane + place, _MIXING_PERIOD)
        dataset = self._turns[turn]
        earlier = self._earlier_turns[dataset]
        return self._shards[dataset][lane].pick(periods * earlier[-1] + earlier[turn] - earlier[phase])


def _mixing_pattern(shares: np.ndarray) -> tuple[list[int], list[list[int]]]:
    """The dataset that fills each place of the period, and how many earlier places each dataset has filled."""
    quotas = np.maximum(1, np.round(shares * _MIXING_PERIOD).astype(int))
    quotas[quotas.argmax()] += _MIXING_PERIOD - quotas.sum()
    due = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in quotas])
    turns = np.repeat(np.arange(len(shares)), quotas)[due.argsort(kind="stable")]
    return turns.tolist(), [[0, *np.cumsum(turns == dataset).tolist()] for dataset in range(len(shares))]


def _cut(dataset: int, counts: Sequence[int], lanes: int, seed: int) -> list[list[Clip]]:
    """Shuffles the episodes, and cuts their samples into a shard per lane, equal to within one sample."""
    total = sum(counts)
    if not total:
        raise ValueError(f"dataset {dataset} has no samples")
    filled = min(lanes, total)
    shards: list[list[Clip]] = [[] for _ in range(filled)]
    lane = dealt = 0
    for episode in np.random.default_rng([seed, 4, dataset]).permutation(len(counts)).tolist():
        start = 0
        while start < counts[episode]:
            room = total * (lane + 1) // filled - dealt
            length = min(CLIP_SAMPLES, counts[episode] - start, room)
            shards[lane].append(Clip(dataset, episode, start, length))
            start, dealt, lane = start + length, dealt + length, lane + (length == room)
    return [shards[lane % filled] for lane in range(lanes)]  # with fewer samples than lanes, some must share
