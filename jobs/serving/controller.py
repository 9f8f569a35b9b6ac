"""A small controller that acts on the hidden state of a vision-language model."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from jobs.errors import BadParameters
from jobs.models import Checkpoint, Requirement
from jobs.models.requirements import TORCH
from jobs.serving.features import HostedFeatures
from jobs.serving.handle import PolicyHandle, RolloutContext, SettingsFor
from jobs.serving.options import ControllerOptions, PolicyOptions
from jobs.serving.source import Capabilities, PolicySource
from policies.checkpoint import read_as
from policies.controller.info import ADAPTER, ControllerInfo, read_controller, read_reference
from policies.controller.numpy_controller import FILE
from policies.controller.policy import ControllerPolicy, ControllerSettings
from policies.preflight import check_specs
from policies.reinforcement.contract import Actor, Tuning
from rollyard.keys import EpisodeKey
from simulators.client import EnvClient

RL_DEFAULTS = {"learning_rate": 1e-4, "kl": 0.02}


@dataclass(frozen=True, kw_only=True)
class Controller(PolicySource):
    adapter: bool = False  # GRPO has trained a LoRA adapter on its vision-language model

    what = "a controller"
    training_advice = "Tune it with GRPO, or train a new one."
    page = "controller.html"

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        return cls(adapter=checkpoint.info.adapter) if isinstance(checkpoint.info, ControllerInfo) else None

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(tunable=True, options=ControllerOptions.model_fields)

    def requirements(self, options: PolicyOptions | None = None) -> list[Requirement]:
        return [TORCH] if options and options.feature_servers else [TORCH, Requirement("package", "transformers")]

    def open(self, options: PolicyOptions, context: RolloutContext) -> PolicyHandle:
        folder, features = self.folder, self.features(options.feature_servers)
        reference = read_reference(folder) if options.record_reference else None
        settings = ControllerSettings(options.perceive_every, options.wrong_name, not options.omit_features, reference)
        policy = ControllerPolicy(read_as(ControllerInfo, folder), read_controller(folder / FILE), features, settings)
        return _ControllerHandle(replace(policy, repeatable=not options.feature_servers), features)

    def features(self, servers: str | None) -> HostedFeatures:
        spec = read_as(ControllerInfo, self.folder).config.features
        return HostedFeatures(spec, servers, self.folder / ADAPTER if self.adapter else None)

    def tuned(self, lora_rank: int | None, feature_servers: str | None) -> tuple[Self, dict[str, float]]:
        result = replace(self, adapter=self.adapter or bool(lora_rank))
        if feature_servers and result.adapter:
            raise BadParameters({"feature_servers": "An adapter changes as it learns, so each worker runs the model."})
        return result, RL_DEFAULTS

    @contextmanager
    def actor(self, tuning: Tuning, lora_rank: int | None, servers: str | None) -> Iterator[Actor]:
        from policies.controller.actors import AdaptingActor, ControllerActor

        if lora_rank or self.adapter:
            yield AdaptingActor(self.folder, tuning, lora_rank)
            return
        with closing(self.features(servers)) as features:
            yield ControllerActor(self.folder, tuning, features)


class _ControllerHandle(PolicyHandle):
    def __init__(self, policy: ControllerPolicy, features: HostedFeatures) -> None:
        super().__init__(policy, policy.unusual())
        self._specs, self._features = policy.info.specs, features

    def preflight(self, env: EnvClient, tasks: Sequence[str], settings_for: SettingsFor) -> list[dict[str, Any]]:
        start = env.reset(settings_for(EpisodeKey(task=tasks[0], split="train", seed=0, index=0)).token())
        return list(map(asdict, check_specs(self._specs, start.specs)))

    def close(self) -> None:
        self._features.close()
