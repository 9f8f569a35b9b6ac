"""The part of a page that says where a set of episodes succeeds, and how and why the rest fail."""

from typing import Any
from urllib.parse import urlencode

from django import template
from django.http import QueryDict
from django.urls import reverse

from jobs.models import Run
from jobs.models.episodes import NO_VALUE
from jobs.results import metrics, stage_counts, task_figures
from webapp import start_maps
from webapp.listings import EPISODES

register = template.Library()

_TASKS_SHOWN = 10  # until the reader asks for all
_FUNNELS_SHOWN = 4
_EXAMPLES = 6  # of failures that have no cause to be grouped by
_CAUSES_SHOWN = 18  # an environment may word a cause anew for every episode


@register.inclusion_tag("episodes/summary.html", takes_context=True)
def episode_summary(context: Any, run: Run, **filters: str) -> dict[str, Any]:
    """`filters` are the episode grid's, such as perturb="light:0.5". perturb="" keeps the unperturbed episodes.

    The figures and their links go through the same filters, so a link opens exactly the episodes that were counted.
    """
    query = urlencode({"row": run.pk} | {name: value or NO_VALUE for name, value in filters.items()}, safe=",:")
    episodes, metric = EPISODES.filtered(QueryDict(query)), metrics.name_for(run)
    if not (counted := stage_counts.tallies(episodes)):
        return {}
    request = context["request"]
    whole = request.GET.get("tasks") == "all"
    (overall, tasks), funnels = task_figures.figures(episodes, metric), stage_counts.funnels(counted)
    shown = dict(list(tasks.items())[: None if whole else _TASKS_SHOWN])
    successes, failures, errors = (overall.outcomes[name] for name in ("success", "failure", "error"))
    # Where returns are ranked there may be no goal, and then no episode has failed at anything.
    judged = metrics.METRICS[metric].bounded or bool(successes or funnels)
    causes = stage_counts.failure_groups(counted, "cause") if judged else []
    labels = stage_counts.failure_groups(counted, "label")
    examples = EPISODES.records().in_bulk([group.example for group in causes[:_CAUSES_SHOWN]])
    has_causes = any(group.name for group in causes)
    counts = {task: each.episode_count for task, each in shown.items()} if judged and successes + failures else {}
    # The viewer steps through all of a run's failures, whatever the filters.
    first_failure = episodes.filter(outcome="failure").first() if causes and not filters else None
    maps, fixed = start_maps.build(episodes, counts)
    return {
        "request": request,
        "grid": f"{reverse('run', args=[run.pk])}?{query}",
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
        "examples": episodes.filter(outcome="failure")[:_EXAMPLES] if causes and not has_causes else [],
        "labels": labels if any(group.name for group in labels) else [],
        "first_failure": first_failure,
        "maps": maps,
        "fixed_tasks": fixed,
    }


@register.simple_tag(takes_context=True)
def narrowed(context: Any, **filters: str | list[str]) -> str:
    """The address of those of the summary's episodes that also pass these filters."""
    given = {name: value or NO_VALUE for name, value in filters.items()}
    return f"{context['grid']}&{urlencode(given, doseq=True)}#episodes"
