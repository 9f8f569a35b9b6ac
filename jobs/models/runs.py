"""Runs and their work. Changes of a run's state go through jobs.queue.lifecycle and jobs.queue.claims."""

from typing import Any, ClassVar

from django.conf import settings
from django.db import models
from django.utils import timezone

from jobs.kind import RunKind, kinds_that, run_kinds
from jobs.models.benchmarks import Benchmark
from jobs.models.devices import Basis, GpuNeed
from jobs.models.records import Record
from jobs.models.requirements import RequirementsField
from jobs.models.tunnels import Tunnel


class Group(models.Model):
    """Runs that were launched together."""

    name = models.CharField(max_length=200)
    created_at = models.DateTimeField(default=timezone.now)
    # The stress test against whose weakness it was launched.
    remedy_for = models.ForeignKey("Run", models.SET_NULL, null=True, related_name="remedies")


class Run(Record):
    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        CANCELLED = "cancelled"

    ACTIVE = (Status.QUEUED, Status.RUNNING)
    PRIORITIES: ClassVar = {"low": -1, "normal": 0, "high": 1}

    kind = models.CharField(max_length=40)
    variant = models.CharField(max_length=40, blank=True)  # a key of its kind's `variants`
    title = models.CharField(max_length=400)
    params = models.JSONField()  # `parameters` gives them typed
    status = models.CharField(max_length=10, choices=Status, default=Status.QUEUED, db_index=True)
    result = models.JSONField(default=dict)
    error = models.TextField(blank=True)
    warnings = models.JSONField(default=list)
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    reported_by = models.CharField(max_length=150, blank=True, default="")  # who pushed it here from another home
    group = models.ForeignKey(Group, models.SET_NULL, null=True, related_name="runs")

    needs: "models.ManyToManyField[Output, Any]" = models.ManyToManyField("Output", related_name="needed_by")
    inputs = models.JSONField(default=list)  # `needs` in words, which outlive their deletion
    stopped_by = models.ForeignKey("self", models.SET_NULL, null=True, related_name="stopped")
    dispatch_after = models.DateTimeField(default=timezone.now)  # no worker takes it before then
    priority = models.SmallIntegerField(default=0)
    gpus = models.PositiveIntegerField(default=0)  # for each process; 0 takes one if there is one
    gpu_memory = models.FloatField(null=True)  # the GB that were stated at the launch
    gpu_use = models.CharField(max_length=10, default="model")  # see jobs.kind.GpuUse
    gpu_megabytes = models.PositiveIntegerField(default=0)  # that its first slot on a GPU needs; 0 if unknown
    gpu_basis = models.CharField(max_length=10, choices=Basis, default=Basis.UNKNOWN)
    gpu_key = models.CharField(max_length=32, blank=True, db_index=True)  # equal for runs that need equally much
    shares_model = models.BooleanField(default=False)  # among its slots on one GPU
    faults = models.JSONField(default=list)  # of workers, which it has met: see jobs.queue.faults
    needs_frames = models.BooleanField(default=False)  # it reads a frame at every step, which may take replays
    requires = RequirementsField(default=list)  # what a worker must have to take it
    announce_at = models.DateTimeField(null=True, db_index=True)  # when its end is next due at the webhook

    hosts = models.PositiveIntegerField(default=1)  # above 1, its items are ranks that must all run at once
    serial = models.BooleanField(default=False)  # one process at a time works on it
    backlog = models.JSONField(default=dict)  # work that has no items yet: see jobs.queue.backlog
    progress = models.FloatField(default=0)  # 0 to 1
    paced_from = models.FloatField(default=0)  # the progress and the moment from which its pace is measured
    paced_since = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    succeeded_at = models.DateTimeField(null=True)  # the first time. Retrying its errors does not undo that
    earlier_seconds = models.FloatField(default=0)  # the time that it took before its latest Retry

    benchmark = models.ForeignKey(Benchmark, models.PROTECT, null=True, related_name="runs")
    dataset = models.ForeignKey("Dataset", models.SET_NULL, null=True, related_name="used_by")
    checkpoint = models.ForeignKey("Checkpoint", models.SET_NULL, null=True, related_name="used_by")

    # Runs that roll out. Equal policy, execution and fingerprint make one row of a leaderboard.
    policy = models.CharField(max_length=300, blank=True)
    execution = models.JSONField(default=dict)
    split = models.CharField(max_length=10, blank=True)
    perturb = models.CharField(max_length=500, blank=True, default="")  # the condition of all its episodes, if any
    fingerprint = models.JSONField(default=dict)
    preset = models.JSONField(default=dict)  # that of an evaluation, as it was defined at the launch
    privileged = models.BooleanField(default=False)
    repeatable = models.BooleanField(default=True)
    preflight = models.JSONField(default=list)
    waived = models.JSONField(default=list)  # names of the preflight's checks that found a mismatch, and were overruled
    platforms = models.JSONField(default=list)  # each kind of device and renderer that it ran on; empty if unknown
    renderers = models.JSONField(default=list)  # the GL_RENDERER of each that drew its frames
    # The later runs that disagree with it, and that a member has put in its place.
    superseded_by: "models.ManyToManyField[Run, Any]" = models.ManyToManyField(
        "self", symmetrical=False, related_name="supersedes"
    )
    # If Complete launched it: the first run of the row that it adds episodes to.
    completes = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    server_address = models.CharField(max_length=300, blank=True)  # of its external policy server, normalised
    server_metadata = models.JSONField(null=True)  # what that server first said of itself
    connections = models.PositiveIntegerField(null=True)  # episodes that the server may get at once; None is any number
    tunnel = models.OneToOneField(Tunnel, models.PROTECT, null=True, related_name="run")  # to a client's policy

    class Meta:
        # A run's row is wide, with its preflight's pictures. These answer lists and leaderboards without reading it.
        indexes: ClassVar = [
            models.Index(
                fields=[
                    "benchmark",
                    "kind",
                    "split",
                    "archived",
                    "status",
                    "checkpoint",
                    "finished_at",
                    "perturb",
                    "id",
                ],
                name="run_standing",
            ),
            models.Index(fields=["kind"], name="run_kind"),
            models.Index(fields=["policy"], name="run_policy"),
        ]

    def __str__(self) -> str:
        return f"Run {self.pk}"

    @classmethod
    def evaluations(cls, *, perturbed_too: bool = False) -> models.QuerySet["Run"]:
        """By default only those whose results may be ranked and pooled."""
        every = cls.objects.filter(kind__in=kinds_that(lambda kind: kind.ranked))
        return every if perturbed_too else every.filter(perturb="")

    @classmethod
    def stress_tests(cls) -> models.QuerySet["Run"]:
        return cls.objects.filter(kind__in=kinds_that(lambda kind: kind.stresses))

    @property
    def spec(self) -> RunKind[Any]:
        """Its kind, in the variant that it was launched as. A run outlives a plug-in, and then has the defaults."""
        kind = run_kinds.loaded().get(self.kind) or RunKind()
        return kind.variants.get(self.variant, kind)

    @property
    def parameters(self) -> Any:
        """Its parameters as its kind's model, or None if that kind is gone. One added since takes its default."""
        model = getattr(self.spec, "params", None)
        return model and model.model_validate(self.params, extra="ignore")

    def update(self, **fields: Any) -> None:
        """Writes just these columns of its row, and leaves this object as it is."""
        Run.objects.filter(pk=self.pk).update(**fields)

    @property
    def stated_placement(self) -> dict[str, float]:
        """What its launch said of GPUs, for a launch that repeats it."""
        return {name: value for name in ("gpus", "gpu_memory") if (value := getattr(self, name))}

    @property
    def gpu_need(self) -> GpuNeed:
        return GpuNeed(self.gpu_use, self.gpu_basis, self.shares_model)

    @property
    def active(self) -> bool:
        return self.status in self.ACTIVE

    @property
    def shows_progress(self) -> bool:
        """A member's own process need not say how much work it has."""
        return self.spec.on_workers or self.progress > 0

    @property
    def policy_is_elsewhere(self) -> bool:
        """It was pushed here, and no worker has its policy's weights."""
        return bool(self.reported_by) and not (self.checkpoint and self.checkpoint.path)

    @property
    def superseded(self) -> bool:
        return any(not later.archived for later in self.superseded_by.all())

    @property
    def priority_name(self) -> str:
        return next(name for name, value in self.PRIORITIES.items() if value == self.priority)

    @property
    def seconds_taken(self) -> float | None:
        if self.started_at is None:
            return self.earlier_seconds or None
        return self.earlier_seconds + ((self.finished_at or timezone.now()) - self.started_at).total_seconds()

    @property
    def seconds_remaining(self) -> float | None:
        gained, seconds = self.progress - self.paced_from, (timezone.now() - self.paced_since).total_seconds()
        if self.status != self.Status.RUNNING or gained <= 0 or seconds < 3:
            return None
        return seconds * (1 - self.progress) / gained

    def missing_folders(self) -> int:
        return self.artifacts.filter(missing=True, discarded_at=None).count()

    def waiting_for(self) -> list["Output"]:
        return [output for output in self.needs.all() if not output.ready] if self.active else []

    def deleted_inputs(self) -> list[str]:
        """The inputs that have been deleted. A new output with the same name does not replace one."""
        present = {str(output) for output in self.needs.all()}
        return [name for name in self.inputs if name not in present]


