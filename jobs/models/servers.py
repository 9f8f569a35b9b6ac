"""Turns at external policy servers."""

from django.db import models

from jobs.models.runs import WorkItem


class ServerLease(models.Model):
    """One episode's turn at a server. It counts only while its item is held under the same claim."""

    address = models.CharField(max_length=300, db_index=True)
    item = models.OneToOneField(WorkItem, models.CASCADE, related_name="+")
    claim = models.CharField(max_length=32)

    def __str__(self) -> str:
        return f"Turn of item {self.item_id} at {self.address}"
