"""Summaries of recordings."""

from typing import Any, ClassVar

from django.db import models
from django.db.models import F, Q
from django.db.models.lookups import IsNull

from jobs.models.records import Labelled
from jobs.models.runs import Run, WorkItem

MAX_LABEL_LENGTH = 40
NO_VALUE = "(none)"  # as a filter, it keeps the episodes that have no cause, label or condition

_ENDING = ("task", "outcome", "stage", "cause", "label")
_ALSO_COUNTED = ("perturb", "sample", "split", "has_latents", "steps", "out_of_bounds", "score", "total_reward")
_GRID_INDEXES: dict[str, list[Any]] = {
    "run": [],
    **{name: [F(name)] for name in ("task", "split", "outcome", "steps", "stage", "cause", "label", "perturb")},
    "steps_down": [F("steps").desc()],
    "score": [IsNull(F("score"), True), F("score")],
    "score_down": [IsNull(F("score"), True), F("score").desc()],
    "return": [IsNull(F("total_reward"), True), F("total_reward")],
    "return_down": [IsNull(F("total_reward"), True), F("total_reward").desc()],
}

# Not `perturb=""`, for which SQLite would walk that column's index through nearly every episode.
UNPERTURBED = ~Q(perturb__gt="")


class Episode(Labelled):
    """A summary of one recording, which is the source of all these values, except for what people add."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="episodes")
    item = models.OneToOneField(WorkItem, models.SET_NULL, null=True, related_name="episode")
    path = models.CharField(max_length=300)  # in storage
    bytes = models.BigIntegerField()

    task = models.CharField(max_length=200)
    split = models.CharField(max_length=10, blank=True)
    seed = models.BigIntegerField(null=True)
    index = models.PositiveIntegerField()
    sample = models.PositiveIntegerField(default=0)
    start_hash = models.CharField(max_length=64, blank=True)

    outcome = models.CharField(max_length=10, blank=True)  # empty where the source does not say
    score = models.FloatField(null=True)
    total_reward = models.FloatField(null=True)  # its return
    error = models.TextField(blank=True)
    solved_at_reset = models.BooleanField(default=False)
    perturb = models.TextField(blank=True, default="")  # its condition, such as "light:0.5"
    stages = models.JSONField(default=list)  # those of its task, in order
    stage = models.CharField(max_length=60, blank=True, default="")  # the furthest that it reached
    cause = models.CharField(max_length=100, blank=True, default="")  # of a failure
    cause_step = models.PositiveIntegerField(null=True)
    object_start = models.JSONField(null=True)  # x and y, in metres
    label = models.CharField(max_length=MAX_LABEL_LENGTH, blank=True, default="")  # what a person calls its failure
    labelled_by = models.CharField(max_length=150, blank=True, default="")  # a username
    steps = models.PositiveIntegerField()
    frames = models.PositiveIntegerField()  # rendered, per camera
    cameras = models.JSONField(default=list)
    has_latents = models.BooleanField(default=False)
    inference_ms = models.FloatField(null=True)
    action_change = models.FloatField(null=True)
    out_of_bounds = models.PositiveIntegerField(default=0)  # steps whose action lay far outside the action space
    content_hash = models.CharField(max_length=32, blank=True)
    flaws = models.JSONField(default=list)
    lossy_frames = models.BooleanField(default=False)

    class Meta:
        indexes: ClassVar = [
            models.Index(fields=["run", "task", "index"]),
            models.Index(fields=["run", "outcome"]),
            models.Index(fields=["start_hash", "id"], name="episode_start"),
            # A run's page counts its episodes from this alone.
            models.Index(fields=["run", *_ENDING, *_ALSO_COUNTED], name="episode_endings"),
            # One for each way to filter or sort the grid, so that no page reads more rows than it shows.
            *(
                models.Index(*first, F("run").desc(), F("item"), F("id"), name=f"episode_by_{name}")
                for name, first in _GRID_INDEXES.items()
            ),
            *(
                models.Index(fields=["id"], condition=Q(**{f"{name}__gt": ""}), name=f"episode_{name}")
                for name in ("error", "notes")
            ),
        ]

    def __str__(self) -> str:
        return f"{self.task} #{self.index}"


class LabelKey(models.Model):
    """A number key that the team has named. In the viewer, it gives a failure that label."""

    key = models.PositiveSmallIntegerField(unique=True)
    name = models.CharField(max_length=MAX_LABEL_LENGTH, blank=True)


class Replay(models.Model):
    """An episode rendered again at every step, in high quality."""

    episode = models.OneToOneField(Episode, models.CASCADE, related_name="replay")
    run = models.ForeignKey(Run, models.CASCADE, related_name="replays")
    path = models.CharField(max_length=300)  # in storage
    bytes = models.BigIntegerField()
    cameras = models.JSONField()
