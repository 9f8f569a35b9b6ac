"""The latent map's page and the data behind it."""

from typing import Any

import numpy as np
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_safe

from jobs.kinds.latents.latent_map import LatentMap
from jobs.kinds.latents.spec import maps
from jobs.models import Episode, Run
from jobs.results import leaderboard
from jobs.storage import storage
from webapp.listings import EPISODES
from webapp.queries import whole_number
from webapp.templatetags.display import colour
from webapp.views.episodes import videos_of

_NEIGHBOURS = 4


@require_safe
def latents_page(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(maps().select_related("checkpoint"), pk=pk)
    if not run.active and "HX-Request" in request.headers:  # the page that was waiting needs its scripts now
        return HttpResponse(headers={"HX-Refresh": "true"})
    if run.status in (Run.Status.FAILED, Run.Status.CANCELLED):
        return redirect("run", pk)
    sources = Run.objects.filter(pk__in=run.params["runs"]).select_related("checkpoint")
    return render(request, "results/latents.html", {"run": run, "sources": sources, "live": run.active})


@require_safe
def latents_data(request: HttpRequest, pk: int) -> JsonResponse:
    run, latent_map = _load(pk)
    points = np.asarray(latent_map.points)
    rollouts, training = points[~points["training"]], points[points["training"]]
    sources = Run.objects.select_related("checkpoint").in_bulk(run.params["runs"])
    records = Episode.objects.filter(run__in=sources).values("id", "task", "index", "outcome", "run_id")
    known = {record["id"]: record for record in records}
    paths = []
    for path in np.split(rollouts, np.flatnonzero(np.diff(rollouts["episode"])) + 1):
        if record := known.get(int(path["episode"][0])):  # one that has been deleted since is left out
            novelty = None if np.isnan(path["novelty"][0]) else _rounded(path["novelty"])
            paths.append({**record, **_xy(path), "steps": path["step"].tolist(), "novelty": novelty})
    names = {pk: {"name": _name_of(each), "colour": colour(each)} for pk, each in sources.items()}
    return JsonResponse({"episodes": paths, "training": _xy(training), "runs": names})


@require_safe
def latent_neighbours(request: HttpRequest, pk: int) -> HttpResponse:
    """The side panel for one step: its video, and the steps most like it."""
    _, latent_map = _load(pk)
    episode, step = (whole_number(request.GET.get(name, ""), f"The {name}") for name in ("episode", "step"))
    place = latent_map.locate(episode, step)
    chosen = None if place is None else _moment(latent_map, place, 0)
    if place is None or chosen is None:
        raise Http404("This map does not hold that step.")
    context: dict[str, Any] = {"chosen": chosen, "novelty": float(latent_map.points["novelty"][place])}
    context["has_training"] = not np.isnan(context["novelty"])
    for name, training in (("rollouts", False), ("training", True)):
        found = latent_map.neighbours(place, training=training, count=_NEIGHBOURS)
        context[name] = [moment for point, distance in found if (moment := _moment(latent_map, point, distance))]
    return render(request, "results/neighbours.html", context)


def _name_of(run: Run) -> str:
    which = "stress test, run" if run.spec.stresses else f"under {run.perturb}, run" if run.perturb else "run"
    return f"{leaderboard.row_name(run)} ({which} {run.pk})"


def _load(pk: int) -> tuple[Run, LatentMap]:
    run = get_object_or_404(maps(), pk=pk, status=Run.Status.SUCCEEDED)
    return run, LatentMap.load(storage().local_path(run.result["path"]))


def _moment(latent_map: LatentMap, place: int, distance: float) -> dict[str, Any] | None:
    point = latent_map.points[place]
    episode = EPISODES.records().filter(pk=int(point["episode"])).first()
    if episode is None:
        return None
    step = int(point["step"])
    seconds = (step + 0.5) * episode.run.fingerprint.get("control_dt", 0)
    return {
        "episode": episode,
        "step": step,
        "distance": distance,
        "url": reverse("episode", args=[episode.pk], query={"step": step}),
        "videos": [f"{url}#t={seconds:.4f}" for url in videos_of(episode, None).values()],
    }


def _xy(points: np.ndarray) -> dict[str, list[float]]:
    return {axis: _rounded(points[axis]) for axis in "xy"}


def _rounded(values: np.ndarray) -> list[float]:
    return np.round(values.astype(np.float64), 3).tolist()
