"""The overview and the workers page."""

from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST, require_safe

from jobs.launch.demo import queue_demo
from jobs.models import Episode, Run, SlurmPool, Worker
from jobs.processes.hardware import cuda_id, rendering_problems
from jobs.results import cached_boards
from webapp.access import member, needs
from webapp.listings import RUNS
from webapp.models import Role

_FAULT_SHOWN_FOR = timedelta(days=1)
_IDLE_MEGABYTES = 1024  # what a driver or a desktop may hold of a GPU


@require_safe
def overview(request: HttpRequest) -> HttpResponse:
    runs = RUNS.records().filter(archived=False)
    active = list(runs.filter(status__in=Run.ACTIVE).order_by("-status", "pk")[:8])
    evaluations = Run.evaluations().filter(archived=False, split="test").exclude(fingerprint={})
    latest = evaluations.defer("preflight").order_by("-pk").first()
    boards = cached_boards.boards(latest.benchmark) if latest and latest.benchmark else []
    context = {
        "runs": active + list(runs.exclude(status__in=Run.ACTIVE).order_by("-pk")[: 8 - len(active)]),
        "live": bool(active),
        "no_workers": bool(active) and not (Worker.online().exists() or SlurmPool.supply_workers()),
        "episodes": _latest_episodes(),
        "benchmark": latest and latest.benchmark,
        "board": boards[0] if boards else None,
        "best": cached_boards.with_runs(boards[0].rows[:6]) if boards else [],
    }
    return render(request, "overview.html", context)


def _latest_episodes() -> list[Episode]:
    """The newest of each run and task first, for variety, and then the newest of the rest."""
    recent = Episode.objects.filter(run__archived=False).order_by("-pk").values_list("pk", "run_id", "task")[:500]
    firsts = {(run_id, task): pk for pk, run_id, task in reversed(recent)}
    chosen = list(dict.fromkeys([*sorted(firsts.values(), reverse=True), *(pk for pk, _, _ in recent)]))[:6]
    return list(Episode.objects.filter(pk__in=chosen).select_related("run__checkpoint").order_by("-pk"))


@require_POST
def start_demo(request: HttpRequest) -> HttpResponse:
    if queue_demo(member(request)) is None:
        messages.info(request, "This home already has the demo's dataset or checkpoint.")
    return redirect("home")


@require_safe
def workers(request: HttpRequest) -> HttpResponse:
    active = list(RUNS.records().filter(status__in=Run.ACTIVE).order_by("-status", "-priority", "pk")[:200])
    by_id = {run.pk: run for run in active}
    online = [_presented(worker, by_id) for worker in Worker.online().order_by("name")]
    return render(
        request,
        "workers.html",
        {"online": online, "has_gpus": any(each["gpus"] for each in online), "runs": active, "live": True},
    )


def _presented(worker: Worker, runs: dict[int, Run]) -> dict[str, Any]:
    gpus = [
        {
            **gpu,
            "run_ids": sorted({pk for pk, ids in worker.placements if cuda_id(gpu) in ids}),
            "is_held": gpu.get("used_by_others", 0) > _IDLE_MEGABYTES,
        }
        for gpu in worker.gpus
    ]
    is_recent = worker.fault_at and worker.fault_at >= max(worker.started_at, timezone.now() - _FAULT_SHOWN_FOR)
    return {
        "worker": worker,
        "runs": [runs[pk] for pk in dict.fromkeys(worker.run_ids) if pk in runs],
        "gpus": gpus,
        "rendering_problems": rendering_problems(worker.gpus),
        "fault": worker.fault if is_recent else "",
    }


@needs(Role.ADMINISTRATOR)
@require_POST
def drain(request: HttpRequest, pk: int) -> HttpResponse:
    Worker.objects.filter(pk=pk).update(draining=request.POST.get("action") == "drain")
    return redirect("workers")
