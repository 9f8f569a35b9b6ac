"""Turns at external policy servers. They are taken and given up through jobs.queue.server_turns."""

from django.db import models

from jobs.models.runs import Run


class ServerLease(models.Model):
    """A process's right to one episode at a time at a server. It lapses when the process stops renewing it."""

    address = models.CharField(max_length=300)  # empty for the server that a recipe starts for one run
    run = models.ForeignKey(Run, models.CASCADE, null=True, related_name="+")  # None for a client of `serve_policy`
    holder = models.CharField(max_length=200, unique=True)
    connections = models.PositiveIntegerField()  # the most leases that may exist at this server while this one does
    heartbeat_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Turn of {self.holder} at {self.address}"
