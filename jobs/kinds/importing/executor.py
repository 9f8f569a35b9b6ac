"""Records a source's episodes in scratch space, then stores them all at once: a failure leaves no half dataset."""

import logging
from pathlib import Path

from django.conf import settings
from django.core.exceptions import ValidationError

from episodes.formats import key_choice
from episodes.formats.detect import open_source
from episodes.formats.importing import Converter, Imported, copy_recordings
from episodes.formats.lerobot_files import HUB
from episodes.formats.sources import SourceError, Warnings
from episodes.formats.unpack import is_zip, unpack
from jobs.catalog.datasets import create_dataset
from jobs.catalog.episode_records import episode_record, total_reward
from jobs.errors import RunFailed
from jobs.kind import Executor
from jobs.kinds.common.rollouts import MAX_EPISODES_PER_RUN
from jobs.kinds.importing.spec import ImportParams
from jobs.models import Episode
from jobs.queue.claims import Claim
from jobs.storage import uploads
from jobs.storage.base import bytes_in
from rollyard.recording import EpisodeInfo

logger = logging.getLogger(__name__)


class ImportExecutor(Executor[ImportParams]):
    def execute(self, claim: Claim) -> None:
        params, warnings = self.params, Warnings()
        work = self.scratch / claim.token
        title, count, imported = _read(params, work, warnings)
        logger.info("Reading about %s episodes of %s", count, title)
        counted = claim.counting(imported, count)
        episodes = [self._record(folder, info, index) for index, (folder, info) in enumerate(counted)]
        if not episodes:
            raise RunFailed(" ".join(["No episode could be imported.", *warnings.sentences()]))
        with claim.storing(work / "recordings", in_parts=True) as (path, _), claim.committing():
            for episode in episodes:
                episode.path = f"{path}/{episode.path}"
            dataset = create_dataset(str(params.name), Episode.objects.bulk_create(episodes, 500), run=self.run)
            sizes = {"episodes": dataset.episode_count, "frames": dataset.step_count}
            result = {"dataset": dataset.name, "format": title, **sizes, "warnings": warnings.sentences()}
            self.run.update(result=result, warnings=result["warnings"])
        uploads.discard(params.path)

    def _record(self, folder: Path, info: EpisodeInfo, index: int) -> Episode:
        if index >= MAX_EPISODES_PER_RUN:
            raise SourceError(f"The source has more than {MAX_EPISODES_PER_RUN:,} episodes. Import it in parts.")
        place = info.key.index if info.key else index
        stored = {"path": folder.name, "bytes": bytes_in(folder), "total_reward": total_reward(folder)}
        episode = episode_record(info, run=self.run, index=place, **stored)
        try:  # a download's episode.json may have been edited
            episode.clean_fields(exclude=["run", *(name for name, value in vars(episode).items() if not value), "item"])
        except ValidationError as error:
            raise SourceError(f"Episode {index + 1} of the source cannot be kept: {error.message_dict}") from error
        return episode


def _read(params: ImportParams, work: Path, warnings: Warnings) -> tuple[str, int, Imported]:
    """Returns the format's title, roughly how many episodes there are, and the episodes."""
    path = uploads.on_this_host(params.path)
    if not path.startswith(HUB):
        if not Path(path).exists():
            raise SourceError(f"This worker sees no {path}.")
        if is_zip(Path(path)):
            archive, path = Path(path), str(work / "unpacked" / Path(path).name)
            unpack(archive, Path(path), settings.IMPORT_LIMIT_BYTES)
    source = open_source(path, work / "downloads", warnings, params.format, params.splits)
    corrections = params.corrections
    if isinstance(source, list):
        if corrections:
            raise SourceError(f"A Rollyard download is imported as it is, so it takes no {', '.join(corrections)}.")
        return "Rollyard", len(source), copy_recordings(source, work / "recordings", warnings)
    if not source.count and not source.keys:
        raise SourceError(f"{Path(params.path).name} holds no episode.")
    choice = key_choice.choose(source, corrections)
    for doubt in key_choice.doubts(source, corrections).values():
        warnings.add(doubt)
    return source.title, source.count, Converter(source, choice, str(params.name)).convert(work / "recordings")
