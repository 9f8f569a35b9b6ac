"""Makes ROLLYARD_HOME and the database ready for use, whether they are empty or from an earlier release."""

from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from jobs.catalog.benchmarks import sync_built_ins
from jobs.errors import Refused
from jobs.storage import location, ownership, set_aside, tidying
from jobs.storage.locks import exclusive


def prepare(*, adopt: bool = False) -> tidying.Tidied:
    """Refuses a storage that is another database's, unless told to `adopt` it. Returns what it has moved."""
    location.require_usable()
    with exclusive("prepare"):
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
