"""Which runs of one policy may be pooled: those whose episodes agree."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jobs.models import Run
from jobs.results import rounding, scenes, statistics
from jobs.results.scenes import Result, SceneKey, Scenes
from policies.checks import SERVER_METADATA, Waiver

# Runs on other episodes are tested strictly, because adding seeds is routine and each would risk a false alarm.
_ALPHA_UNPAIRED = 0.001


@dataclass
class Pool:
    runs: list[Run]
    scenes: dict[SceneKey, Result]
    disagreements: list[str] = field(default_factory=list)  # with the policy's other pools, in whole sentences


def pools(runs: Sequence[Run], by_run: Mapping[int, Scenes], metric: str) -> list[Pool]:
    """The earliest first. A run joins the latest pool that it agrees with, since what changed has likely stayed."""
    found: list[Pool] = []
    for run in runs:
        causes = []
        for pool in sorted(found, key=lambda pool: -pool.runs[-1].pk):
            if not (cause := _disagreement(run, pool, by_run, metric)):
                pool.runs.append(run)
                pool.scenes = scenes.pool([pool.scenes, by_run[run.pk]])
                break
            causes.append((pool, f"Run {run.pk} disagrees with {_named(pool.runs)}: {cause}."))
        else:
            found.append(Pool([run], dict(by_run[run.pk]), [sentence for _, sentence in causes]))
            for pool, sentence in causes:
                pool.disagreements.append(sentence)
    return found


def _disagreement(run: Run, pool: Pool, by_run: Mapping[int, Scenes], metric: str) -> str | None:
    own = by_run[run.pk]
    for earlier in pool.runs:
        if _metadata_changed(run, earlier):
            return "the server's metadata changed between them"
        if _must_repeat(run, earlier):
            pairs = _pairs(by_run[earlier.pk], own)
            if unlike := sum(not _same(before, after) for before, after in pairs):
                return (
                    f"{unlike} of the {len(pairs)} episodes that they share went differently, though both are "
                    "repeatable and ran on the same kind of device and renderer"
                )
    if pairs := _pairs(pool.scenes, own):
        before, after = (np.array([result.value(metric) for result in side]) for side in zip(*pairs, strict=True))
        if scenes.paired_test(after - before, metric) < statistics.ALPHA:
            return f"on the {len(pairs)} episodes that they share, {_change(before, after, metric)}"
    before, after = (
        np.array([result.value(metric) for result in side.values() if result.outcome != "error"])
        for side in (pool.scenes, own)
    )
    if len(pairs) < min(len(before), len(after)) and statistics.unpaired_bound(before, after) < _ALPHA_UNPAIRED:
        return f"over their {len(after)} and {len(before)} episodes, {_change(before, after, metric)}"
    return None


def _metadata_changed(run: Run, earlier: Run) -> bool:
    """A run waives this check where the metadata always changes, and its row could else never be completed."""
    if None in (run.server_metadata, earlier.server_metadata) or run.server_metadata == earlier.server_metadata:
        return False
    return not Waiver.of(run.params.get("ignore_mismatch")).covers(SERVER_METADATA)


def _must_repeat(one: Run, other: Run) -> bool:
    """Where a run had several kinds of platform, nothing says which of them an episode had."""
    return one.repeatable and other.repeatable and len(one.platforms) == 1 and one.platforms == other.platforms


def _pairs(before: Scenes, after: Scenes) -> list[tuple[Result, Result]]:
    """An error says nothing of what the policy would have done."""
    both = ((before[key], result) for key, result in after.items() if key in before)
    return [pair for pair in both if "error" not in (pair[0].outcome, pair[1].outcome)]


def _same(one: Result, other: Result) -> bool:
    ended_alike = (one.outcome, one.steps) == (other.outcome, other.steps)
    return (
        ended_alike and scenes.same_start(one, other) and math.isclose(one.score or 0, other.score or 0, abs_tol=1e-6)
    )


def _change(before: np.ndarray, after: np.ndarray, metric: str) -> str:
    old, new = (
        f"{rounding.percentage(side.mean(), 0)}%" if metric == scenes.SUCCESS else rounding.fixed(side.mean(), 2)
        for side in (before, after)
    )
    return f"{metric} went from {old} to {new}, which chance does not explain"


def _named(runs: Sequence[Run]) -> str:
    return f"run {runs[0].pk}" if len(runs) == 1 else f"runs {', '.join(str(run.pk) for run in runs)}"
