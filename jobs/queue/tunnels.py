"""A run whose policy or environment lives in a member's process waits for that process, and shares it fairly."""

from collections import Counter
from datetime import timedelta

from django.db.models import Q
from django.db.models.functions import Now

from jobs.models import Run, Tunnel, Worker

GIVE_UP_AFTER = timedelta(minutes=10)  # as the client does


def offline() -> Q:
    """Selects the runs that need a process which is not connected."""
    away = Tunnel.objects.filter(Tunnel.is_offline())
    return Q(tunnel__in=away) | Q(benchmark__tunnel__in=away)


def have_room(run: Run, attending: Counter[int]) -> bool:
    """Whether one more process could connect. The web process has the last word, since two may start at once."""
    for tunnel in _of(run):
        users = Run.objects.filter(Q(tunnel=tunnel) | Q(benchmark__tunnel=tunnel), pk__in=attending)
        if sum(attending[pk] for pk in users.values_list("pk", flat=True)) >= tunnel.connections:
            return False
    return True


def awaited(run: Run) -> str | None:
    """What a queued run is waiting for, in words."""
    for tunnel in _of(run):
        what = "its policy" if tunnel.pk == run.tunnel_id else f"the environment {run.benchmark}"
        if not tunnel.online:
            return f"the process that serves {what} to connect"
        others = Run.objects.filter(benchmark__tunnel=tunnel, status=Run.Status.RUNNING).exclude(pk=run.pk)
        if not have_room(run, _attending()) and (other := others.first()):
            return f"its turn at {what}, which run {other.pk} is using"
    return None


def abandoned() -> list[int]:
    """The active runs whose policy has been away for so long that it will not come back."""
    runs = Run.objects.filter(status__in=Run.ACTIVE, tunnel__seen_at__lt=Now() - GIVE_UP_AFTER)
    return list(runs.values_list("pk", flat=True))


def _attending() -> Counter[int]:
    return Counter(pk for worker in Worker.online() for pk in worker.run_ids)


def _of(run: Run) -> list[Tunnel]:
    return [each for each in (run.tunnel, run.benchmark and run.benchmark.tunnel) if each]
