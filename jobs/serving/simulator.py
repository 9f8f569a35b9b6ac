"""The simulator of one run's process, behind its own websocket."""

from functools import partial

from jobs.catalog import installations
from jobs.processes.servers import ENV_SERVER, ServerProcess, start_env_server
from simulators.client import REPLY_SECONDS, EnvClient
from simulators.registry import simulators


class SimulatorHandle:
    """Starts the env server at once, and again after `close`. An inline run installs a missing simulator first."""

    def __init__(self, simulator: str, config: dict[str, object], timeout: float = REPLY_SECONDS) -> None:
        installation = installations.of(simulator)
        installation.ensure()
        self._start = partial(
            start_env_server, simulators.get(simulator).adapter, config, installation.command(ENV_SERVER)
        )
        self._server: ServerProcess | None = self._start()
        self._client: EnvClient | None = None
        self._timeout = timeout

    @property
    def client(self) -> EnvClient:
        if self._client is None:
            self._server = self._server or self._start()
            self._client = EnvClient(self._server.url, timeout=self._timeout)
        return self._client

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        if self._client is not None:
            self._client.close()
        self._server = self._client = None
