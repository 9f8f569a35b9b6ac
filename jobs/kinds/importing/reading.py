"""Opens what an import reads, in each process that takes part."""

import errno
import hashlib
import shutil
import socket
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from django.conf import settings
from filelock import FileLock

from episodes.formats import key_choice
from episodes.formats.detect import open_source
from episodes.formats.importing import Converter, Imported
from episodes.formats.lerobot.files import HUB
from episodes.formats.read_rollyard import Copier
from episodes.formats.sources import SourceAway, SourceError, Warnings
from episodes.formats.unpack import is_zip, unpack
from jobs.kinds.importing.spec import ImportParams
from jobs.storage import uploads
from rollyard.specs import Specs

# What a disk or its mount may say of a file that is sound.
_OUT_OF_REACH = (errno.ENOENT, errno.EACCES, errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN)


class Reading:
    """`settled` is what the first process decided, so that all the others read the source in the same way."""

    def __init__(self, params: ImportParams, work: Path, settled: dict[str, Any]) -> None:
        """`work` is a folder that this host's processes share, for downloads and for what a zip unpacks to."""
        self.warnings, self.download_bytes, self._revision = Warnings(), 0, ""
        self._opened_ns = time.time_ns()
        is_upload = uploads.holds(params.path) or bool(uploads.from_elsewhere(params.path))
        path, archive = _on_this_host(params.path, work, settled.get("revision", ""))
        source = open_source(path, work / "downloads", self.warnings, params.format, params.splits)
        specs = Specs.model_validate(settled["specs"]) if settled.get("specs") else None
        self._recorder: Converter | Copier
        if isinstance(source, list):
            if params.corrections:
                given = ", ".join(params.corrections)
                raise SourceError(f"A Rollyard download is imported as it is, so it takes no {given}.")
            self.title, self.count, self.account = "Rollyard", len(source), dict[str, Any]()
            self._recorder, files = Copier(source, self.warnings, specs), [f for s in source for f in s.rglob("*.*")]
        else:
            self.title, files = source.title, list(source.files())
            self.count = settled.get("count") or source.survey()  # which may open thousands of files
            if not self.count:
                raise SourceError(" ".join([f"{Path(params.path).name} holds no episode.", *self.warnings.sentences()]))
            choice = key_choice.choose(source, settled.get("account", {}).get("read_as") or params.corrections)
            self._revision, self.download_bytes = source.revision, source.download_bytes(choice.cameras)
            self.account = {"read_as": asdict(choice), "left_out": key_choice.left_out(source, choice)}
            for doubt in key_choice.doubts(source, params.corrections).values():
                self.warnings.add(doubt)
            self._recorder = Converter(source, choice, str(params.name), specs)
        self._files = files
        self._watched = [] if is_upload else [archive] if archive else files  # an upload never changes
        self._stamp = {} if settled else self._present_stamp()

    def source_bytes(self) -> int:
        return self.download_bytes + sum(file.stat().st_size for file in self._files if file.is_file())

    def record(self, target: Path, start: int, stop: int) -> Imported:
        return self._recorder.convert(target, start, stop)

    def settle(self) -> dict[str, Any]:
        specs = self._recorder.specs and self._recorder.specs.model_dump(mode="json")
        found = {"host": socket.gethostname(), "count": self.count, "revision": self._revision, "stamp": self._stamp}
        return {"specs": specs, "account": self.account, **found}

    def has_changed(self, settled: dict[str, Any]) -> bool:
        """Another host may have its own copy, with other times. That must be older than the import."""
        then, now = settled["stamp"], self._present_stamp()
        if settled["host"] == socket.gethostname():
            return (now["sizes"], now["times"]) != (then["sizes"], then["times"])
        return bool(now["sizes"] != then["sizes"] or now["newest_ns"] > max(then["newest_ns"], then["opened_ns"]))

    def _present_stamp(self) -> dict[str, Any]:
        found = [(file.name, file.stat()) for file in self._watched if file.is_file()]
        return {
            "sizes": _digest([(name, status.st_size) for name, status in found]),
            "times": _digest([(name, status.st_mtime_ns) for name, status in found]),
            "newest_ns": max((status.st_mtime_ns for _, status in found), default=0),
            "opened_ns": self._opened_ns,
        }


def require_in_sight(given: str) -> None:
    """An empty folder is what a mount leaves behind."""
    path = Path(found := uploads.on_this_host(given))
    if not found.startswith(HUB) and (not path.exists() or (path.is_dir() and not any(path.iterdir()))):
        raise _away(found)


def is_out_of_reach(error: BaseException | None) -> bool:
    """Whether the error or one of its causes blames the disk, and not what a file holds."""
    return error is not None and (getattr(error, "errno", None) in _OUT_OF_REACH or is_out_of_reach(error.__cause__))


def _on_this_host(given: str, work: Path, revision: str) -> tuple[str, Path | None]:
    """The path to read, and the zip that it was unpacked from."""
    path = uploads.on_this_host(given)
    if path.startswith(HUB):
        return f"{path.partition('@')[0]}@{revision}" if revision else path, None
    if not Path(path).exists():
        raise _away(path)
    if not is_zip(archive := Path(path)):
        return path, None
    status = archive.stat()  # it may have been replaced since an earlier attempt unpacked it
    unpacked, begun = work / f"unpacked-{status.st_size}-{status.st_mtime_ns}" / archive.name, work / "unpacking"
    unpacked.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(work / "lock"):
        if not unpacked.exists():
            if begun.exists():  # by a process that was killed
                shutil.rmtree(begun)
            unpack(archive, begun, settings.IMPORT_LIMIT_BYTES)
            begun.rename(unpacked)
    return str(unpacked), archive


def _away(path: str) -> SourceAway:
    return SourceAway(f"The worker on {socket.gethostname()} sees no {path}.")


def _digest(pairs: list[tuple[str, int]]) -> str:
    return hashlib.sha256(repr(sorted(pairs)).encode()).hexdigest()
