"""A controller's checkpoint: checkpoint.json, controller.npz, and after GRPO its reference and any adapter."""

from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

from pydantic import BaseModel, PositiveInt

from policies.checkpoint import FORMAT_VERSION, CheckpointError
from policies.controller.features import FeatureSpec
from policies.controller.numpy_controller import FILE, Controller
from rollyard.specs import Specs

REFERENCE = "reference.npz"  # the cloned controller, which acts on the base model's feature
ADAPTER = "adapter"  # a folder in PEFT's format


class ControllerConfig(FeatureSpec):
    perceive_every: PositiveInt

    @property
    def features(self) -> FeatureSpec:
        return FeatureSpec(**self.model_dump(exclude={"perceive_every"}))


class ControllerInfo(BaseModel):
    format_version: int = FORMAT_VERSION
    backend: Literal["controller"] = "controller"
    config: ControllerConfig
    specs: Specs  # with the one camera that it sees
    names: tuple[str, ...]  # the targets that it was trained on
    adapter: bool = False
    step: int = 0
    parameters: int = 0
    metrics: dict[str, float] = {}
    lineage: dict[str, Any] = {}


def read_controller(path: Path) -> Controller:
    try:
        return Controller.load(path)
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from error


def read_reference(folder: Path) -> Controller:
    """The controller that GRPO started from. One that was only cloned is its own reference."""
    return read_controller(folder / (REFERENCE if (folder / REFERENCE).exists() else FILE))
