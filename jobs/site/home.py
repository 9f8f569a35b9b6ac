"""Makes ROLLYARD_HOME and the database ready for use, whether they are empty or from an earlier release."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from filelock import FileLock

from jobs.catalog.benchmarks import sync_built_ins
from jobs.errors import Refused
from jobs.storage import ownership, set_aside, tidying

_LOCK_NUMBER = int.from_bytes(b"rollyard", "big")


def prepare(*, adopt: bool = False) -> tidying.Tidied:
    """Refuses a storage that is another database's, unless told to `adopt` it. Returns what it has moved."""
    with FileLock(settings.ROLLYARD_HOME / "prepare.lock"), _alone_among_hosts():
        executor = MigrationExecutor(connection)
        if unknown := set(executor.loader.applied_migrations) - set(executor.loader.graph.nodes):
            newest = max(name for _, name in unknown)
            raise Refused(f"The database is from a newer Rollyard: it has the migration {newest}. Upgrade this host.")
        if upgrading := executor.migration_plan(executor.loader.graph.leaf_nodes()):
            call_command("migrate", verbosity=0, interactive=False)
        sync_built_ins()
        moved = ownership.adopt() if adopt else []
        ownership.require_own_storage()
        ownership.skip_stored_run_ids()
        brought_back = set_aside.bring_back_known()
        if upgrading:
            tidying.unlink_weights()
    return tidying.Tidied(set_aside=moved, brought_back=brought_back)


@contextmanager
def _alone_among_hosts() -> Iterator[None]:
    if connection.vendor != "postgresql":
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [_LOCK_NUMBER])
    try:
        yield
    finally:
        connection.close()  # which frees the lock
