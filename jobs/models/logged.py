"""Trainings that run in a member's own process, and report to Rollyard. jobs.kinds.logged changes these."""

from django.db import models
from django.utils import timezone

from jobs.models.runs import Run


class LoggedTraining(models.Model):
    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="logged")
    name = models.CharField(max_length=100, unique=True)  # which its checkpoints' names begin with
    given_name = models.CharField(max_length=100)  # which others may have given too
    key = models.CharField(max_length=64, null=True, unique=True)  # a hash of its owner and its `resume` key
    job = models.CharField(max_length=64, blank=True, db_index=True)  # a hash of its owner and its cluster job
    seen_at = models.DateTimeField(default=timezone.now)
    vanished = models.BooleanField(default=False)  # it is marked as failed only because it fell silent
    step = models.BigIntegerField(null=True)  # the latest that was logged
    series = models.JSONField(default=dict)  # by metric: see jobs.kinds.logged.points.Series

    @property
    def current(self) -> "LoggedAttempt":
        return self.attempts.latest("started_at", "pk")


class LoggedAttempt(models.Model):
    """One process's time with a training. The one that started last has the run."""

    training = models.ForeignKey(LoggedTraining, models.CASCADE, related_name="attempts")
    key = models.CharField(max_length=64, unique=True)  # a hash of its sender and the key that the client chose
    started_at = models.DateTimeField()
    restart = models.PositiveIntegerField(default=0)  # how often its cluster job had been requeued
    received = models.BigIntegerField(default=0)  # the number of its latest batch
    first_steps = models.JSONField(default=dict)  # by metric
    ended = models.BooleanField(default=False)
