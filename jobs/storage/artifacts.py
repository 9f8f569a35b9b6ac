"""Deleting stored files. A transaction marks them as discarded, and they go once it has committed.

So a crash between the two leaves a row that says what to delete, and nothing is deleted for want of a row.
"""

import logging
from collections.abc import Iterable
from datetime import timedelta
from pathlib import PurePosixPath

from django.db import transaction
from django.db.models import QuerySet, Sum
from django.utils import timezone

from jobs.models import Artifact, Run
from jobs.storage import paths, storage

logger = logging.getLogger(__name__)

_REMEMBERED_FOR = timedelta(days=30)  # so that a worker that was away still deletes its own work folders and caches
_ROWS_AT_ONCE = 500


def total_bytes(artifacts: QuerySet[Artifact]) -> int:
    return artifacts.filter(missing=False).aggregate(total=Sum("bytes", default=0))["total"]


def discard(artifacts: QuerySet[Artifact]) -> None:
    if artifacts.update(discarded_at=(now := timezone.now())):
        transaction.on_commit(lambda: _purge(_discarded().filter(discarded_at=now)), robust=True)


def discard_paths(paths: Iterable[str]) -> None:
    discard(Artifact.kept().filter(path__in=list(paths)))


def discard_working_folders(paths: Iterable[str]) -> None:
    """Work folders and caches change, so they have no row until they are to go."""
    now = timezone.now()
    rows = [Artifact(path=path, discarded_at=now, on_each_host=True) for path in paths]
    Artifact.objects.bulk_create(rows, update_conflicts=True, update_fields=["discarded_at"], unique_fields=["path"])
    transaction.on_commit(lambda: _purge(_discarded().filter(discarded_at=now)), robust=True)


def purge() -> list[str]:
    """Finishes the deletions that were cut short, or that another host made. Returns the folders that it deleted."""
    left = {path for path in _discarded().values_list("path", flat=True) if storage().exists(path)}
    return [path for path in _purge(_discarded()) if path in left]


def prune(removed: Iterable[str]) -> None:
    """Deletes the folders that these have left empty, but not that of a run which may store more in it."""
    parents = {each for path in removed for each in PurePosixPath(path).parents if len(each.parts) > 1}
    for folder in sorted(parents, reverse=True):
        if len(folder.parts) > 2 or not Run.objects.filter(pk=paths.run_number(str(folder)) or 0).exists():
            storage().delete_if_empty(str(folder))


def _discarded() -> QuerySet[Artifact]:
    return Artifact.objects.filter(discarded_at__isnull=False)


def _purge(discarded: QuerySet[Artifact]) -> list[str]:
    """Returns the paths that are gone. A folder that cannot be deleted keeps its row, and so is tried again."""
    rows = []
    for pk, path in list(discarded.values_list("pk", "path")):
        try:
            storage().delete_folder(path)
        except OSError as error:  # a trainer in a container leaves files of another user, for example
            logger.warning("Cannot delete %s: %s", storage().address(path), error)
        else:
            rows.append((pk, path))
    prune(path for _, path in rows)
    finished = Artifact.objects.all()
    if storage().has_host_files:
        finished = finished.exclude(on_each_host=True, discarded_at__gt=timezone.now() - _REMEMBERED_FOR)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        finished.filter(pk__in=[pk for pk, _ in rows[start : start + _ROWS_AT_ONCE]]).delete()
    return [path for _, path in rows]
