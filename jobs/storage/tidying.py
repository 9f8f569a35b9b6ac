"""Keeps the storage in step with the records. Workers do this every hour, and it is safe at any time."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass

from django.conf import settings

from jobs.models import Artifact, Checkpoint, WorkItem
from jobs.storage import artifacts, incoming, ownership, set_aside, storage

logger = logging.getLogger(__name__)

_SCRATCH_SECONDS = 3600


@dataclass(frozen=True)
class Tidied:
    """Paths in storage."""

    deleted: Sequence[str] = ()
    set_aside: Sequence[str] = ()
    brought_back: Sequence[str] = ()
    missing: Sequence[str] = ()


def tidy() -> Tidied:
    ownership.require_own_storage()
    ownership.skip_stored_run_ids()
    incoming.collect_abandoned()
    brought_back = set_aside.bring_back_known()
    tidied = Tidied(artifacts.purge(), set_aside.move_unknown(), brought_back, _mark_missing())
    _collect_scratch()
    unlink_weights()
    return tidied


def unlink_weights() -> None:
    """Stored homes hold registered weights as hard links, which change when their source is written in place."""
    for name, path in Checkpoint.objects.filter(info_json__has_key="recipe").values_list("name", "path"):
        try:
            storage().replace_hard_links(path)
        except OSError as error:  # the next tidying tries again
            logger.warning("The weights of %s are still linked to their source, so leave that alone: %s", name, error)


def _mark_missing() -> list[str]:
    """Finds the folders that are recorded and gone, as when a backup is older than a deletion."""
    expected = Artifact.kept().filter(bytes__gt=0)
    missing: list[str] = []
    for run_id in set(expected.values_list("run_id", flat=True).distinct()):
        flagged = dict(expected.filter(run_id=run_id).values_list("path", "missing"))
        parents = {path.rpartition("/")[0] for path in flagged}
        present = {f"{parent}/{name}" for parent in parents for name in storage().folders_in(parent)}
        for path, was_missing in flagged.items():
            if (path not in present) != was_missing:
                expected.filter(path=path).update(missing=not was_missing)
        if flagged.keys() - present:  # asked again, since some may have been deleted on purpose meanwhile
            missing += expected.filter(run_id=run_id, missing=True).values_list("path", flat=True)
    return sorted(missing)


def _collect_scratch() -> None:
    """A process's scratch folder outlives it only if its worker was killed with it."""
    holders = WorkItem.objects.filter(status=WorkItem.Status.CLAIMED).values_list("holder", flat=True)
    busy = {holder.rpartition("/")[2] for holder in holders}
    for folder in settings.SCRATCH.glob("*-*"):
        if folder.name.partition("-")[0] not in busy and folder.stat().st_mtime < time.time() - _SCRATCH_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
