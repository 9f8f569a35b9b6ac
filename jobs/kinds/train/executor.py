"""Runs a back end's trainer as one rank, and records what it reports."""

import logging
import pkgutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from jobs.kind import Executor
from jobs.kinds.common.training_records import add_checkpoint, lineage, training_data
from jobs.kinds.train.params import TrainParams, checkpoint_names
from jobs.kinds.train.wandb_mirror import WandbMirror
from jobs.models import Checkpoint, Dataset, Run, WorkItem
from jobs.queue import gangs
from jobs.queue.claims import Claim
from jobs.storage import artifacts, storage
from policies.checkpoint import read_info
from policies.registry import backends, find_preset
from policies.training import TrainingJob, TrainingObserver

logger = logging.getLogger(__name__)


class TrainExecutor(Executor[TrainParams]):
    def execute(self, claim: Claim) -> None:
        params = self.params
        backend, preset = find_preset(params.preset)
        datasets = [Dataset.objects.get(name=name) for name in params.weights]
        parent = Checkpoint.objects.get(name=params.init_from) if params.init_from else None
        names, (step, resume_path) = checkpoint_names(params), _latest_state(self.run)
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
            train(job, TrainingObserver())  # it would only repeat what rank 0 reports
            gangs.wait_for_the_end(claim)
            return
        with claim.writing():
            self.run.update(dataset=datasets[0])
            self.run.metrics.filter(step__gt=step).delete()  # those steps are taken again
        with closing(WandbMirror(self.run, params.wandb_project, claim.warn)) as mirror:
            train(job, _Records(claim, datasets, parent, names, mirror))
        with claim.committing():
            logger.info("Training is done")


def _resume_point(run: Run) -> tuple[int, str]:
    """The step and path of the unnamed checkpoint that is kept only to resume from, or (0, "")."""
    step, path = run.items.earliest("id").payload.get("resume_point", (0, ""))
    return step, path


def _latest_state(run: Run) -> tuple[int, str]:
    """The step and path to resume from. A backup that was taken while the training ran may lack its resume point."""
    step, path = _resume_point(run)
    point = (step, path) if step and storage().exists(path) else (0, "")
    return max([point, *run.checkpoints.values_list("step", "path")])


@dataclass
class _Records(TrainingObserver):
    """Writes to the database for as long as the claim holds."""

    claim: Claim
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
            artifacts.discard_paths([_resume_point(run)[1]])
            gangs.note(self.claim, resume_point=(0, "") if name else (info.step, path))
            # Only crashes with no progress between them count towards giving up.
            run.items.filter(status=WorkItem.Status.CLAIMED).update(attempts=1)
            if name is None:
                return
            add_checkpoint(run, name, (path, size), info, self.datasets, self.parent)
        logger.info("Saved %s", name)
