"""Encodes the frames that a teacher marked, shard by shard, and then clones the teacher."""

import hashlib
import logging
from pathlib import Path

from episodes.formats.exporting import with_cameras
from episodes.loading.survey import survey
from jobs.errors import RunFailed
from jobs.kind import Executor
from jobs.kinds.common.resuming import resume_point
from jobs.kinds.common.training_records import OneCheckpoint, lineage, training_data
from jobs.kinds.train.controller_spec import SHARDS, ControllerParams
from jobs.models import Dataset, Run
from jobs.queue.claims import Claim
from jobs.serving.features import HostedFeatures
from jobs.storage import paths, storage
from policies.controller import bins
from policies.controller.info import ControllerConfig, ControllerInfo
from policies.controller.samples import CloningJob, cache_features, perceive_every, samples_of
from policies.samples import hold_out
from rollyard.recording import Recording

logger = logging.getLogger(__name__)


class ControllerExecutor(Executor[ControllerParams]):
    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self._dataset, spec = Dataset.objects.get(name=self.params.dataset), self.params.spec()
        specs = self._dataset.typed_specs
        if problem := bins.problem(specs):
            raise RunFailed(problem)
        self._specs, self._source = with_cameras(specs, specs.camera_names[:1]), training_data(self._dataset)
        self._features = HostedFeatures(spec, self.params.feature_servers)
        self.opened.callback(self._features.close)
        # The model in a folder or behind a server can change, so only this run uses its features.
        lasting = not self.params.feature_servers and not Path(spec.vlm).is_dir()
        kind = hashlib.sha256(spec.model_dump_json().encode()).hexdigest()[:16] if lasting else f"run-{run.pk}"
        self._cache = f"{paths.features_folder(self._dataset.pk)}/{kind}"

    def execute(self, claim: Claim) -> None:
        if "share" not in claim.item.payload:
            self._clone(claim)
            return
        for folder in self._source.folders[claim.item.payload["share"] :: SHARDS]:
            if not storage().local_file(path := self._path_of(folder)).exists():
                camera = self._specs.camera_names[0]
                cache_features(self._features, Recording(folder), camera, storage().working_path(path))
                storage().publish(path)
        with claim.committing():
            self.run.update(dataset=self._dataset)

    def _path_of(self, folder: Path) -> str:
        return f"{self._cache}/{folder.parent.name}-{folder.name}.npy"

    def _clone(self, claim: Claim) -> None:
        from policies.controller.cloning import train  # brings torch, which the encoding does not need here

        self._features.close()
        with claim.writing():
            self.run.metrics.filter(step__gt=resume_point(self.run)[0]).delete()  # those steps are taken again
        training, held_out = hold_out(survey(self._source, self._specs.camera_names))
        recordings, tables = [Recording(each.folder) for each in training], bins.tables(self._specs)
        info = ControllerInfo(
            config=ControllerConfig(**self.params.spec().model_dump(), perceive_every=perceive_every(recordings)),
            specs=self._specs,
            names=tuple(sorted({name for each in training for name in each.prompts})),
            lineage=lineage(self.run, self._dataset),
        )
        files = {each.folder: storage().local_file(self._path_of(each.folder)) for each in (*training, *held_out)}
        samples = samples_of({each.folder: files[each.folder] for each in training}, tables)
        validation = samples_of({each.folder: files[each.folder] for each in held_out}, tables) if held_out else None
        sizes = len(samples.bins), *samples.features.shape
        logger.info("Training on %s steps, with %s features of %s × %s values", *sizes)
        settings = self.params.model_dump(include={"steps", "batch_size", "learning_rate", "seed"})
        job = CloningJob(info, samples, validation, folder=self.scratch / claim.token, **settings)
        records = OneCheckpoint(claim, ControllerInfo, self._dataset, None, job.steps, SHARDS / (SHARDS + 1))
        with records.until_stopped():
            train(job, records)
