"""A dataset's statistics, for LeRobot and its own page. Quantiles cannot be merged, so they are of all frames."""

from typing import Any

import numpy as np
from PIL import Image

Statistics = dict[str, list[Any]]

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_NAMES = ("min", "max", "mean", "std", *_QUANTILES)
_LEVELS = np.arange(256) / 255
_SAMPLE_ROWS, _SAMPLE_VALUES = 500_000, 8_000_000  # the second caps a wide vector at 64 MB


def describe(values: np.ndarray) -> Statistics:
    """The statistics of each column. NaN and infinity are left out: one would spoil all normalised values."""
    return _named(_figures(values.astype(np.float64)), len(values))


class VectorPool:
    """The rows of all episodes. Extremes and moments are exact; quantiles too, until the rows outgrow the sample."""

    def __init__(self, width: int) -> None:
        self._rows, self._counts = 0, np.zeros(width)  # counts: of finite values
        self._min, self._max = np.full(width, np.inf), np.full(width, -np.inf)
        self._mean, self._squares = np.zeros(width), np.zeros(width)  # squares: of the distances from the mean
        self._sample = np.empty((max(1, min(_SAMPLE_ROWS, _SAMPLE_VALUES // max(1, width))), width))
        self._random = np.random.default_rng(0)

    def add(self, values: np.ndarray) -> None:
        values = values.astype(np.float64)
        finite = np.isfinite(values)
        counts = finite.sum(0)
        mean = values.sum(0, where=finite) / np.maximum(counts, 1)
        shift, share = mean - self._mean, counts / np.maximum(self._counts + counts, 1)
        self._squares += ((values - mean) ** 2).sum(0, where=finite) + shift**2 * self._counts * share
        self._mean += shift * share
        self._counts += counts
        self._min = np.minimum(self._min, values.min(0, where=finite, initial=np.inf))
        self._max = np.maximum(self._max, values.max(0, where=finite, initial=-np.inf))
        # Reservoir sampling: every row so far is equally likely to be in the sample.
        numbers = self._rows + np.arange(len(values))
        slots = np.where(numbers < len(self._sample), numbers, self._random.integers(numbers + 1))
        kept = slots < len(self._sample)
        self._sample[slots[kept]] = values[kept]
        self._rows += len(values)

    @property
    def sample(self) -> np.ndarray:
        return self._sample[: self._rows]

    def moments(self) -> np.ndarray:
        """(4, width): min, max, mean and std. The min of a column without a finite value is infinite."""
        return np.array([self._min, self._max, self._mean, np.sqrt(self._squares / np.maximum(self._counts, 1))])

    def describe(self) -> Statistics:
        figures = _figures(self.sample)
        figures[:4] = np.where(self._counts, self.moments(), 0)
        return _named(figures, self._rows)


class PixelPool:
    """How often each level occurs in each channel, which is all that the statistics depend on."""

    def __init__(self) -> None:
        self._counts, self._frames = np.zeros((3, len(_LEVELS)), np.int64), 0

    def add(self, pixels: np.ndarray) -> None:
        self._counts += np.reshape(Image.fromarray(pixels).histogram(), self._counts.shape)
        self._frames += 1

    def absorb(self, other: "PixelPool") -> None:
        self._counts += other._counts
        self._frames += other._frames

    def describe(self) -> Statistics:
        """The statistics of each channel, on a scale from 0 to 1 and shaped (3, 1, 1)."""
        figures = np.array([_level_figures(counts) for counts in self._counts]).T
        return _named(figures[..., None, None], self._frames)


def _named(figures: np.ndarray, count: int) -> Statistics:
    return {**dict(zip(_NAMES, figures.tolist(), strict=True)), "count": [count]}


def _figures(values: np.ndarray) -> np.ndarray:
    """A row for each of _NAMES."""
    if not len(values):
        return np.zeros((len(_NAMES), values.shape[1]))
    if not np.isfinite(values).all():
        return np.concatenate([_figures(column[np.isfinite(column), None]) for column in values.T], axis=1)
    quantiles = np.quantile(values, list(_QUANTILES.values()), axis=0)
    return np.array([values.min(0), values.max(0), values.mean(0), values.std(0), *quantiles])


def _level_figures(counts: np.ndarray) -> list[float]:
    mean = np.average(_LEVELS, weights=counts)
    std = np.sqrt(np.average((_LEVELS - mean) ** 2, weights=counts))
    ranks = (counts.sum() - 1) * np.array([0, 1, *_QUANTILES.values()])
    below, above = (_LEVELS[counts.cumsum().searchsorted(near(ranks), "right")] for near in (np.floor, np.ceil))
    lowest, highest, *quantiles = below + (above - below) * (ranks % 1)
    return [lowest, highest, mean, std, *quantiles]
