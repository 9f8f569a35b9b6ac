"""What the storage holds."""

from django.db import models
from django.db.models import Q

from jobs.models.runs import Run


class Artifact(models.Model):
    """One stored folder. The transaction that first refers to it writes this row, and only this row can delete it."""

    # The row outlives its run until the files are gone, so the database must not enforce this.
    run = models.ForeignKey(Run, models.DO_NOTHING, null=True, db_constraint=False, related_name="artifacts")
    path = models.CharField(max_length=300, unique=True)  # in storage
    bytes = models.BigIntegerField(default=0)
    discarded_at = models.DateTimeField(null=True)  # once this is set, any host may delete the files
    missing = models.BooleanField(default=False)  # the storage lacked it when it was last tidied
    on_each_host = models.BooleanField(default=False)  # a work folder or a cache, which a bucket does not share

    class Meta:
        indexes = (models.Index(fields=["id"], condition=Q(discarded_at__isnull=False), name="artifact_discarded"),)

    @classmethod
    def kept(cls) -> models.QuerySet["Artifact"]:
        return cls.objects.filter(discarded_at=None)
