"""Deleting records: what goes with them, what stands in the way, and the disk that it frees."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from jobs.catalog import outputs, readers
from jobs.errors import Refused
from jobs.kind import kinds_that
from jobs.models import (
    Artifact,
    Benchmark,
    Checkpoint,
    Dataset,
    DatasetMember,
    Episode,
    Group,
    Output,
    Record,
    Replay,
    Report,
    Run,
    Tunnel,
)
from jobs.results import leaks
from jobs.storage import artifacts, paths


@dataclass(frozen=True)
class Dependent:
    record: Record
    reason: str
    blocks: bool  # if not, the deletion goes ahead and this record stays


def _by_id(records: QuerySet[Any]) -> QuerySet[Any]:
    """Replaces a query by its ids, because SQLite cannot parse queries that nest much deeper than those below."""
    return records.model._default_manager.filter(pk__in=set(records.values_list("pk", flat=True)))


class Deletion:
    """Deleting a run also deletes what it made. Collected and imported episodes go with their last dataset."""

    def __init__(self, records: Sequence[Record]) -> None:
        def chosen(model: type[Record]) -> list[int]:
            return [record.pk for record in records if isinstance(record, model)]

        self._chosen = records
        self.runs = Run.objects.filter(pk__in=chosen(Run))
        self.reports = Report.objects.filter(pk__in=chosen(Report))
        self.benchmarks = Benchmark.objects.filter(pk__in=chosen(Benchmark))
        self.datasets = _by_id(Dataset.objects.filter(Q(pk__in=chosen(Dataset)) | Q(run__in=self.runs)))
        self.checkpoints = _by_id(Checkpoint.objects.filter(Q(pk__in=chosen(Checkpoint)) | Q(run__in=self.runs)))
        self._kept_datasets = Dataset.objects.exclude(pk__in=self.datasets)
        self._held = Episode.objects.filter(
            pk__in=DatasetMember.objects.filter(dataset__in=self.datasets).values("episode")
        )
        makers = kinds_that(lambda kind: kind.makes_dataset)
        emptied = Run.objects.filter(
            Q(datasets__in=self.datasets)
            | Q(pk__in=self._held.values("run"), kind__in=makers, status=Run.Status.SUCCEEDED)
        ).exclude(datasets__in=self._kept_datasets)
        kept_members = DatasetMember.objects.filter(episode=OuterRef("pk")).exclude(dataset__in=self.datasets)
        self.episodes = Episode.objects.filter(Q(run__in=self.runs) | Q(~Exists(kept_members), run__in=_by_id(emptied)))
        self.replays = Replay.objects.filter(Q(run__in=self.runs) | Q(episode__in=self.episodes))
        stored = Q(run__in=self.runs)
        for with_files in (self.episodes, self.checkpoints, self.replays):
            stored |= Q(path__in=with_files.values("path"))
        self._artifacts = Artifact.kept().filter(stored)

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
        heads = [child.pk for child in children if child.needs_parent]
        learnt = Q(dataset__in=self.datasets) | Q(learnt_from__in=self.datasets)
        reading, showing = self._readers(), readers.showing().exclude(pk__in=self.runs)
        shown = Q(pk__in=reading) | Q(checkpoint__in=self.checkpoints)
        finished = others.exclude(status__in=Run.ACTIVE).exclude(pk__in=showing)
        users = finished.filter(checkpoint__in=self.checkpoints)
        kinds: list[tuple[QuerySet, str, bool]] = [
            (self.runs.filter(status__in=Run.ACTIVE), "is still active: cancel it first", True),
            (self.benchmarks.filter(built_in=True), "is built in: archive it to hide it", True),
            (active.filter(self._needed() | Q(pk__in=reading)), "is active and needs this", True),
            (active.filter(datasets__in=self.datasets), "is still adding to this", True),
            (showing.filter(shown), "shows this: delete it first", True),
            (active.filter(checkpoints__in=self.checkpoints), "may still resume from this", True),
            (Report.objects.filter(pinned).exclude(pk__in=self.reports), "pins this", True),
            (self._kept_datasets.filter(episodes__run__in=self.runs), "holds episodes of this", True),
            (kept_checkpoints.filter(learnt), "was trained on this", True),
            (others.filter(benchmark__in=self.benchmarks), "was run on this", True),
            (users, "used this checkpoint: its results stay, but cannot be repeated", False),
            (children.filter(pk__in=heads), "corrects this, and cannot run without it", True),
            (children.exclude(pk__in=heads), "was fine-tuned from this, and stays", False),
            (self._kept_datasets.filter(parents__in=self.datasets), "was made from this, and stays", False),
        ]
        return [Dependent(record, reason, blocks) for found, reason, blocks in kinds for record in found.distinct()]

    @property
    def blocked(self) -> bool:
        return any(dependent.blocks for dependent in self.dependents)

    @cached_property
    def bytes_freed(self) -> int:
        return artifacts.total_bytes(self._artifacts)

    @cached_property
    def episodes_staying(self) -> int:
        """How many episodes of the deleted datasets stay, because they are in another dataset or a run's results."""
        return self._held.exclude(pk__in=self.episodes).count()

    @transaction.atomic
    def carry_out(self) -> None:
        """Locks what is to go, so that nobody retries, tags or launches on it meanwhile, and then looks again."""
        for records in (self.runs, self.datasets, self.checkpoints, self.benchmarks, self.reports, self.episodes):
            list(records.select_for_update().order_by("pk").values_list("pk"))
        outputs.lock(self._outputs())
        Deletion(self._chosen)._delete()

    def _delete(self) -> None:
        for dependent in self.dependents:
            if dependent.blocks:
                raise Refused(f"Nothing was deleted: {dependent.record} {dependent.reason}.")
        artifacts.discard(self._artifacts)
        artifacts.discard_working_folders(
            [
                *map(paths.work_folder, self.runs.values_list("pk", flat=True)),
                *map(paths.chunks_folder, self.checkpoints.values_list("pk", flat=True)),
                *map(paths.features_folder, self.datasets.values_list("pk", flat=True)),
            ]
        )
        for checkpoint in self.checkpoints:
            # Its name is free again, and the results of a new checkpoint with that name must not join these.
            checkpoint.used_by.update(policy=f"{checkpoint.name} (deleted #{checkpoint.pk})")
            if checkpoint.archived:  # it has been keeping them off the leaderboards
                Run.evaluations(perturbed_too=True).filter(checkpoint=checkpoint).update(archived=True)
        made = [self._outputs(), self.reports, self.checkpoints, self.datasets, self.episodes]
        tunnels = Tunnel.objects.filter(benchmark__in=self.benchmarks)
        doomed = [*made, self.runs, self.benchmarks, tunnels]  # each before those that it refers to
        # The sets are defined in terms of each other, so all are read before any is deleted.
        read = [(records.model, list(records.values_list("pk", flat=True))) for records in doomed]
        with leaks.evidence_kept(self.checkpoints, self.runs):
            for model, ids in read:
                for start in range(0, len(ids), 500):
                    model._default_manager.filter(pk__in=ids[start : start + 500]).delete()
        Group.objects.filter(runs=None).delete()

    def _needed(self) -> Q:
        """Selects the runs that were launched on any of the records to delete."""
        benchmarks = list(self.benchmarks.values_list("name", flat=True))
        return (
            Q(needs__in=self._outputs())
            | Q(checkpoint__in=self.checkpoints)
            | Q(params__validate_on__in=benchmarks)
            | Q(params__check_against__in=benchmarks, status__in=Run.ACTIVE)
        )

    def _readers(self) -> list[int]:
        found = [run.pk for run, read in readers.of_episodes() if read.filter(pk__in=self.episodes).exists()]
        found += [run.pk for run in readers.of_folders(self.runs)]
        return found + [run.pk for run, read in readers.of_files() if read.filter(pk__in=self._artifacts).exists()]

    def _outputs(self) -> QuerySet[Output]:
        return Output.objects.filter(
            Q(run__in=self.runs)
            | Q(kind=Output.DATASET, name__in=self.datasets.values("name"))
            | Q(kind=Output.CHECKPOINT, name__in=self.checkpoints.values("name"))
        )
