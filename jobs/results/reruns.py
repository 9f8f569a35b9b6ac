"""Which runs of one policy may be pooled: those whose episodes agree."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jobs.models import Run
from jobs.results import episode_results, platforms, statistics
from jobs.results.episode_results import Result, ResultKey, Results
from jobs.results.metrics import METRICS, Metric
from policies.serving.metadata import changes

# The unpaired test is strict, because adding seeds is routine and each one risks a false alarm. It is less strict once
# a shared episode has changed its result, or else a smoke test could never disagree with the full run that follows it.
_ALPHA_UNPAIRED, _ALPHA_AFTER_A_CHANGE = 0.001, 0.01
_SAME_SCORE = 1e-6


@dataclass
class Pool:
    runs: list[Run]
    results: dict[ResultKey, Result]
    disagreements: list[str] = field(default_factory=list)  # with the policy's other pools, in whole sentences


def pools(runs: Sequence[Run], by_run: Mapping[int, Results], metric: str) -> list[Pool]:
    """The earliest first. A run joins the latest pool that it agrees with, since what changed has likely stayed."""
    found: list[Pool] = []
    for run in sorted(runs, key=episode_results.seniority):
        causes = []
        for pool in sorted(found, key=lambda pool: episode_results.seniority(pool.runs[-1]), reverse=True):
            if not (cause := _disagreement(run, pool, by_run, METRICS[metric])):
                pool.runs.append(run)
                pool.results = episode_results.pool([pool.results, by_run[run.pk]])
                break
            causes.append((pool, f"Run {run.pk} disagrees with {named(pool.runs)}: {cause}."))
        else:
            found.append(Pool([run], dict(by_run[run.pk]), [sentence for _, sentence in causes]))
            for pool, sentence in causes:
                pool.disagreements.append(sentence)
    return found


def variation(pool: Pool, by_run: Mapping[int, Results], metric: str) -> str:
    """A phrase, if the pooled runs have different results on an episode. Chance may do that, but so may a new model."""
    if len(pool.runs) == 1:
        return ""
    rules, values = METRICS[metric], defaultdict(list)
    for run in pool.runs:
        for key, result in by_run[run.pk].items():
            if _is_evidence(result, rules):
                values[key].append(rules.value(result))
    shared = [each for each in values.values() if len(each) > 1]
    if not (unlike := sum(not rules.same(max(each), min(each)) for each in shared)):
        return ""
    episodes, differ = "episode" if len(shared) == 1 else "episodes", "differs" if unlike == 1 else "differ"
    return f"pools {named(pool.runs)}; {unlike} of {len(shared)} shared {episodes} {differ}"


def _disagreement(run: Run, pool: Pool, by_run: Mapping[int, Results], metric: Metric) -> str | None:
    own = by_run[run.pk]
    for earlier in pool.runs:
        if _metadata_changed(run, earlier):
            return "the server's metadata changed between them"
        if _must_repeat(run, earlier):
            pairs = shared_evidence(by_run[earlier.pk], own, metric)
            if unlike := sum(not _same(before, after, metric) for before, after in pairs):
                return (
                    f"{unlike} of the {len(pairs)} episodes that they share went differently, though both are "
                    "repeatable and ran on the same kind of device and renderer"
                )
    alpha = _ALPHA_UNPAIRED
    if pairs := shared_evidence(pool.results, own, metric):
        before, after = (np.array([metric.value(result) for result in side]) for side in zip(*pairs, strict=True))
        if metric.paired_test(after - before) < statistics.ALPHA:
            return f"on the {len(pairs)} episodes that they share, {_change(before, after, metric)}"
        if not all(map(metric.same, before, after)):
            alpha = _ALPHA_AFTER_A_CHANGE
    old, new = _by_task(pool.results, metric), _by_task(own, metric)
    if strata := [(old[task], new[task]) for task in sorted(old.keys() & new.keys())]:
        before, after = (np.concatenate(side) for side in zip(*strata, strict=True))
        if len(pairs) < max(len(before), len(after)) and statistics.unpaired_test(strata) < alpha:
            return f"over their {len(after)} and {len(before)} episodes, {_change(before, after, metric)}"
    return None


def _by_task(results: Results, metric: Metric) -> dict[str, np.ndarray]:
    """Errors may leave two runs with different shares of an easy task, so tasks are not mixed."""
    values = defaultdict(list)
    for (task, *_), result in results.items():
        if _is_evidence(result, metric):
            values[task].append(metric.value(result))
    return {task: np.array(each) for task, each in values.items()}


def _metadata_changed(run: Run, earlier: Run) -> bool:
    if run.server_metadata is None or earlier.server_metadata is None:
        return False
    return bool(changes(earlier.server_metadata, run.server_metadata))


def _must_repeat(one: Run, other: Run) -> bool:
    both_exact = all(run.repeatable and _on_one_known_platform(run) for run in (one, other))
    return both_exact and one.platforms == other.platforms


def _on_one_known_platform(run: Run) -> bool:
    """With several platforms, nothing records which one ran an episode. An external server's platform is unknown."""
    return len(run.platforms) == 1 and run.platforms != [platforms.UNKNOWN] and not run.server_address


def _is_evidence(result: Result, metric: Metric) -> bool:
    """An error says nothing of what the policy would have done."""
    return result.outcome != "error" and metric.has_value(result)


def shared_evidence(before: Results, after: Results, metric: Metric) -> list[tuple[Result, Result]]:
    both = ((before[key], result) for key, result in after.items() if key in before)
    return [pair for pair in both if all(_is_evidence(result, metric) for result in pair)]


def _same(one: Result, other: Result, metric: Metric) -> bool:
    ended_alike = (one.outcome, one.steps) == (other.outcome, other.steps)
    scored_alike = math.isclose(one.score or 0, other.score or 0, abs_tol=_SAME_SCORE)
    valued_alike = metric.same(metric.value(one), metric.value(other))
    return ended_alike and scored_alike and valued_alike and episode_results.same_start(one, other)


def _change(before: np.ndarray, after: np.ndarray, metric: Metric) -> str:
    old, new = (metric.text(metric.mean(side)) for side in (before, after))
    return f"{metric.name} went from {old} to {new}, which chance does not explain"


def named(runs: Sequence[Run]) -> str:
    *others, last = (str(run.pk) for run in runs)
    return f"runs {', '.join(others)} and {last}" if others else f"run {last}"
