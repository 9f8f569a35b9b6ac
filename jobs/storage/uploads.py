"""Uploaded files wait in storage, where every worker can read them, until an import has succeeded."""

import os
import re
import secrets
import shutil
import time
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings

from episodes.formats.sources import SourceError
from episodes.formats.unpack import is_zip, unpack
from jobs.models import Run
from jobs.storage import storage
from rollyard.lfs import pointer_problem

_FOLDER = "uploads"
_UPLOAD = re.compile(rf".*?/({_FOLDER}/[0-9a-f]{{16}})/(.+)")
_KEPT_SECONDS = 7 * 24 * 3600  # for a retry of a failed import


def receive(name: str, chunks: Iterable[bytes]) -> Path:
    """Stores an upload, unpacked if it is a zip."""
    name = re.sub(r"[\x00-\x1f\x7f-\x9f/]", "_", unicodedata.normalize("NFC", name)).strip(". ")[-60:] or "upload"
    with _new_folder() as folder:
        with (folder / name).open("wb") as file:
            file.writelines(chunks)
        if problem := pointer_problem(folder / name, name):
            raise SourceError(problem)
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
    return storage().working_path(_FOLDER).resolve() in Path(os.path.realpath(path)).parents


def publish(path: str) -> None:
    if holds(path) and (found := _UPLOAD.fullmatch(path)):
        storage().publish(found[1])


def from_elsewhere(path: str) -> re.Match[str] | None:
    """An upload's path is the web host's. Any other is the same on every host."""
    return None if os.path.lexists(path) or path != os.path.abspath(path) else _UPLOAD.fullmatch(path)


def on_this_host(path: str) -> str:
    found = from_elsewhere(path)
    return str(storage().local_path(found[1]) / found[2]) if found else path


def discard(path: str) -> None:
    """Removes the upload that `path` lies in, if any, unless an active run reads it."""
    if found := _UPLOAD.fullmatch(path):
        active = Run.objects.filter(status__in=Run.ACTIVE).values_list("params", flat=True)
        if not any(f"/{found[1]}/" in str(value) for params in active for value in params.values()):
            storage().delete_folder(found[1])


@contextmanager
def _new_folder() -> Iterator[Path]:
    root = storage().working_path(_FOLDER)
    folder = root / secrets.token_hex(8)
    folder.mkdir(parents=True)
    for old in root.iterdir():
        if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
            discard(str(old / "any"))
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder)
        raise
