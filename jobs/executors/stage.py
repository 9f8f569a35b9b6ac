"""The simulator and the policy of one rollout process, each behind its own websocket."""

from functools import partial

from jobs import installations, storage
from jobs.errors import RunFailed
from jobs.kinds.rollouts import RolloutParams
from jobs.models import Checkpoint, Run
from jobs.params import EXPERT, ZERO, is_url
from jobs.rollout.servers import ENV_SERVER, ServerProcess, start_env_server, start_policy_server
from policies.base import Policy
from policies.baselines import ExpertPolicy, ZeroPolicy
from policies.serving.remote import NoGreeting, RemotePolicy
from simulators.client import EnvClient
from simulators.registry import simulators


class SimulatorStage:
    """Starts the env server at once, and again after `close`. A host that lacks the simulator installs it first."""

    def __init__(self, simulator: str, config: dict[str, object], timeout: float = 300.0) -> None:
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

    def __init__(self, params: RolloutParams, delay: int, usual_layout: str) -> None:
        self._params, self._delay, self._usual_layout = params, delay, usual_layout
        self._policy: Policy | None = None
        self.checkpoint: Checkpoint | None = None
        self._server: ServerProcess | None = None
        if params.policy not in (EXPERT, ZERO) and not is_url(params.policy):
            self.checkpoint = Checkpoint.objects.filter(name=params.policy).first()
            if self.checkpoint is None:
                raise RunFailed(f"The checkpoint '{params.policy}' has been deleted.")
            self._server = start_policy_server(storage.local_path(self.checkpoint.path))

    @property
    def policy(self) -> Policy:
        if self.checkpoint and self._server and self._policy and not self._server.alive:
            self.close()
            self._server = start_policy_server(storage.local_path(self.checkpoint.path))
        self._policy = self._policy or self._connect()
        return self._policy

    @property
    def execution(self) -> dict[str, int | str]:
        """The settings that make this a row of its own: those that differ from the policy's defaults."""
        policy, execute, layout = self.policy, self._params.execute, self._params.layout
        if not isinstance(policy, RemotePolicy):
            return {}
        settings: dict[str, int | str] = {}
        if execute and not (policy.advertisement and policy.advertisement.execute == execute):
            settings["execute"] = execute
        if layout and layout != self._usual_layout and not policy.advertisement:
            settings["layout"] = layout
        return settings

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        if self._policy is not None:
            self._policy.close()
        self._policy = None

    def _connect(self) -> Policy:
        params = self._params
        if params.policy in (EXPERT, ZERO):
            return ExpertPolicy() if params.policy == EXPERT else ZeroPolicy()
        url = self._server.url if self._server else params.policy
        layout = params.layout or self._usual_layout
        connect = partial(
            RemotePolicy, url, execute=params.execute, delay=self._delay, timeout=params.timeout, layout=layout
        )
        try:
            return connect()
        except NoGreeting:
            # A run is marked unrepeatable once a foreign server has greeted it. That run may be keeping it busy.
            if not Run.objects.filter(params__policy=url, status=Run.Status.RUNNING, repeatable=False).exists():
                raise
            return connect(known_alive=True)
