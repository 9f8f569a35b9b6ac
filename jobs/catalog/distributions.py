"""What a dataset holds, dimension by dimension and task by task, and what looks wrong with it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from django.template.defaultfilters import pluralize

from episodes.formats.export_statistics import VectorPool
from episodes.quality_flags import NOT_FINITE
from jobs.models import Dataset, Episode
from jobs.results.grouping import grouped
from jobs.storage import storage
from rollyard.recording import Recording

_BINS = 24
_MAX_EPISODES = 2000  # read while somebody waits for the page


@dataclass(frozen=True)
class Concern:
    text: str
    episodes: Sequence[Episode] = ()


def summary(dataset: Dataset) -> dict[str, Any]:
    """Computed once, since a dataset never changes."""
    if dataset.summary is None:
        paths = list(dataset.ordered_episodes().values_list("path", flat=True))
        paths = paths[:: math.ceil(len(paths) / _MAX_EPISODES)]
        specs = dataset.typed_specs
        actions, states = VectorPool(specs.action.size), VectorPool(specs.state.size)
        for path in paths:
            recording = Recording(storage().local_path(path))
            actions.add(recording.labels)
            states.add(recording.states)
        action, state = _dimensions(specs.action.names, actions), _dimensions(specs.state.names, states)
        dataset.summary = {"episodes": len(paths), "action": action, "state": state}
        dataset.save(update_fields=["summary"])
    return dataset.summary


def tasks(episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    span = (min(each.steps for each in episodes), max(each.steps for each in episodes))
    by_task, found = grouped(episodes, lambda each: each.task), []
    for task, own in sorted(by_task.items(), key=lambda item: (-len(item[1]), item[0])):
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
    first = {(episode.content_hash, episode.perturb): episode for episode in reversed(episodes)}
    return [each for each in episodes if each.content_hash and first[each.content_hash, each.perturb] is not each]


def _dimensions(names: Sequence[str], pool: VectorPool) -> list[dict[str, Any]]:
    """Exact moments and bounds of the finite values. Only the histogram is drawn from a sample of the steps."""
    found = []
    for name, values, (low, high, mean, std) in zip(names, pool.sample.T, pool.moments().T.tolist(), strict=True):
        figures: dict[str, Any] = {"constant": False, "bins": []}
        if math.isfinite(low):
            figures = {"least": low, "most": high, "mean": mean, "deviation": std if low < high else 0.0}
            figures |= {"constant": low == high, "bins": _bins(values[np.isfinite(values)], (low, high))}
        found.append({"name": name, **figures})
    return found


def _bins(values: np.ndarray, span: tuple[float, float]) -> list[int]:
    low, high = span
    shares = (values.astype(np.float64) - low) / (high - low) if low < high else np.full(len(values), 0.5)
    return np.bincount(np.minimum(shares * _BINS, _BINS - 1).astype(int), minlength=_BINS).tolist()


def _counted(episodes: Sequence[Episode]) -> str:
    return f"{len(episodes):,} episode{pluralize(episodes)}"
