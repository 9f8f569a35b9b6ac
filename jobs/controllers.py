"""Gives a controller its features: from the servers that a run names, or from one that it starts itself."""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from episodes.child_environment import HUB_ACCESS
from jobs import storage
from jobs.kinds.playing import PlayerParams
from jobs.models import Checkpoint
from jobs.params import addresses_in
from jobs.rollout.servers import ServerProcess, server_environment
from policies.base import PolicyUnusable
from policies.checkpoint import read_as
from policies.controller.client import FeatureClient
from policies.controller.features import Features, FeatureSpec
from policies.controller.info import ADAPTER, ControllerInfo, read_controller, read_reference
from policies.controller.numpy_controller import FILE
from policies.controller.policy import ControllerPolicy, Playing
from policies.correction.info import identity_of
from policies.reinforcement.contract import Actor, Tuning


class HostedFeatures:
    """A FeatureSource. Its own server starts with the first question, and again if it dies."""

    def __init__(self, spec: FeatureSpec, servers: str | None, adapter: Path | None = None) -> None:
        self._spec, self._adapter = spec, adapter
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
            command = [sys.executable, "-m", "policies.controller.server", self._spec.model_dump_json()]
            if self._adapter:
                command.append(str(self._adapter))
            self._process = ServerProcess("feature server", command, environment=server_environment(*HUB_ACCESS))
            self._client = FeatureClient([self._process.url], self._spec, self._digest)
        return self._client


def adapter_of(checkpoint: Checkpoint) -> Path | None:
    return storage.local_path(checkpoint.path) / ADAPTER if checkpoint.info["adapter"] else None


def features_of(checkpoint: Checkpoint, servers: str | None) -> HostedFeatures:
    return HostedFeatures(
        ControllerInfo.model_validate(checkpoint.info).config.features, servers, adapter_of(checkpoint)
    )


def policy_of(checkpoint: Checkpoint, features: HostedFeatures, params: PlayerParams) -> ControllerPolicy:
    folder = storage.local_path(checkpoint.path)
    reference = read_reference(folder) if params.record_reference else None
    playing = Playing(params.perceive_every, params.wrong_name, not params.omit_features, reference)
    return ControllerPolicy(read_as(ControllerInfo, folder), read_controller(folder / FILE), features, playing)


@contextmanager
def actor_of(checkpoint: Checkpoint, tuning: Tuning, lora_rank: int | None, servers: str | None) -> Iterator[Actor]:
    folder = storage.local_path(checkpoint.path)
    if lora_rank or checkpoint.info["adapter"]:
        yield pkgutil.resolve_name("policies.controller.actors:AdaptingActor")(folder, tuning, lora_rank)
        return
    with closing(features_of(checkpoint, servers)) as features:
        yield pkgutil.resolve_name("policies.controller.actors:ControllerActor")(folder, tuning, features)
