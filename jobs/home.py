"""Makes ROLLYARD_HOME ready for use, whether it is empty or from an earlier release."""

from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from filelock import FileLock

from jobs.benchmarks import sync_built_ins


def prepare() -> None:
    with FileLock(settings.ROLLYARD_HOME / "prepare.lock"):
        executor = MigrationExecutor(connection)
        if executor.migration_plan(executor.loader.graph.leaf_nodes()):
            call_command("migrate", verbosity=0, interactive=False)
        sync_built_ins()
