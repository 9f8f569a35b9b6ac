"""Checkpoints that clients upload."""

import secrets

from django.db import models
from django.utils import timezone

from jobs.models.checkpoints import Checkpoint
from jobs.models.runs import Run


def new_token() -> str:
    return secrets.token_hex(8)


class Upload(models.Model):
    """It stays once it has finished, so that a request whose reply was lost gets the same answer again."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="uploads")
    key = models.CharField(max_length=200)  # the client's own name for it
    token = models.CharField(max_length=16, default=new_token)  # names its folders
    files = models.JSONField()  # the name, bytes and sha256 of each
    info = models.JSONField()  # its checkpoint.json
    evaluations = models.JSONField()  # the parameters of each validation run, but for `policy`
    touched_at = models.DateTimeField(default=timezone.now)

    finished = models.BooleanField(default=False)
    checkpoint = models.OneToOneField(Checkpoint, models.SET_NULL, null=True, related_name="+")
    validations = models.JSONField(default=list)  # the ids of those runs
    warnings = models.JSONField(default=list)

    class Meta:
        constraints = (models.UniqueConstraint(fields=["run", "key"], name="one_upload_per_key"),)
