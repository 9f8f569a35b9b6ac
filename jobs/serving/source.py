"""Policy sources: from a name to something that acts. `resolve` gives the one object that knows what a name means."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from episodes.registry import Registry
from jobs.catalog import outputs
from jobs.errors import BadParameters, RunFailed
from jobs.kind import GpuModel
from jobs.models import Benchmark, Checkpoint, Output, Requirement
from jobs.params import EXPERT, ZERO
from jobs.queue.claims import Claim
from jobs.serving.external_servers import ExternalServer, RelayedServer, ServerUse
from jobs.serving.handle import PolicyHandle, RolloutContext
from jobs.serving.options import RESTRICTED, PolicyOptions
from jobs.storage import storage
from policies.base import ChunkPolicy
from policies.checks import Waiver
from policies.chunking import GUIDED, Schedule
from policies.correction.session import Correction
from policies.reinforcement.contract import Actor, Tuning
from rollyard.specs import Specs

Turn = ServerUse | RelayedServer | None  # the caller's turn at an external server
OpenChunkPolicy = AbstractContextManager[ChunkPolicy]


@dataclass(frozen=True)
class Capabilities:
    chunked: bool = False  # it hands over whole action chunks, so a run can schedule and delay them
    horizon: int | None = None  # the action horizon (actions in a chunk), if that is known before it runs
    execute: int | None = None  # of those, how many are usually executed
    stateful: bool = False  # its server may remember earlier observations, so it takes `connections`
    fixed_cameras: bool = False  # it takes its training's cameras by name, whatever the benchmark
    batchable: bool = False
    guidable: bool = False  # by Real-Time Chunking
    tunable: bool = False  # by GRPO
    fine_tunable: bool = False  # by `train init_from=`
    correctable: bool = False  # by a residual head
    privileged: bool = False  # it is the simulator's scripted expert
    options: Collection[str] = ()  # those of the RESTRICTED options that it takes


@dataclass(frozen=True)
class FurtherTraining:
    """How `train` teaches a policy one more dataset."""

    params: dict[str, Any]  # all but `dataset` and `name`
    description: str  # such as "fine-tunes it for 4,000 steps"


@dataclass(frozen=True, kw_only=True)
class PolicySource(ABC):
    """A subclass's own fields must be JSON values: they are stored for a checkpoint that does not exist yet."""

    name: str = ""
    output: Output | None = None  # what a run has to wait for
    checkpoint: Checkpoint | None = None  # None while it is being trained, and for a policy that has none

    what: ClassVar[str] = "a policy"  # as in "NAME is a policy"
    training_advice: ClassVar[str] = ""  # for somebody who tried to fine-tune it
    page: ClassVar[str] = "checkpoint.html"  # the template of its checkpoints, if it has one beside its module

    @classmethod
    def named(cls, name: str) -> Self | None:
        """The source that this name stands for, if it is of this class and no checkpoint. May raise BadParameters."""
        return None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        return None

    @abstractmethod
    def open(self, options: PolicyOptions, context: RolloutContext) -> PolicyHandle:
        """Starts whatever the policy needs, in a run's own process. The caller closes the handle."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    def requirements(self, options: PolicyOptions | None = None) -> list[Requirement]:
        """What a worker must have to run this policy. By default that is the plug-in which provides it, if any."""
        name = self._registered_as
        return [] if name in policy_sources.built_in else [Requirement(policy_sources.what, name)]

    def gpu_model(self) -> GpuModel | None:
        """What a rollout loads onto its GPU, if anything. The checkpoints of one training are equally large."""
        maker = self.output and self.output.run_id
        return GpuModel(f"{self._registered_as} {maker or self.name}") if self.output else None

    def check(self, options: PolicyOptions, delay: int = 0) -> None:
        """Raises BadParameters for an option that this policy would ignore or cannot honour."""
        schedule, can = options.schedule(delay), self.capabilities
        if idle := schedule.idle_setting():
            raise BadParameters(dict([idle]))
        taken = {*can.options, "connections"} if can.stateful else can.options
        for name, refusal in RESTRICTED.items():
            if name not in taken and getattr(options, name) not in (PolicyOptions.model_fields[name].default, ""):
                raise BadParameters({name: refusal})
        self.check_schedule(schedule)
        if schedule.mode == GUIDED and not can.guidable:
            raise BadParameters({"mode": f"Only Rollyard's flow policy has {GUIDED}."})

    def check_schedule(self, schedule: Schedule) -> None:
        can, unusual = self.capabilities, [*schedule.unusual(None), *(["delay"] if schedule.delay else [])]
        if unusual and not can.chunked:
            raise BadParameters({unusual[0]: self.why_no_chunks})
        if can.horizon and (problem := schedule.problem(can.horizon, can.execute)):
            raise BadParameters({"delay" if schedule.delay else "execute": problem})
        if (execute := schedule.steps_per_chunk(2**31, None)) < schedule.delay:
            raise BadParameters({"delay": f"The delay must be at most execute, which is {execute}."})

    @property
    def why_no_chunks(self) -> str:
        return f"{self.name} is {self.what} that acts step by step, and infers no action chunks."

    def external_server(self) -> ExternalServer | None:
        return None

    def run_fields(self, connections: int | None = None) -> dict[str, Any]:
        """What a run stores so that it can wait for its turn at an external server."""
        return server.run_fields if (server := self._server_with(connections)) else {}

    def take_turn(self, claim: Claim, connections: int | None = None, waiver: Waiver | None = None) -> ServerUse | None:
        """Call it before anything reaches the policy. Raises ClaimLost if the run must wait."""
        return ServerUse(claim, server, waiver) if (server := self._server_with(connections)) else None

    def chunk_policy(self, specs: Specs, turn: Turn, benchmark: Benchmark | None = None) -> OpenChunkPolicy:
        """Opens it for use outside a rollout. `specs` and `benchmark` say what it will see, if it does not know."""
        raise RunFailed(self.why_no_chunks)

    def correction(self, options: PolicyOptions, turn: Turn = None) -> Correction | None:
        """The residual head that corrects the chunks of `chunk_policy`, if there is one."""
        return None

    def further_training(self) -> FurtherTraining | None:
        """None if Rollyard cannot train it on demonstrations."""
        return None

    def tuned(self, lora_rank: int | None, feature_servers: str | None) -> tuple[Self, dict[str, float]]:
        """The source that GRPO will make of a `tunable` one, and GRPO's defaults for it. May raise BadParameters."""
        raise NotImplementedError

    def actor(self, tuning: Tuning, lora_rank: int | None, servers: str | None) -> AbstractContextManager[Actor]:
        raise NotImplementedError

    @property
    def stored(self) -> Checkpoint:
        if self.checkpoint is None:
            raise RunFailed(f"{self.name} has no finished checkpoint.")
        return self.checkpoint

    @property
    def folder(self) -> Path:
        """Where this host can read the checkpoint's files."""
        return storage().local_path(self.stored.path)

    def promise(self) -> dict[str, Any]:
        """Stored at the launch of a training, so that later runs can be checked before its checkpoint exists."""
        own = fields(self)[len(fields(PolicySource)) :]
        return {"source": self._registered_as, **{each.name: getattr(self, each.name) for each in own}}

    @property
    def _registered_as(self) -> str:
        return next(name for name, each in policy_sources.loaded().items() if each is type(self))

    def _server_with(self, connections: int | None) -> ExternalServer | None:
        server = self.external_server()
        return replace(server, connections=connections) if server and connections else server


policy_sources: Registry[type[PolicySource]] = Registry("policy source", "rollyard.policy_sources", type, {})


def resolve(name: str, field: str = "policy") -> PolicySource:
    """Raises BadParameters, naming `field`. A checkpoint keeps its name against any plug-in that is added later."""
    if (output := outputs.available(Output.CHECKPOINT).filter(name=name).first()) is None:
        for each in policy_sources.loaded().values():
            if source := each.named(name):
                return replace(source, name=name)
        raise outputs.not_found(Output.CHECKPOINT, name, field, (EXPERT, ZERO) if field == "policy" else ())
    if checkpoint := Checkpoint.objects.filter(name=name).first():
        return replace(source_of(checkpoint), output=output)
    own = dict(output.policy)
    return policy_sources.get(own.pop("source"))(name=name, output=output, **own)


def source_of(checkpoint: Checkpoint) -> PolicySource:
    source = next(filter(None, (each.of(checkpoint) for each in policy_sources.loaded().values())))
    return replace(source, name=checkpoint.name, checkpoint=checkpoint)
