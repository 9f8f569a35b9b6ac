"""A checkpoint of one of Rollyard's back ends, whether that is built in or a plug-in."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from jobs.errors import BadParameters
from jobs.kind import GpuModel
from jobs.models import Benchmark, Checkpoint, Requirement
from jobs.params import LEAST_WEIGHT
from jobs.processes.servers import start_policy_server
from jobs.serving.handle import RolloutContext
from jobs.serving.options import ONLY_CONTROLLERS, PolicyOptions
from jobs.serving.served import Served, Server, started
from jobs.serving.source import Capabilities, FurtherTraining, OpenChunkPolicy, Turn
from policies.checkpoint import CheckpointInfo, load_model
from policies.registry import backends
from policies.reinforcement.chunks import ChunkActor
from policies.reinforcement.contract import Actor, Tuning
from policies.serving.remote import Endpoint
from rollyard.specs import Specs

EXPLORATION_NOISE = 0.2  # GRPO's default, as a standard deviation of normalised actions
_BUILT_IN_MEGABYTES = 3000  # the largest preset's weights, several times over, and a CUDA context
_KEPT_IN_FURTHER_TRAINING = (
    *("steps", "batch_size", "learning_rate", "augment", "bfloat16"),
    *("hosts", "fsdp_devices", "accumulate", "buffer_mb"),
)


@dataclass(frozen=True, kw_only=True)
class Native(Served):
    backend: str
    horizon: int | None
    execute: int | None
    model: dict[str, str | None]  # the training parameters that chose its architecture, which a fine-tuning keeps

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        if not isinstance(info := checkpoint.info, CheckpointInfo):
            return None
        return cls.trained_with(info.lineage.get("params", {}), info.backend, info.horizon, info.execute)

    @classmethod
    def trained_with(cls, params: dict[str, Any], backend: str, horizon: int, execute: int) -> Self:
        model = {name: params.get(name) for name in ("preset", "state_encoding") if params}
        return cls(backend=backend, horizon=horizon, execute=execute, model=model)

    @property
    def capabilities(self) -> Capabilities:
        entry = backends.loaded().get(self.backend)  # this host may lack the plug-in
        return Capabilities(
            chunked=True,
            horizon=self.horizon,
            execute=self.execute,
            fixed_cameras=True,
            batchable=entry is not None,
            guidable=bool(entry and entry.guidable),
            tunable=bool(entry and entry.tuner),
            fine_tunable=True,
            correctable=True,
        )

    def requirements(self, options: PolicyOptions | None = None) -> list[Requirement]:
        return [requirement_of(self.backend)] if self.backend else []

    def gpu_model(self) -> GpuModel | None:
        estimate = _BUILT_IN_MEGABYTES if self.backend in backends.built_in else 0
        return (model := super().gpu_model()) and replace(model, megabytes=estimate, shared=True)

    def start_server(self, context: RolloutContext) -> Server:
        start = partial(start_policy_server, self.folder, context.batch)
        on_gpu = bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
        return started(start, self.stored, context, share=context.batch > 1 or on_gpu)

    def endpoint(self, url: str, options: PolicyOptions, layout: str) -> Endpoint:
        return Endpoint(url, specs=self.stored.info.specs)

    def chunk_policy(self, specs: Specs, turn: Turn, benchmark: Benchmark | None = None) -> OpenChunkPolicy:  # type: ignore[override]
        return nullcontext(load_model(self.folder))

    def further_training(self) -> FurtherTraining:
        """Half of the samples come from the data that it has learnt, so that it forgets none of them."""
        own = self.stored.info.lineage.get("params", {})
        known = self.stored.learnt_from.values_list("name", "step_count")
        params = {name: own[name] for name in _KEPT_IN_FURTHER_TRAINING if name in own}
        total = sum(steps for _, steps in known)
        mix = {name: max(float(f"{steps / total:.3g}"), LEAST_WEIGHT) for name, steps in known if steps}
        length = f" for {params['steps']:,} steps" if params.get("steps") else ""
        return FurtherTraining(params | {"init_from": self.name, "mix": mix}, f"fine-tunes {self.name}{length}")

    def tuned(self, lora_rank: int | None, feature_servers: str | None) -> tuple[Self, dict[str, float]]:
        if lora_rank or feature_servers:
            raise BadParameters({"lora_rank" if lora_rank else "feature_servers": ONLY_CONTROLLERS})
        return self, {"kl": 0.0, "noise": EXPLORATION_NOISE, "learning_rate": backends.get(self.backend).tuning_rate}

    def actor(self, tuning: Tuning, lora_rank: int | None, servers: str | None) -> AbstractContextManager[Actor]:
        return nullcontext(ChunkActor(self.folder, tuning))


def requirement_of(backend: str) -> Requirement:
    """Every worker has the built-in back ends, but perhaps not the packages that they run on."""
    if backend in backends.built_in:
        return Requirement("package", str(backends.get(backend).package))
    return Requirement("back end", backend)
