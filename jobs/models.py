"""The records. Changes of a run's state go through jobs.lifecycle and jobs.claims."""

from datetime import timedelta
from typing import Any, ClassVar

from django.conf import settings
from django.db import models
from django.db.models import F, Q
from django.db.models.lookups import IsNull
from django.utils import timezone


class Tag(models.Model):
    name = models.CharField(max_length=40, unique=True)

    def __str__(self) -> str:
        return self.name


class Labelled(models.Model):
    """Something that a team lists, tags and writes notes on."""

    created_at = models.DateTimeField(default=timezone.now)
    tags = models.ManyToManyField(Tag, blank=True)
    notes = models.TextField(blank=True)

    class Meta:
        abstract = True


class Record(Labelled):
    """Can also be archived or deleted. A single episode cannot: that would change its run's result."""

    archived = models.BooleanField(default=False)

    class Meta:
        abstract = True


class Benchmark(Record):
    """Fixes what is evaluated and how it is seen and judged."""

    name = models.CharField(max_length=200, unique=True)
    description = models.TextField(blank=True)
    simulator = models.CharField(max_length=100)
    config = models.JSONField()  # of the simulator
    tasks = models.JSONField()
    max_steps = models.PositiveIntegerField(null=True)  # None keeps the simulator's horizon
    success_rule = models.CharField(max_length=10, default="ever")
    metric = models.CharField(max_length=10, default="success")
    built_in = models.BooleanField(default=False)

    def __str__(self) -> str:
        return self.name

    @property
    def has_own_evaluator(self) -> bool:
        """Then `simulator` names that evaluator's recipe."""
        return "evaluator" in self.config


class Group(models.Model):
    """Runs that were launched together."""

    name = models.CharField(max_length=200)
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name


class Run(Record):
    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        CANCELLED = "cancelled"

    ACTIVE = (Status.QUEUED, Status.RUNNING)
    TRAINING = ("train", "correct", "reinforce")  # the kinds that have curves, and end in a checkpoint
    PRIORITIES: ClassVar = {"low": -1, "normal": 0, "high": 1}

    kind = models.CharField(max_length=40)
    title = models.CharField(max_length=400)
    params = models.JSONField()
    status = models.CharField(max_length=10, choices=Status, default=Status.QUEUED, db_index=True)
    result = models.JSONField(default=dict)
    error = models.TextField(blank=True)
    warnings = models.JSONField(default=list)
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    group = models.ForeignKey(Group, models.SET_NULL, null=True, related_name="runs")

    needs: "models.ManyToManyField[Output, Any]" = models.ManyToManyField("Output", related_name="needed_by")
    inputs = models.JSONField(default=list)  # `needs` in words, which outlive their deletion
    stopped_by = models.ForeignKey("self", models.SET_NULL, null=True, related_name="stopped")
    dispatch_after = models.DateTimeField(default=timezone.now)  # no worker takes it before then
    priority = models.SmallIntegerField(default=0)
    gpus = models.PositiveIntegerField(default=0)  # that each process must have; 0 takes one if there is one
    requires = models.JSONField(default=list)  # of a worker: see jobs.abilities
    announce_at = models.DateTimeField(null=True, db_index=True)  # when its end is next due at the webhook

    hosts = models.PositiveIntegerField(default=1)  # above 1, its items are ranks that must all run at once
    serial = models.BooleanField(default=False)  # one process at a time works on it
    progress = models.FloatField(default=0)  # 0 to 1
    paced_from = models.FloatField(default=0)  # the progress and the moment from which its pace is measured
    paced_since = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    benchmark = models.ForeignKey(Benchmark, models.PROTECT, null=True, related_name="runs")
    dataset = models.ForeignKey("Dataset", models.SET_NULL, null=True, related_name="used_by")
    checkpoint = models.ForeignKey("Checkpoint", models.SET_NULL, null=True, related_name="used_by")

    # Runs that roll out. Equal policy, execution and fingerprint make one row of a leaderboard.
    policy = models.CharField(max_length=300, blank=True)
    execution = models.JSONField(default=dict)
    split = models.CharField(max_length=10, blank=True)
    fingerprint = models.JSONField(default=dict)
    privileged = models.BooleanField(default=False)
    repeatable = models.BooleanField(default=True)
    preflight = models.JSONField(default=list)

    class Meta:
        # A run's row is wide, with its preflight's pictures. These answer lists and leaderboards without reading it.
        indexes: ClassVar = [
            models.Index(
                fields=["benchmark", "kind", "split", "archived", "status", "checkpoint", "finished_at", "id"],
                name="run_standing",
            ),
            models.Index(fields=["kind"], name="run_kind"),
            models.Index(fields=["policy"], name="run_policy"),
        ]

    def __str__(self) -> str:
        return f"Run {self.pk}"

    @property
    def active(self) -> bool:
        return self.status in self.ACTIVE

    @property
    def priority_name(self) -> str:
        return next(name for name, value in self.PRIORITIES.items() if value == self.priority)

    @property
    def trains(self) -> bool:
        return self.kind in self.TRAINING

    @property
    def seconds_taken(self) -> float | None:
        if self.started_at is None:
            return None
        return ((self.finished_at or timezone.now()) - self.started_at).total_seconds()

    @property
    def seconds_remaining(self) -> float | None:
        gained, seconds = self.progress - self.paced_from, (timezone.now() - self.paced_since).total_seconds()
        if self.status != self.Status.RUNNING or gained <= 0 or seconds < 3:
            return None
        return seconds * (1 - self.progress) / gained

    def waiting_for(self) -> list["Output"]:
        return [output for output in self.needs.all() if not output.ready] if self.active else []

    def deleted_inputs(self) -> list[str]:
        """What it was launched on and is gone. A namesake may exist by now, but is something else."""
        present = {str(output) for output in self.needs.all()}
        return [name for name in self.inputs if name not in present]


