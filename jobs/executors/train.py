"""Runs a back end's trainer, and records what it reports."""

import logging
import pkgutil
from collections.abc import Mapping
from pathlib import Path

from django.utils import timezone

from episodes.recording import Recording
from jobs import outputs, storage
from jobs.claims import Claim
from jobs.errors import RunFailed
from jobs.executors.base import Executor, add_warning
from jobs.kinds.train import TrainParams, checkpoint_names
from jobs.models import Checkpoint, Dataset, MetricPoint, Output, Run
from policies.checkpoint import read_info
from policies.registry import find_preset
from policies.training import TrainingJob

logger = logging.getLogger(__name__)


class TrainExecutor(Executor):
    def execute(self, claim: Claim) -> None:
        params = TrainParams.model_validate(self.run.params)
        backend, preset = find_preset(params.preset)
        dataset = Dataset.objects.filter(name=params.dataset).first()
        if dataset is None:
            raise RunFailed(f"The dataset '{params.dataset}' has been deleted.")
        latest = self.run.checkpoints.order_by("step").last()
        with claim.writing():
            Run.objects.filter(pk=self.run.pk).update(dataset=dataset)
            self.run.metrics.filter(step__gt=latest.step if latest else 0).delete()  # those steps are taken again
        names = checkpoint_names(params)
        overrides = params.model_dump(include={"state_encoding"}, exclude_none=True)
        job = TrainingJob(
            config=preset.config.model_copy(update=overrides),
            recordings=[Recording(storage.local_path(episode.path)) for episode in dataset.ordered_episodes()],
            steps=params.steps or preset.steps,
            batch_size=params.batch_size or preset.batch_size,
            learning_rate=params.learning_rate or preset.learning_rate,
            seed=params.seed,
            save_steps=list(names),
            scratch=self.scratch / claim.token,
            lineage={"run": self.run.pk, "params": self.run.params, "dataset_episodes": dataset.episode_count},
            resume_from=storage.local_path(latest.path) if latest else None,
        )
        pkgutil.resolve_name(backend.trainer)(job, _Records(claim, dataset, names))
        with claim.committing():
            logger.info("Training is done")


class _Records:
    """A TrainingObserver that writes to the database for as long as the claim holds."""

    def __init__(self, claim: Claim, dataset: Dataset, names: dict[int, str]) -> None:
        self._claim, self._dataset, self._names = claim, dataset, names
        self._timing = False

    def progress(self, step: int, metrics: Mapping[str, float]) -> None:
        progress = step / max(self._names)
        with self._claim.writing() as run:
            MetricPoint.objects.bulk_create(
                MetricPoint(run=run, name=name, step=step, value=value) for name, value in metrics.items()
            )
            Run.objects.filter(pk=run.pk).update(progress=progress)
            if not self._timing:  # loading and compiling say nothing about the time that remains
                Run.objects.filter(pk=run.pk).update(paced_from=progress, paced_since=timezone.now())
                self._timing = True

    def warn(self, message: str) -> None:
        add_warning(self._claim, message)

    def saved(self, folder: Path) -> None:
        info = read_info(folder)
        name = self._names[info.step]
        with self._claim.storing(folder, f"-step-{info.step}") as (path, size), self._claim.writing() as run:
            Checkpoint.objects.create(
                name=name,
                run=run,
                dataset=self._dataset,
                path=path,
                bytes=size,
                step=info.step,
                validation_loss=info.metrics.get("validation_loss"),
                colour=outputs.deliver(Output.CHECKPOINT, name, run).pk,
                info=info.model_dump(mode="json"),
            )
        logger.info("Saved %s", name)
