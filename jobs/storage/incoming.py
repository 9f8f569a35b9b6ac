"""Uploaded files on their way in. They gather on the web host, and move into storage once all have arrived.

A file only ever grows, so its length says how far it has come, whichever side was restarted.
"""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import socket
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future, wait
from datetime import timedelta
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone
from filelock import FileLock

from jobs.models import PushUpload, Upload
from jobs.storage import artifacts, paths, storage
from policies.checkpoint import INFO_FILE
from rollyard.policy.external import WEIGHTS

logger = logging.getLogger(__name__)

ABANDONED_AFTER = timedelta(days=7)
_SPARE_BYTES = 100 * 2**20  # which an upload leaves to the database and to runs

_storing: dict[str, Future[bool]] = {}  # by token
_starting = threading.Lock()


class NoRoom(RuntimeError):
    """The web host's disk cannot take an upload. What has arrived is kept."""


class Parts(ABC):
    """The files of one upload, each with its name, bytes and sha256."""

    def __init__(self, token: str, files: list[dict[str, Any]], *, finished: bool) -> None:
        self._token, self._files, self._finished = token, files, finished
        self._folder = storage().working_path(f"{paths.INCOMING}/{token}")
        self._stored_mark = self._folder / "stored"

    def received(self) -> list[int]:
        """The bytes that have arrived of each file."""
        if self._is_whole:
            return [each["bytes"] for each in self._files]
        return [_length(self._file(each["name"])) for each in self._files]

    def require_room(self, more: int = 0) -> None:
        """Raises NoRoom if the rest would not fit, with `more` bytes."""
        if rest := more + sum(each["bytes"] for each in self._files) - sum(self.received()):
            _require_room(rest)

    def append(self, number: int, offset: int, part: bytes) -> int:
        """Returns the file's new length. A part that does not begin at its end, such as a repeat, changes nothing."""
        described = self._files[number]
        if self._is_whole:
            return described["bytes"]
        _require_room(len(part))
        (file := self._file(described["name"])).parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as opened:
            fcntl.flock(opened, fcntl.LOCK_EX)
            if opened.seek(0, os.SEEK_END) == offset:
                opened.write(part)
            return opened.tell()

    def store(self, seconds: float) -> bool | None:
        """Whether the files are safely in storage, or None if that takes longer than `seconds`: then ask again.

        False means that some are incomplete. One that does not match its hash is dropped, and so must be sent again.
        """
        token = self._token
        with _starting:
            if (outcome := _storing.get(token)) is None:
                outcome = _storing[token] = Future()
                threading.Thread(target=self._store_for, args=(outcome,), daemon=True).start()
        if not wait([outcome], seconds).done:
            return None
        with _starting:
            if _storing.get(token) is outcome:
                del _storing[token]
        return outcome.result()

    def clear(self) -> None:
        storage().delete_folder(f"{paths.INCOMING}/{self._token}")

    @property
    def _is_whole(self) -> bool:
        """While it is being stored, its files may have left this folder."""
        outcome = _storing.get(self._token)
        return self._finished or bool(outcome and not outcome.done()) or self._stored_mark.exists()

    def _file(self, name: str) -> Path:
        return self._folder / name

    def _store_for(self, outcome: Future[bool]) -> None:
        try:
            outcome.set_result(self._store())
        except Exception as error:
            logger.exception("Cannot store the upload %s", self._token)
            outcome.set_exception(error)

    @abstractmethod
    def _store(self) -> bool:
        """Runs in a thread of its own."""

    def _is_sound(self, name: str, size: int, sha256: str) -> bool:
        if _length(file := self._file(name)) < size:
            return False
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a+b") as opened:  # which creates an empty one
            os.fsync(opened.fileno())  # now, so that a restart is unlikely to fall between the move and its mark
            opened.seek(0)
            if hashlib.file_digest(opened, "sha256").hexdigest() == sha256:
                return True
        file.unlink()
        return False


class Incoming(Parts):
    """A checkpoint."""

    def __init__(self, upload: Upload) -> None:
        super().__init__(upload.token, upload.files, finished=upload.finished)
        self._upload, self._checkpoint = upload, self._folder / "checkpoint"
        self.path = paths.upload_folder(upload.run_id, upload.token)  # in storage, once it is stored

    def _file(self, name: str) -> Path:
        return self._checkpoint / WEIGHTS / name

    def _store(self) -> bool:
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"):  # a web process that is being replaced may still be at it
            if self._stored_mark.exists():
                return True
            if [each for each in self._upload.files if not self._is_sound(each["name"], each["bytes"], each["sha256"])]:
                return False
            (self._checkpoint / INFO_FILE).write_text(json.dumps(self._upload.info, indent=1), encoding="utf-8")
            storage().delete_folder(self.path)  # what an attempt that was cut short has left
            storage().put_folder(self._checkpoint, self.path)
            self._stored_mark.touch()
            return True


def under_way(run_id: int) -> list[str]:
    """The paths at which this run's unfinished uploads will be stored."""
    tokens = Upload.objects.filter(run_id=run_id, finished=False).values_list("token", flat=True)
    pushed = PushUpload.objects.filter(run_number=run_id, finished=False).values_list("token", flat=True)
    return [paths.upload_folder(run_id, token) for token in (*tokens, *pushed)]


def stored_by(upload: PushUpload) -> list[str]:
    """The folder that it has begun to store, if any."""
    return [paths.upload_folder(upload.run_number, upload.token)] if upload.run_number else []


@transaction.atomic
def end_push(unfinished: QuerySet[PushUpload], refusal: str) -> None:
    for upload in unfinished.select_for_update():
        artifacts.discard_working_folders(stored_by(upload))
        PushUpload.objects.filter(pk=upload.pk).update(finished=True, refusal=refusal)


@transaction.atomic
def abandon(upload: Upload) -> None:
    if Upload.objects.filter(pk=upload.pk, finished=False).delete()[0]:
        artifacts.discard_working_folders([Incoming(upload).path])  # it may have been stored, and never committed


def collect_abandoned() -> None:
    """Also deletes the parts on this host of uploads that have ended, or whose run was deleted."""
    unfinished = Upload.objects.filter(finished=False)
    for upload in unfinished.filter(touched_at__lt=timezone.now() - ABANDONED_AFTER):
        abandon(upload)
    old_pushes = PushUpload.objects.filter(touched_at__lt=timezone.now() - ABANDONED_AFTER)
    if old_pushes.exists():
        end_push(old_pushes.filter(finished=False), "It was abandoned.")
        old_pushes.delete()
    # Listed before the rows are read, since an upload has its row before it has a folder.
    present = {folder.name for folder in storage().working_path(paths.INCOMING).glob("*/")}
    present -= set(PushUpload.objects.filter(finished=False).values_list("token", flat=True))
    for token in present - set(unfinished.values_list("token", flat=True)):
        storage().delete_folder(f"{paths.INCOMING}/{token}")


def _length(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def _require_room(size: int) -> None:
    (folder := storage().working_path(paths.INCOMING)).mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < size + _SPARE_BYTES:
        raise NoRoom(
            f"The disk is too full on {socket.gethostname()}, at {folder}: the upload needs at least "
            f"{(size + _SPARE_BYTES) / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free. Free some space, then retry."
        )
