"""Slurm pools, and runs that wait for them."""

from django.utils import timezone

from jobs.launch.launching import launch
from jobs.models import Run
from jobs.queue import scheduling
from jobs.slurm.config import Pool


def pool(**settings):
    return Pool(**{"gpus": 0, "cpus": 1, "slots": 1, "time": "00:10:00", "max_jobs": 2} | settings)


def queued(kind, **params):
    """Launches it with no broker, and leaves it to the workers."""
    run = launch(kind, params, inline=True)
    run.update(dispatch_after=timezone.now())
    return Run.objects.get(pk=run.pk)


def evaluation(episodes=20, **more):
    return queued("evaluate", **{"policy": "zero", "benchmark": "toy/slow", "episodes": episodes} | more)


def waits_for(run):
    return scheduling.queued_for(Run.objects.get(pk=run.pk))
