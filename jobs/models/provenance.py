"""Which code made a run. jobs.catalog.provenance writes and reads it."""

from typing import ClassVar

from django.db import models
from django.utils import timezone

from jobs.models.runs import Run


class Provenance(models.Model):
    """One body of code that took part in a run. It is kept out of the run's row, which lists read by the thousand."""

    class Role(models.TextChoices):
        CLIENT = "client"
        ENVIRONMENT = "environment"
        RECIPE = "recipe"
        ROLLYARD = "rollyard"

    run = models.ForeignKey(Run, models.CASCADE, related_name="provenance")
    role = models.CharField(max_length=20, choices=Role)
    digest = models.CharField(max_length=64)  # of the entry, so that workers and attempts that agree make one row
    recorded_at = models.DateTimeField(default=timezone.now)
    summary = models.JSONField()
    details = models.JSONField()  # the long parts: packages and the diff

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["run", "role", "digest"], name="one_row_per_code")]
