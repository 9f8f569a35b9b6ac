"""Feeds a dataset's episodes to a format's writer, and stores what it wrote."""

import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from django.utils.text import slugify

from episodes.formats.exporting import Contents, Demo, survey
from episodes.formats.write_hdf5 import write_hdf5
from episodes.formats.write_lerobot import write_lerobot
from episodes.formats.write_rlds import write_rlds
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


class ExportExecutor(Executor[ExportParams]):
    def execute(self, claim: Claim) -> None:
        folder = self.scratch / claim.token
        written, result = write_export(claim, self.params, folder, show_progress=True)
        with claim.storing(folder) as (path, size), claim.committing() as run:
            address = storage().address(str(path / written.relative_to(folder)))
            run.update(result={"path": address, "folder": path, "bytes": size} | result)


def write_export(
    claim: Claim, params: ExportParams, folder: Path, *, show_progress: bool = False
) -> tuple[Path, dict[str, Any]]:
    """Returns the path below `folder` that a reader of the format opens, and figures for the run's result."""
    name, origins = params.dataset, _dataset_episodes(claim, params.dataset)
    specs, warnings = exported_specs(params, Recording(origins[0].folder).specs)
    for warning in warnings:
        claim.warn(warning)
    recordings, labels = (Recording(each.folder) for each in origins), params.actions == "labels"
    contents = survey(slugify(name)[:80] or "dataset", specs, recordings, claim.warn, labels=labels)
    with closing(SimulatorHandle()) as simulator:
        source = FrameSource(specs.cameras, simulator)
        steps = source.check(origins)
        logger.info("Writing %s episodes of %s steps in all as %s", len(origins), steps, params.format_title)

        def demos() -> Iterator[Demo]:
            for origin in origins:
                recording = Recording(origin.folder)
                frames = source.frames(origin, recording)
                counted = claim.counting(frames, steps) if show_progress else frames
                yield Demo.of(recording, counted, labels=labels)

        written = _write(folder, contents, demos(), params)
    if mismatch := source.mismatch():
        claim.warn(mismatch)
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
