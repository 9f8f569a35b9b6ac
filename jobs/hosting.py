"""Gives every kind of checkpoint a server to talk to: our own, its recipe's, or the one that it stands for."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from episodes.specs import Specs
from jobs import storage
from jobs.benchmarks import usual_layout_of
from jobs.errors import BadParameters, RunFailed
from jobs.external_servers import RelayedServer, ServerUse
from jobs.kinds.playing import ExternalServer
from jobs.models import Benchmark, Checkpoint
from jobs.recipes import commands, config
from jobs.recipes.parameters import own_values
from jobs.rollout.servers import ServerProcess, start_policy_server
from jobs.shared_servers import SharedServer
from policies.base import Planner
from policies.checkpoint import INFO_FILE, load_model
from policies.outside import WEIGHTS, OutsideInfo
from policies.serving.layouts import LAYOUTS
from policies.serving.listening import LOOPBACK
from policies.serving.mapping import KeyMapping
from policies.serving.remote import Endpoint, RemotePlanner


def usual_layout(protocol: str, of_benchmark: str) -> str:
    if protocol.startswith("behavior"):
        return "behavior"
    if protocol == "vla_eval":
        return "vla_eval_libero" if of_benchmark == "libero" else "vla_eval"
    return of_benchmark


class Hosted:
    """Starts the server at once, and lets it load in the background."""

    def __init__(self, checkpoint: Checkpoint, shared_by: int | None = None, batch: int = 1) -> None:
        """`shared_by` is a run. Its processes share a server that batches, or is large or on a GPU."""
        self._checkpoint, self._protocol = checkpoint, checkpoint.info.get("protocol", "openpi")
        self._process: ServerProcess | SharedServer | None = None
        if checkpoint.is_server:
            return
        start: Callable[[], ServerProcess] = partial(start_policy_server, storage.local_path(checkpoint.path), batch)
        if checkpoint.recipe:
            start = self._recipe_server(OutsideInfo.model_validate(checkpoint.info))
        scarce = batch > 1 or checkpoint.recipe or os.environ.get("CUDA_VISIBLE_DEVICES")
        self._process = SharedServer(f"{shared_by} {checkpoint.path}", start) if shared_by and scarce else start()

    def has_died(self) -> bool:
        return self._process is not None and self._process.has_died()

    @property
    def alive(self) -> bool:
        return self._process is None or self._process.alive

    def endpoint(self, benchmark_layout: str) -> Endpoint:
        """Waits until the server listens."""
        info = self._checkpoint.info
        server = ExternalServer.behind(info)
        mapping = info.get("mapping") or LAYOUTS[usual_layout(self._protocol, benchmark_layout)]
        return Endpoint(
            self._process.url if self._process else info["config"]["url"],
            self._protocol,
            KeyMapping.model_validate(mapping),
            Specs.model_validate(info["specs"]) if info.get("specs") else None,
            self._checkpoint.api_key,
            info.get("key_parameter"),
            stateless=bool(server and (server.connections or 1) > 1),
            has_died=self.has_died,
        )

    def close(self) -> None:
        if self._process is not None:
            self._process.close()

    def _recipe_server(self, info: OutsideInfo) -> Callable[[], ServerProcess]:
        try:
            recipe = config.find(info.recipe, "serve")
        except BadParameters as error:
            raise RunFailed(f"{self._checkpoint.name} cannot be served here. {error.errors['recipe']}") from error
        assert recipe.serve is not None
        self._protocol, folder = recipe.serve.protocol, storage.local_path(self._checkpoint.path)
        with socket.create_server((LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        ours = {"checkpoint": folder / WEIGHTS, "job": folder / INFO_FILE, "port": port}
        arguments, environment, directory = commands.invocation(
            recipe, recipe.serve.command, own_values(recipe.serving_parameters, info.config) | ours
        )
        return partial(
            ServerProcess,
            f"{recipe.title} server",
            arguments,
            environment=environment,
            directory=directory,
            port=port,
            startup_seconds=recipe.serve.startup_seconds,
        )


@contextmanager
def planner_of(
    checkpoint: Checkpoint,
    specs: Specs | None = None,
    benchmark: Benchmark | None = None,
    use: ServerUse | RelayedServer | None = None,
) -> Iterator[Planner]:
    """`specs` and `benchmark` are of what it will see. They matter where the checkpoint leaves that open.

    `use` is the caller's turn at the checkpoint's external server, if it has one.
    """
    if checkpoint.is_controller:
        raise RunFailed(f"{checkpoint.name} is a controller: it plans no chunks. `serve_features` serves its model.")
    if checkpoint.is_ours:
        yield load_model(storage.local_path(checkpoint.path))
        return
    with closing(Hosted(checkpoint)) as hosted:
        endpoint = hosted.endpoint(usual_layout_of(benchmark))
        if (seen := specs or endpoint.specs) is None:
            raise RunFailed(f"{checkpoint.name} does not say which cameras and state it takes.")
        with closing(RemotePlanner(use.watched(endpoint) if use else endpoint, seen)) as planner:
            yield planner
