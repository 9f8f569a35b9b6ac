"""Imports a source in three stages.

The first item settles how to read it, on its first usable episode, and lists the other items. Any slot can do those,
and what they have stored outlives a kill. The last item makes the dataset, so until then no episode can be seen.
"""

import logging
import math
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from django.core.exceptions import ValidationError
from django.template.defaultfilters import filesizeformat

from episodes.formats.sources import SourceAway, SourceError, Warnings
from jobs.catalog.datasets import create_dataset
from jobs.catalog.episode_records import episode_record, total_reward
from jobs.errors import ClaimLost, is_disk_full
from jobs.kind import Executor
from jobs.kinds.common.rollouts import MAX_EPISODES_PER_RUN
from jobs.kinds.importing.reading import Reading, is_out_of_reach, require_in_sight
from jobs.kinds.importing.spec import FIRST_ITEM, ImportParams
from jobs.models import Artifact, Episode, WorkItem
from jobs.queue import lifecycle
from jobs.queue.claims import Claim
from jobs.storage import artifacts, paths, storage, uploads
from jobs.storage.base import bytes_in
from rollyard.recording import EpisodeInfo

logger = logging.getLogger(__name__)

_LAST_ITEM = "dataset"
_MOST_ITEMS = 1000  # beyond that, an item holds several episodes
_LARGEST_GROWTH = 1.5  # of a source whose frames are encoded already


