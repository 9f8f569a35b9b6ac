"""Fills the new tables and columns from what a stored home holds."""

import json
import re
import socket
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import migrations
from django.db.models import F, TextField
from django.db.models.functions import Cast

from jobs import encryption


def _attempt_folders(run_id: int, value: Any) -> set[str]:
    """Whatever key a kind has kept them under."""
    return set(re.findall(rf'runs/{run_id}/[0-9]+-[0-9a-f]{{12}}[^/"]*', json.dumps(value, ensure_ascii=False)))


def _bytes_here(path: str) -> int:
    """0 where the storage is a bucket: a migration must not depend on reaching it."""
    return sum(file.stat().st_size for file in Path(settings.MEDIA_ROOT, path).rglob("*") if file.is_file())


def _stored(apps: Any) -> Iterator[tuple[int, str, int]]:
    """(run, path, bytes). Of two with one path, the first counts."""
    for name in ("Episode", "Checkpoint", "Replay"):
        yield from apps.get_model("jobs", name).objects.exclude(path="").values_list("run_id", "path", "bytes").iterator()
    for run_id, result in apps.get_model("jobs", "Run").objects.values_list("pk", "result").iterator():
        for path in (paths := _attempt_folders(run_id, result)):
            stated = result.get("bytes") if len(paths) == 1 else None
            yield run_id, path, stated if isinstance(stated, int) else _bytes_here(path)
    items = apps.get_model("jobs", "WorkItem").objects.annotate(text=Cast("payload", TextField()))
    for run_id, payload in items.filter(text__contains="runs/").values_list("run_id", "payload").iterator():
        for path in _attempt_folders(run_id, payload):
            yield run_id, path, _bytes_here(path)


def record_artifacts(apps: Any, schema_editor: Any) -> None:
    Artifact = apps.get_model("jobs", "Artifact")
    rows = (Artifact(run_id=run_id, path=path, bytes=size) for run_id, path, size in _stored(apps))
    while batch := list(islice(rows, 5000)):
        Artifact.objects.bulk_create(batch, ignore_conflicts=True)


def unbind_from_namesakes(apps: Any, schema_editor: Any) -> None:
    """A name's row was handed to whoever took the name next. What was made after a run's launch is not its input."""
    stopped = apps.get_model("jobs", "Run").needs.through.objects.filter(run__status__in=["failed", "cancelled"])
    stopped.filter(output__run__gt=F("run")).delete()
    for need in stopped.filter(output__run=None).select_related("run", "output"):
        records = apps.get_model("jobs", need.output.kind).objects
        if records.filter(name=need.output.name, created_at__gt=need.run.created_at).exists():
            need.delete()


def name_waived_checks(apps: Any, schema_editor: Any) -> None:
    runs = apps.get_model("jobs", "Run").objects
    for pk in list(runs.filter(params__ignore_mismatch=True).values_list("pk", flat=True)):
        run = runs.filter(pk=pk)
        checks = run.values_list("preflight", flat=True).get()
        run.update(waived=sorted({check["name"] for check in checks if check["verdict"] == "mismatch"}))


def note_successes(apps: Any, schema_editor: Any) -> None:
    apps.get_model("jobs", "Run").objects.filter(status="succeeded").update(succeeded_at=F("finished_at"))


def encrypt_keys(apps: Any, schema_editor: Any) -> None:
    for server in apps.get_model("jobs", "Checkpoint").objects.exclude(encrypted_api_key=""):
        server.encrypted_api_key = f"{socket.gethostname()} {encryption.encrypt(server.encrypted_api_key, 'api-key')}"
        server.save(update_fields=["encrypted_api_key"])


class Migration(migrations.Migration):
    dependencies = [("jobs", "0010_safe_defaults")]

    operations = [
        migrations.RunPython(step)
        for step in (record_artifacts, unbind_from_namesakes, name_waived_checks, note_successes, encrypt_keys)
    ]
