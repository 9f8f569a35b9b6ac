"""Gives an external policy server one episode at a time, or as many as its users allow, across runs and workers.

A process takes its turn with its first claim, and keeps it until it ends. A run that cannot get one is not
claimable, so it waits without a slot.
"""

import ipaddress
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from urllib.parse import urlsplit

from django.conf import settings
from django.db import connection, transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Now

from jobs.models import Run, ServerLease

_LAPSES_AFTER = timedelta(seconds=settings.SILENT_SECONDS)  # as a claim does


def address_of(url: str, host: str | None = None) -> str:
    """One spelling for all addresses of a server. The path is left out, since most servers ignore it."""
    parts = urlsplit(url)
    host = (host or parts.hostname or "").rstrip(".")
    with suppress(ValueError):  # it is a name
        number = ipaddress.ip_address(host)
        host = "localhost" if number.is_loopback or number.is_unspecified else str(number)
    port = parts.port or (443 if parts.scheme == "wss" else 80)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def take(run: Run, holder: str) -> bool:
    """Whether this process may work on the run now."""
    return run.connections is None or take_at(run.server_address, run.connections, holder, run)


@transaction.atomic
def take_at(address: str, connections: int, holder: str, run: Run | None = None) -> bool:
    wanted = {"address": address, "connections": connections, "holder": holder, "run": run}
    if _live().filter(**wanted).update(heartbeat_at=Now()):
        return True
    if connection.vendor == "postgresql":  # SQLite has one writer at a time anyway
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [f"policy server {address}"])
    leave(holder)
    ServerLease.objects.filter(address=address, heartbeat_at__lt=Now() - _LAPSES_AFTER).delete()
    if _is_full(leases_at(address, run), connections):
        return False
    ServerLease.objects.create(**wanted, heartbeat_at=Now())
    return True


def renew(holder: str) -> None:
    _live().filter(holder=holder).update(heartbeat_at=Now())


def leave(holder: str) -> None:
    ServerLease.objects.filter(holder=holder).delete()


def without_room() -> Q:
    """Selects the runs whose server can take no further process now."""
    by_server: dict[tuple[str, str | int | None], list[ServerLease]] = defaultdict(list)
    for lease in _live():
        by_server["pk", lease.run_id].append(lease)
        if lease.address:
            by_server["server_address", lease.address].append(lease)
    found = Q(pk__in=[])
    for (column, value), leases in by_server.items():
        if value is not None:
            full = _is_full(leases, leases[0].connections)
            limit = Q(connections__isnull=False) if full else Q(connections__lte=len(leases))
            found |= Q(**{column: value}) & limit
    return found


def awaited(run: Run) -> str | None:
    """The turn that the run is waiting for, in words."""
    if not run.active or run.connections is None or not run.server_address:
        return None
    leases = leases_at(run.server_address, run)
    if any(each.run_id == run.pk for each in leases) or not _is_full(leases, run.connections):
        return None
    return f"its turn at the policy server {run.server_address}, which is in use by {users(leases)}"


def users(leases: Sequence[ServerLease]) -> str:
    names = {f"run {each.run_id}" if each.run_id else "a client of serve_policy" for each in leases}
    return " and ".join(sorted(names))


def _live() -> QuerySet[ServerLease]:
    return ServerLease.objects.filter(heartbeat_at__gte=Now() - _LAPSES_AFTER)


def leases_at(address: str, run: Run | None = None) -> list[ServerLease]:
    same_server = Q(address=address) if address else Q(pk__in=[])
    return list(_live().filter(same_server | Q(run=run) if run else same_server))


def _is_full(leases: Sequence[ServerLease], connections: int) -> bool:
    """The lowest limit holds: one run's claim that a server is stateless cannot spoil another run's episodes."""
    return len(leases) >= min([connections, *(each.connections for each in leases)])
