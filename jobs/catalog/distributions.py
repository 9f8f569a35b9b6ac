"""What a dataset holds, dimension by dimension and task by task, and what looks wrong with it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from django.template.defaultfilters import pluralize

from episodes.quality_flags import NOT_FINITE
from jobs.models import Dataset, Episode
from jobs.storage import storage
from rollyard.recording import Recording

_BINS = 24
_MAX_EPISODES = 2000  # read while somebody waits for the page
_HISTOGRAM_VALUES = 5_000_000  # kept in memory, per vector


@dataclass(frozen=True)
class Concern:
    text: str
    episodes: Sequence[Episode] = ()


def summary(dataset: Dataset) -> dict[str, Any]:
    """Computed once, since a dataset never changes."""
    if dataset.summary is None:
        paths = list(dataset.ordered_episodes().values_list("path", flat=True))
        paths = paths[:: math.ceil(len(paths) / _MAX_EPISODES)]
        rows = dataset.step_count * len(paths) / dataset.episode_count
        tallies = {part: _RunningStatistics(dataset.specs[part]["names"], rows) for part in ("action", "state")}
        for path in paths:
            recording = Recording(storage().local_path(path))
            tallies["action"].add(recording.labels)
            tallies["state"].add(recording.states)
        dataset.summary = {"episodes": len(paths), **{part: tally.dimensions() for part, tally in tallies.items()}}
        dataset.save(update_fields=["summary"])
    return dataset.summary


def tasks(episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    grouped: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        grouped[episode.task].append(episode)
    span = (min(each.steps for each in episodes), max(each.steps for each in episodes))
    found = []
    for task, own in sorted(grouped.items(), key=lambda item: (-len(item[1]), item[0])):
        steps, judged = [each.steps for each in own], [each.outcome == "success" for each in own if each.outcome]
        lengths = {"least": min(steps), "median": statistics.median(steps), "most": max(steps)}
        figures = {"count": len(own), "success": statistics.fmean(judged) if judged else None}
        found.append({"name": task, "bins": _bins(np.array(steps), span), **figures, **lengths})
    return found


def concerns(episodes: Sequence[Episode], found: dict[str, Any]) -> list[Concern]:
    listed = []
    for part in ("action", "state"):
        if constant := [each["name"] for each in found[part] if each["constant"]]:
            listed.append(Concern(f"Constant in the {part}: {', '.join(constant)}. A policy can learn nothing there."))
    by_flag: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        for flag in episode.flaws:
            by_flag[flag].append(episode)
    for flag, flagged in sorted(by_flag.items()):
        kind, _, camera = flag.partition(": ")
        what = "NaN or infinite values" if kind == NOT_FINITE else f"Frozen video from {camera} while the robot moves"
        listed.append(Concern(f"{what}, in {_counted(flagged)}:", flagged))
    if copies := duplicates(episodes):
        listed.append(Concern(f"The same prompt, states and actions as an earlier one, in {_counted(copies)}:", copies))
    return listed


def duplicates(episodes: Sequence[Episode]) -> list[Episode]:
    """All but the first of each set of equal episodes."""
    first = {episode.content_hash: episode for episode in reversed(episodes)}
    return [episode for episode in episodes if episode.content_hash and first[episode.content_hash] is not episode]


class _RunningStatistics:
    """Exact moments and bounds of the finite values. Only the histogram is drawn from a subsample of the steps."""

    def __init__(self, names: Sequence[str], expected_rows: float) -> None:
        self._names, self._stride = names, max(1, math.ceil(expected_rows * len(names) / _HISTOGRAM_VALUES))
        self._count, self._sum, self._squares = np.zeros((3, len(names)))
        self._min, self._max = np.full(len(names), np.inf), np.full(len(names), -np.inf)
        self._kept: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        finite = np.isfinite(rows)
        values = np.where(finite, rows, 0).astype(np.float64)
        self._count += finite.sum(0)
        self._sum += values.sum(0)
        self._squares += np.square(values).sum(0)
        self._min = np.minimum(self._min, values.min(0, where=finite, initial=np.inf))
        self._max = np.maximum(self._max, values.max(0, where=finite, initial=-np.inf))
        self._kept.append(rows[len(self._kept) % self._stride :: self._stride].copy())

    def dimensions(self) -> list[dict[str, Any]]:
        found = []
        for place, (name, values) in enumerate(zip(self._names, np.concatenate(self._kept).T, strict=True)):
            figures: dict[str, Any] = {"constant": False, "bins": []}
            if count := self._count[place]:
                mean, low, high = self._sum[place] / count, float(self._min[place]), float(self._max[place])
                std = math.sqrt(max(0, self._squares[place] / count - mean**2)) if low < high else 0.0
                figures = {"least": low, "most": high, "mean": float(mean), "deviation": std}
                figures |= {"constant": low == high, "bins": _bins(values[np.isfinite(values)], (low, high))}
            found.append({"name": name, **figures})
        return found


def _bins(values: np.ndarray, span: tuple[float, float]) -> list[int]:
    low, high = span
    shares = (values.astype(np.float64) - low) / (high - low) if low < high else np.full(len(values), 0.5)
    return np.bincount(np.minimum(shares * _BINS, _BINS - 1).astype(int), minlength=_BINS).tolist()


def _counted(episodes: Sequence[Episode]) -> str:
    return f"{len(episodes):,} episode{pluralize(episodes)}"
