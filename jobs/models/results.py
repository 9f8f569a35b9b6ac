"""Cached leaderboards, and reports."""

from typing import ClassVar

from django.db import models

from jobs.models.benchmarks import Benchmark
from jobs.models.records import Record
from jobs.models.runs import Run


class Ranking(models.Model):
    """What jobs.results.cached_boards has worked out. Deleting one loses nothing."""

    benchmark = models.ForeignKey(Benchmark, models.CASCADE, related_name="+")
    split = models.CharField(max_length=10)
    choice = models.CharField(max_length=64, blank=True)  # a hash of the set that a reader chose; empty for the default
    cache_key = models.CharField(max_length=64)  # changes with the runs behind it
    boards = models.TextField()  # JSON that is only read whole, which is quicker as text
    by_task = models.TextField()

    class Meta:
        constraints: ClassVar = [
            models.UniqueConstraint(fields=["benchmark", "split", "choice"], name="one_ranking_per_choice")
        ]


class Report(Record):
    """A table of results that pins its runs: they cannot be deleted or changed while it exists."""

    name = models.CharField(max_length=200)
    set_name = models.TextField(blank=True)  # of the episodes that its author chose: see jobs.results.episode_sets

    def __str__(self) -> str:
        return self.name


class ReportEntry(models.Model):
    report = models.ForeignKey(Report, models.CASCADE, related_name="entries")
    run = models.ForeignKey(Run, models.PROTECT, related_name="report_entries")
    method = models.CharField(max_length=200)  # the row that the run belongs to
    seed = models.JSONField(null=True)  # the training seed, copied here since deleting an ancestor would change it

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["report", "run"], name="one_entry_per_run")]
