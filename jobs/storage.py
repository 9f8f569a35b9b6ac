"""Stored files, in a folder or an S3 bucket. Lower layers only ever see local folders.

Records hold paths relative to the storage. A stored folder never changes, so a host may keep its copy of one.
"""

import os
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from django.conf import settings

if TYPE_CHECKING:
    from jobs.bucket import Bucket


def in_bucket() -> bool:
    return bool(settings.STORAGE_URL)


def working_path(path: str) -> Path:
    """For files that change or can be made again. With a bucket, they stay on this host."""
    return Path(settings.MEDIA_ROOT) / path


def local_path(path: str) -> Path:
    """A stored folder, to read."""
    return _bucket().copy_of_folder(path) if in_bucket() and path else working_path(path)


def local_file(path: str) -> Path:
    """One stored file, without the rest of its folder. It may not exist."""
    return _bucket().copy_of_file(path) if in_bucket() else working_path(path)


def address(path: str) -> str:
    """Where a user finds it."""
    return f"{settings.STORAGE_URL}/{path}" if in_bucket() else str(working_path(path))


def put_folder(folder: Path, path: str) -> int:
    """Moves a finished folder into storage and returns its size in bytes. Nothing refers to it until a commit."""
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    if in_bucket():
        _bucket().upload(folder, path)
        shutil.rmtree(folder)
    else:
        working_path(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder, working_path(path))
    return size


def publish(path: str) -> None:
    """Lets other hosts read a finished file or folder at its `working_path`."""
    if in_bucket():
        _bucket().upload(working_path(path), path)


def files_in(path: str) -> Iterator[tuple[str, Path]]:
    """(name within the folder, file), in a fixed order."""
    if not path:  # no path means no files, and not the whole storage
        return
    root = local_path(path)
    for file in sorted(root.rglob("*")):
        if file.is_file():
            yield file.relative_to(root).as_posix(), file


def folders_in(path: str) -> list[str]:
    here = [entry.name for entry in os.scandir(working_path(path))] if working_path(path).is_dir() else []
    return sorted({*here, *(_bucket().folders_in(path) if in_bucket() else ())})


def delete_folder(path: str) -> None:
    if path and in_bucket():
        _bucket().delete(path)
    if path and working_path(path).exists():
        shutil.rmtree(working_path(path))


def trim_copies() -> None:
    if in_bucket():
        _bucket().trim(settings.CACHE_LIMIT_BYTES)


def plans_folder(checkpoint_id: int) -> str:
    """What a base policy planned on some episodes, kept for the next head."""
    return f"plans/{checkpoint_id}"


def features_folder(dataset_id: int) -> str:
    """What vision-language models made of its frames, kept for the next controller."""
    return f"features/{dataset_id}"


def run_folder(run_id: int) -> str:
    return f"runs/{run_id}"


@cache
def _bucket() -> "Bucket":
    from jobs.bucket import Bucket  # boto3 is slow to import

    return Bucket(settings.STORAGE_URL, settings.ROLLYARD_HOME / "cache" / "storage")
