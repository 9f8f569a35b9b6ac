from typing import Any

from django.db import migrations


def find_successors(apps: Any, schema_editor: Any) -> None:
    runs = apps.get_model("jobs", "Run").objects
    for run in runs.filter(superseded=True):
        alike = {name: getattr(run, name) for name in ("kind", "benchmark_id", "split", "policy")}
        for later in runs.filter(**alike, pk__gt=run.pk, status="succeeded", superseded=False):
            if (later.execution, later.fingerprint) == (run.execution, run.fingerprint):
                run.superseded_by.add(later)


class Migration(migrations.Migration):
    dependencies = [("jobs", "0021_successors_and_report_seeds")]

    operations = [migrations.RunPython(find_successors, migrations.RunPython.noop)]
