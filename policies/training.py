"""What a trainer is given, and how it reports back."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from episodes.loading.survey import Source


class TrainingError(RuntimeError):
    """Training cannot go on, for a reason that the user can act on."""


class HostLost(RuntimeError):
    """Another host of the training went away. All ranks can start again from the last checkpoint."""


class TrainingStopped(Exception):
    """The trainer was asked to stop, and has handed over all that it needs to go on after this step."""

    def __init__(self, step: int) -> None:
        super().__init__(f"Stopped after step {step}")
        self.step = step


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise TrainingError(f"The loss became {loss} by step {step}. Try a lower learning rate.")


@dataclass(frozen=True)
class Cluster:
    hosts: int = 1
    rank: int = 0
    coordinator: str = ""  # host:port, on which rank 0 is to listen


@dataclass(frozen=True)
class TrainingJob:
    config: BaseModel  # the preset's
    sources: Sequence[Source]
    steps: int
    batch_size: int  # over all hosts and all accumulated passes
    learning_rate: float
    seed: int
    save_steps: Collection[int]  # includes `steps`
    scratch: Path  # checkpoints are written below it
    lineage: Mapping[str, Any]
    resume_from: Path | None = None  # a checkpoint of this same job
    init_from: Path | None = None  # a checkpoint to fine-tune, whose config then holds
    augment: bool | None = None  # None: if any frames are lossy
    buffer_bytes: int = 2**31  # of decoded samples, over all hosts
    accumulate: int = 1
    bfloat16: bool = False
    fsdp_devices: int = 1  # see policies.layout
    cluster: Cluster = Cluster()


class TrainingObserver:
    """Every rank reports progress and warnings, but only rank 0 calls `saved`. This base class ignores them all."""

    def progress(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def warn(self, message: str) -> None: ...

    def saved(self, folder: Path) -> None:
        """The folder is a whole checkpoint, and now belongs to the observer."""

    def stopping(self) -> bool:
        """Ask after each step. If it is true, call `saved` or `keep`, and raise TrainingStopped."""
        return False

    def keep(self, folder: Path, step: int) -> None:
        """The folder holds a state that is no checkpoint. It now belongs to the observer."""

    def kept(self) -> Path | None:
        """What an earlier attempt gave to `keep`."""
        return None
