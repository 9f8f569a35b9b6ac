"""What all variants of `evaluate` have in common."""

from typing import Annotated, Any

from django.db.models import Avg

from jobs.errors import BadParameters, RunFailed
from jobs.kind import P, RunKind
from jobs.kinds.common import rollouts
from jobs.models import Benchmark, Run
from jobs.params import NewName, field, is_url
from jobs.results import episode_errors

_LABEL_HELP = "Names the model behind a ws:// address. Runs with one label share a leaderboard row."
ServerLabel = Annotated[NewName | None, field(title="Server label", description=_LABEL_HELP, advanced=True)]


def row_name(policy: str, label: str | None) -> str:
    if label and not is_url(policy):
        raise BadParameters({"label": "Only a ws:// policy takes a label."})
    return label or policy


def external_run_fields(benchmark: Benchmark, policy: str) -> dict[str, Any]:
    return {"benchmark": benchmark, "policy": policy, "split": "test", "repeatable": False}


class Evaluation(RunKind[P]):
    """Its methods import the statistics only when called, since SciPy would delay the start of every run."""

    title = "Evaluate"
    ranked = evaluates = retries_errors = True

    def finish(self, run: Run) -> dict[str, Any]:
        counts = rollouts.tally(run.episodes.all())
        if counts["errors"] == counts["episodes"]:
            raise RunFailed(rollouts.only_errors(run), counts)
        return counts | run.episodes.filter(sample=0).aggregate(mean_return=Avg("total_reward"))

    def retry_obstacle(self, run: Run) -> str | None:
        from jobs.results import leaderboard

        if run.status != Run.Status.SUCCEEDED or not (later := leaderboard.contradicted_by(run)):
            return None
        return (
            f"Run {later.pk} disagrees with run {run.pk}, so a retry would mix episodes of before and after a change. "
            f"Supersede this run, or archive run {later.pk} if that is the mistake."
        )

    def page_context(self, run: Run) -> dict[str, Any]:
        """The run's own figures, and its whole leaderboard row if other runs are pooled with it."""
        from jobs.results import comparison, leaderboard, metrics, rules, run_figures, task_figures

        context = episode_errors.page_context(run, run.episodes.filter(outcome="error").count())
        if not run.fingerprint:
            return context
        reruns = leaderboard.reruns_of(run) if run.status == Run.Status.SUCCEEDED else []
        summary = context["summary"] = task_figures.summary_of(run)
        row, by_task = summary.overall, summary.by_task
        counts = {each.episode_count for each in by_task.values()}
        is_even = len(counts) == 1 and set(run.fingerprint.get("tasks", ())) <= set(by_task)
        context["partial"] = run.status != Run.Status.SUCCEEDED or not is_even
        rows = leaderboard.make_rows(reruns, row.metric) if len(reruns) > 1 else []
        pooled = next((each for each in rows if run in each.runs), None)
        context["returns"] = not metrics.METRICS[row.metric].bounded
        context["uncounted"] = pooled and run_figures.uncounted(comparison.rows_of([run])[0], pooled)
        context["control"] = comparison.control_of(run)
        departures = list(rules.of_runs([run]).values())
        return context | {"row": row, "pooled": pooled, "departures": departures, "errors": None}