class Output(models.Model):
    """The name of a dataset or checkpoint. It is reserved at launch, so that other runs can wait for it."""

    DATASET, CHECKPOINT = "dataset", "checkpoint"

    kind = models.CharField(max_length=20)
    name = models.CharField(max_length=200)
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="outputs")
    ready = models.BooleanField(default=False)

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

    def __str__(self) -> str:
        return self.key

    @property
    def attempt_name(self) -> str:
        """Begins the name of every folder that the present attempt stores."""
        return f"{self.pk}-{self.claim[:12]}"


_GRID_INDEXES: dict[str, list[Any]] = {
    "run": [],
    **{name: [F(name)] for name in ("task", "split", "outcome", "steps")},
    "steps_down": [F("steps").desc()],
    "score": [IsNull(F("score"), True), F("score")],
    "score_down": [IsNull(F("score"), True), F("score").desc()],
}


class Episode(Labelled):
    """A summary of one recording, which is the source of all these values."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="episodes")
    item = models.OneToOneField(WorkItem, models.SET_NULL, null=True, related_name="episode")
    path = models.CharField(max_length=300)  # in storage
    bytes = models.BigIntegerField()

    task = models.CharField(max_length=200)
    split = models.CharField(max_length=10, blank=True)
    seed = models.BigIntegerField(null=True)
    index = models.PositiveIntegerField()
    sample = models.PositiveIntegerField(default=0)
    start_hash = models.CharField(max_length=64, blank=True)

    outcome = models.CharField(max_length=10, blank=True)  # empty where the source does not say
    score = models.FloatField(null=True)
    error = models.TextField(blank=True)
    solved_at_reset = models.BooleanField(default=False)
    steps = models.PositiveIntegerField()
    frames = models.PositiveIntegerField()  # rendered, per camera
    cameras = models.JSONField(default=list)
    has_latents = models.BooleanField(default=False)
    inference_ms = models.FloatField(null=True)
    action_change = models.FloatField(null=True)
    content_hash = models.CharField(max_length=32, blank=True)
    flaws = models.JSONField(default=list)
    lossy_frames = models.BooleanField(default=False)

    class Meta:
        indexes: ClassVar = [
            models.Index(fields=["run", "task", "index"]),
            models.Index(fields=["run", "outcome"]),
            models.Index(fields=["start_hash", "id"], name="episode_start"),
            # One for each way to filter or sort the grid, so that no page reads more rows than it shows.
            *(
                models.Index(*first, F("run").desc(), F("item"), F("id"), name=f"episode_by_{name}")
                for name, first in _GRID_INDEXES.items()
            ),
            *(
                models.Index(fields=["id"], condition=Q(**{f"{name}__gt": ""}), name=f"episode_{name}")
                for name in ("error", "notes")
            ),
        ]

    def __str__(self) -> str:
        return f"{self.task} #{self.index}"


class Dataset(Record):
    """An immutable list of episodes."""

    name = models.CharField(max_length=200, unique=True)
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="datasets")
    origin = models.TextField(blank=True)  # in words, where no run made it
    episodes: "models.ManyToManyField[Episode, DatasetMember]" = models.ManyToManyField(
        Episode, through="DatasetMember", related_name="datasets"
    )
    specs = models.JSONField()
    episode_count = models.PositiveIntegerField()
    step_count = models.BigIntegerField()
    task_counts = models.JSONField()
    parents = models.ManyToManyField("self", symmetrical=False, related_name="versions")
    summary = models.JSONField(null=True)  # what jobs.results.distributions found, once somebody has looked

    def __str__(self) -> str:
        return self.name

    def ordered_episodes(self) -> models.QuerySet[Episode]:
        return Episode.objects.filter(memberships__dataset=self).order_by("memberships__position")


class DatasetMember(models.Model):
    dataset = models.ForeignKey(Dataset, models.CASCADE, related_name="members")
    episode = models.ForeignKey(Episode, models.PROTECT, related_name="memberships")
    position = models.PositiveIntegerField()

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["dataset", "position"], name="one_member_per_place")]

    def __str__(self) -> str:
        return f"Member {self.position} of dataset {self.dataset_id}"


class Checkpoint(Record):
    """Ours, a head that corrects its parent, a controller, another tool's that a recipe serves, or a server."""

    SERVER, CORRECTION, CONTROLLER = "server", "correction", "controller"

    name = models.CharField(max_length=200, unique=True)
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="checkpoints")
    dataset = models.ForeignKey(Dataset, models.PROTECT, null=True, related_name="checkpoints")
    learnt_from = models.ManyToManyField(Dataset, related_name="taught")  # also those mixed in, and its ancestors'
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="fine_tunes")
    path = models.CharField(max_length=300)  # in storage
    bytes = models.BigIntegerField()
    step = models.PositiveIntegerField()
    validation_loss = models.FloatField(null=True)
    colour = models.PositiveIntegerField()  # its place in the charts' palette
    info = models.JSONField()  # a copy of its checkpoint.json
    api_key = models.TextField(blank=True)  # a server's; never shown, logged or put in a download

    def __str__(self) -> str:
        return self.name

    @property
    def is_server(self) -> bool:
        return self.info.get("backend") == self.SERVER

    @property
    def is_correction(self) -> bool:
        return self.info.get("backend") == self.CORRECTION

    @property
    def is_controller(self) -> bool:
        return self.info.get("backend") == self.CONTROLLER

    @property
    def recipe(self) -> str | None:
        return self.info.get("recipe")

    @property
    def is_ours(self) -> bool:
        """A whole model of one of our back ends."""
        return not (self.is_server or self.is_correction or self.is_controller or self.recipe)


