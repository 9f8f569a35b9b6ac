"""What the sources that act through a policy server have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from jobs.catalog.benchmarks import usual_layout_of
from jobs.models import Benchmark, Checkpoint
from jobs.processes.servers import ServerProcess
from jobs.recipes.config import find_mapping
from jobs.serving.handle import PolicyHandle, RolloutContext, SettingsFor
from jobs.serving.options import PolicyOptions
from jobs.serving.preflight import run_preflight
from jobs.serving.shared_servers import SharedServer
from jobs.serving.source import PolicySource, Turn
from policies.base import ChunkPolicy
from policies.serving.remote import Endpoint, RemoteChunkPolicy, RemotePolicy
from rollyard.specs import Specs
from simulators.client import EnvClient

Server = ServerProcess | SharedServer | None  # None for one that we do not start


def usual_layout(protocol: str, of_benchmark: str) -> str:
    if protocol.startswith("behavior"):
        return "behavior"
    if protocol == "vla_eval":
        return "vla_eval_libero" if of_benchmark == "libero" else "vla_eval"
    return of_benchmark


def started(
    start: Callable[[], ServerProcess], checkpoint: Checkpoint, context: RolloutContext, *, share: bool
) -> Server:
    """With `share`, all of the run's processes on this host and GPU use one server."""
    return SharedServer(f"{context.run_id} {checkpoint.path}", start) if context.run_id and share else start()


class Served(PolicySource):
    def start_server(self, context: RolloutContext) -> Server:
        """Returns at once, and lets it load in the background."""
        return None

    @abstractmethod
    def endpoint(self, url: str, options: PolicyOptions, layout: str) -> Endpoint:
        """`url` is that of the server that was started, and `layout` the benchmark's usual observation mapping."""

    def open(self, options: PolicyOptions, context: RolloutContext) -> PolicyHandle:
        return ServedHandle(self, options, context)

    @contextmanager
    def chunk_policy(self, specs: Specs, turn: Turn, benchmark: Benchmark | None = None) -> Iterator[ChunkPolicy]:
        context = RolloutContext(usual_layout_of(benchmark))
        with closing(ServedHandle(self, PolicyOptions(policy=self.name), context)) as handle:
            endpoint = handle.endpoint()
            with closing(RemoteChunkPolicy(turn.watched(endpoint) if turn else endpoint, specs)) as policy:
                yield policy


class ServedHandle(PolicyHandle):
    """Connects when the policy is first used. A server that we started is started again if it dies."""

    def __init__(self, source: Served, options: PolicyOptions, context: RolloutContext) -> None:
        super().__init__()
        self._source, self._options, self._context = source, options, context
        self._schedule, self._server = options.schedule(context.delay), source.start_server(context)
        self._remote: RemotePolicy | None = None

    def endpoint(self) -> Endpoint:
        """Waits until the server listens."""
        endpoint = self._source.endpoint(self._server.url if self._server else "", self._options, self._context.layout)
        if self._options.layout and endpoint.specs is None:  # known training data are tied to their own mapping
            endpoint = replace(endpoint, mapping=find_mapping(self._options.layout))
        external = self._source.external_server()
        stateless = bool(external and (external.connections or 1) > 1)
        return replace(endpoint, stateless=stateless, has_died=self.server_has_died)

    @property
    def unwrapped(self) -> RemotePolicy:
        if self._remote and self._server and not self._server.alive:
            self.close()
            self._server = self._source.start_server(self._context)
        if self._remote is None:
            endpoint = turn.watched(self.endpoint()) if (turn := self._context.turn) else self.endpoint()
            self._remote = RemotePolicy(endpoint, self._schedule, self._options.timeout)
        return self._remote

    @property
    def execution(self) -> dict[str, Any]:
        policy, options = self.unwrapped, self._options
        settings = self._schedule.unusual(policy.usual_execute) | options.unusual_correction()
        if policy.batch > 1:
            settings["batch"] = policy.batch
        if options.layout and not policy.names_its_keys:
            usual = self._source.endpoint("", options.model_copy(update={"layout": None}), self._context.layout)
            if options.layout != usual.mapping.name:
                settings["layout"] = options.layout
        return settings

    @property
    def trained_specs(self) -> Specs | None:
        return self.unwrapped.trained

    def preflight(self, env: EnvClient, tasks: Sequence[str], settings_for: SettingsFor) -> list[dict[str, Any]]:
        return run_preflight(env, self.unwrapped, self._source.checkpoint, tasks, settings_for)

    def server_has_died(self) -> bool:
        return self._server is not None and self._server.has_died()

    @contextmanager
    def as_on_a_robot(self) -> Iterator[RemotePolicy]:
        policy = self.unwrapped
        policy.asks_for_latents = self.acts_on_latents
        try:
            yield policy
        finally:
            policy.asks_for_latents = True

    def set_delay(self, steps: int) -> None:
        self._schedule = self._options.schedule(steps)
        self.hang_up()

    def hang_up(self) -> None:
        if self._remote is not None:
            self._remote.close()
        self._remote = None

    def close(self) -> None:
        self.hang_up()
        if self._server is not None:
            self._server.close()
