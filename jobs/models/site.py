"""What the hosts of a site share: the allowlist, the workers, and the leases on external policy servers."""

from datetime import timedelta

from django.db import models
from django.utils import timezone

from jobs.kind import kinds_that
from jobs.models.requirements import RequirementsField
from jobs.models.runs import Run


class AllowlistEntry(models.Model):
    """Something that members may have the server or a worker open: see jobs.launch.allowlist."""

    class Kind(models.TextChoices):
        PATH = "path"
        HOST = "host"
        MODEL = "model"

    kind = models.CharField(max_length=10, choices=Kind)
    pattern = models.CharField(max_length=1000)


class Worker(models.Model):
    SILENT_AFTER, FORGOTTEN_AFTER = timedelta(seconds=20), timedelta(days=30)

    name = models.CharField(max_length=200, unique=True)
    slots = models.PositiveIntegerField()
    renderer = models.TextField(blank=True)
    has_accelerator = models.BooleanField(default=False)
    gpus = models.JSONField(default=list)  # see jobs.processes.hardware
    memory_bytes = models.BigIntegerField(default=0)
    capabilities = RequirementsField(default=list)  # the requirements that it meets
    draining = models.BooleanField(default=False)
    pool = models.CharField(max_length=100, blank=True)  # if it is a job on a cluster: see jobs.slurm
    run_ids = models.JSONField(default=list)  # one per busy slot
    placements = models.JSONField(default=list)  # [run id, the ids of its GPUs] for each busy slot
    gpu_problem = models.TextField(blank=True)  # why its GPUs cannot be listed or read
    fault = models.TextField(blank=True)  # the latest that a run met here
    fault_at = models.DateTimeField(null=True)
    started_at = models.DateTimeField(default=timezone.now)
    seen_at = models.DateTimeField(default=timezone.now)

    @property
    def capability_names(self) -> list[str]:
        return [each.name for each in self.capabilities if each.name]

    @property
    def free_seats(self) -> int:
        """How many ranks it could start now. A rank takes every accelerator that it sees."""
        idle = self.slots - len(self.run_ids)
        if not self.has_accelerator:
            return idle
        trainings = Run.objects.filter(pk__in=self.run_ids, kind__in=kinds_that(lambda kind: kind.trains))
        return int(idle > 0 and not trainings.exists())

    @classmethod
    def online(cls) -> models.QuerySet["Worker"]:
        return cls.objects.filter(seen_at__gte=timezone.now() - cls.SILENT_AFTER)


class ServerLease(models.Model):
    """A process's turn at a server, which lapses unless it is renewed: see jobs.queue.server_turns."""

    address = models.CharField(max_length=300)  # empty for the server that a recipe starts for one run
    run = models.ForeignKey(Run, models.CASCADE, null=True, related_name="+")  # None for a client of `serve_policy`
    holder = models.CharField(max_length=200, unique=True)
    connections = models.PositiveIntegerField()  # the most leases that may exist at this server while this one does
    heartbeat_at = models.DateTimeField()
