"""A run's use of a policy server that is not ours: its turn there, and the metadata that must not change."""

import logging
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from django.db import connection, transaction
from django.db.models import Q
from django.utils import timezone

from jobs.errors import ClaimLost
from jobs.models import Run, ServerLease, WorkItem
from jobs.queue import claims, server_turns
from jobs.queue.claims import Claim
from jobs.storage.database import retrying
from policies.base import PolicyUnusable
from policies.checks import Waiver
from policies.serving.clients import ServerMetadata
from policies.serving.metadata import Metadata, changes, masked
from policies.serving.remote import Endpoint
from rollyard.policy import openpi

logger = logging.getLogger(__name__)

_LATELY = timedelta(minutes=1)
_POLL_SECONDS = 0.1
_CHANGES_SHOWN = 5
# How long a relay's client waits. A run will end, but another connection may be the waiting client's own.
_BEHIND_CLIENT_SECONDS, _BEHIND_RUN_SECONDS = 5.0, 600.0


@dataclass(frozen=True)
class ExternalServer:
    """A policy server that is not one of Rollyard's own back ends."""

    url: str  # empty if a recipe starts it
    connections: int | None = None  # as declared; above 1 says that it is stateless
    varying_metadata: tuple[str, ...] = ()  # keys whose change does not mean another model

    @property
    def run_fields(self) -> dict[str, Any]:
        """One episode at a time holds until the server's metadata says that it is Rollyard's own."""
        address = server_turns.address_of(self.url) if self.url else ""
        return {"server_address": address, "connections": self.connections or 1}

    def connections_with(self, ours: Mapping[str, Any] | None) -> int | None:
        """The most episodes at once, given the `rollyard` field of its metadata. None is any number."""
        if ours is None:
            return self.connections or 1
        return min(filter(None, (self.connections, ours.get("connections"))), default=None)


class ServerUse:
    """Create it before the first connection. Raises ClaimLost, with the item handed back, if the run must wait."""

    def __init__(self, claim: Claim, server: ExternalServer, waiver: Waiver | None = None) -> None:
        self._server, self._waiver = server, waiver or Waiver()
        self._run, self._accepted = Run.objects.filter(pk=claim.item.run_id), list[Metadata]()
        item, addresses = WorkItem.objects.filter(pk=claim.item.pk, claim=claim.token), _addresses(server.url)
        # The launch knew only the address as typed, and a registered server may have been edited since.
        with claim.writing() as run:
            self._holder = item.get().holder
            ours = (run.server_metadata or {}).get(openpi.ROLLYARD)
            run.connections = server.connections_with(ours if isinstance(ours, dict) else None)
            run.server_address = run.server_address if run.server_address in addresses else min(addresses)
            run.save(update_fields=["connections", "server_address"])
            if not (has_turn := server_turns.take(run, self._holder)):
                claims.release(item, "The policy server is in use.", count_attempt=False)
        if not has_turn:
            raise ClaimLost("it is not this run's turn at the policy server")
        self._address = run.server_address

    def watched(self, endpoint: Endpoint) -> Endpoint:
        others = Run.objects.filter(Q(status__in=Run.ACTIVE) | Q(finished_at__gt=timezone.now() - _LATELY))
        answered = others.filter(server_address=self._address, server_metadata__isnull=False)
        return replace(endpoint, known_alive=answered.exists(), waiver=self._waiver, on_metadata=self._check_metadata)

    def _check_metadata(self, metadata: Metadata, ours: ServerMetadata | None) -> None:
        metadata = masked(metadata, self._server.varying_metadata)
        if metadata in self._accepted:
            return
        with transaction.atomic():
            run = self._run.select_for_update().get()
            # Masked again, because keys may have been declared before a Retry.
            stored = metadata if run.server_metadata is None else run.server_metadata
            first = masked(stored, self._server.varying_metadata)
            if found := changes(first, metadata):
                advice = "Start the first model again and Retry, or Clone this run to use the new one."
                raise _changed(self._server.url, found, advice)
            self._run.update(server_metadata=first)
            run.connections = self._server.connections_with(vars(ours) if ours else None)
            self._run.update(connections=run.connections)
            if run.connections is None:
                server_turns.leave(self._holder)
            else:
                ServerLease.objects.filter(holder=self._holder).update(connections=run.connections)
        self._accepted = [metadata]


