"""The simulator of one run's process, behind its own websocket."""

from typing import Any, Self

from jobs.catalog import installations
from jobs.processes.servers import ENV_SERVER, ServerProcess, start_env_server
from simulators.client import REPLY_SECONDS, EnvClient
from simulators.registry import simulators


class SimulatorHandle:
    """Holds one env server at a time. After `close`, the next use of `client` starts it again."""

    def __init__(self, timeout: float = REPLY_SECONDS) -> None:
        self._timeout, self._simulator, self._config = timeout, "", dict[str, Any]()
        self._server: ServerProcess | None = None
        self._client: EnvClient | None = None

    def use(self, simulator: str, config: dict[str, Any]) -> Self:
        """Starts this simulator in the background, in place of any other. An inline run installs it if need be."""
        if (simulator, config) != (self._simulator, self._config):
            self.close()
            installations.of(simulator).ensure()
            self._simulator, self._config = simulator, config
            self._server = self._start()
        return self

    @property
    def client(self) -> EnvClient:
        if self._client is None:
            self._server = self._server or self._start()
            self._client = EnvClient(self._server.url, timeout=self._timeout)
        return self._client

    def _start(self) -> ServerProcess:
        command = installations.of(self._simulator).command(ENV_SERVER)
        return start_env_server(simulators.get(self._simulator).adapter, self._config, command)

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        if self._client is not None:
            self._client.close()
        self._server = self._client = None
