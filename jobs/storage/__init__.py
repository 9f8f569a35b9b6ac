"""Stored files, in a folder or an S3 bucket. Lower layers only ever see local folders."""

from functools import cache
from pathlib import Path

from django.conf import settings

from jobs.storage.base import Storage
from jobs.storage.folder import FolderStorage


def storage() -> Storage:
    return _open(settings.STORAGE_URL, Path(settings.MEDIA_ROOT))


@cache
def _open(url: str, folder: Path) -> Storage:
    if not url:
        return FolderStorage(folder)
    from jobs.storage.bucket import BucketStorage  # boto3 is slow to import

    return BucketStorage(folder, url, settings.ROLLYARD_HOME / "cache" / "storage")
