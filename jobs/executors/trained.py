"""What every kind of training reads and records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from django.utils import timezone
from pydantic import BaseModel

from episodes.loading.survey import Source
from jobs import outputs, storage
from jobs.claims import Claim
from jobs.executors.base import add_warning
from jobs.models import Checkpoint, Dataset, MetricPoint, Output, Run
from policies.checkpoint import read_as


def source_of(dataset: Dataset, weight: float) -> Source:
    paths = dataset.ordered_episodes().values_list("path", flat=True)
    return Source(dataset.name, [storage.local_path(path) for path in paths], weight)


def record_metrics(
    claim: Claim, points: Mapping[tuple[int, str], float], progress: float | None, *, first: bool
) -> None:
    """`points` are by (step, name). The `first` starts the clock, since loading says nothing of the time left."""
    with claim.writing() as run:
        MetricPoint.objects.bulk_create(
            [MetricPoint(run=run, name=name, step=step, value=value) for (step, name), value in points.items()],
            update_conflicts=True,
            update_fields=["value"],
            unique_fields=["run", "name", "step"],
        )
        if progress is not None:
            pace = {"paced_from": progress, "paced_since": timezone.now()} if first else {}
            Run.objects.filter(pk=run.pk).update(progress=progress, **pace)


def add_checkpoint(
    run: Run,
    name: str,
    stored: tuple[str, int],
    info: BaseModel,
    datasets: Sequence[Dataset],
    parent: Checkpoint | None = None,
    inherited: Dataset | None = None,
) -> None:
    """Within a claim's transaction. `stored` is (path, bytes), and the main dataset is the first, or `inherited`."""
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
        info=fields,
    )
    checkpoint.learnt_from.set([*datasets, *(parent.learnt_from.all() if parent else ())])


@dataclass
class OneCheckpoint:
    """The TrainingObserver of a training that saves only at its end, and so ends its item."""

    claim: Claim
    info_type: type[BaseModel]
    dataset: Dataset
    parent: Checkpoint | None
    steps: int
    progress_before: float  # the part of the bar that preparing the data took
    _timing: bool = False

    def progress(self, step: int, metrics: Mapping[str, float]) -> None:
        share = self.progress_before + (1 - self.progress_before) * step / self.steps
        points = {(step, name): value for name, value in metrics.items()}
        record_metrics(self.claim, points, share, first=not self._timing)
        self._timing = True

    def warn(self, message: str) -> None:
        add_warning(self.claim, message)

    def saved(self, folder: Path) -> None:
        info = read_as(self.info_type, folder)
        with self.claim.storing(folder) as stored, self.claim.committing() as run:
            add_checkpoint(run, run.params["name"], stored, info, [self.dataset], self.parent)
