"""Passes what appears in a folder on to a run."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollyard.training.background import Background
from rollyard.training.run import take_snapshot
from rollyard.training.values import ValueReader
from rollyard.training.watch.folder import Version, content_hash, contents_of, step_in, version_of
from rollyard.training.watch.memory import Memory
from rollyard.training.watch.scalars import Scalars

_COPIES_AHEAD = 2  # of the upload, or a folder of large checkpoints would be copied whole
_NO_TENSORBOARD = (
    "The folder holds TensorBoard's files, but their scalars are not read, because this Python lacks the reader. "
    "Run `pip install tensorboard`, and start `watch` again."
)


class Watcher:
    def __init__(
        self,
        root: Path,
        background: Background,
        memory: Memory,
        *,
        patterns: Sequence[str],
        settle_seconds: float,
        upload_settings: dict[str, Any],
    ) -> None:
        self._root, self._background, self._memory = root, background, memory
        self._patterns, self._settle_seconds, self._settings = patterns, settle_seconds, upload_settings
        self._scalars: Scalars | None = Scalars(root, background.warn)
        self._reader = ValueReader(background.complain, background.note)
        self._seen: dict[Path, tuple[Version, float]] = {}  # with the moment from which it has not changed

    def look(self, *, settled: bool = False) -> bool:
        """Returns whether a checkpoint is still waited for. With `settled`, nothing is writing to the folder."""
        if self._background.stopped:  # as after Cancel. Nothing would upload a copy, or delete it
            return False
        found, waiting = contents_of(self._root, self._patterns), False
        self._read_scalars(found.event_files)
        versions = {path: version for path in found.checkpoints if (version := self._version(path))}
        # Of two with the same contents, the one with a step in its name is taken.
        for path in sorted(versions, key=lambda path: (step_in(path.name) is None, versions[path].written_at, path)):
            version, now = versions[path], time.monotonic()
            if self._memory.signatures.get(self._name(path)) == version.signature:
                continue
            if path not in self._seen or self._seen[path][0] != version:
                self._seen[path] = version, now
            ready = settled or now - self._seen[path][1] >= self._settle_seconds
            behind = len(self._background.spool.snapshots) >= _COPIES_AHEAD and self._background.is_heard
            if not ready or behind or not self._take(path, version):
                waiting = True
        if self._memory.run_id != (run_id := self._background.spool.opening.run_id) and run_id:
            self._memory.run_id = run_id
            self.remember()
        return waiting

    def remember(self) -> None:
        try:
            self._memory.save(self._root)
        except OSError as error:
            self._background.note("memory", f"If `watch` is started again, it will make a new run: {error}")

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._root))

    def _version(self, path: Path) -> Version | None:
        try:
            return version_of(path)
        except OSError as error:
            self._background.warn(f"The checkpoint {self._name(path)} cannot be read: {error}")
            return None

    def _take(self, path: Path, version: Version) -> bool:
        """Returns False if it changed while it was copied."""
        name, memory, spool = self._name(path), self._memory, self._background.spool
        step = self._step_of(path, version)
        key = hashlib.sha256(f"{name!r} {version.signature}".encode()).hexdigest()
        settings = self._settings | {"key": key, "saved_as": name}  # with its subfolder, which may hold a namesake
        if not (snapshot := take_snapshot(self._background, path, step, settings)):
            self._seen[path] = version, time.monotonic()  # it is tried again, but nobody waits for it
            return True
        if self._version(path) != version:
            spool.drop(snapshot)
            return False
        contents = content_hash(snapshot.path)
        if step_in(path.name) is None and contents in memory.contents:
            spool.drop(snapshot)
        else:
            spool.keep(snapshot)
            memory.contents.append(contents)
            memory.step = max(step, memory.step or 0)
        memory.signatures[name] = version.signature
        self.remember()
        return True

    def _step_of(self, path: Path, version: Version) -> int:
        if (step := step_in(path.name)) is not None:
            return step
        if self._scalars and (step := self._scalars.step_at(version.written_at)) is not None:
            return step
        counted = (
            f"{path.name} has no step in its name, so each version counts as one step after the checkpoint before."
        )
        self._background.complain("counted", counted)
        return (self._memory.step or 0) + 1

    def _read_scalars(self, files: list[Path]) -> None:
        if new := [name for name in map(self._name, files) if name not in self._memory.event_files]:
            self._memory.event_files += new
            self.remember()
        try:
            for row in self._scalars.new_rows(files) if self._scalars else ():
                values, step = self._reader.read(row["values"], row["step"])
                if values and not self._background.stopped:
                    self._background.rows.append(row | {"step": step, "values": values})
        except ImportError as error:
            self._scalars = None
            self._background.warn(f"{_NO_TENSORBOARD} ({error})")
