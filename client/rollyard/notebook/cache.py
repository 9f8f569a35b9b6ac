"""Keeps a dashboard's recordings on disk. A file appears there whole or not at all, and never changes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from uuid import uuid4

import requests
from filelock import FileLock

from rollyard.dashboard import Dashboard, retrying
from rollyard.errors import RollyardError, Unreachable
from rollyard.recording import STEPS_FILE, Recording, frames_file, stream_file

_BLOCK_BYTES = 2**20


def cache_folder() -> Path:
    if chosen := os.environ.get("ROLLYARD_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "rollyard"


def write_once(path: Path, blocks: Callable[[], Iterable[bytes]]) -> None:
    """Of several processes that want the file, one writes it while the others wait."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        # The lock only saves work. Some clusters' locks do not reach other hosts, so each writer has its own file.
        unfinished = path.with_name(f".{path.name}.{uuid4().hex}.part")
        try:
            with unfinished.open("wb") as file:
                file.writelines(blocks())
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        except FileNotFoundError:
            if not path.exists():  # or such a host finished first, and swept this one's file away
                raise
        finally:
            unfinished.unlink(missing_ok=True)
        for left_by_a_killed_writer in path.parent.glob(f".{path.name}.{'?' * 32}.part"):
            left_by_a_killed_writer.unlink(missing_ok=True)


class CachedRecording(Recording):
    """A recording on a dashboard. Each of its files is downloaded when it is first needed."""

    def __init__(self, site: Dashboard, episode_id: int, key: str, *, patient: bool = True) -> None:
        """While it is `patient`, it waits for a dashboard that is away. If not, it raises Unreachable."""
        if not re.fullmatch("[0-9a-f]{32}", key):
            raise RollyardError(f"{site.url} sent a malformed key for episode {episode_id}.")
        self._site, self._key, self.id, self.patient = site, key, episode_id, patient
        self.downloaded_bytes = 0
        super().__init__(cache_folder() / "recordings" / key[:2] / key[2:])

    @property
    def url(self) -> str:
        return self._site.link(f"/episodes/{self.id}/")

    def file(self, name: str) -> Path:
        """The path of one of its files, such as `videos/corner.mp4`, after downloading that if need be."""
        path = super().file(name)
        download = partial(write_once, path, partial(self._blocks, path.relative_to(self.folder).as_posix()))
        if self.patient:
            retrying(download)
        else:
            download()
        return path

    def download(self, cameras: Sequence[str], *, streams: bool) -> None:
        if self.info.specs is None:  # its reset failed, so it has no other file
            return
        names = [STEPS_FILE, *(frames_file(camera) for camera in cameras if self.info.frame_steps.get(camera))]
        if streams:
            names += map(stream_file, self.info.streams)
        for name in names:
            self.file(name)

    def _blocks(self, name: str) -> Iterator[bytes]:
        route, received = f"/api/v1/recordings/{self.id}/{name}", 0
        cut = Unreachable(f"The download of {name} of episode {self.id} from {self._site.url} was cut short.")
        as_stored = {"Accept-Encoding": "identity"}  # so that its length can be checked
        with self._site.request("GET", route, params={"key": self._key}, headers=as_stored, stream=True) as reply:
            try:
                for block in reply.iter_content(_BLOCK_BYTES):
                    received += len(block)
                    yield block
            except requests.RequestException as error:
                raise cut from error
        if received < int(reply.headers.get("Content-Length", 0)):  # which urllib3 1 does not notice
            raise cut
        self.downloaded_bytes += received
