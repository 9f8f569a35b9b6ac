"""Uploaded files wait in storage, where every worker can read them, until an import has succeeded."""

import re
import secrets
import shutil
import time
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings

from episodes.formats.unpack import is_zip, unpack
from jobs import storage
from jobs.models import Run

_KEPT_SECONDS = 7 * 24 * 3600  # for a retry of a failed import


def receive(name: str, chunks: Iterable[bytes]) -> Path:
    """Stores an upload, unpacked if it is a zip."""
    name = re.sub(r"[\x00-\x1f\x7f-\x9f/]", "_", unicodedata.normalize("NFC", name)).strip(". ")[-60:] or "upload"
    with _new_folder() as folder:
        with (folder / name).open("wb") as file:
            file.writelines(chunks)
        if not is_zip(folder / name):
            return folder / name
    try:
        return unpacked(folder / name)
    finally:
        shutil.rmtree(folder)


def unpacked(archive: Path) -> Path:
    with _new_folder() as folder:
        target = folder / (archive.stem.strip(". ") or "archive")
        unpack(archive, target, settings.IMPORT_LIMIT_BYTES)
        return target


def holds(path: str) -> bool:
    return storage.local_path("uploads") in Path(path).parents


def discard(path: str) -> None:
    """Removes the upload that `path` lies in, if any, unless an active run reads it."""
    if holds(path):
        root = storage.local_path("uploads")
        folder = root / Path(path).relative_to(root).parts[0]
        readers = Run.objects.filter(kind="import", status__in=Run.ACTIVE)
        if folder.exists() and not any(folder in Path(run.params["path"]).parents for run in readers):
            shutil.rmtree(folder)


@contextmanager
def _new_folder() -> Iterator[Path]:
    root = storage.local_path("uploads")
    folder = root / secrets.token_hex(8)
    folder.mkdir(parents=True)
    for old in root.iterdir():
        if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
            discard(str(old))
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder)
        raise
