"""A dashboard's dataset, as a sequence of recordings."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, overload

from rollyard.console import progress_bar
from rollyard.dashboard import Dashboard, dashboard, retrying
from rollyard.errors import Unreachable
from rollyard.extras import import_extra
from rollyard.notebook.cache import CachedRecording
from rollyard.specs import Specs

if TYPE_CHECKING:
    from rollyard.notebook.samples import Samples

_AHEAD = 4  # recordings that are downloaded at once, while the caller works on the one before


class Dataset(Sequence[CachedRecording]):
    """Its recordings, in order. A slice of it is a dataset too."""

    def __init__(self, site: Dashboard, fields: dict[str, Any], cameras: Sequence[str] | None) -> None:
        self._site, self._fields, self._members = site, fields, fields["recordings"]
        self.name: str = fields["name"]
        self.specs = Specs.model_validate(fields["specs"])
        self.cameras = self.specs.camera_names if cameras is None else self._known(cameras)

    def __repr__(self) -> str:
        return f"<Dataset {self.name}: {len(self)} episodes, {self.url}>"

    @property
    def url(self) -> str:
        return self._site.link(f"/datasets/{self._fields['id']}/")

    def __len__(self) -> int:
        return len(self._members)

    @overload
    def __getitem__(self, index: int) -> CachedRecording: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: int | slice) -> "CachedRecording | Dataset":
        if isinstance(index, slice):
            return Dataset(self._site, self._fields | {"recordings": self._members[index]}, self.cameras)
        return retrying(partial(self._download, self._members[index], self.cameras, streams=True))

    def __iter__(self) -> Iterator[CachedRecording]:
        return self._stream(self.cameras, streams=True)

    def torch(
        self,
        horizon: int = 1,
        *,
        image_size: int | None = None,
        cameras: Sequence[str] | None = None,
        history: int | None = None,
    ) -> "Samples":
        """A torch Dataset of (observation, the next `horizon` actions). The observation is laid out as `act` gets it.

        `image_size` fits each frame into a square of that side. `cameras=[]` needs and downloads no video. With
        `history`, each array has a leading axis of that many steps, oldest first.
        """
        import_extra("torch")
        from rollyard.notebook.samples import Layout, Samples

        names = self.cameras if cameras is None else self._known(cameras)
        layout = Layout([each for each in self.specs.cameras if each.name in names], horizon, image_size, history)
        if names:
            import_extra("av", "video")
        return Samples(self.name, layout, partial(self._stream, streams=False))

    def _known(self, cameras: Sequence[str]) -> tuple[str, ...]:
        names = (cameras,) if isinstance(cameras, str) else tuple(cameras)
        if unknown := [name for name in names if name not in self.specs.camera_names]:
            has = ", ".join(self.specs.camera_names) or "none"
            raise ValueError(f"The dataset '{self.name}' has no camera {unknown[0]!r}. Its cameras: {has}.")
        return names

    def _download(self, member: dict[str, Any], cameras: Sequence[str], *, streams: bool) -> CachedRecording:
        """Tries once, because a thread that waited for the dashboard would keep Python from exiting."""
        recording = CachedRecording(self._site, member["id"], member["recording_key"], patient=False)
        recording.download(cameras, streams=streams)
        recording.patient = True
        return recording

    def _stream(self, cameras: Sequence[str], *, streams: bool) -> Iterator[CachedRecording]:
        downloads: Iterator[Callable[[], CachedRecording]]
        downloads = (partial(self._download, member, cameras, streams=streams) for member in self._members)
        pool, bar = ThreadPoolExecutor(_AHEAD, "rollyard-download"), None
        with ExitStack() as opened:
            opened.callback(pool.shutdown, wait=False, cancel_futures=True)
            ahead = deque((each, pool.submit(each)) for each in islice(downloads, _AHEAD))
            for done in range(1, len(self) + 1):
                download, future = ahead.popleft()
                try:
                    recording = future.result()
                except Unreachable:
                    recording = retrying(download)
                ahead.extend((each, pool.submit(each)) for each in islice(downloads, 1))
                if bar is None and recording.downloaded_bytes:  # a pass over the cache prints nothing
                    bar = opened.enter_context(progress_bar(f"Downloading {self.name}", len(self), "episode"))
                if bar is not None:
                    bar.update(done - bar.n)
                yield recording


def dataset(name: str, *, cameras: Sequence[str] | None = None) -> Dataset:
    """The dataset's recordings, which are downloaded into a cache as they are reached.

    Only the frames of `cameras` are downloaded ahead, so `cameras=[]` is quick if states and actions are enough.
    """
    site = dashboard()
    return Dataset(site, site.get("recordings", dataset=name), cameras)
