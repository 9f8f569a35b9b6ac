import socket
from typing import Any

from django.db import migrations

from jobs import encryption


def encrypt_keys(apps: Any, schema_editor: Any) -> None:
    for server in apps.get_model("jobs", "Checkpoint").objects.exclude(encrypted_api_key=""):
        server.encrypted_api_key = f"{socket.gethostname()} {encryption.encrypt(server.encrypted_api_key, 'api-key')}"
        server.save(update_fields=["encrypted_api_key"])


class Migration(migrations.Migration):
    dependencies = [("jobs", "0010_safe_defaults")]

    operations = [
        migrations.RenameField("checkpoint", "api_key", "encrypted_api_key"),
        migrations.RunPython(encrypt_keys),
    ]
