"""The part of a page that says where a run succeeds, and how and why it fails."""

from typing import Any
from urllib.parse import urlencode

from django import template
from django.urls import reverse

from jobs.models import Run
from jobs.models.episodes import NO_VALUE
from jobs.results import metrics, stage_counts
from jobs.results.task_figures import Summary, summary_of
from webapp import start_maps
from webapp.listings import EPISODES

register = template.Library()

_TASKS_SHOWN = 10  # until the reader asks for all
_FUNNELS_SHOWN = 4
_EXAMPLES = 6  # of failures that have no cause to be grouped by
_CAUSES_SHOWN = 18  # an environment may word a cause anew for every episode


@register.inclusion_tag("episodes/summary.html", takes_context=True)
def episode_summary(
    context: Any, run: Run, summary: Summary | None = None, *, perturb: str | None = None
) -> dict[str, Any]:
    """A page that has made the run's `summary` for its own figures passes it on, so that both tell of one moment.

    `perturb` keeps the episodes of one condition, and "" the unperturbed ones.
    """
    summary = summary or summary_of(run, perturb)
    query = {"row": run.pk} if perturb is None else {"row": run.pk, "perturb": perturb or NO_VALUE}
    if not (counted := summary.tallies):
        return {}
    episodes, request = summary.episodes.order_by(*EPISODES.default_order), context["request"]
    overall, tasks, metric = summary.overall, summary.by_task, summary.overall.metric
    funnels, whole = stage_counts.funnels(counted), request.GET.get("tasks") == "all"
    shown = dict(list(tasks.items())[: None if whole else _TASKS_SHOWN])
    successes, failures, errors = (overall.outcomes[name] for name in ("success", "failure", "error"))
    # Where returns are ranked there may be no goal, and then no episode has failed at anything.
    judged = metrics.METRICS[metric].bounded or bool(successes or funnels)
    causes = stage_counts.failure_groups(counted, "cause") if judged else []
    labels = stage_counts.failure_groups(counted, "label")
    examples = EPISODES.records().in_bulk([group.example for group in causes[:_CAUSES_SHOWN]])
    has_causes = any(group.name for group in causes)
    counts = {task: each.episode_count for task, each in shown.items()} if judged and successes + failures else {}
    first_failures = list(episodes.filter(outcome="failure")[:_EXAMPLES]) if causes else []
    maps, fixed = start_maps.build(episodes, counts)
    return {
        "request": request,
        "grid": f"{reverse('run', args=[run.pk])}?{urlencode(query, safe=',:')}",
        "metric": metric,
        "worst_first": metrics.METRICS[metric].sort,
        "judged": judged,
        "successes": successes,
        "failures": failures,
        "errors": errors,
        "tasks": list(shown.items()),
        "task_values": list(shown.values()),
        "task_count": len(tasks),
        "funnels": funnels if whole else funnels[:_FUNNELS_SHOWN],
        "funnel_count": len(funnels),
        "is_cut": not whole and (len(tasks) > _TASKS_SHOWN or len(funnels) > _FUNNELS_SHOWN),
        "unstaged": successes + failures - sum(funnel.episodes for funnel in funnels),
        "causes": [(group, examples[group.example]) for group in causes if has_causes and group.example in examples],
        "other_causes": sum(group.count for group in causes[_CAUSES_SHOWN:]),
        "examples": [] if has_causes else first_failures,
        "labels": labels if any(group.name for group in labels) else [],
        # The viewer steps through all of a run's failures, whatever their condition.
        "first_failure": first_failures[0] if first_failures and perturb is None else None,
        "maps": maps,
        "fixed_tasks": fixed,
    }


@register.simple_tag(takes_context=True)
def narrowed(context: Any, **filters: str | list[str]) -> str:
    """The address of those of the summary's episodes that also pass these filters."""
    given = {name: value or NO_VALUE for name, value in filters.items()}
    return f"{context['grid']}&{urlencode(given, doseq=True)}#episodes"
