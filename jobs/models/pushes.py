"""Evaluations that ran in another home, and were pushed here. jobs.push changes these."""

from django.conf import settings
from django.db import models
from django.utils import timezone

from jobs.models.runs import Run
from jobs.models.uploads import new_token


class Push(models.Model):
    """It outlives its run, so that pushing a whole home again does not bring back what somebody has deleted."""

    origin = models.CharField(max_length=64, unique=True)  # names the run in its own home, and in every copy of that
    run = models.OneToOneField(Run, models.SET_NULL, null=True, related_name="push")
    number = models.BigIntegerField()  # the run's id in its own home
    policy = models.CharField(max_length=300)  # what it was called there
    finished_at = models.DateTimeField()  # by that home's clock. A retry of its errors makes it later


class PushUpload(models.Model):
    """One bundle on its way in. It stays a while once it has finished, so that a lost reply can be asked for again."""

    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    origin = models.CharField(max_length=64)
    bytes = models.BigIntegerField()
    sha256 = models.CharField(max_length=64)
    token = models.CharField(max_length=16, default=new_token)  # names its folders
    run_number = models.BigIntegerField(null=True)  # of the run in whose folder its recordings are being stored
    touched_at = models.DateTimeField(default=timezone.now)

    finished = models.BooleanField(default=False)
    outcome = models.CharField(max_length=10, blank=True)
    refusal = models.TextField(blank=True)
