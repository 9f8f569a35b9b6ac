"""Whether the storage and the database belong together. Each host asks whenever it opens them."""

from itertools import chain

from django.conf import settings
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Max

from jobs.errors import Refused
from jobs.models import Artifact, Run, WorkItem
from jobs.storage import paths, set_aside, storage

_OWNERS = "owners"
_ARTIFACTS_SOUGHT = 20  # at each end of the list
_ADVICE = "Nothing was changed. Check DATABASE_URL and ROLLYARD_STORAGE, or restore the {} from its backup."


def require_own_storage() -> None:
    """A storage is marked with its database. One that has no mark gets ours only if their contents agree."""
    marks = [mark for mark in storage().shared_folders_in(_OWNERS) if storage().is_shared(f"{_OWNERS}/{mark}")]
    if any(_our_mark().startswith(mark) for mark in marks):  # a mark may stop at the second
        return
    where = storage().address("").rstrip("/")
    held = (f"{folder}/{name}" for folder in _run_folders() for name in storage().shared_folders_in(folder))
    pulled = (f"{paths.PULLED}/{name}" for name in storage().shared_folders_in(paths.PULLED))
    holds_runs = any(map(storage().is_shared, chain(held, pulled)))
    ours_are_aside = any(storage().is_shared(f"{set_aside.FOLDER}/{path}") for path in _some_artifacts())
    if (marks and (holds_runs or settings.STORAGE_IS_SHARED)) or (holds_runs and not _contents_agree()):
        if ours_are_aside:
            raise Refused(
                f"The storage at {where} was adopted by another database, which set this one's files aside. "
                "`rollyard tidy --adopt` brings them back, and sets aside that database's files. It deletes nothing."
            )
        raise Refused(
            f"The storage at {where} belongs to another database. {_ADVICE.format('database')} If that database is "
            "lost or you have moved its records, `rollyard tidy --adopt` sets aside the files that this one does not "
            "know, and goes on."
        )
    if not holds_runs and not ours_are_aside and Artifact.kept().exists():
        raise Refused(
            f"The storage at {where} holds none of this database's files. {_ADVICE.format('storage')} If the files "
            "are lost, `rollyard tidy --adopt` goes on without them."
        )
    _mark()


def adopt() -> list[str]:
    """Makes the storage this database's, when an administrator asks. Returns the paths that it set aside."""
    moved = set_aside.move_unknown()
    _mark()
    return moved


def skip_stored_run_ids() -> None:
    """After an older backup is restored, a new run must not get the number, and so the folder, of a forgotten one."""
    highest = max([0, *storage().numbers_in(paths.RUNS), *set_aside.run_ids()])
    if highest <= Run.objects.aggregate(id=Max("pk", default=0))["id"]:
        return
    table = Run._meta.db_table
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(
                "SELECT setval(sequence, %s) FROM pg_get_serial_sequence(%s, 'id') AS sequence "
                "WHERE COALESCE(pg_sequence_last_value(sequence::regclass), 0) < %s",
                [highest, table, highest],
            )
        else:
            cursor.execute(
                "INSERT INTO sqlite_sequence SELECT %s, 0 WHERE %s NOT IN (SELECT name FROM sqlite_sequence)",
                [table, table],
            )
            cursor.execute(
                "UPDATE sqlite_sequence SET seq = %s WHERE name = %s AND seq < %s", [highest, table, highest]
            )


def _our_mark() -> str:
    """The moment at which the database was created. A backup keeps it."""
    born = MigrationRecorder(connection).migration_qs.filter(app="jobs").earliest("applied").applied
    return f"{born:%Y%m%d-%H%M%S-%f}"


def _mark() -> None:
    others = [mark for mark in storage().folders_in(_OWNERS) if mark != _our_mark()]
    (folder := storage().working_path(path := f"{_OWNERS}/{_our_mark()}")).mkdir(parents=True, exist_ok=True)
    (folder / "README").write_text("The name of this folder tells which database these files belong to.\n")
    storage().publish(path)
    for mark in others:
        storage().delete_folder(f"{_OWNERS}/{mark}")


def _run_folders() -> list[str]:
    return [paths.run_folder(number) for number in storage().numbers_in(paths.RUNS)]


def _some_artifacts() -> list[str]:
    paths = Artifact.objects.filter(on_each_host=False).values_list("path", flat=True)
    return [*paths.order_by("pk")[:_ARTIFACTS_SOUGHT], *paths.order_by("-pk")[:_ARTIFACTS_SOUGHT]]


def _contents_agree() -> bool:
    """A stored folder's name has a random part, so one that both know proves that they have one history."""
    if sought := _some_artifacts():
        return any(map(storage().is_shared, sought))
    # Nothing was ever committed, so all that may be there is what unfinished work has left.
    begun = set(WorkItem.objects.filter(run__started_at__isnull=False).values_list("run_id", flat=True))
    return all(number in begun for number in storage().numbers_in(paths.RUNS))
