"""Datasets."""

from typing import ClassVar

from django.db import models

from jobs.models.episodes import Episode
from jobs.models.records import Record
from jobs.models.runs import Run
from rollyard.specs import Specs


class Dataset(Record):
    """An immutable list of episodes."""

    name = models.CharField(max_length=200, unique=True)
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="datasets")
    origin = models.TextField(blank=True)  # in words, where no run made it or one made it from another dataset
    episodes: "models.ManyToManyField[Episode, DatasetMember]" = models.ManyToManyField(
        Episode, through="DatasetMember", related_name="datasets"
    )
    specs = models.JSONField()
    episode_count = models.PositiveIntegerField()
    step_count = models.BigIntegerField()
    task_counts = models.JSONField()
    parents = models.ManyToManyField("self", symmetrical=False, related_name="versions")
    summary = models.JSONField(null=True)  # what jobs.catalog.distributions found, once somebody has looked

    def __str__(self) -> str:
        return self.name

    @property
    def typed_specs(self) -> Specs:
        return Specs.model_validate(self.specs)

    def ordered_episodes(self) -> models.QuerySet[Episode]:
        return Episode.objects.filter(memberships__dataset=self).order_by("memberships__position")


class DatasetMember(models.Model):
    dataset = models.ForeignKey(Dataset, models.CASCADE, related_name="members")
    episode = models.ForeignKey(Episode, models.PROTECT, related_name="memberships")
    position = models.PositiveIntegerField()

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["dataset", "position"], name="one_member_per_place")]
