"""Recordings, file by file, for a client that keeps them in a cache."""

import hashlib
import re
from datetime import datetime
from typing import Annotated, Any

from django.http import Http404, HttpRequest, HttpResponseBase
from ninja import Field, Router

from jobs.catalog import outputs
from jobs.errors import Refused
from jobs.models import Dataset, Episode, Output
from jobs.storage import storage
from rollyard.recording import FILE_NAME
from webapp.api.schemas import DatasetRecordingsOut, Problem
from webapp.ranges import serve_file

router = Router()


def recording_key(path: str, created_at: datetime) -> str:
    """Names one recording for good. Its id would not: another home, or a restored one, gives that to another."""
    return hashlib.sha256(f"{path} {created_at.isoformat()}".encode()).hexdigest()[:32]


@router.get("recordings", response={200: DatasetRecordingsOut, 409: Problem, 422: Problem})
def list_recordings(request: HttpRequest, dataset: str) -> dict[str, Any]:
    """All of a dataset's recordings, in its order. It has no pages, because a retry may refill the dataset."""
    output = outputs.find_dataset(dataset)
    if (found := Dataset.objects.filter(name=dataset).first()) is None:
        if output.ready or (run := output.run) is None:
            raise outputs.not_found(Output.DATASET, dataset, "dataset")  # it has just been deleted
        state = f"run {run.pk} is {run.status}, and {run.progress:.0%} done"
        raise Refused(f"The dataset '{dataset}' is still being collected: {state}. Try again when it has finished.")
    members = found.ordered_episodes().values_list("pk", "path", "created_at")
    recordings = [{"id": pk, "recording_key": recording_key(path, created_at)} for pk, path, created_at in members]
    return {"id": found.pk, "name": found.name, "specs": found.specs, "recordings": recordings}


@router.get("recordings/{int:episode_id}/{path:file}")
def get_recording_file(
    request: HttpRequest, episode_id: Annotated[int, Field(ge=0, lt=2**63)], file: str, key: str | None = None
) -> HttpResponseBase:
    """One file of an episode's folder, such as steps.parquet. With `key`, only if that is its `recording_key`."""
    episode = Episode.objects.filter(pk=episode_id).only("path", "created_at").first()
    if episode is None or key not in (None, recording_key(episode.path, episode.created_at)):
        raise Http404(f"Episode {episode_id} has been deleted, or never existed.")
    if not re.fullmatch(FILE_NAME, file) or not (path := storage().local_file(f"{episode.path}/{file}")).is_file():
        raise Http404(f"The storage has no file '{file}' of episode {episode_id}.")
    return serve_file(request, path, "application/octet-stream")