class RelayedServer:
    """An external server behind `serve_policy`, whose clients take turns with the runs."""

    def __init__(self, server: ExternalServer) -> None:
        self._server, self._first, self._connections = server, list[Metadata](), server.connections_with(None)
        self._address = min(_addresses(server.url)) or f"relay {uuid.uuid4().hex}"

    def watched(self, endpoint: Endpoint) -> Endpoint:
        return replace(endpoint, on_metadata=self._check_metadata)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits a bounded time for a turn. Each client has a thread of its own, and so a connection to the database."""
        if self._connections is None:
            yield
            return
        holder, over = f"{socket.gethostname()}/{uuid.uuid4().hex[:8]}", threading.Event()
        try:
            self._take_turn(holder)
            threading.Thread(target=_renew, args=(holder, over), daemon=True).start()
            yield
        finally:
            over.set()
            retrying(partial(server_turns.leave, holder))
            connection.close()

    def _take_turn(self, holder: str) -> None:
        began, announced = time.monotonic(), ""
        while not retrying(partial(server_turns.take_at, self._address, self._connections or 1, holder)):
            if not (leases := retrying(partial(server_turns.leases_at, self._address))):
                continue
            users, behind_run = server_turns.users(leases), any(each.run_id for each in leases)
            seconds = _BEHIND_RUN_SECONDS if behind_run else _BEHIND_CLIENT_SECONDS
            if users != announced:
                logger.warning("The policy server is in use by %s. Waiting for up to %g s.", users, seconds)
                began, announced = time.monotonic(), users
            if time.monotonic() - began > seconds:
                raise PolicyUnusable(
                    f"The policy server behind serve_policy is still in use by {users}, after {seconds:g} s. Connect "
                    "again when it is free. If it keeps no state between requests, raise `connections` where it is "
                    "registered or in its recipe, and start serve_policy again."
                )
            time.sleep(_POLL_SECONDS)

    def _check_metadata(self, metadata: Metadata, ours: ServerMetadata | None) -> None:
        metadata = masked(metadata, self._server.varying_metadata)
        if not self._first:
            self._first, self._connections = [metadata], self._server.connections_with(vars(ours) if ours else None)
        elif found := changes(self._first[0], metadata):
            raise _changed(self._server.url, found, "Start serve_policy again to serve the new one.")


def _renew(holder: str, over: threading.Event) -> None:
    try:
        while not over.wait(claims.HEARTBEAT_SECONDS):
            retrying(partial(server_turns.renew, holder))
    finally:
        connection.close()


def _changed(url: str, found: list[str], advice: str) -> PolicyUnusable:
    where = "when you register or edit the server" if url else "in the recipe's [serve] table"
    return PolicyUnusable(
        f"The metadata of the policy server{f' at {url}' if url else ''} has changed, so it may serve another model "
        f"now: {'; '.join(found[:_CHANGES_SHOWN])}. {advice} If a key changes while the model stays, as a session id "
        f"does, list it under `varying_metadata` {where}."
    )


def _addresses(url: str) -> set[str]:
    """Resolves the host to its IP addresses, so that two names for one host share their turns."""
    if not url:
        return {""}
    try:
        found = socket.getaddrinfo(urlsplit(url).hostname, None, type=socket.SOCK_STREAM)
    except OSError:  # connecting will say so
        return {server_turns.address_of(url)}
    return {server_turns.address_of(url, str(each[4][0])) for each in found}
