"""The records."""

from jobs.models.artifacts import Artifact
from jobs.models.benchmarks import Benchmark
from jobs.models.checkpoints import Checkpoint
from jobs.models.datasets import Dataset, DatasetMember
from jobs.models.episodes import Episode, Replay
from jobs.models.records import Labelled, Record, Tag
from jobs.models.requirements import Requirement
from jobs.models.results import Ranking, Report, ReportEntry
from jobs.models.runs import Group, LogLine, MetricPoint, Output, Run, WorkItem
from jobs.models.servers import ServerLease
from jobs.models.site import AllowlistEntry, Worker

__all__ = [
    "AllowlistEntry",
    "Artifact",
    "Benchmark",
    "Checkpoint",
    "Dataset",
    "DatasetMember",
    "Episode",
    "Group",
    "Labelled",
    "LogLine",
    "MetricPoint",
    "Output",
    "Ranking",
    "Record",
    "Replay",
    "Report",
    "ReportEntry",
    "Requirement",
    "Run",
    "ServerLease",
    "Tag",
    "WorkItem",
    "Worker",
]
