"""An evaluation's own figures, for its page and for the API."""

from typing import Any

from jobs.models import Run
from jobs.results import comparison, metrics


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
