"""Feeds a dataset's episodes to a format's writer, and stores what it wrote."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from django.utils.text import slugify

from episodes.formats.exporting import Contents, Demo, ExportError, survey
from episodes.formats.write_hdf5 import write_hdf5
from episodes.formats.write_lerobot import write_lerobot
from episodes.formats.write_rlds import write_rlds
from episodes.recording import Recording
from jobs import storage
from jobs.claims import Claim
from jobs.errors import RunFailed
from jobs.executors.base import Executor, add_warning
from jobs.executors.export_frames import FrameSource, Origin
from jobs.executors.progress import Progress
from jobs.kinds.exporting import ExportParams, exported_specs
from jobs.models import Dataset, Run

logger = logging.getLogger(__name__)


class ExportExecutor(Executor):
    def execute(self, claim: Claim) -> None:
        folder = self.scratch / claim.token
        written, result = write_export(claim, ExportParams.model_validate(self.run.params), folder)
        with claim.storing(folder) as (path, size), claim.committing():
            stored = {
                "path": storage.address(str(path / written.relative_to(folder))),
                "folder": path,
                "bytes": size,
            }
            Run.objects.filter(pk=self.run.pk).update(result=stored | result)


def write_export(
    claim: Claim, params: ExportParams, folder: Path, *, counts_as_progress: bool = True
) -> tuple[Path, dict[str, Any]]:
    """What a reader of the format opens, somewhere below `folder`, and figures on it."""
    try:
        return _export(claim, params, folder, Progress(claim) if counts_as_progress else None)
    except ExportError as error:
        raise RunFailed(str(error)) from error


def _export(claim: Claim, params: ExportParams, folder: Path, progress: Progress | None) -> tuple[Path, dict[str, Any]]:
    warn = partial(add_warning, claim)
    name, origins = params.dataset, _dataset_episodes(claim, params.dataset)
    specs, warnings = exported_specs(params, Recording(origins[0].folder).specs)
    for warning in warnings:
        warn(warning)
    recordings, labels = (Recording(each.folder) for each in origins), params.actions == "labels"
    contents = survey(slugify(name)[:80] or "dataset", specs, recordings, warn, labels=labels)
    with FrameSource(specs.cameras) as source:
        steps = source.check(origins)
        logger.info("Writing %s episodes of %s steps in all as %s", len(origins), steps, params.format_title)

        def demos() -> Iterator[Demo]:
            for origin in origins:
                recording = Recording(origin.folder)
                frames = source.frames(origin, recording)
                counted = progress.counting(frames, steps) if progress else frames
                yield Demo.of(recording, counted, labels=labels)

        written = _write(folder, contents, demos(), params)
    if mismatch := source.mismatch():
        warn(mismatch)
    return written, {
        "format": params.format_title,
        "episodes": len(origins),
        "frames": steps,
        "cameras": list(specs.camera_names),
        "replayed_episodes": source.replayed,
    }


def _dataset_episodes(claim: Claim, name: str) -> list[Origin]:
    dataset = Dataset.objects.filter(name=name).first()
    if dataset is None:
        raise RunFailed(f"The dataset '{name}' has been deleted.")
    with claim.writing() as run:
        Run.objects.filter(pk=run.pk).update(dataset=dataset)
    return [
        Origin(f"Episode {episode.pk} ({episode})", storage.local_path(episode.path), episode.run.benchmark)
        for episode in dataset.ordered_episodes().prefetch_related("run__benchmark")
    ]


def _write(folder: Path, contents: Contents, demos: Iterator[Demo], params: ExportParams) -> Path:
    if params.format == "lerobot":
        return write_lerobot(folder, contents, demos, version=params.version or "v3.0", crf=params.video_crf)
    if params.format == "rlds":
        return write_rlds(folder, contents, demos, layout=params.layout or "generic", quality=params.jpeg_quality)
    return write_hdf5(folder, contents, demos)