class Replay(models.Model):
    """An episode rendered again at every step, in high quality."""

    episode = models.OneToOneField(Episode, models.CASCADE, related_name="replay")
    run = models.ForeignKey(Run, models.CASCADE, related_name="replays")
    path = models.CharField(max_length=300)  # in storage
    bytes = models.BigIntegerField()
    cameras = models.JSONField()

    def __str__(self) -> str:
        return f"Replay of episode {self.episode_id}"


class Ranking(models.Model):
    """What jobs.results.standings has worked out. Deleting one loses nothing."""

    benchmark = models.ForeignKey(Benchmark, models.CASCADE, related_name="+")
    split = models.CharField(max_length=10)
    stamp = models.CharField(max_length=64)  # of the runs behind it
    boards = models.TextField()  # JSON that is only read whole, which is quicker as text
    by_task = models.TextField()

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["benchmark", "split"], name="one_ranking_per_split")]

    def __str__(self) -> str:
        return f"Ranking of benchmark {self.benchmark_id} on {self.split} scenes"


class Report(Record):
    """A table of results that pins its runs: they cannot be deleted or changed while it exists."""

    name = models.CharField(max_length=200)

    def __str__(self) -> str:
        return self.name


class ReportEntry(models.Model):
    report = models.ForeignKey(Report, models.CASCADE, related_name="entries")
    run = models.ForeignKey(Run, models.PROTECT, related_name="report_entries")
    method = models.CharField(max_length=200)  # the row that the run belongs to

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["report", "run"], name="one_entry_per_run")]

    def __str__(self) -> str:
        return f"Run {self.run_id} as {self.method}"


class LogLine(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="log")
    created_at = models.DateTimeField(default=timezone.now)
    text = models.TextField()

    def __str__(self) -> str:
        return self.text


class MetricPoint(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="metrics")
    name = models.CharField(max_length=100)
    step = models.BigIntegerField()
    value = models.FloatField()

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["run", "name", "step"], name="one_value_per_step")]

    def __str__(self) -> str:
        return f"{self.name} at step {self.step}"


class Allowance(models.Model):
    """Something that members may have the server or a worker open: see jobs.reach."""

    class Kind(models.TextChoices):
        PATH = "path"
        HOST = "host"
        MODEL = "model"

    kind = models.CharField(max_length=10, choices=Kind)
    pattern = models.CharField(max_length=1000)

    def __str__(self) -> str:
        return f"{self.kind} {self.pattern}"


class Worker(models.Model):
    SILENT_AFTER, FORGOTTEN_AFTER = timedelta(seconds=20), timedelta(days=30)

    name = models.CharField(max_length=200, unique=True)
    slots = models.PositiveIntegerField()
    renderer = models.TextField(blank=True)
    has_accelerator = models.BooleanField(default=False)
    gpus = models.JSONField(default=list)  # see jobs.hardware
    memory_bytes = models.BigIntegerField(default=0)
    offers = models.JSONField(default=list)  # see jobs.abilities
    draining = models.BooleanField(default=False)
    run_ids = models.JSONField(default=list)  # one per busy slot
    started_at = models.DateTimeField(default=timezone.now)
    seen_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name

    @property
    def offer_names(self) -> list[str]:
        return [each.rpartition(" ")[2] for each in self.offers if not each.startswith("a ")]

    @property
    def free_seats(self) -> int:
        """How many ranks it could start now. A rank takes every accelerator that it sees."""
        idle = self.slots - len(self.run_ids)
        if not self.has_accelerator:
            return idle
        return int(idle > 0 and not Run.objects.filter(pk__in=self.run_ids, kind__in=Run.TRAINING).exists())

    @classmethod
    def online(cls) -> models.QuerySet["Worker"]:
        return cls.objects.filter(seen_at__gte=timezone.now() - cls.SILENT_AFTER)
