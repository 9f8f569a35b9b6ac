"""What a trainer is given, and how it reports back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel

from episodes.recording import Recording


class TrainingError(RuntimeError):
    """Training cannot go on, for a reason that the user can act on."""


@dataclass(frozen=True)
class TrainingJob:
    config: BaseModel  # the preset's
    recordings: Sequence[Recording]
    steps: int
    batch_size: int
    learning_rate: float
    seed: int
    save_steps: Sequence[int]  # includes `steps`
    scratch: Path  # checkpoints are written below it
    lineage: Mapping[str, Any]
    resume_from: Path | None = None  # a checkpoint of this same job


class TrainingObserver(Protocol):
    def progress(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def warn(self, message: str) -> None: ...

    def saved(self, folder: Path) -> None:
        """The folder is a whole checkpoint, and now belongs to the observer."""
