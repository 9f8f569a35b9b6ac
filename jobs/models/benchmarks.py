"""Benchmarks."""

from django.conf import settings
from django.db import models

from jobs.models.records import Record
from jobs.models.tunnels import Tunnel


class Benchmark(Record):
    """Fixes what is evaluated and how it is seen and judged."""

    name = models.CharField(max_length=200, unique=True)
    description = models.TextField(blank=True)
    simulator = models.CharField(max_length=100)
    config = models.JSONField()  # of the simulator
    tasks = models.JSONField()
    prompts = models.JSONField(default=dict)  # by task, in place of the simulator's
    max_steps = models.PositiveIntegerField(null=True)  # None keeps the simulator's step limit
    success_rule = models.CharField(max_length=10, default="ever")
    metric = models.CharField(max_length=10, default="success")
    built_in = models.BooleanField(default=False)
    creator = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    tunnel = models.OneToOneField(Tunnel, models.PROTECT, null=True, related_name="benchmark")  # if a member serves it

    def __str__(self) -> str:
        return self.name

    @property
    def ranks_by_return(self) -> bool:
        return self.metric == "return"

    @property
    def has_own_evaluator(self) -> bool:
        """Whether an external evaluator runs it. If so, `simulator` names that evaluator's recipe."""
        return "evaluator" in self.config
