"""What a run needs of a GPU, and what it has used. jobs.queue.placement has the rules."""

from typing import ClassVar, NamedTuple

from django.db import models


class Basis(models.TextChoices):
    """Where `Run.gpu_megabytes` comes from."""

    UNKNOWN = "unknown"
    ESTIMATED = "estimated"
    MEASURED = "measured"
    STATED = "stated"
    OVERFLOWED = "overflowed"  # it has run out of memory, so it shares a GPU no more


class GpuNeed(NamedTuple):
    use: str  # see jobs.kind.GpuUse
    basis: str
    shared: bool  # its slots on one GPU share one copy of the model

    @property
    def owns(self) -> bool:
        return self.basis == Basis.OVERFLOWED or (self.use == "whole" and self.basis != Basis.STATED)

    @property
    def loads_model(self) -> bool:
        return self.use in ("model", "whole")

    @property
    def is_unknown(self) -> bool:
        return self.loads_model and self.basis == Basis.UNKNOWN


class DeviceUse(models.Model):
    """One GPU, or the processor, of one worker that has worked on a run."""

    run = models.ForeignKey("Run", models.CASCADE, related_name="devices")
    worker = models.CharField(max_length=200)
    gpu = models.CharField(max_length=100, blank=True)  # its CUDA id; empty for the processor
    name = models.CharField(max_length=200)
    renderer = models.TextField(blank=True)  # empty if the run does not render
    peak_megabytes = models.PositiveIntegerField(null=True)  # while no other run's model was on that GPU
    model_megabytes = models.PositiveIntegerField(null=True)  # the part of that which the first slot takes
    readings = models.PositiveIntegerField(default=0)
    utilisation_sum = models.BigIntegerField(default=0)  # per cent, of the whole GPU

    class Meta:
        constraints: ClassVar = [models.UniqueConstraint(fields=["run", "worker", "gpu"], name="one_use_per_device")]
