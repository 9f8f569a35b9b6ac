from typing import Any

from django.db import migrations
from django.db.models import F


def note_successes(apps: Any, schema_editor: Any) -> None:
    apps.get_model("jobs", "Run").objects.filter(status="succeeded").update(succeeded_at=F("finished_at"))


class Migration(migrations.Migration):
    dependencies = [("jobs", "0019_first_success_and_missing_files")]

    operations = [migrations.RunPython(note_successes, migrations.RunPython.noop)]
