"""A policy server that somebody else runs: one that is registered under a name, or a bare ws:// address."""

from dataclasses import dataclass
from typing import Self

from jobs.models import Checkpoint
from jobs.models.checkpoints import ServerAddress, ServerInfo
from jobs.params import is_url
from jobs.recipes.config import find_mapping
from jobs.serving.external_servers import ExternalServer
from jobs.serving.options import PolicyOptions
from jobs.serving.served import Served, usual_layout
from jobs.serving.source import Capabilities
from policies.serving.clients import CLIENTS
from policies.serving.remote import Endpoint


@dataclass(frozen=True, kw_only=True)
class RunningServer(Served):
    info: ServerInfo

    what = "a running server"
    training_advice = "Rollyard does not have its weights."
    page = "server.html"

    @classmethod
    def named(cls, name: str) -> Self | None:
        return cls._at(name, "openpi", None) if is_url(name) else None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        return cls(info=checkpoint.info) if isinstance(checkpoint.info, ServerInfo) else None

    @classmethod
    def _at(cls, url: str, protocol: str, layout: str | None) -> Self:
        mapping = find_mapping(layout) if layout else None
        address = ServerAddress(url=url, protocol=protocol, layout=layout)
        return cls(name=url, info=ServerInfo(config=address, mapping=mapping))

    @property
    def capabilities(self) -> Capabilities:
        chunked, bare = not CLIENTS[self.info.config.protocol].schedules_itself, self.checkpoint is None
        options = ["layout", "protocol"] if bare else []  # a registered server has its own
        return Capabilities(chunked=chunked, stateful=True, guidable=bare, correctable=chunked, options=options)

    @property
    def why_no_chunks(self) -> str:
        return f"A {self.info.config.protocol} server keeps its chunks to itself, so set this there."

    def check(self, options: PolicyOptions, delay: int = 0) -> None:
        Served.check(self._under(options), options, delay)

    def gpu_model(self) -> None:
        return None

    def external_server(self) -> ExternalServer:
        varying = tuple(name.strip() for name in (self.info.varying_metadata or "").split(",") if name.strip())
        return ExternalServer(self.info.config.url, self.info.connections, varying)

    def endpoint(self, url: str, options: PolicyOptions, layout: str) -> Endpoint:
        info, key = self._under(options).info, self.checkpoint.api_key if self.checkpoint else ""
        mapping = info.mapping or find_mapping(usual_layout(info.config.protocol, layout))
        return Endpoint(info.config.url, info.config.protocol, mapping, None, key, info.key_parameter)

    def _under(self, options: PolicyOptions) -> Self:
        """A bare address takes its protocol and its observation mapping from the run."""
        return self if self.checkpoint else self._at(self.name, options.protocol, options.layout)
