"""Overlaying stress tests, and watching a condition's episodes beside the control's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST, require_safe

from jobs.kinds.stress import charts, grid, overlays, retraining
from jobs.kinds.stress.overlays import Column
from jobs.kinds.stress.planning import conditions_of
from jobs.kinds.stress.tables import StressTable
from jobs.models import Episode, Run
from jobs.results import metrics
from jobs.storage import storage
from rollyard.recording import Recording
from webapp import timeline
from webapp.access import member
from webapp.listings import RUNS
from webapp.queries import ids, whole_number
from webapp.templatetags.display import PALETTE_SIZE, colour, series_colour
from webapp.views.compare import players_of
from webapp.views.problems import refusal_as_message

_PAIRS_LISTED = 200


@require_safe
def overlay_page(request: HttpRequest) -> HttpResponse:
    chosen = list(dict.fromkeys(ids(request.GET.getlist("run"), "A run")))
    found = RUNS.records().in_bulk(chosen)
    gone = [f"There is no run {pk}." for pk in chosen if pk not in found]
    if problem := gone[0] if gone else overlays.obstacle([found[pk] for pk in chosen]):
        messages.error(request, problem)
        return redirect("runs")
    columns = _told_apart(overlays.columns_of([found[pk] for pk in chosen]))
    rivals = [run for run in overlays.rivals_of(columns[0].run) if run.pk not in chosen]
    context = {
        "chosen": chosen,
        "table": StressTable(columns),
        "metric": columns[0].result.metric,
        "factor_charts": charts.by_factor(columns),
        "rivals": rivals if len(chosen) < overlays.MOST_AT_ONCE else [],
    }
    return render(request, "stress/overlay.html", context)


def _told_apart(columns: Sequence[Column]) -> list[Column]:
    """Each keeps its policy's colour, unless an earlier one has that."""
    own = [colour(column.run) for column in columns]
    spare = (each for each in map(series_colour, range(PALETTE_SIZE)) if each not in own)
    return [
        replace(column, colour=next(spare) if own[place] in own[:place] else own[place])
        for place, column in enumerate(columns)
    ]


@require_POST
def retrain(request: HttpRequest, pk: int) -> HttpResponse:
    test = get_object_or_404(Run.stress_tests(), pk=pk)
    with refusal_as_message(request):
        return redirect(
            "group", retraining.launch_retraining(test, request.POST.get("perturb", ""), member(request)).pk
        )
    return redirect("run", pk)


@require_safe
def pairs_page(request: HttpRequest, pk: int) -> HttpResponse:
    run, perturb = get_object_or_404(Run.stress_tests(), pk=pk), request.GET.get("perturb", "")
    if perturb not in conditions_of(run):
        raise Http404(f"Run {pk} has no such condition.")
    pairs, flipped = _pairs(run, perturb)
    place = min(whole_number(request.GET.get("scene", "0"), "The episode's position"), len(pairs) - 1)
    first = max(0, place - _PAIRS_LISTED // 2)
    context = {"run": run, "perturb": perturb, "phrase": grid.phrase(perturb), "metric": metrics.name_for(run)}
    context |= {"place": place, "count": len(pairs), "flipped": flipped, "same_start": True}
    context["listed"] = list(enumerate(pairs[first : first + _PAIRS_LISTED], first))
    if pairs:
        context |= _shown([get_object_or_404(Episode, pk=each.id) for each in pairs[place]])
    return render(request, "stress/pairs.html", context)


def _pairs(run: Run, perturb: str) -> tuple[list[tuple[Any, Any]], int]:
    """The worst losses come first, then gains, errors and ties. Also returns how many are losses or gains."""
    metric, columns = (
        metrics.METRICS[metrics.name_for(run)],
        ("id", "task", "index", "outcome", "score", "total_reward"),
    )
    control, perturbed = (
        {(row.task, row.index): row for row in run.episodes.filter(perturb=each).values_list(*columns, named=True)}
        for each in ("", perturb)
    )

    def rank(before: Any, after: Any) -> tuple[int, float]:
        if any(each.outcome == "error" or not metric.has_value(each) for each in (before, after)):
            return 2, 0
        if metric.same(metric.value(before), metric.value(after)):
            return 3, 0
        loss = metric.value(before) - metric.value(after)
        return int(loss < 0), -abs(loss)

    ranked = sorted((rank(control[key], perturbed[key]), key) for key in control.keys() & perturbed.keys())
    return [(control[key], perturbed[key]) for _, key in ranked], sum(group < 2 for (group, _), _ in ranked)


def _shown(pair: Sequence[Episode]) -> dict[str, Any]:
    named = [(episode.perturb or "Control", episode) for episode in pair]
    sides = [{"name": name, "prompt": None} | player for (name, _), player in zip(named, players_of(pair), strict=True)]
    if "error" not in (clock := timeline.side_by_side(named)):
        prompts = [Recording(storage().local_path(episode.path)).info.prompt for episode in pair]
        if len(set(prompts)) > 1:
            sides = [side | {"prompt": prompt} for side, prompt in zip(sides, prompts, strict=True)]
    same_start = len({episode.start_hash for episode in pair} - {""}) < 2
    return {"sides": sides, "clock": clock, "same_start": same_start}