class ImportExecutor(Executor[ImportParams]):
    _reading: Reading | None = None
    _first: dict[str, Any]  # the first item's payload
    _work = ""  # the working folder that this process has last used

    def execute(self, claim: Claim) -> None:
        target = self.scratch / claim.token
        try:
            if claim.item.key == FIRST_ITEM:
                self._begin(claim, target)
            elif claim.item.key == _LAST_ITEM:
                self._make_dataset(claim)
            else:
                self._import_range(claim, target)
        except SourceError as error:
            begun = claim.item.key != FIRST_ITEM
            if isinstance(error, SourceAway) or is_disk_full(error):
                raise
            if begun:  # what has been stored must outlive a disk that is away
                require_in_sight(self.params.path)
                if is_out_of_reach(error):
                    raise
            self._give_up(claim, str(error))
        finally:
            shutil.rmtree(target, ignore_errors=True)

    def close(self) -> None:
        """A straggler may have filled the working folder again after it was deleted."""
        if self._work and not self.run.items.filter(key=FIRST_ITEM, payload__work=self._work).exists():
            shutil.rmtree(storage().working_path(self._work), ignore_errors=True)

    def _begin(self, claim: Claim, target: Path) -> None:
        self._first = claim.item.payload or {"work": f"{paths.work_folder(self.run.pk)}/{claim.token[:12]}"}
        with claim.writing() as run:  # so that the next attempt finds what this one downloads
            run.items.filter(key=FIRST_ITEM).update(payload=self._first)
        reading = self._reading = self._open({})
        if reading.count > MAX_EPISODES_PER_RUN:
            raise SourceError(f"The source has more than {MAX_EPISODES_PER_RUN:,} episodes. Import it in parts.")
        done, episodes = 0, list[dict[str, Any]]()
        while not episodes:
            if done == reading.count:
                raise SourceError(" ".join(["No episode could be imported.", *reading.warnings.sentences()]))
            episodes, done = self._record(reading, target, done, done + 1), done + 1
        self._require_room(reading, episodes[0]["bytes"] * (reading.count - done + 1))
        self._first |= reading.settle()
        size = math.ceil((reading.count - done) / _MOST_ITEMS) or 1
        ranges = [(start, min(start + size, reading.count)) for start in range(done, reading.count, size)]
        item = partial(WorkItem, run=self.run, status=WorkItem.Status.LATER)
        later = [item(key=_title(*each), payload={"range": each}, stage=1) for each in ranges]
        later.append(item(key=_LAST_ITEM, payload={}, stage=2))
        _commit(claim, target, episodes, self._first | {"warnings": reading.warnings.take()}, later)

    def _require_room(self, reading: Reading, extrapolated: int) -> None:
        """Either estimate can be far too high: the first episode may be long, and cameras may be left out."""
        source_bytes = reading.source_bytes()
        estimate = min(extrapolated, _LARGEST_GROWTH * source_bytes) if source_bytes else extrapolated
        logger.info(
            "Reading %s episodes of %s, which will take about %s", reading.count, reading.title, _size(estimate)
        )
        (root := storage().working_path("")).mkdir(parents=True, exist_ok=True)
        needed = reading.download_bytes + (0 if storage().has_host_files else estimate)
        if needed > (free := shutil.disk_usage(root).free):
            downloads = f", with {_size(reading.download_bytes)} of downloads" if reading.download_bytes else ""
            raise SourceError(
                f"The import needs about {_size(needed)}{downloads}, and {root} has {_size(free)} free. "
                "Free some space and retry, or choose fewer cameras."
            )

    def _resumed(self) -> Reading:
        first = self.run.items.get(key=FIRST_ITEM).payload
        if "stamp" not in first:
            raise ClaimLost("the import has ended or started over")
        if self._reading is None or any(first[part] != self._first.get(part) for part in ("work", "stamp")):
            self._first, self._reading = first, None
            reading = self._open(first)
            self._require_unchanged(reading)
            reading.warnings.take()  # the first item has stored those that opening gives
            self._reading = reading
        return self._reading

    def _open(self, settled: dict[str, Any]) -> Reading:
        self._work = self._first["work"]
        return Reading(self.params, storage().working_path(self._work), settled)

    def _require_unchanged(self, reading: Reading) -> None:
        if reading.has_changed(self._first):
            raise SourceError(f"{Path(self.params.path).name} has changed since the import began. Retry to start over.")

    def _record(self, reading: Reading, target: Path, start: int, stop: int) -> list[dict[str, Any]]:
        return [self._fields(folder, info) for folder, info in reading.record(target, start, stop)]

    def _fields(self, folder: Path, info: EpisodeInfo) -> dict[str, Any]:
        """Those of its Episode, which is saved only with the dataset."""
        stored = {"path": folder.name, "bytes": bytes_in(folder), "total_reward": total_reward(folder)}
        episode, blank = episode_record(info, run=self.run, **stored), vars(Episode(run=self.run))
        try:  # a download's episode.json may have been edited
            episode.clean_fields(exclude=["run", *(name for name, value in vars(episode).items() if not value), "item"])
        except ValidationError as error:
            cause = error.message_dict
            raise SourceError(f"Episode {int(folder.name) + 1} of the source cannot be kept: {cause}") from error
        return {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in vars(episode).items()
            if isinstance(value, str | int | float | list) and value != blank[name]
        } | ({"index": info.key.index} if info.key else {})

    def _import_range(self, claim: Claim, target: Path) -> None:
        reading = self._resumed()
        episodes = self._record(reading, target, *claim.item.payload["range"])
        _commit(claim, target, episodes, claim.item.payload | {"warnings": reading.warnings.take()})

    def _make_dataset(self, claim: Claim) -> None:
        reading, warnings, episodes = self._resumed(), Warnings(), list[Episode]()
        self._require_unchanged(reading)
        for payload in self.run.items.filter(stage__lt=2).order_by("pk").values_list("payload", flat=True):
            warnings.merge(payload["warnings"])
            for fields in payload["episodes"]:
                episodes.append(Episode(run=self.run, **{"index": len(episodes)} | fields))
        with claim.committing() as run:
            dataset = create_dataset(str(self.params.name), Episode.objects.bulk_create(episodes, 500), run=self.run)
            sizes = {"episodes": dataset.episode_count, "frames": dataset.step_count}
            result = {"dataset": dataset.name, "format": reading.title, **sizes, "warnings": warnings.sentences()}
            result |= {"bytes": sum(episode.bytes for episode in episodes), **self._first["account"]}
            self.run.update(result=result, warnings=result["warnings"])
            run.items.update(payload={})
            artifacts.discard_working_folders([self._first["work"]])
        uploads.discard(self.params.path)

    def _give_up(self, claim: Claim, cause: str) -> None:
        """The source must be mended, so what was read from it goes, and a retry starts over."""
        self._reading = None
        with claim.writing() as run:
            lifecycle.fail(run.pk, cause)
            artifacts.discard(Artifact.kept().filter(run_id=run.pk))
            artifacts.discard_working_folders([run.items.get(key=FIRST_ITEM).payload["work"]])
            run.items.exclude(key=FIRST_ITEM).delete()
            run.items.update(status=WorkItem.Status.PENDING, payload={})
            run.update(progress=0)


def _commit(
    claim: Claim, folder: Path, episodes: list[dict[str, Any]], payload: dict[str, Any], later: Sequence[WorkItem] = ()
) -> None:
    """Stores the recordings, if there are any, and keeps their fields in the item until the dataset is made."""
    storing = claim.storing(folder, in_parts=True) if episodes else nullcontext(("", 0))
    with storing as (path, _), claim.committing() as run:
        stored = [each | {"path": f"{path}/{each['path']}"} for each in episodes]
        run.items.filter(pk=claim.item.pk).update(payload=payload | {"episodes": stored})
        WorkItem.objects.bulk_create(later, 500)


def _title(start: int, stop: int) -> str:
    return f"episode {stop}" if stop == start + 1 else f"episodes {start + 1} to {stop}"


def _size(count: float) -> str:
    return filesizeformat(count).replace("\xa0", " ")
