"""Keeps what a training has logged on this machine's disk, until the dashboard has it.

Each attempt has a folder: `opening.json`, numbered files with a batch on each line, and copies of checkpoints.
Its process holds the lock of that folder. Once it is gone, any other may take the lock and send the rest.
"""

import fcntl
import hashlib
import json
import os
import shutil
import socket
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

from rollyard.console import say
from rollyard.dashboard import Dashboard

_SEGMENT_BYTES = 400_000  # one request, which a proxy's usual limit of 1 MB lets through
_MEMORY_BYTES = 256_000_000  # that are held while the disk takes nothing
_GONE_AFTER_SECONDS = 300  # for a process on another host, since some shared file systems keep locks on one host

_open_spools: "WeakSet[Spool]" = WeakSet()


def state_folder() -> Path:
    """Not under the cache, which people delete."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(os.environ.get("ROLLYARD_SPOOL") or os.path.join(state, "rollyard")).absolute()


def token_hash(site: Dashboard) -> str:
    return hashlib.sha256(site.authorization.encode()).hexdigest()[:16]


def write_json(path: Path, content: Any) -> None:
    """A reader finds all of it, or none, even after the node has lost its power."""
    with (partial := path.with_suffix(".partial")).open("w") as opened:
        json.dump(content, opened)
        opened.flush()
        os.fsync(opened.fileno())
    partial.replace(path)


@dataclass
class Opening:
    url: str
    token_hash: str
    host: str
    started: float  # in seconds since 1970
    body: dict[str, Any]  # of POST /trainings
    run_id: int | None = None


@dataclass
class Snapshot:
    """A copy of a checkpoint, which is `path` in a folder of its own."""

    folder: Path
    name: str
    settings: dict[str, Any]  # the keywords of `upload_checkpoint`

    @property
    def path(self) -> Path:
        return self.folder / "files" / self.name


class Spool:
    def __init__(self, folder: Path, opening: Opening) -> None:
        self.folder, self.opening = folder, opening
        self.snapshots: deque[Snapshot] = deque()
        self.disk_error: OSError | None = None  # the latest
        self._segments: deque[Path | bytearray] = deque()  # the second kind is for when the disk takes nothing
        self._room = 0  # bytes that the last segment still takes
        self._lock_file: int | None = None
        self._changing = threading.Lock()
        self._count = 0

    @classmethod
    def create(cls, site: Dashboard, body: dict[str, Any]) -> "Spool":
        opening = Opening(site.url, token_hash(site), socket.gethostname(), time.time(), body)
        spool = cls(state_folder() / "spool" / f"{time.time_ns()}-{body['attempt'][:8]}", opening)
        try:
            spool.folder.mkdir(mode=0o700, parents=True)
            spool._lock(os.O_CREAT)
            write_json(spool.folder / "opening.json", asdict(opening))
        except OSError as error:
            spool.discard()
            spool.disk_error = error
        return spool

    @classmethod
    def abandoned(cls) -> Iterator["Spool"]:
        """Yields those whose processes are gone, oldest first. Each is locked until the next is asked for."""
        for file in sorted(state_folder().glob("spool/*/opening.json")):
            try:
                spool = cls(file.parent, Opening(**json.loads(file.read_text())))
                quiet = time.time() - spool.last_alive > _GONE_AFTER_SECONDS
                if not (quiet or spool.opening.host == socket.gethostname() or (spool.folder / "left").exists()):
                    continue
                spool._lock()
            except (BlockingIOError, FileNotFoundError, PermissionError):  # in use, just sent, or somebody else's
                continue
            except ValueError:
                say(f"{file.parent} cannot be sent, because {file.name} is damaged. Delete that folder.")
                continue
            try:
                spool._segments.extend(sorted(spool.folder.glob("*.jsonl")))
                for noted in sorted(spool.folder.glob("checkpoint-*/upload.json")):
                    spool.snapshots.append(Snapshot(noted.parent, **json.loads(noted.read_text())))
                if file.exists():
                    yield spool
            finally:
                spool._unlock()

    @property
    def on_disk(self) -> bool:
        return self._lock_file is not None

    @property
    def last_alive(self) -> float:
        return (self.folder / "lock").stat().st_mtime

    @property
    def has_batches(self) -> bool:
        return bool(self._segments)

    @property
    def has_backlog(self) -> bool:
        return len(self._segments) > 1

    @property
    def survives(self) -> bool:
        """Whether all that it holds would outlive this process."""
        on_disk = self.on_disk and all(isinstance(each, Path) for each in self._segments.copy())
        return on_disk and all(each.folder.parent == self.folder for each in self.snapshots.copy())

    def note_alive(self) -> None:
        self._try(os.utime, self.folder / "lock")

    def note_run(self, run_id: int) -> None:
        self.opening.run_id = run_id
        self._try(write_json, self.folder / "opening.json", asdict(self.opening))

    def append(self, batch: dict[str, Any]) -> bool:
        """Numbers the batch. Returns False if there is room for it neither on the disk nor in memory."""
        self._count += 1
        line = json.dumps({"number": self._count, **batch}, separators=(",", ":")).encode() + b"\n"
        with self._changing:
            last = self._segments[-1] if len(line) <= self._room else self.folder / f"{self._count:012}.jsonl"
            if isinstance(last, Path) and not self._try(_append_to, last, line):
                last = bytearray()  # nothing may follow a line that was cut off
            if isinstance(last, bytearray):
                held = sum(len(each) for each in self._segments if isinstance(each, bytearray))
                if held > _MEMORY_BYTES and "end" not in batch:
                    return False
                last += line
            if not self._segments or last is not self._segments[-1]:
                self._segments.append(last)
                self._room = _SEGMENT_BYTES
            self._room -= len(line)
        return True

    def oldest_batches(self) -> list[dict[str, Any]]:
        """They stay until `drop_oldest`."""
        with self._changing:
            if len(self._segments) == 1:
                self._room = 0
            oldest = self._segments[0]
        batches = []
        for line in (oldest.read_bytes() if isinstance(oldest, Path) else oldest).splitlines():
            with suppress(ValueError):  # the one that a full disk or a kill cut off
                batches.append(json.loads(line))
        return batches

    def drop_oldest(self) -> None:
        with self._changing:
            oldest = self._segments.popleft()
        if isinstance(oldest, Path):
            self._try(oldest.unlink, True)

    def copy_checkpoint(self, path: Path, settings: dict[str, Any]) -> Snapshot:
        """A hard link would not do, since torch.save writes into the file that is there.

        Raises OSError, or ValueError for a link to a folder.
        """
        size = sum(each.stat().st_size for each in (path.rglob("*") if path.is_dir() else [path]))
        if self.on_disk:
            try:
                return _copied(path, size, self.folder, settings)
            except OSError as error:
                self.disk_error = error
        return _copied(path, size, Path(tempfile.gettempdir()), settings)

    def keep(self, snapshot: Snapshot) -> None:
        self._try(write_json, snapshot.folder / "upload.json", {"name": snapshot.name, "settings": snapshot.settings})
        self.snapshots.append(snapshot)

    def drop(self, snapshot: Snapshot) -> None:
        self._try((snapshot.folder / "upload.json").unlink, True)
        shutil.rmtree(snapshot.folder, ignore_errors=True)
        with suppress(ValueError):
            self.snapshots.remove(snapshot)

    def set_aside(self, snapshot: Snapshot) -> str:
        """For a copy that cannot be uploaded, since the training may have overwritten its own. Says where it is."""
        with suppress(ValueError):
            self.snapshots.remove(snapshot)
        self._try((snapshot.folder / "upload.json").unlink, True)
        kept = replace(snapshot, folder=state_folder() / "not-uploaded" / snapshot.folder.name)
        in_the_spool = snapshot.folder.parent == self.folder  # and not in the temporary folder, where it stays
        if in_the_spool and snapshot.folder.exists() and self._try(kept.folder.parent.mkdir, 0o700, False, True):
            self._try(snapshot.folder.rename, kept.folder)
        path = (kept if in_the_spool else snapshot).path
        return f"The copy of {snapshot.name} from step {snapshot.settings['step']:,} is kept in {path}."

    def leave(self) -> None:
        """Leaves what is on the disk to another process."""
        self._try((self.folder / "left").touch)
        for snapshot in self.snapshots.copy():
            if snapshot.folder.parent != self.folder:
                self.drop(snapshot)
        self._unlock()

    def discard(self) -> list[str]:
        """Says where the checkpoints are that were not uploaded."""
        self._try((self.folder / "opening.json").unlink, True)
        kept = [self.set_aside(snapshot) for snapshot in self.snapshots.copy()]
        self._unlock()  # first, since NFS keeps an open file's folder
        shutil.rmtree(self.folder, ignore_errors=True)
        return kept

    def _try(self, write: Any, *arguments: Any) -> bool:
        try:
            if self.on_disk:
                write(*arguments)
                return True
        except OSError as error:
            self.disk_error = error
        return False

    def _lock(self, flags: int = 0) -> None:
        self._lock_file = os.open(self.folder / "lock", os.O_RDWR | flags, 0o600)
        _open_spools.add(self)
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._unlock()
            raise

    def _unlock(self) -> None:
        opened, self._lock_file = self._lock_file, None
        if opened is not None:
            os.close(opened)


def _append_to(file: Path, line: bytes) -> None:
    with file.open("ab") as opened:
        opened.write(line)


def _copied(path: Path, size: int, parent: Path, settings: dict[str, Any]) -> Snapshot:
    if shutil.disk_usage(parent).free < 3 * size:  # the training's own next checkpoint must still fit
        raise OSError(f"{parent} has too little room for a copy of {size / 1e6:,.0f} MB")
    snapshot = Snapshot(Path(tempfile.mkdtemp(prefix=f"checkpoint-{time.time_ns()}-", dir=parent)), path.name, settings)
    try:
        for folder, folders, files in os.walk(path, onerror=_raise) if path.is_dir() else ():
            if links := [name for name in folders if Path(folder, name).is_symlink()]:  # it could lead anywhere
                raise ValueError(f"{Path(folder, links[0])} is a link to a folder, which a checkpoint cannot hold")
            (copy := snapshot.path / Path(folder).relative_to(path)).mkdir(parents=True)
            for name in files:
                shutil.copyfile(Path(folder, name), copy / name)
        if not path.is_dir():
            snapshot.path.parent.mkdir()
            shutil.copyfile(path, snapshot.path)
    except BaseException:
        shutil.rmtree(snapshot.folder, ignore_errors=True)
        raise
    return snapshot


def _raise(error: OSError) -> None:
    raise error


def _let_go_in_a_child() -> None:
    """A data loader that outlives its training must not keep the lock."""
    for spool in list(_open_spools):
        spool._unlock()


os.register_at_fork(after_in_child=_let_go_in_a_child)
