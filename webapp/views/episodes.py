"""The episode grid and the viewer."""

from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.views.decorators.http import require_safe

from jobs.kinds.replay.spec import pending_replay
from jobs.models import Episode, Replay
from jobs.models.episodes import UNPERTURBED
from jobs.results import metrics
from jobs.storage import storage
from rollyard.recording import Recording, RecordingError
from webapp import timeline
from webapp.listings import EPISODES
from webapp.views.failure_labels import panel_context


@require_safe
def episode_page(request: HttpRequest, pk: int) -> HttpResponse:
    episode = get_object_or_404(EPISODES.records(), pk=pk)
    replay = Replay.objects.filter(episode=episode).first()
    showing_replay = replay is not None and request.GET.get("view") != "policy"
    siblings = episode.run.episodes.all()
    same_start = Episode.objects.filter(start_hash=episode.start_hash, task=episode.task).exclude(pk=pk)
    same_start = same_start.filter(UNPERTURBED | Q(perturb=episode.perturb))  # or a stress test would fill the list
    judged = metrics.METRICS[metrics.name_for(episode.run)].bounded  # else it may have no goal to fail at
    context: dict[str, Any] = {
        "episode": episode,
        "run": episode.run,
        "replay": replay,
        "showing_replay": showing_replay,
        "replay_run": None if replay else pending_replay(episode),
        "videos": videos_of(episode, replay if showing_replay else None),
        "around": _around(episode, siblings),
        "failures": _around(episode, siblings.filter(outcome__in=["failure", "error"] if judged else ["error"])),
        "judged": judged,
        "same_start": same_start.select_related("run__checkpoint").order_by("-pk")[:8] if episode.start_hash else [],
    }
    if episode.outcome == "failure":
        context |= panel_context(episode)
    context["live"] = context["replay_run"] is not None
    try:
        recording = Recording(storage().local_path(episode.path))
        context |= {"info": recording.info, "timeline": timeline.build(recording, every_frame=showing_replay)}
        context["final_frame_only"] = not showing_replay and has_final_frame_only(recording)
    except RecordingError as error:
        context["unreadable"] = str(error)
    return render(request, "episodes/episode.html", context)


def videos_of(episode: Episode, replay: Replay | None) -> dict[str, str]:
    """Camera → address."""
    route, cameras = ("replay_video", replay.cameras) if replay else ("episode_video", episode.cameras)
    return {camera: reverse(route, args=[episode.pk, camera]) for camera in cameras}


def has_final_frame_only(recording: Recording) -> bool:
    """As when its policy asks for no camera. The video then shows that frame at every step."""
    pictured = {step for steps in recording.info.frame_steps.values() for step in steps}
    return recording.info.steps > 0 and pictured == {recording.info.steps}


def _around(episode: Episode, among: QuerySet[Episode]) -> dict[str, Episode | None]:
    """Neighbours in the grid's order, which is the order of the run's work."""
    before = Q(item_id__lt=episode.item_id) if episode.item_id else Q(pk__lt=episode.pk)
    ordered = among.exclude(pk=episode.pk).order_by("item_id", "pk")
    return {"previous": ordered.filter(before).last(), "next": ordered.exclude(before).first()}
