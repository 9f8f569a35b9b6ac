"""Feeds a dataset's episodes to a format's writer, and stores what it wrote."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.utils.text import slugify

from episodes.formats.exporting import Contents, Demo, resized_frames, resized_specs, survey
from episodes.formats.hdf5.write import write_hdf5
from episodes.formats.lerobot.write import write_lerobot
from episodes.formats.rlds.write import write_rlds
from jobs.errors import RunFailed
from jobs.kind import Executor
from jobs.kinds.exporting.frames import FrameSource, Origin
from jobs.kinds.exporting.spec import ExportParams, exported_specs
from jobs.models import Dataset
from jobs.queue.claims import Claim
from jobs.serving.simulator import SimulatorHandle
from jobs.storage import storage
from rollyard.recording import Recording

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    entry: Path  # what a reader of the format opens
    figures: dict[str, Any]  # for the run's result
    warnings: list[str]


class ExportExecutor(Executor[ExportParams]):
    def execute(self, claim: Claim) -> None:
        folder = self.scratch / claim.token
        store_export(claim, folder, write_export(claim, self.params, folder, show_progress=True))


def write_export(claim: Claim, params: ExportParams, folder: Path, *, show_progress: bool = False) -> Written:
    name, origins, warnings = params.dataset, _dataset_episodes(claim, params.dataset), list[str]()

    def warn(message: str) -> None:
        warnings.append(message)
        claim.warn(message)

    specs, doubts = exported_specs(params, Recording(origins[0].folder).specs)
    for doubt in doubts:
        warn(doubt)
    recordings, labels = (Recording(each.folder) for each in origins), params.actions == "labels"
    resized = resized_specs(specs, params.image_size)
    contents = survey(slugify(name)[:80] or "dataset", resized, recordings, warn, labels=labels)
    with closing(SimulatorHandle()) as simulator:
        source = FrameSource(specs.cameras, simulator)
        steps = source.check(origins)
        logger.info("Writing %s episodes of %s steps in all as %s", len(origins), steps, params.format_title)

        def demos() -> Iterator[Demo]:
            for origin in origins:
                recording = Recording(origin.folder)
                frames = resized_frames(source.frames(origin, recording), params.image_size)
                counted = claim.counting(frames, steps) if show_progress else frames
                yield Demo.of(recording, counted, labels=labels)

        entry = _write(folder, contents, demos(), params)
    if mismatch := source.mismatch():
        warn(mismatch)
    figures = {
        "format": params.format_title,
        "episodes": len(origins),
        "frames": steps,
        "cameras": list(specs.camera_names),
        "replayed_episodes": source.replayed,
    }
    return Written(entry, figures, warnings)


def store_export(claim: Claim, folder: Path, written: Written) -> None:
    """Commits the item of an export run."""
    entry = written.entry.relative_to(folder).as_posix()
    for_reuse = {"entry": entry, "checksum": checksum(written.entry)}
    with claim.storing(folder) as (path, size), claim.committing() as run:
        stored = {"path": storage().address(f"{path}/{entry}"), "folder": path, "bytes": size}
        run.update(result=stored | written.figures | for_reuse)


def checksum(entry: Path) -> str:
    """Of a file's bytes, or of the names and bytes of all the files in a folder."""
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, [entry, *entry.rglob("*")])):
        with path.open("rb") as file:
            whole.update(bytes(path.relative_to(entry)) + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def _dataset_episodes(claim: Claim, name: str) -> list[Origin]:
    dataset = Dataset.objects.filter(name=name).first()
    if dataset is None:
        raise RunFailed(f"The dataset '{name}' has been deleted.")
    claim.update_run(dataset=dataset)
    return [
        Origin(f"Episode {episode.pk} ({episode})", storage().local_path(episode.path), episode.run.benchmark)
        for episode in dataset.ordered_episodes().prefetch_related("run__benchmark")
    ]


def _write(folder: Path, contents: Contents, demos: Iterator[Demo], params: ExportParams) -> Path:
    if params.format == "lerobot":
        return write_lerobot(folder, contents, demos, version=params.version or "v3.0", crf=params.video_crf)
    if params.format == "rlds":
        return write_rlds(folder, contents, demos, layout=params.layout or "generic", quality=params.jpeg_quality)
    return write_hdf5(folder, contents, demos)
