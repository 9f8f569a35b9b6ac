"""Videos, pictures and downloads."""

from django.http import Http404, HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_safe

from jobs.kinds.exporting.spec import Export
from jobs.models import Checkpoint, Dataset, Episode, Replay, Run
from jobs.storage import storage
from rollyard import recording
from webapp import archives
from webapp.listings import EPISODES
from webapp.ranges import serve_file


@require_safe
def episode_video(request: HttpRequest, pk: int, camera: str) -> HttpResponseBase:
    episode = get_object_or_404(Episode, pk=pk)
    return _video(request, episode.path, camera, episode.cameras)


@require_safe
def replay_video(request: HttpRequest, pk: int, camera: str) -> HttpResponseBase:
    replay = get_object_or_404(Replay, episode_id=pk)
    return _video(request, replay.path, camera, replay.cameras)


@require_safe
def episode_poster(request: HttpRequest, pk: int) -> HttpResponseBase:
    folder = get_object_or_404(Episode, pk=pk).path
    return serve_file(request, storage().local_file(f"{folder}/{recording.POSTER_FILE}"), "image/jpeg")


@require_safe
def episode_download(request: HttpRequest, pk: int) -> HttpResponseBase:
    name = archives.episode_name(get_object_or_404(Episode, pk=pk))
    return archives.zip_response(name, archives.episode_entries(Episode.objects.filter(pk=pk), name))


@require_safe
def episodes_download(request: HttpRequest) -> HttpResponseBase:
    episodes = EPISODES.chosen(request.GET)
    if not episodes.exists():
        raise Http404("No episode matches these filters.")
    return archives.zip_response("episodes", archives.episode_entries(episodes, "Episodes"))


@require_safe
def run_download(request: HttpRequest, pk: int) -> HttpResponseBase:
    run = get_object_or_404(Run, pk=pk)
    return archives.zip_response(f"run-{run.pk}-{run.title}", archives.run_entries(run))


@require_safe
def dataset_download(request: HttpRequest, pk: int) -> HttpResponseBase:
    dataset = get_object_or_404(Dataset, pk=pk)
    return archives.zip_response(dataset.name, archives.episode_entries(dataset.ordered_episodes(), dataset.name))


@require_safe
def checkpoint_download(request: HttpRequest, pk: int) -> HttpResponseBase:
    checkpoint = get_object_or_404(Checkpoint, pk=pk)
    return archives.zip_response(checkpoint.name, archives.checkpoint_entries(checkpoint))


@require_safe
def export_download(request: HttpRequest, pk: int) -> HttpResponseBase:
    run = get_object_or_404(Run, pk=pk)
    if not isinstance(run.spec, Export):
        raise Http404(f"Run {pk} is not an export.")
    if run.status != Run.Status.SUCCEEDED:
        raise Http404(f"Run {pk} has no export: its status is '{run.status}'.")
    if not (entries := list(archives.folder_entries(run.result["folder"]))):
        raise Http404(f"The files of run {pk} are missing from storage. Clone the run to write them again.")
    return archives.zip_response(run.title.removeprefix("Export "), entries)


def _video(request: HttpRequest, path: str, camera: str, cameras: list[str]) -> HttpResponseBase:
    if camera not in cameras:
        raise Http404(f"There is no video of the camera '{camera}'.")
    video = storage().local_file(f"{path}/{recording.video_file(camera)}")
    if not video.exists():  # imported frames that a browser can play have no copy
        video = storage().local_file(f"{path}/{recording.frames_file(camera)}")
    return serve_file(request, video, "video/mp4")
