"""Gives a controller its features: from the servers that a run names, or from one that it starts itself."""

import sys
from pathlib import Path

import numpy as np

from jobs.params import addresses_in
from jobs.processes.child_environment import HUB_ACCESS
from jobs.processes.servers import ServerProcess, server_environment
from policies.base import PolicyUnusable
from policies.controller.client import FeatureClient
from policies.controller.features import Features, FeatureSpec
from policies.correction.info import identity_of


class HostedFeatures:
    """A FeatureSource. Its own server starts with the first request, and again if it dies."""

    def __init__(self, spec: FeatureSpec, servers: str | None, adapter: Path | None = None) -> None:
        self.spec, self.adapter = spec, adapter
        self._digest = identity_of(adapter) if adapter else ""
        self._process: ServerProcess | None = None
        self._client = FeatureClient(addresses_in(servers), spec, self._digest) if servers else None

    def ask(self, frame: np.ndarray, name: str) -> Features:
        try:
            return self._connected().ask(frame, name)
        except PolicyUnusable:
            if self._process is None or self._process.alive:
                raise
            self._client = None
            return self._connected().ask(frame, name)

    def close(self) -> None:
        if self._process is not None:
            self._process.close()

    def _connected(self) -> FeatureClient:
        if self._client is None:
            command = [sys.executable, "-m", "policies.controller.server", self.spec.model_dump_json()]
            if self.adapter:
                command.append(str(self.adapter))
            self._process = ServerProcess("feature server", command, environment=server_environment(*HUB_ACCESS))
            self._client = FeatureClient([self._process.url], self.spec, self._digest)
        return self._client
