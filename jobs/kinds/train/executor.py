"""Runs a back end's trainer as one rank, and records what it reports."""

import logging
import pkgutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from jobs.kind import Executor
from jobs.kinds.common.resuming import NO_POINT, Stoppable, replace_resume_point, resume_point
from jobs.kinds.common.training_records import add_checkpoint, lineage, training_data
from jobs.kinds.train.data_check import check_data
from jobs.kinds.train.params import TrainParams, checkpoint_names
from jobs.kinds.train.wandb_mirror import WandbMirror
from jobs.models import Checkpoint, Dataset, Run
from jobs.queue import gangs
from jobs.queue.claims import Claim
from jobs.storage import storage
from policies.checkpoint import read_info
from policies.registry import backends, find_preset
from policies.training import TrainingJob

logger = logging.getLogger(__name__)


class TrainExecutor(Executor[TrainParams]):
    def execute(self, claim: Claim) -> None:
        params = self.params
        backend, preset = find_preset(params.preset)
        datasets = [Dataset.objects.get(name=name) for name in params.weights]
        parent = Checkpoint.objects.get(name=params.init_from) if params.init_from else None
        names, (step, resume_path) = checkpoint_names(params), _latest_state(self.run)
        if claim.item.payload["rank"] == 0 and not step:
            weights = {dataset: params.weights[dataset.name] for dataset in datasets}
            check_data(claim, weights, parent.info.specs if parent else None)
        overrides = params.model_dump(include={"state_encoding"}, exclude_none=True)
        job = TrainingJob(
            config=preset.config.model_copy(update=overrides),
            sources=[training_data(dataset, params.weights[dataset.name]) for dataset in datasets],
            steps=max(names),
            batch_size=params.batch_size or preset.batch_size,
            learning_rate=params.learning_rate or preset.learning_rate,
            seed=params.seed,
            save_steps={*names, *range(params.resume_every, max(names), params.resume_every)},
            scratch=self.scratch / claim.token,
            lineage=lineage(self.run, *datasets),
            resume_from=storage().local_path(resume_path) if step else None,
            init_from=storage().local_path(parent.path) if parent else None,
            augment={"auto": None, "on": True, "off": False}[params.augment],
            buffer_bytes=params.buffer_mb * 2**20,
            accumulate=params.accumulate,
            bfloat16=params.bfloat16,
            fsdp_devices=params.fsdp_devices,
            cluster=gangs.rendezvous(claim),
        )
        train = pkgutil.resolve_name(backends.get(backend).trainer)
        if job.cluster.rank > 0:
            with (silent := Stoppable(claim)).until_stopped():
                train(job, silent)
                gangs.wait_for_the_end(claim)
            return
        with claim.writing():
            self.run.update(dataset=datasets[0])
            self.run.metrics.filter(step__gt=step).delete()  # those steps are taken again
        mirror = WandbMirror(self.run, params.wandb_project, claim.warn)
        with (records := _Records(claim, datasets, parent, names, mirror)).until_stopped():
            with closing(mirror):
                train(job, records)
            with claim.committing():
                logger.info("Training is done")


def _latest_state(run: Run) -> tuple[int, str]:
    """The step and path to resume from."""
    return max([resume_point(run), *run.checkpoints.values_list("step", "path")])


@dataclass
class _Records(Stoppable):
    """Writes to the database for as long as the claim holds."""

    datasets: Sequence[Dataset]
    parent: Checkpoint | None
    names: dict[int, str]  # of its checkpoints, by step
    mirror: WandbMirror

    def progress(self, step: int, metrics: Mapping[str, float]) -> None:
        self.claim.record_metrics(step, metrics, step / max(self.names))
        self.mirror.log(step, metrics)

    def warn(self, message: str) -> None:
        self.claim.warn(message)

    def saved(self, folder: Path) -> None:
        info = read_info(folder)
        name = self.names.get(info.step)
        with self.claim.storing(folder, f"-step-{info.step}") as (path, size), self.claim.writing() as run:
            replace_resume_point(self.claim, NO_POINT if name else (info.step, path))
            if name is None:
                return
            add_checkpoint(run, name, (path, size), info, self.datasets, self.parent)
        logger.info("Saved %s", name)
