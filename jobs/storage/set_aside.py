"""Stored folders that the database does not know. They wait under `set-aside/` until an administrator decides.

They keep their paths there, so this needs no record and outlives the database.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from django.db import transaction

from jobs.errors import Refused
from jobs.models import Artifact, Run, WorkItem
from jobs.storage import artifacts, incoming, paths, storage
from jobs.storage.locks import exclusive

logger = logging.getLogger(__name__)

FOLDER = "set-aside"


@dataclass(frozen=True)
class Pile:
    """All that was set aside from one run's folder."""

    run_id: int
    folders: int
    bytes: int


def folder_of(run_id: int) -> str:
    return f"{FOLDER}/{paths.run_folder(run_id)}"


def run_ids() -> list[int]:
    """Some buckets go on listing a folder whose last file has gone."""
    return [run_id for run_id in storage().numbers_in(f"{FOLDER}/{paths.RUNS}") if storage().exists(folder_of(run_id))]


def pile(run_id: int) -> Pile:
    return Pile(run_id, len(storage().folders_in(folder_of(run_id))), storage().size_of(folder_of(run_id)))


def move_unknown() -> list[str]:
    """Safe at any time, and from several hosts at once. Returns the paths that it moved."""
    unknown = [path for run_id in storage().numbers_in(paths.RUNS) for path in _unknown_in(run_id)]
    for path in unknown:
        logger.warning("No record refers to %s. It is set aside, and shown on the Storage page.", path)
        _move(path, f"{FOLDER}/{path}")
    artifacts.prune(unknown)
    return unknown


def bring_back_known() -> list[str]:
    """When the right database returns, so do its files."""
    known = (path for run_id in run_ids() for path, is_known in _waiting(run_id) if is_known)
    returned = [path for path in known if storage().exists(f"{FOLDER}/{path}")]
    for path in returned:
        _move(f"{FOLDER}/{path}", path)
    artifacts.prune(f"{FOLDER}/{path}" for path in returned)
    return returned


def restore(run_id: int) -> None:
    """Puts a run's folders back, and records them so that they are not set aside again."""
    paths = [path for path, _ in _waiting(run_id) if storage().exists(f"{FOLDER}/{path}")]
    if not paths:
        raise Refused(f"Nothing of run {run_id} is set aside.")
    rows = [Artifact(run_id=run_id, path=path, bytes=storage().size_of(f"{FOLDER}/{path}")) for path in paths]
    Artifact.objects.bulk_create(rows, ignore_conflicts=True)
    bring_back_known()


def delete(run_id: int) -> None:
    bring_back_known()
    storage().delete_folder(folder_of(run_id))


@transaction.atomic
def delete_restored(run_id: int) -> None:
    if Run.objects.filter(pk=run_id).exists():
        raise Refused(f"These files belong to run {run_id}. Delete that run to delete them.")
    artifacts.discard(Artifact.kept().filter(run_id=run_id))


def _move(source: str, target: str) -> None:
    """A bucket copies and then deletes, so two moves in opposite directions would each delete the other's copy."""
    with exclusive(FOLDER):
        storage().move_folder(source, target)


def _waiting(run_id: int) -> Iterator[tuple[str, bool]]:
    """Yields each path that is set aside from a run, and whether the database knows it."""
    return _Known(run_id).sort(paths.run_folder(run_id), FOLDER)


def _unknown_in(run_id: int) -> list[str]:
    """Lists the folders before it reads the claims: an attempt that holds no claim by then can commit nothing."""
    root = paths.run_folder(run_id)
    names = storage().folders_in(root)
    claimed = WorkItem.objects.filter(run_id=run_id, status=WorkItem.Status.CLAIMED)
    live = tuple(item.attempt_name for item in claimed)
    uploading = incoming.under_way(run_id)
    idle = [name for name in names if not name.startswith(live) and f"{root}/{name}" not in uploading]
    return [path for path, is_known in _Known(run_id).sort(root, names=idle) if not is_known and storage().exists(path)]


class _Known:
    """The folders that the database knows of one run."""

    def __init__(self, run_id: int) -> None:
        work = paths.work_folder(run_id)
        has_work = Run.objects.filter(pk=run_id).exists() or Artifact.objects.filter(path=work).exists()
        self._paths = set(Artifact.objects.filter(run_id=run_id).values_list("path", flat=True))
        if has_work:
            self._paths.add(work)
        self._parents = {path.rpartition("/")[0] for path in self._paths}  # an import stores a folder of recordings

    def sort(self, folder: str, under: str = "", names: list[str] | None = None) -> Iterator[tuple[str, bool]]:
        """Yields each path in `folder`, or in its copy `under` another folder, and whether it is known."""
        for name in storage().folders_in(str(PurePosixPath(under, folder))) if names is None else names:
            if (path := f"{folder}/{name}") in self._parents and path not in self._paths:
                yield from self.sort(path, under)
            else:
                yield path, path in self._paths
