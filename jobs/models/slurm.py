"""What `rollyard slurm` knows of its pools and jobs. Pages read it here, since the web host may not reach Slurm."""

from datetime import timedelta

from django.db import models
from django.utils import timezone

from jobs.models.requirements import RequirementsField
from jobs.models.site import Worker


class SlurmPool(models.Model):
    """One table of slurm.toml, without its set-up lines, which may hold secrets."""

    SILENT_AFTER = timedelta(minutes=10)

    name = models.CharField(max_length=100, unique=True)
    place = models.PositiveIntegerField(default=0)  # in the file
    digest = models.CharField(max_length=64, blank=True)  # of its settings
    partition = models.TextField(blank=True)
    max_jobs = models.PositiveIntegerField(default=0)  # 0 once it has left the file
    slots = models.PositiveIntegerField(default=1)
    items_per_slot = models.PositiveIntegerField(default=1)
    cpus = models.PositiveIntegerField(default=1)
    memory = models.TextField(blank=True)  # as in sbatch's --mem
    gpus = models.PositiveIntegerField(default=0)
    gpu_type = models.TextField(blank=True)
    gpu_megabytes = models.PositiveIntegerField(default=0)  # 0 if it is not stated
    limit_seconds = models.PositiveIntegerField(default=0)
    idle_seconds = models.PositiveIntegerField(default=0)
    save_seconds = models.PositiveIntegerField(default=0)
    capabilities = RequirementsField(default=list)  # the login node's, whose files its workers share

    loaded_at = models.DateTimeField(default=timezone.now)
    seen_at = models.DateTimeField(null=True)  # the latest round of `rollyard slurm`, unless that has ended
    problem = models.TextField(blank=True)  # why its latest job was refused, or failed
    log_tail = models.TextField(blank=True)  # of that job
    failures = models.PositiveIntegerField(default=0)  # in a row
    retry_at = models.DateTimeField(default=timezone.now)
    silence = models.TextField(blank=True)  # what squeue said, for as long as it fails
    given_up = models.JSONField(default=dict)  # run id → why it gets no further job here

    class Meta:
        ordering = ("place", "pk")

    @property
    def attended(self) -> bool:
        return self.seen_at is not None and self.seen_at > timezone.now() - self.SILENT_AFTER

    @property
    def backing_off(self) -> bool:
        return self.retry_at > timezone.now()

    @property
    def seconds_until_retry(self) -> float:
        return max(0, (self.retry_at - timezone.now()).total_seconds())

    @classmethod
    def supply_workers(cls) -> bool:
        """If so, it is no fault that none is online."""
        return cls.objects.filter(max_jobs__gt=0).exists()

    def expected_worker(self) -> Worker:
        """What a job's worker should be like. It is never saved."""
        alike = {"name": self.gpu_type.upper(), "megabytes": self.gpu_megabytes}
        gpus = [{"index": index, "egl": index, **alike} for index in range(self.gpus)]
        hardware = {"slots": self.slots, "gpus": gpus, "has_accelerator": bool(gpus)}
        return Worker(pool=self.name, capabilities=self.capabilities, **hardware)


class SlurmJob(models.Model):
    """It is written before sbatch is called, so that a job whose id was lost can be found by its name."""

    PENDING = "PENDING"

    pool = models.ForeignKey(SlurmPool, models.CASCADE, related_name="jobs")
    pool_digest = models.CharField(max_length=64, blank=True)
    name = models.CharField(max_length=200, unique=True)  # its name in Slurm, which has a random part, and its worker's
    slurm_id = models.CharField(max_length=30, blank=True)
    state = models.CharField(max_length=30, default=PENDING)  # as squeue gives them
    reason = models.TextField(blank=True)
    node = models.TextField(blank=True)
    run_ids = models.JSONField(default=list)  # of the runs that are counting on it
    submitted_at = models.DateTimeField(default=timezone.now)
    needed_at = models.DateTimeField(default=timezone.now)  # when a run last counted on it
    ended_at = models.DateTimeField(null=True, db_index=True)

    # The job itself writes these.
    joined_at = models.DateTimeField(null=True)  # when its worker came online
    left_in_order = models.BooleanField(default=False)
    declined = models.JSONField(default=dict)  # run id → [its progress or "", why the job was of no use to it]

    class Meta:
        ordering = ("pk",)

    @property
    def in_words(self) -> str:
        if self.state == "RUNNING":
            return f"{'running' if self.joined_at else 'starting'} on {self.node}"
        return f"pending: {self.reason}" if self.state == self.PENDING and self.reason else self.state.lower()
