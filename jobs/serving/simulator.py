"""The simulator of one run's process, behind its own websocket."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from jobs.catalog import installations
from jobs.errors import RunFailed
from jobs.models import Benchmark, Tunnel
from jobs.processes.servers import ENV_SERVER, ServerProcess, start_env_server
from jobs.serving import tunnels
from simulators.client import REPLY_SECONDS, EnvClient
from simulators.perturbations.client import PerturbedClient
from simulators.registry import simulators


class SimulatorHandle:
    """Holds one env server at a time, or one connection to a member's. After `close`, `client` starts it again."""

    def __init__(self, timeout: float = REPLY_SECONDS) -> None:
        self._timeout, self._simulator, self._config, self._benchmark = timeout, "", dict[str, Any](), ""
        self._prompts: Mapping[str, str] = {}
        self._tasks: Sequence[str] = ()
        self._tunnel: Tunnel | None = None
        self._server: ServerProcess | None = None
        self._client: PerturbedClient | None = None

    def use(self, benchmark: Benchmark, overrides: Mapping[str, Any] | None = None) -> Self:
        """Starts its simulator in the background, in place of any other. An inline run installs it if need be."""
        wanted = benchmark.simulator, {**benchmark.config, **(overrides or {})}, benchmark.prompts, benchmark.tunnel
        if wanted != (self._simulator, self._config, self._prompts, self._tunnel):
            self.close()
            installations.of(benchmark.simulator).ensure()
            (self._simulator, self._config, self._prompts, self._tunnel), self._benchmark = wanted, benchmark.name
            self._server = None if self._tunnel else self._start()
        self._tasks = benchmark.tasks
        return self

    @property
    def runs_here(self) -> bool:
        return not simulators.get(self._simulator).runs_elsewhere

    @property
    def client(self) -> PerturbedClient:
        """Raises TunnelUnavailable while a member's environment is away or busy."""
        if self._client is None and self._tunnel is not None:
            self._client = tunnels.connect(self._tunnel, self._dial)
        elif self._client is None:
            self._server = self._server or self._start()
            self._client = PerturbedClient(self._server.url, self._prompts, timeout=self._timeout)
        self._client.benchmark_tasks = self._tasks
        return self._client

    def client_or_failure(self) -> EnvClient:
        """For work that the queue does not hold back while a member's environment is away."""
        try:
            return self.client
        except tunnels.TunnelUnavailable as error:
            if self._tunnel and self._tunnel.online:
                raise
            advice = "Start its rollyard.serve_env, and then retry."
            raise RunFailed(
                f"This needs the environment {self._benchmark}, which is not connected. {advice}"
            ) from error

    def _dial(self, url: str, api_key: str) -> PerturbedClient:
        name = f"environment {self._benchmark}"
        return PerturbedClient(url, self._prompts, timeout=self._timeout, api_key=api_key, name=name)

    def _start(self) -> ServerProcess:
        command = installations.of(self._simulator).command(ENV_SERVER)
        return start_env_server(simulators.get(self._simulator).adapter, self._config, command)

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        if self._client is not None:
            self._client.close()
        self._server = self._client = None
