"""A policy that runs in a member's own process, for as long as their `rollyard.evaluate` lasts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Self

from jobs.errors import BadParameters, RunFailed
from jobs.models import Benchmark, Checkpoint, Tunnel
from jobs.models.checkpoints import ClientInfo
from jobs.serving import tunnels
from jobs.serving.handle import PolicyHandle, RolloutContext, SettingsFor
from jobs.serving.options import PolicyOptions
from jobs.serving.served import Served, ServedHandle
from jobs.serving.source import Capabilities, OpenChunkPolicy, Turn
from policies.serving.remote import Endpoint
from rollyard.specs import Specs
from simulators.client import EnvClient

_offered: ContextVar[Tunnel | None] = ContextVar("tunnel", default=None)


@contextmanager
def offered_through(tunnel: Tunnel) -> Iterator[None]:
    """Only a launch within this block can use such a policy, and its run gets the tunnel."""
    token = _offered.set(tunnel)
    try:
        yield
    finally:
        _offered.reset(token)


class ClientPolicy(Served):
    what = "a policy in a member's own process"
    training_advice = "Rollyard does not have its weights."
    page = "client.html"

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        return cls() if isinstance(checkpoint.info, ClientInfo) else None

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(chunked=True)

    @property
    def uploads(self) -> list[Checkpoint]:
        """What its training uploaded at the same step. Only the owner knows whether that is the same policy."""
        if (training := self.stored.run) is None:
            return []
        return list(training.checkpoints.filter(step=self.stored.step, archived=False).exclude(path="").order_by("pk"))

    @property
    def _out_of_reach(self) -> str:
        again = "with the same `weights`" if self.stored.info_json["weights"] else "which makes a new version"
        refusal = f"{self.name} is {self.what}, so only they can run it: with rollyard.evaluate, {again}."
        if names := [each.name for each in self.uploads if each.loadable]:
            refusal += f" Workers can run what its training uploaded at the same step: {', '.join(names)}."
        return refusal

    def gpu_model(self) -> None:
        return None

    def run_fields(self, connections: int | None = None) -> dict[str, Any]:
        if (tunnel := _offered.get()) is None:
            raise BadParameters({"policy": self._out_of_reach})
        return {"tunnel": tunnel, "checkpoint": self.checkpoint, "repeatable": False}

    def open(self, options: PolicyOptions, context: RolloutContext) -> PolicyHandle:
        return _ClientHandle(self, options, context)

    def endpoint(self, url: str, options: PolicyOptions, layout: str) -> Endpoint:
        return Endpoint(url, known_alive=True, title="The policy")

    def chunk_policy(self, specs: Specs, turn: Turn, benchmark: Benchmark | None = None) -> OpenChunkPolicy:  # type: ignore[override]
        raise RunFailed(self._out_of_reach)


class _ClientHandle(ServedHandle):
    def endpoint(self) -> Endpoint:
        tunnel = Tunnel.objects.get(run=self._context.run_id)
        return replace(super().endpoint(), dialling=partial(tunnels.connect, tunnel))

    def preflight(self, env: EnvClient, tasks: Sequence[str], settings_for: SettingsFor) -> list[dict[str, Any]]:
        """Nothing is known of its training, so most checks have nothing to compare with."""
        return [check for check in super().preflight(env, tasks, settings_for) if check["verdict"] != "unchecked"]
