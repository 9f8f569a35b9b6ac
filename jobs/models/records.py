"""What a team lists, tags and writes notes on."""

from django.db import models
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
    """A record can also be archived or deleted. A single episode cannot: that would change its run's result."""

    archived = models.BooleanField(default=False)

    class Meta:
        abstract = True
