"""Deleting records: what goes with them, what stands in the way, and the disk that it frees."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from django.db import transaction
from django.db.models import Q, QuerySet, Sum

from jobs import storage
from jobs.errors import Refused
from jobs.models import Benchmark, Checkpoint, Dataset, Episode, Group, Output, Record, Replay, Report, Run
from jobs.results import leaks


@dataclass(frozen=True)
class Dependent:
    record: Record
    reason: str
    blocks: bool  # False: it stays, and the deletion goes ahead


class Deletion:
    """Deleting a run also deletes what it made. Deleting a dataset also deletes the episodes collected for it."""

    def __init__(self, records: Sequence[Record]) -> None:
        def chosen(model: type[Record]) -> list[int]:
            return [record.pk for record in records if isinstance(record, model)]

        self.runs = Run.objects.filter(pk__in=chosen(Run))
        self.reports = Report.objects.filter(pk__in=chosen(Report))
        self.benchmarks = Benchmark.objects.filter(pk__in=chosen(Benchmark))
        self.datasets = Dataset.objects.filter(Q(pk__in=chosen(Dataset)) | Q(run__in=self.runs))
        self.checkpoints = Checkpoint.objects.filter(Q(pk__in=chosen(Checkpoint)) | Q(run__in=self.runs))
        self._kept_datasets = Dataset.objects.exclude(pk__in=self.datasets)
        collected = Episode.objects.filter(run__datasets__in=self.datasets).exclude(datasets__in=self._kept_datasets)
        self.episodes = Episode.objects.filter(Q(run__in=self.runs) | Q(pk__in=collected))
        self.replays = Replay.objects.filter(Q(run__in=self.runs) | Q(episode__in=self.episodes))

    @cached_property
    def records(self) -> list[Record]:
        return [*self.runs, *self.datasets, *self.checkpoints, *self.benchmarks, *self.reports]

    @cached_property
    def dependents(self) -> list[Dependent]:
        others = Run.objects.exclude(pk__in=self.runs)
        active = others.filter(status__in=Run.ACTIVE)
        pinned = Q(entries__run__in=self.runs) | Q(entries__run__checkpoint__in=self.checkpoints)
        kept_checkpoints = Checkpoint.objects.exclude(pk__in=self.checkpoints)
        children = kept_checkpoints.filter(parent__in=self.checkpoints)
        learnt = Q(dataset__in=self.datasets) | Q(learnt_from__in=self.datasets)
        kinds: list[tuple[QuerySet, str, bool]] = [
            (self.runs.filter(status__in=Run.ACTIVE), "is still active: cancel it first", True),
            (self.benchmarks.filter(built_in=True), "is built in: archive it to hide it", True),
            (active.filter(needs__in=self._outputs()), "is active and needs this", True),
            (active.filter(checkpoints__in=self.checkpoints), "may still resume from this", True),
            (Report.objects.filter(pinned).exclude(pk__in=self.reports), "pins this", True),
            (self._kept_datasets.filter(episodes__run__in=self.runs), "holds episodes of this", True),
            (kept_checkpoints.filter(learnt), "was trained on this", True),
            (others.filter(benchmark__in=self.benchmarks), "was played on this", True),
            (
                others.filter(checkpoint__in=self.checkpoints).exclude(status__in=Run.ACTIVE),
                "used this checkpoint: its results stay, but cannot be repeated",
                False,
            ),
            (children.filter(info__backend=Checkpoint.CORRECTION), "corrects this, and cannot run without it", True),
            (children.exclude(info__backend=Checkpoint.CORRECTION), "was fine-tuned from this, and stays", False),
            (self._kept_datasets.filter(parents__in=self.datasets), "was made from this, and stays", False),
        ]
        return [Dependent(record, reason, blocks) for found, reason, blocks in kinds for record in found.distinct()]

    @property
    def blocked(self) -> bool:
        return any(dependent.blocks for dependent in self.dependents)

    @cached_property
    def bytes_freed(self) -> int:
        stored = (self.episodes, self.checkpoints, self.replays)
        in_records = sum(records.aggregate(total=Sum("bytes", default=0))["total"] for records in stored)
        return in_records + sum(result.get("bytes", 0) for result in self.runs.values_list("result", flat=True))

    @transaction.atomic
    def carry_out(self) -> None:
        for dependent in self.dependents:
            if dependent.blocks:
                raise Refused(f"Nothing was deleted: {dependent.record} {dependent.reason}.")
        paths = [storage.run_folder(run.pk) for run in self.runs]
        paths += [storage.plans_folder(checkpoint.pk) for checkpoint in self.checkpoints]
        paths += [storage.features_folder(dataset.pk) for dataset in self.datasets]
        for records in (self.episodes, self.checkpoints, self.replays):
            paths += records.values_list("path", flat=True)
        for checkpoint in self.checkpoints:
            # Its name is free again, and a namesake's results must not join these on a leaderboard.
            checkpoint.used_by.update(policy=f"{checkpoint.name} (deleted #{checkpoint.pk})")
            if checkpoint.archived:  # it has been keeping them off the leaderboards
                checkpoint.used_by.filter(kind="evaluate").update(archived=True)
        doomed = [
            self._outputs(),
            self.reports,
            self.checkpoints,
            self.datasets,
            self.episodes,
            self.runs,
            self.benchmarks,
        ]
        # The sets are defined in terms of each other, so all are read before any is deleted.
        read = [(records.model, list(records.values_list("pk", flat=True))) for records in doomed]
        with leaks.evidence_kept(self.checkpoints, self.runs):
            for model, ids in read:
                for start in range(0, len(ids), 500):
                    model._default_manager.filter(pk__in=ids[start : start + 500]).delete()
        Group.objects.filter(runs=None).delete()

        def delete_files() -> None:
            for path in paths:
                storage.delete_folder(path)

        transaction.on_commit(delete_files)

    def _outputs(self) -> QuerySet[Output]:
        return Output.objects.filter(
            Q(run__in=self.runs)
            | Q(kind=Output.DATASET, name__in=self.datasets.values("name"))
            | Q(kind=Output.CHECKPOINT, name__in=self.checkpoints.values("name"))
        )
