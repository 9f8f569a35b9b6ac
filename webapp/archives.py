"""Zip files that are streamed as they are read, so a download of any size starts at once."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from django.template.loader import render_to_string
from django.utils.http import content_disposition_header
from zipstream import ZipStream

from jobs.catalog import provenance
from jobs.models import Checkpoint, Episode, Run
from jobs.storage import storage
from rollyard import recording
from webapp.api.schemas import RunOut
from webapp.tables import to_csv

Entry = tuple[str, Path | str]  # the name in the zip, and a file or the text itself

_MANIFEST_FIELDS = ("task", "split", "seed", "index", "outcome", "score", "steps", "start_hash", "error", "notes")
_ENDING_FIELDS = ("stage", "cause", "cause_step", "perturb", "label", "labelled_by")
_BATCH = 20


def zip_response(name: str, entries: Iterable[Entry]) -> StreamingHttpResponse:
    disposition = content_disposition_header(True, f"{safe_name(name)}.zip") or ""
    return StreamingHttpResponse(
        _stream(entries), content_type="application/zip", headers={"Content-Disposition": disposition}
    )


def safe_name(text: str) -> str:
    """One harmless path component, on any system."""
    return re.sub(r"[^\w@.-]+", "-", text).strip(".-")[:80] or "unnamed"


def episode_name(episode: Episode) -> str:
    parts = (episode.run.policy or "episode", episode.task, f"{episode.index:03}", episode.outcome or "unjudged")
    return "_".join([*map(safe_name, parts), f"e{episode.pk}"])


def episode_entries(episodes: QuerySet[Episode], title: str, runs: Iterable[int] = ()) -> Iterator[Entry]:
    """Each recording in a folder of its own, then a manifest, a page that plays them offline, and their code."""
    manifest: list[dict[str, Any]] = []
    for episode in _in_batches(episodes):
        folder = f"episodes/{episode_name(episode)}"
        files = dict(storage().files_in(episode.path))
        yield from ((f"{folder}/{name}", file) for name, file in files.items())
        videos = {  # imported frames that a browser can play have no copy
            name: copy if (copy := recording.video_file(name)) in files else recording.frames_file(name)
            for name in episode.cameras
        }
        manifest.append(
            {
                "folder": folder if files else None,  # None: its files are missing from storage
                "id": episode.pk,
                "run": episode.run_id,
                "policy": episode.run.policy,
                **{name: getattr(episode, name) for name in (*_MANIFEST_FIELDS, *_ENDING_FIELDS)},
                "tags": [tag.name for tag in episode.tags.all()],
                "videos": {name: f"{folder}/{file}" for name, file in videos.items() if files},
            }
        )
    if manifest:
        columns = [name for name in manifest[0] if name not in ("tags", "videos")]
        yield "manifest.json", json.dumps({"title": title, "episodes": manifest}, indent=1, ensure_ascii=False)
        yield "manifest.csv", to_csv([columns, *([row[name] for name in columns] for row in manifest)])
        yield "index.html", render_to_string("episodes/offline.html", {"title": title, "episodes": manifest})
    if involved := {*runs, *(row["run"] for row in manifest)}:
        yield _code_entry(involved)


def checkpoint_entries(checkpoint: Checkpoint) -> Iterator[Entry]:
    yield from folder_entries(checkpoint.path, f"{safe_name(checkpoint.name)}/")
    if checkpoint.run and checkpoint.run.provenance.exists():
        yield _code_entry({checkpoint.run.pk})


def folder_entries(path: str, folder: str = "") -> Iterator[Entry]:
    return ((folder + name, file) for name, file in storage().files_in(path))


def run_entries(run: Run) -> Iterator[Entry]:
    yield "run.json", RunOut.from_orm(run).model_dump_json(indent=1)
    yield from episode_entries(run.episodes.order_by("task", "index"), run.title, [run.pk])
    for checkpoint in run.checkpoints.order_by("step"):
        yield from folder_entries(checkpoint.path, f"checkpoints/{safe_name(checkpoint.name)}/")
    for name, path in run.spec.downloads(run).items():
        yield from folder_entries(path, f"{name}/")
    if points := list(run.metrics.order_by("name", "step").values_list("name", "step", "value")):
        yield "metrics.csv", to_csv([("name", "step", "value"), *points])
    yield "log.txt", "".join(f"{line.created_at:%Y-%m-%d %H:%M:%S} {line.text}\n" for line in run.log.order_by("pk"))


def _code_entry(runs: set[int]) -> Entry:
    """For these runs, and for the trainings whose checkpoints they used."""
    trainings = Run.objects.filter(pk__in=runs).values_list("checkpoint__run", flat=True)
    return "provenance.json", provenance.as_json(sorted({*runs, *filter(None, trainings)}))


def _in_batches(episodes: QuerySet[Episode]) -> Iterator[Episode]:
    """No query stays open, because a download may take hours and gives up its database connection meanwhile."""
    ids = array("q", episodes.values_list("pk", flat=True).iterator())
    for start in range(0, len(ids), _BATCH):
        batch = ids[start : start + _BATCH].tolist()
        found = Episode.objects.select_related("run").prefetch_related("tags").in_bulk(batch)
        yield from (found[pk] for pk in batch if pk in found)


def _stream(entries: Iterable[Entry]) -> Iterator[bytes]:
    archive = ZipStream()  # stored, not deflated: videos and Parquet are compressed already
    for name, content in entries:
        if isinstance(content, Path):
            archive.add_path(content, name)
        else:
            archive.add(content.encode(), name)
        yield from archive.all_files()
    yield from archive.footer()
