"""Which broker to use: CELERY_BROKER_URL, else the one that `rollyard up` started, else a SQLite file."""

import os
from pathlib import Path

from django.conf import settings

SQLITE_SCHEME = "sqla+sqlite"


def private_url_file() -> Path:
    return settings.ROLLYARD_HOME / "broker.url"


def broker_url() -> str:
    if url := os.environ.get("CELERY_BROKER_URL"):
        return url
    try:
        return private_url_file().read_text().strip()
    except FileNotFoundError:
        return f"{SQLITE_SCHEME}:///{settings.ROLLYARD_HOME / 'broker.sqlite3'}"
