"""Runs and groups of runs."""

from collections import Counter
from typing import Any

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST, require_safe

from jobs.catalog.devices import devices_of
from jobs.kind import kinds_that, run_kinds, template_of
from jobs.kinds.stress import overlays
from jobs.models import Group, Run, SlurmPool, Worker
from jobs.queue import lifecycle
from jobs.results import comparison, episode_results
from webapp import figures
from webapp.listings import EPISODES, RUNS
from webapp.metric_charts import PAGE_SIZE
from webapp.queries import ids, whole_number
from webapp.views.problems import refusal_as_message

_LOG_LINES_SHOWN = 300
_MAX_CURVES = 20
_OBSTACLES_SHOWN = 5
_STOPPED = (Run.Status.FAILED, Run.Status.CANCELLED)


@require_safe
def run_list(request: HttpRequest) -> HttpResponse:
    listing = RUNS.context(request.GET)
    live = any(run.active for run in listing["page"])
    return render(request, "runs/list.html", {"list": listing, "live": live})


@require_safe
def run_page(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(RUNS.records().defer(None), pk=pk)
    kind = run_kinds.loaded().get(run.kind)
    log = list(run.log.order_by("-pk")[: _LOG_LINES_SHOWN + 1])
    obstacle = lifecycle.retry_obstacle(run)
    context: dict[str, Any] = {
        "run": run,
        "live": run.active,
        "no_workers": run.status == Run.Status.QUEUED and not (Worker.online().exists() or SlurmPool.supply_workers()),
        "can_retry": obstacle is None,
        "retry_obstacle": obstacle if run.status in _STOPPED or run.result.get("errors") else None,
        "can_clone": kind is not None and kind.in_menu and not (run.tunnel_id or run.policy_is_elsewhere),
        "log": log[:_LOG_LINES_SHOWN],
        "log_is_cut": len(log) > _LOG_LINES_SHOWN,
        "devices": devices_of(run),
        "parameters": _parameters(run),
        "waiting": run.waiting_for(),
        "dataset": run.datasets.order_by("pk").last(),
        "usual_benchmark": run.benchmark or (run.dataset and run.dataset.run and run.dataset.run.benchmark) or "",
        "checks": sorted(
            run.preflight, key=lambda check: ["mismatch", "suspect", "unchecked", "ok"].index(check["verdict"])
        ),
        "check_counts": Counter(check["verdict"] for check in run.preflight),
    }
    if run.benchmark is not None:
        context["list"] = EPISODES.context(request.GET, {"run": run.pk})
        context["has_latents"] = run.episodes.filter(has_latents=True).exists()
        context["out_of_bounds"] = episode_results.out_of_bounds(run.pk).first()
        context["errors"] = run.episodes.filter(outcome="error").count()
    return render(request, template_of(run.spec, "page.html", "runs/run.html"), context | run.spec.page_context(run))


def _parameters(run: Run) -> dict[str, Any]:
    """In their model's order, which PostgreSQL does not keep."""
    declared = model.model_fields if (model := getattr(run.spec, "params", None)) else ()
    ordered = {name: run.params[name] for name in (*declared, *run.params) if name in run.params}
    return ordered | {"GPUs": run.gpus or None, "GPU memory": run.gpu_memory and f"{run.gpu_memory:g} GB"}


@require_POST
def run_action(request: HttpRequest, pk: int, action: str) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk)
    with refusal_as_message(request):
        (lifecycle.cancel if action == "cancel" else lifecycle.retry)(run)
    return redirect("run", pk)


@require_POST
def run_priority(request: HttpRequest, pk: int) -> HttpResponse:
    if (priority := Run.PRIORITIES.get(request.POST.get("priority", ""))) is None:
        raise BadRequest(f"The priority is one of: {', '.join(Run.PRIORITIES)}.")
    Run.objects.filter(pk=pk).update(priority=priority)
    return redirect("run", pk)


@require_safe
def group_page(request: HttpRequest, pk: int) -> HttpResponse:
    group = get_object_or_404(Group, pk=pk)
    runs = list(RUNS.records().filter(group=group).order_by("pk"))
    results = [run for run in runs if run.spec.ranked and run.status == Run.Status.SUCCEEDED]
    stress_tests = [run for run in runs if run.spec.stresses and run.status == Run.Status.SUCCEEDED]
    context = {
        "stress_tests": stress_tests,
        "can_overlay": overlays.obstacle(stress_tests) is None,
        "group": group,
        "runs": runs,
        "live": any(run.active for run in runs),
        "progress": sum(run.progress for run in runs) / max(1, len(runs)),
        "counts": dict(Counter(run.status for run in runs)),
        "can_retry": any(run.status in _STOPPED or lifecycle.retry_obstacle(run) is None for run in runs),
        "results": results,
        "sweeps_delay": len({run.params.get("delay") for run in runs if run.spec.ranked}) > 1,
        "comparable": 2 <= len(results) <= comparison.MOST_AT_ONCE and len({run.benchmark_id for run in results}) == 1,
        "benchmarks": dict.fromkeys(run.benchmark for run in results if run.split == "test" and not run.perturb),
    }
    return render(request, "runs/group.html", context)


@require_safe
def group_charts(request: HttpRequest, pk: int) -> JsonResponse:
    runs = Run.evaluations().filter(group=get_object_or_404(Group, pk=pk)).select_related("benchmark", "checkpoint")
    return JsonResponse(figures.delay_charts(list(runs.order_by("pk"))))


@require_POST
def group_action(request: HttpRequest, pk: int, action: str) -> HttpResponse:
    runs = get_object_or_404(Group, pk=pk).runs.all()
    if action == "cancel":
        lifecycle.cancel_all(runs)
    else:
        lifecycle.retry_all(runs)
        for obstacle in lifecycle.retry_obstacles(runs)[:_OBSTACLES_SHOWN]:
            messages.error(request, obstacle)
    return redirect("group", pk)


@require_safe
def curves_page(request: HttpRequest) -> HttpResponse:
    recent = list(
        Run.objects.filter(kind__in=kinds_that(lambda kind: kind.curves), archived=False).order_by("-pk")[:30]
    )
    runs = _curve_runs(request) if "run" in request.GET else recent[:4]
    offered = sorted({*recent, *runs}, key=lambda run: -run.pk)
    return render(request, "runs/curves.html", {"runs": runs, "offered": offered})


@require_safe
def curves_data(request: HttpRequest) -> JsonResponse:
    limit = whole_number(request.GET.get("limit", str(PAGE_SIZE)), "The limit")
    return JsonResponse(figures.training_charts(_curve_runs(request), request.GET.get("metric", ""), limit))


def _curve_runs(request: HttpRequest) -> list[Run]:
    chosen = ids(request.GET.getlist("run"), "A run")
    if len(chosen) > _MAX_CURVES:
        raise BadRequest(f"At most {_MAX_CURVES} runs can be drawn together.")
    return list(Run.objects.filter(pk__in=chosen, kind__in=kinds_that(lambda kind: kind.curves)).order_by("pk"))
