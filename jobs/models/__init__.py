"""The database's tables, with one module for each subject."""

# ruff: noqa: F401

from jobs.models.artifacts import Artifact
from jobs.models.benchmarks import Benchmark
from jobs.models.checkpoints import Checkpoint
from jobs.models.datasets import Dataset, DatasetMember
from jobs.models.devices import DeviceUse
from jobs.models.episodes import Episode, LabelKey, Replay
from jobs.models.logged import LoggedAttempt, LoggedTraining
from jobs.models.provenance import Provenance
from jobs.models.pushes import Push, PushUpload
from jobs.models.records import Labelled, Record, Tag
from jobs.models.requirements import Requirement
from jobs.models.results import Ranking, Report, ReportEntry
from jobs.models.runs import Group, LogLine, MetricPoint, Output, Run, WorkItem
from jobs.models.site import AllowlistEntry, ServerLease, Worker
from jobs.models.slurm import SlurmJob, SlurmPool
from jobs.models.tunnels import Tunnel
from jobs.models.uploads import Upload
