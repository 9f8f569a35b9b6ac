"""Encodes the frames that a teacher marked, share by share, and then clones the teacher."""

import hashlib
import logging
from pathlib import Path

from episodes.formats.exporting import with_cameras
from episodes.loading.survey import survey
from jobs.errors import RunFailed
from jobs.kind import Executor
from jobs.kinds.common.training_records import OneCheckpoint, training_data
from jobs.kinds.train.controller_spec import SHARES, ControllerParams
from jobs.models import Dataset, Run
from jobs.queue.claims import Claim
from jobs.serving.features import HostedFeatures
from jobs.storage import paths, storage
from policies.controller import bins
from policies.controller.info import ControllerConfig, ControllerInfo
from policies.controller.samples import CloningJob, cache_features, perceive_every, samples_of
from policies.samples import hold_out
from rollyard.recording import Recording
from rollyard.specs import Specs

logger = logging.getLogger(__name__)


class ControllerExecutor(Executor[ControllerParams]):
    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self._dataset, spec = Dataset.objects.get(name=self.params.dataset), self.params.spec()
        specs = Specs.model_validate(self._dataset.specs)
        if problem := bins.problem(specs):
            raise RunFailed(problem)
        self._specs, self._source = with_cameras(specs, specs.camera_names[:1]), training_data(self._dataset, 1)
        self._features = HostedFeatures(spec, self.params.feature_servers)
        # A folder or a server may hold another model tomorrow, so their features serve only this run.
        lasting = not self.params.feature_servers and not Path(spec.vlm).is_dir()
        kind = hashlib.sha256(spec.model_dump_json().encode()).hexdigest()[:16] if lasting else f"run-{run.pk}"
        self._cache = f"{paths.features_folder(self._dataset.pk)}/{kind}"

    def execute(self, claim: Claim) -> None:
        if "share" not in claim.item.payload:
            self._clone(claim)
            return
        for folder in self._source.folders[claim.item.payload["share"] :: SHARES]:
            if not storage().local_file(path := self._path_of(folder)).exists():
                cache_features(
                    self._features, Recording(folder), self._specs.camera_names[0], storage().working_path(path)
                )
                storage().publish(path)
        with claim.committing():
            self.run.update(dataset=self._dataset)

    def close(self) -> None:
        self._features.close()

    def _path_of(self, folder: Path) -> str:
        return f"{self._cache}/{folder.parent.name}-{folder.name}.npy"

    def _clone(self, claim: Claim) -> None:
        from policies.controller.cloning import train  # brings torch, which the encoding does not need here

        self._features.close()
        with claim.writing():
            self.run.metrics.all().delete()  # an earlier attempt's
        training, held_out = hold_out(survey(self._source, self._specs.camera_names))
        recordings, tables = [Recording(each.folder) for each in training], bins.tables(self._specs)
        info = ControllerInfo(
            config=ControllerConfig(**self.params.spec().model_dump(), perceive_every=perceive_every(recordings)),
            specs=self._specs,
            names=tuple(sorted({name for each in training for name in each.prompts})),
            lineage={"run": self.run.pk, "params": self.run.params, "dataset_episodes": self._dataset.episode_count},
        )
        taught, tested = (
            samples_of({each.folder: storage().local_file(self._path_of(each.folder)) for each in chosen}, tables)
            if chosen
            else None
            for chosen in (training, held_out)
        )
        assert taught is not None
        logger.info(
            "Training on %s steps, with %s features of %s × %s values", len(taught.bins), *taught.features.shape
        )
        settings = self.params.model_dump(include={"steps", "batch_size", "learning_rate", "seed"})
        job = CloningJob(info, taught, tested, folder=self.scratch / claim.token, **settings)
        records = OneCheckpoint(claim, ControllerInfo, self._dataset, None, job.steps, SHARES / (SHARES + 1))
        train(job, records)