class Output(models.Model):
    """One dataset or checkpoint, from the launch that reserves its name. A reused name gets a new row."""

    DATASET, CHECKPOINT = "dataset", "checkpoint"

    kind = models.CharField(max_length=20)
    name = models.CharField(max_length=200)
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="outputs")
    ready = models.BooleanField(default=False)
    policy = models.JSONField(default=dict)  # what a checkpoint will be, until it is ready: see PolicySource.promise

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["kind", "name"], name="one_output_per_name")]

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class WorkItem(models.Model):
    class Status(models.TextChoices):
        LATER = "later"  # until every item of the earlier stages is done
        PENDING = "pending"
        CLAIMED = "claimed"
        DONE = "done"

    run = models.ForeignKey(Run, models.CASCADE, related_name="items")
    key = models.CharField(max_length=300)
    payload = models.JSONField()
    stage = models.PositiveIntegerField(default=0)
    status = models.CharField(max_length=10, choices=Status, default=Status.PENDING)
    attempts = models.PositiveIntegerField(default=0)
    claim = models.CharField(max_length=32, blank=True)  # a new token for each attempt
    holder = models.CharField(max_length=200, blank=True)  # the process that claimed it
    heartbeat_at = models.DateTimeField(null=True)

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["run", "key"], name="one_item_per_key")]
        indexes: ClassVar = [models.Index(fields=["run", "status", "id"]), models.Index(fields=["status"])]

    @property
    def attempt_name(self) -> str:
        """Begins the name of every folder that the present attempt stores."""
        return f"{self.pk}-{self.claim[:12]}"


class LogLine(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="log")
    created_at = models.DateTimeField(default=timezone.now)
    text = models.TextField()


class MetricPoint(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="metrics")
    name = models.CharField(max_length=100)
    step = models.BigIntegerField()
    value = models.FloatField()

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["run", "name", "step"], name="one_value_per_step")]
