"""A residual head, on the one base policy that it was trained for."""

from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np

from jobs.errors import BadParameters
from jobs.kind import GpuModel
from jobs.models import Benchmark, Checkpoint, Requirement
from jobs.models.requirements import TORCH
from jobs.serving.external_servers import ExternalServer
from jobs.serving.handle import PolicyHandle, RolloutContext
from jobs.serving.options import CorrectionOptions, PolicyOptions
from jobs.serving.source import Capabilities, OpenChunkPolicy, PolicySource, Turn, resolve, source_of
from jobs.storage import storage
from policies.base import ChunkPolicy, PolicyUnusable, blank_observation
from policies.chunking import RECEDING, Schedule
from policies.correction.info import CorrectionInfo, identity_of
from policies.correction.session import CorrectedPolicy, Correction
from rollyard.policy.openpi import PREFIX_Z
from rollyard.specs import Specs

_PROBE_TOLERANCE = 0.05  # of the latent's length: room for another GPU's rounding in bfloat16


@dataclass(frozen=True, kw_only=True)
class Corrected(PolicySource):
    base_name: str

    what = "a residual head"
    training_advice = "Fine-tune its base."

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        return cls(base_name=checkpoint.info.base.name) if isinstance(checkpoint.info, CorrectionInfo) else None

    @cached_property
    def base(self) -> PolicySource:
        if self.checkpoint is None:
            return resolve(self.base_name)
        if self.checkpoint.parent is None:
            raise BadParameters({"policy": f"{self.name} corrects {self.base_name}, which has been deleted."})
        return source_of(self.checkpoint.parent)

    @property
    def capabilities(self) -> Capabilities:
        kept = asdict(self.base.capabilities).items()
        own = {name: value for name, value in kept if name in ("horizon", "execute", "stateful", "fixed_cameras")}
        return Capabilities(chunked=True, options=CorrectionOptions.model_fields, **own)

    def requirements(self, options: PolicyOptions | None = None) -> list[Requirement]:
        return [TORCH, *self.base.requirements()]

    def gpu_model(self) -> GpuModel | None:
        """The head runs on the CPU."""
        return self.base.gpu_model()

    def check_schedule(self, schedule: Schedule) -> None:
        if schedule.mode != RECEDING:
            problem = f"A head corrects the actions of one untouched chunk, so it needs {RECEDING}."
            raise BadParameters({"mode": problem})
        super().check_schedule(schedule)

    def external_server(self) -> ExternalServer | None:
        return self.base.external_server()

    def open(self, options: PolicyOptions, context: RolloutContext) -> PolicyHandle:
        with ExitStack() as on_failure:
            handle = on_failure.enter_context(closing(self.base.open(options, context)))
            correction = self.correction(options, context.turn)
            on_failure.pop_all()
        handle.wrappers.append(lambda base: CorrectedPolicy(base, correction))
        handle.acts_on_latents = bool(correction.head.info.base.latent_width)
        return handle

    def chunk_policy(self, specs: Specs, turn: Turn, benchmark: Benchmark | None = None) -> OpenChunkPolicy:
        return self.base.chunk_policy(specs, turn, benchmark)

    def correction(self, options: PolicyOptions, turn: Turn = None) -> Correction:
        """Raises PolicyUnusable if its base is no longer what it was."""
        from policies.correction.head import TorchHead

        head = TorchHead(self.folder)
        same = identity(self.base.stored) == head.info.base.identity
        if same and len(known := np.array(head.info.base.probe)):
            with self.chunk_policy(head.info.specs, turn) as policy:
                now = probe(policy)
            tolerance = _PROBE_TOLERANCE * np.linalg.norm(known)
            same = now is not None and now.shape == known.shape and np.linalg.norm(now - known) <= tolerance
        if not same:
            raise PolicyUnusable(
                f"{self.name} was trained for another model than {self.base_name} now is. Train a new head."
            )
        return Correction(head, 1.0 if options.residual_scale is None else options.residual_scale, options.delta_clip)


def identity(base: Checkpoint) -> str:
    """A hash of the base policy's files. It is empty for a server, which has none."""
    return identity_of(storage().local_path(base.path)) if base.path else ""


def probe(policy: ChunkPolicy) -> np.ndarray | None:
    """The latent of a blank observation, if it gives latents."""
    latent = policy.infer_episode(lambda: [blank_observation(policy.specs)], int)[0].extras.get(PREFIX_Z)
    return None if latent is None else latent.ravel()
