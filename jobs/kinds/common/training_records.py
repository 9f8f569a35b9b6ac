"""What every kind of training reads and records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from episodes.loading.survey import Source
from jobs.catalog import outputs
from jobs.kinds.common.resuming import NO_POINT, Stoppable, replace_resume_point
from jobs.models import Checkpoint, Dataset, Output, Run
from jobs.storage import storage
from policies.checkpoint import read_as


def training_data(dataset: Dataset, weight: float = 1) -> Source:
    paths = dataset.ordered_episodes().values_list("path", flat=True)
    return Source(dataset.name, [storage().local_path(path) for path in paths], weight)


def lineage(run: Run, *datasets: Dataset) -> dict[str, Any]:
    episodes = sum(dataset.episode_count for dataset in datasets) if datasets else None
    return {"run": run.pk, "params": run.params, "dataset_episodes": episodes}


def add_checkpoint(
    run: Run,
    name: str,
    stored: tuple[str, int],
    info: BaseModel,
    datasets: Sequence[Dataset],
    parent: Checkpoint | None = None,
    inherited: Dataset | None = None,
) -> None:
    """Call it in a claim's transaction. `stored` is (path, bytes). The main dataset is the first, or `inherited`."""
    fields = info.model_dump(mode="json")
    checkpoint = Checkpoint.objects.create(
        name=name,
        run=run,
        dataset=datasets[0] if datasets else inherited,
        parent=parent,
        path=stored[0],
        bytes=stored[1],
        step=fields["step"],
        validation_loss=fields["metrics"].get("validation_loss"),
        colour=outputs.deliver(Output.CHECKPOINT, name, run).pk,
        info_json=fields,
    )
    checkpoint.learnt_from.set([*datasets, *(parent.learnt_from.all() if parent else ())])


@dataclass
class OneCheckpoint(Stoppable):
    """Records a training that saves one checkpoint at its end. Saving commits the work item."""

    info_type: type[BaseModel]
    dataset: Dataset
    parent: Checkpoint | None
    steps: int
    progress_before: float  # the part of the bar that preparing the data took

    def progress(self, step: int, metrics: Mapping[str, float]) -> None:
        share = self.progress_before + (1 - self.progress_before) * step / self.steps
        self.claim.record_metrics(step, metrics, share)

    def warn(self, message: str) -> None:
        self.claim.warn(message)

    def saved(self, folder: Path) -> None:
        info = read_as(self.info_type, folder)
        with self.claim.storing(folder) as stored, self.claim.committing() as run:
            replace_resume_point(self.claim, NO_POINT)
            add_checkpoint(run, run.params["name"], stored, info, [self.dataset], self.parent)
