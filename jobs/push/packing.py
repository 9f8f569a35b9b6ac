"""Packs a finished evaluation of this home into a bundle. The same run always gives the same bytes."""

import shutil
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from jobs.catalog.labels import Labels
from jobs.errors import Refused
from jobs.models import Labelled, Run
from jobs.params import validate
from jobs.push import identity
from jobs.push.description import Columns, Description, Device, Header, Policy
from jobs.serving.source import source_of
from jobs.storage import storage
from rollyard.pushing import DESCRIPTION_FILE, HEADER_FILE
from rollyard.recording import INFO_FILE


def obstacle(run: Run) -> str | None:
    """Why the run cannot be pushed, or None if it can."""
    if not (run.spec.ranked and run.spec.evaluates):
        return f"Run {run.pk} is no evaluation that rolled a policy out. Only those can be pushed."
    if run.reported_by:
        return f"Run {run.pk} was itself pushed here. Push it from the home in which it ran."
    if run.status != Run.Status.SUCCEEDED:
        return f"Run {run.pk} has not succeeded: its status is '{run.status}'."
    return None


def header_of(run: Run) -> Header:
    if problem := obstacle(run):
        raise Refused(problem)
    assert run.benchmark is not None and run.finished_at is not None
    return Header(
        origin=identity.origin_of(run),
        number=run.pk,
        finished_at=run.finished_at,
        kind=run.kind,
        params=run.params,
        benchmark=identity.definition_of(run.benchmark),
        policy=_policy_of(run),
    )


def pack(run: Run, file: Path) -> None:
    """The file appears only once it is whole."""
    header, partial = header_of(run), file.with_name(f"{file.name}.partial")
    episodes = list(run.episodes.order_by("item", "pk").prefetch_related("tags"))
    labels = {place: _labels_of(episode) for place, episode in enumerate(episodes)}
    codes = run.provenance.order_by("pk")
    about = {
        "columns": {name: getattr(run, name) for name in Columns.model_fields},
        "title": run.title,
        "seconds": run.seconds_taken or 0,
        "labels": _labels_of(run),
        "episode_labels": {place: each for place, each in labels.items() if each.tags or each.notes},
        "failure_labels": {place: episode.label for place, episode in enumerate(episodes) if episode.label},
        "log": list(run.log.order_by("pk").values("created_at", "text")),
        "devices": list(run.devices.order_by("pk").values(*Device.model_fields)),
        "provenance": [{"role": row.role, "entry": row.summary | row.details} for row in codes],
    }
    try:
        with ZipFile(partial, "w") as bundle:  # stored, not deflated: videos and Parquet are compressed already
            bundle.writestr(ZipInfo(HEADER_FILE), header.model_dump_json())
            bundle.writestr(ZipInfo(DESCRIPTION_FILE), validate(Description, dict(header) | about).model_dump_json())
            for place, episode in enumerate(episodes):
                if INFO_FILE not in (files := dict(storage().files_in(episode.path))):
                    raise Refused(f"The recording of {episode} of run {run.pk} is missing from the storage.")
                for name, path in files.items():
                    entry = ZipInfo(f"episodes/{place}/{name}")
                    entry.file_size = path.stat().st_size
                    with path.open("rb") as source, bundle.open(entry, "w") as target:
                        shutil.copyfileobj(source, target)
        if not Run.objects.filter(pk=run.pk, finished_at=run.finished_at).exists():
            raise Refused(f"Run {run.pk} was retried or deleted while it was packed.")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _policy_of(run: Run) -> Policy:
    checkpoint = run.checkpoint
    if checkpoint and identity.has_weights(checkpoint):
        return Policy(name=run.policy, weights_hash=identity.weights_hash(checkpoint))
    server = source_of(checkpoint).external_server() if checkpoint else None
    return Policy(name=run.policy, address=server.url if server else "")


def _labels_of(record: Labelled) -> Labels:
    return Labels(tags=sorted(tag.name for tag in record.tags.all()), notes=record.notes)
