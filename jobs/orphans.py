"""Collects the files that no record refers to: what killed attempts stored, and what deletions left half done."""

import logging
import shutil
import time
from pathlib import PurePosixPath

from django.conf import settings
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from jobs import storage
from jobs.errors import Refused
from jobs.models import Checkpoint, Dataset, Episode, Replay, Run, WorkItem

logger = logging.getLogger(__name__)

_OWNERS = "owners"
_SCRATCH_SECONDS = 3600


def require_own_storage() -> None:
    """To another database, every stored file would look like an orphan. So the first to use a storage marks it."""
    born = MigrationRecorder(connection).migration_qs.filter(app="jobs").earliest("applied").applied
    mark, marks = f"{born:%Y%m%d-%H%M%S}", storage.folders_in(_OWNERS)  # a backup keeps that moment
    if not marks:
        (folder := storage.working_path(f"{_OWNERS}/{mark}")).mkdir(parents=True, exist_ok=True)
        (folder / "README").write_text("The name of this folder tells which database these files belong to.\n")
        storage.publish(f"{_OWNERS}/{mark}")
    elif mark not in marks:
        raise Refused(
            f"The storage belongs to another database. Check DATABASE_URL and ROLLYARD_STORAGE. If you have moved the "
            f"records on purpose, delete {storage.address(_OWNERS)}."
        )


def collect() -> list[str]:
    """Safe at any time, and from several hosts at once. Returns what it deleted."""
    require_own_storage()
    orphans = [f"runs/{name}/{each}" for name in _numbered("runs") for each in _orphans_of(int(name))]
    for kind, model in (("runs", Run), ("plans", Checkpoint), ("features", Dataset)):
        names = _numbered(kind)  # before the records, so that a newer record's folder is not among them
        kept = set(model._default_manager.values_list("pk", flat=True))
        orphans += [f"{kind}/{name}" for name in names if int(name) not in kept]
    for path in orphans:
        logger.info("Deleting the orphan %s", path)
        storage.delete_folder(path)
    _collect_scratch()
    return orphans


def _numbered(path: str) -> list[str]:
    return [name for name in storage.folders_in(path) if name.isdecimal() and len(name) < 18]


def _orphans_of(run_id: int) -> list[str]:
    """In this order: an attempt that holds no claim when the claims are read can commit nothing afterwards."""
    names = storage.folders_in(storage.run_folder(run_id))
    items = WorkItem.objects.filter(run_id=run_id)
    live = tuple(item.attempt_name for item in items.filter(status=WorkItem.Status.CLAIMED))
    if (run := Run.objects.filter(pk=run_id).first()) is None:
        return []
    paths = [run.result.get("path"), run.result.get("folder")]
    for model in (Episode, Checkpoint, Replay):
        paths += model.objects.filter(run_id=run_id).values_list("path", flat=True)
    for payload in items.filter(payload__has_any_keys=["state", "resume_point"]).values_list("payload", flat=True):
        paths += [payload.get("state"), payload.get("resume_point", (0, ""))[1]]
    used = {part for path in paths if path for part in PurePosixPath(path).parts}
    # Only an attempt's folder begins with a number. Others, such as a recipe's `work`, are kept for a retry.
    return [name for name in names if name[0].isdecimal() and name not in used and not name.startswith(live)]


def _collect_scratch() -> None:
    """A process's scratch folder outlives it only if its worker was killed with it."""
    holders = WorkItem.objects.filter(status=WorkItem.Status.CLAIMED).values_list("holder", flat=True)
    busy = {holder.rpartition("/")[2] for holder in holders}
    for folder in (settings.ROLLYARD_HOME / "scratch").glob("*-*"):
        if folder.name.partition("-")[0] not in busy and folder.stat().st_mtime < time.time() - _SCRATCH_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
