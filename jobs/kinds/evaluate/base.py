"""What all variants of `evaluate` have in common."""

from typing import Any

from jobs.errors import BadParameters, RunFailed
from jobs.kind import P, RunKind
from jobs.kinds.common import rollouts
from jobs.models import Run
from jobs.params import field, is_url


def label_field() -> Any:
    description = "Names the model behind a ws:// address. Runs with one label share a leaderboard row."
    return field(None, title="Server label", description=description, advanced=True)


def row_name(policy: str, label: str | None) -> str:
    if label and not is_url(policy):
        raise BadParameters({"label": "Only a ws:// policy takes a label."})
    return label or policy


class Evaluation(RunKind[P]):
    """Its methods import jobs.results only when called, since SciPy would delay the start of every run."""

    title = "Evaluate"
    ranked = retries_errors = True

    def finish(self, run: Run) -> dict[str, Any]:
        counts = rollouts.tally(run)
        if counts["errors"] == counts["episodes"]:
            raise RunFailed(rollouts.only_errors(run), counts)
        return counts

    def retry_obstacle(self, run: Run) -> str | None:
        from jobs.results import leaderboard

        if run.status != Run.Status.SUCCEEDED or not (later := leaderboard.contradicted_by(run)):
            return None
        return (
            f"Run {later.pk} disagrees with run {run.pk}, so a retry would mix episodes of before and after a change. "
            f"Supersede this run, or archive run {later.pk} if that is the mistake."
        )

    def page_context(self, run: Run) -> dict[str, Any]:
        """Its own figures, and its leaderboard row where reruns have a bearing on it."""
        from jobs.results import comparison, leaderboard, rules

        if not run.fingerprint:
            return {}
        kin = leaderboard.kin_of(run) if run.status == Run.Status.SUCCEEDED else []
        (row,) = comparison.rows_of([run])
        rows = leaderboard.make_rows(kin, row.metric) if len(kin) > 1 else []
        pooled = next((each for each in rows if run in each.runs), None)
        return {"row": row, "pooled": pooled, "departures": list(rules.of_runs([run]).values()), "errors": None}
