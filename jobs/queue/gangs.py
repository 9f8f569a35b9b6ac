"""Runs with `hosts` above 1. Their items are ranks, which start together, stop together and finish together."""

import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from jobs.errors import RunFailed
from jobs.models import Run, WorkItem
from jobs.queue import claims, dispatch
from jobs.queue.claims import Claim
from policies.training import Cluster

ASSEMBLY_SECONDS = 30.0
_POLL_SECONDS = 0.1


def assemble(run: Run, holder: str, stopping: threading.Event, on_poll: Callable[[], None]) -> Claim | None:
    """Claims a rank and waits until all are claimed. If they are not in time, all are handed back."""
    if not (claim := claims.claim_next(run.pk, holder)):
        return None
    unclaimed = run.items.filter(status=WorkItem.Status.PENDING)
    deadline = time.monotonic() + ASSEMBLY_SECONDS
    while claim.held():
        if not unclaimed.exists():
            return claim
        if stopping.wait(_POLL_SECONDS) or time.monotonic() > deadline:
            cause = f"Fewer than {run.hosts} workers came, so no rank was started."
            claims.release(claims.held_by(holder), cause, count_attempt=False)
            dispatch.hold_back([run.pk])
        on_poll()
    return None


def rendezvous(claim: Claim) -> Cluster:
    """Each rank's process calls this once it has its data, and learns where rank 0 listens in this attempt.

    It returns only when all have called it, because frameworks give their ranks just minutes to join.
    """
    rank, hosts = claim.item.payload["rank"], claim.item.run.hosts
    if hosts == 1:
        return Cluster()
    with claim.writing() as run:
        own = run.items.get(pk=claim.item.pk)
        run.items.filter(pk=own.pk).update(payload=own.payload | {"ready": claim.token})
    if rank == 0:
        while not _all_are_ready(claim):
            time.sleep(_POLL_SECONDS)
        note(claim, coordinator=_free_address(claim), for_claim=claim.token)
    while True:
        with claim.writing() as run:
            leader = run.items.earliest("id")
        if leader.payload.get("for_claim") == leader.claim:
            return Cluster(hosts, rank, leader.payload["coordinator"])
        time.sleep(_POLL_SECONDS)


def note(claim: Claim, **values: Any) -> None:
    """Keeps values on rank 0's item, for the other ranks and for later attempts."""
    with claim.writing() as run:
        leader = run.items.earliest("id")
        run.items.filter(pk=leader.pk).update(payload=leader.payload | values)


def wait_for_the_end(claim: Claim) -> None:
    """Rank 0 commits all ranks at once, so that none is ever done while another must start again."""
    while claim.held():
        time.sleep(_POLL_SECONDS)


def _all_are_ready(claim: Claim) -> bool:
    with claim.writing() as run:
        return all(item.payload.get("ready") == item.claim for item in run.items.all())


def _free_address(claim: Claim) -> str:
    """Loopback unless a rank is on another machine, because JAX's coordinator checks no key."""
    machines = {holder.rpartition("/")[0] for holder in claim.item.run.items.values_list("holder", flat=True)}
    name = "127.0.0.1" if len(machines) == 1 else os.environ.get("ROLLYARD_ADDRESS") or socket.gethostname()
    try:
        with socket.create_server((name, 0)) as probe:
            host, port = probe.getsockname()
    except OSError as error:
        raise RunFailed(f"Rank 0 cannot listen on {name}: {error}. Set ROLLYARD_ADDRESS on its worker.") from error
    if len(machines) > 1 and host.startswith("127."):
        raise RunFailed(
            f"{name} resolves to {host}, which the other ranks cannot reach. Start each worker with "
            "ROLLYARD_ADDRESS set to an address of its machine that the others can."
        )
    return f"{host}:{port}"
