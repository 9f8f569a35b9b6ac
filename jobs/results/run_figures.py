"""An evaluation's own figures, for its page and for the API."""

from collections.abc import Sequence
from typing import Any

from jobs.models import Run
from jobs.results import comparison, leaderboard, metrics, reruns, rounding
from jobs.results.leaderboard import Row

_MANY_OUT_OF_BOUNDS = 0.05  # a share of the actions


def figures_of(run: Run) -> dict[str, Any]:
    """The figures over the episodes that it has so far, on any split.

    A mean return leaves out the errors, and has no interval for one episode. `value` is None if nothing is left.
    """
    if not run.fingerprint:  # no episode has got as far as its initial state
        errors = run.episodes.filter(outcome="error", sample=0).count()
        metric = metrics.name_for(run)
        return {"metric": metric, "value": None, "interval": None, "episodes": errors, "successes": 0, "errors": errors}
    (row,) = comparison.rows_of([run])
    return {
        "metric": row.metric,
        "value": row.value,
        "interval": row.interval,
        "episodes": row.episode_count,
        "successes": row.successes,
        "errors": row.errors,
    }


def warnings_of(run: Run) -> list[str]:
    """What somebody who sees only the run's figures would miss, in whole sentences."""
    if not run.fingerprint:
        return []
    (own,), found = comparison.rows_of([run]), []
    if run.perturb:
        found.append(f"It ran under {run.perturb}, so no leaderboard counts it.")
    if own.out_of_bounds >= _MANY_OUT_OF_BOUNDS:
        share = rounding.percentage(own.out_of_bounds, 0)
        found.append(f"{share}% of the actions lay far out of bounds, and were clipped. Check their scale and units.")
    rows = leaderboard.rows_around(run)
    for place, pooled in enumerate(rows):
        if run in pooled.runs and pooled.held_back:
            earlier = [each for row in rows[:place] for each in row.runs]
            apart = f"The leaderboard does not rank this result, because it disagrees with {reruns.named(earlier)}."
            found.append(f"{apart} {_advice(run, earlier)}")
        elif run in pooled.runs and (warning := uncounted(own, pooled)):
            found.append(warning)
    return found


def uncounted(own: Row, pooled: Row) -> str:
    """Says so if a run's leaderboard row counts an earlier run's results where the run's own are different."""
    metric = metrics.METRICS[own.metric]
    pairs = reruns.shared_evidence(pooled.results, own.results, metric)
    if not (unlike := sum(not metric.same(metric.value(first), metric.value(later)) for first, later in pairs)):
        return ""
    earlier = pooled.runs[: pooled.runs.index(own.run)]
    return (
        f"The leaderboard does not count this result on {unlike} of its {own.episode_count} episodes, which went "
        f"differently in {reruns.named(earlier)}: a row keeps each episode's first result. {_advice(own.run, earlier)}"
    )


def _advice(run: Run, earlier: Sequence[Run]) -> str:
    rename = "evaluate it under another name, or " if run.tunnel_id else ""
    return f"If the policy has changed, {rename}archive {reruns.named(earlier)}."
