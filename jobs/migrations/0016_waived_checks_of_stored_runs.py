from typing import Any

from django.db import migrations


def name_waived_checks(apps: Any, schema_editor: Any) -> None:
    runs = apps.get_model("jobs", "Run").objects
    for pk in list(runs.filter(params__ignore_mismatch=True).values_list("pk", flat=True)):
        run = runs.filter(pk=pk)
        checks = run.values_list("preflight", flat=True).get()
        run.update(waived=sorted({check["name"] for check in checks if check["verdict"] == "mismatch"}))


class Migration(migrations.Migration):
    dependencies = [("jobs", "0015_server_turns")]

    operations = [migrations.RunPython(name_waived_checks, migrations.RunPython.noop)]
