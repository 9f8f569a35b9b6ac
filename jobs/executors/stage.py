"""The simulator and the policy of one rollout process, each behind its own websocket."""

from dataclasses import replace
from functools import partial
from typing import Any

from jobs import controllers, corrections, installations
from jobs.claims import Claim
from jobs.errors import RunFailed
from jobs.external_servers import ServerUse
from jobs.hosting import Hosted, usual_layout
from jobs.kinds.playing import PlayerParams
from jobs.models import Checkpoint
from jobs.params import EXPERT, ZERO, is_url
from jobs.recipes.config import find_mapping
from jobs.rollout.servers import ENV_SERVER, ServerProcess, start_env_server
from policies.base import Policy
from policies.baselines import ExpertPolicy, ZeroPolicy
from policies.checks import Waiver
from policies.controller.perception import Teacher
from policies.controller.policy import ControllerPolicy
from policies.correction.session import CorrectedPolicy, Correction
from policies.serving.remote import Endpoint, RemotePolicy
from simulators.client import REPLY_SECONDS, EnvClient
from simulators.registry import simulators


class SimulatorStage:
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


class PolicyStage:
    """A checkpoint gets a policy server of its own, which is started again if it dies."""

    def __init__(
        self, params: PlayerParams, delay: int, benchmark_layout: str, run_id: int | None = None, batch: int = 1
    ) -> None:
        self._host = partial(Hosted, shared_by=run_id, batch=batch)
        self._params, self._schedule, self._benchmark_layout = params, params.schedule(delay), benchmark_layout
        self._usual_layout = usual_layout(params.protocol, benchmark_layout)
        self._base: Policy | None = None
        self.checkpoint: Checkpoint | None = None
        self.served: Checkpoint | None = None  # a head's base, or else the checkpoint
        self._hosted: Hosted | None = None
        self._features: controllers.HostedFeatures | None = None
        self._correction: Correction | None = None
        self._use: ServerUse | None = None
        self._prepared = False
        if params.policy not in (EXPERT, ZERO) and not is_url(params.policy):
            self.checkpoint = Checkpoint.objects.filter(name=params.policy).first()
            if self.checkpoint is None:
                raise RunFailed(f"The checkpoint '{params.policy}' has been deleted.")
            self.served = corrections.base_of(self.checkpoint)
            if self.checkpoint.is_controller:
                self._features = controllers.features_of(self.checkpoint, params.feature_servers)
            else:
                self._hosted = self._host(self.served)

    def prepare(self, claim: Claim, waiver: Waiver | None = None) -> None:
        """Before the policy is used. Nothing reaches an external server until it is this run's turn."""
        if self._prepared:
            return
        if server := self._params.external_server(self.served.info if self.served else {}):
            self._use = ServerUse(claim, server, waiver)
        if self.checkpoint:
            self._correction = corrections.correction_of(self.checkpoint, self._params, self._use)
        self._prepared = True

    @property
    def policy(self) -> Policy:
        return CorrectedPolicy(self.base, self._correction) if self._correction else self.base

    @property
    def base(self) -> Policy:
        """The policy without its head, if it has one."""
        if self.served and self._hosted and self._base and not self._hosted.alive:
            self.close()
            self._hosted = self._host(self.served)
        self._base = self._base or self._connect()
        return self._base

    @property
    def execution(self) -> dict[str, Any]:
        """The settings that make this a row of its own: those that differ from the policy's defaults."""
        policy, layout = self.base, self._params.layout
        if isinstance(policy, ControllerPolicy):
            return policy.unusual()
        if isinstance(policy, Teacher):
            return {"perceive_every": self._params.perceive_every}
        if not isinstance(policy, RemotePolicy):
            return {}
        settings = self._schedule.unusual(policy.usual_execute) | self._params.unusual_correction()
        if policy.batch > 1:
            settings["batch"] = policy.batch
        if layout and layout != self._usual_layout and not policy.names_its_keys:
            settings["layout"] = layout
        return settings

    def server_has_died(self) -> bool:
        return self._hosted is not None and self._hosted.has_died()

    def delay_by(self, steps: int) -> None:
        self._schedule = self._params.schedule(steps)
        self.hang_up()

    def close(self) -> None:
        self.hang_up()
        for server in (self._hosted, self._features):
            if server is not None:
                server.close()

    def hang_up(self) -> None:
        if self._base is not None:
            self._base.close()
        self._base = None

    def _connect(self) -> Policy:
        params = self._params
        if params.policy == EXPERT:
            return Teacher(params.perceive_every) if params.perceive_every else ExpertPolicy()
        if params.policy == ZERO:
            return ZeroPolicy()
        if self.checkpoint and self._features:
            policy = controllers.policy_of(self.checkpoint, self._features, params)
            return replace(policy, repeatable=not params.feature_servers)
        if self._hosted:
            endpoint = self._hosted.endpoint(self._benchmark_layout)
        else:
            endpoint = Endpoint(params.policy, params.protocol, find_mapping(params.layout or self._usual_layout))
        return RemotePolicy(self._use.watched(endpoint) if self._use else endpoint, self._schedule, params.timeout)
