"""An evaluation's own figures, for its page and for the API."""

from typing import Any

from jobs.models import Run
from jobs.results import comparison, episode_results


def figures_of(run: Run) -> dict[str, Any]:
    """The figures over the episodes that it has so far, on any split. `value` and `interval` may be None."""
    if not run.fingerprint:  # no episode has got as far as its initial state
        errors = run.episodes.filter(outcome="error", sample=0).count()
        metric = run.benchmark.metric if run.benchmark else episode_results.SUCCESS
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
