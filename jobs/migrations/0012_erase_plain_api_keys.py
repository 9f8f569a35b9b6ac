from typing import Any

from django.db import migrations


def rewrite_files(apps: Any, schema_editor: Any) -> None:
    """A database's files keep overwritten and deleted rows, and so the plain keys, until they are rewritten."""
    with schema_editor.connection.cursor() as cursor:
        if schema_editor.connection.vendor == "postgresql":
            cursor.execute("VACUUM FULL jobs_checkpoint")
        else:
            cursor.execute("VACUUM")
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")


class Migration(migrations.Migration):
    atomic = False  # VACUUM cannot run in a transaction
    dependencies = [("jobs", "0011_stored_homes")]

    operations = [migrations.RunPython(rewrite_files)]
