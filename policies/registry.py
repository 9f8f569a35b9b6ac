"""The policy back ends that Rollyard knows, described without importing JAX or torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from episodes.registry import Registry, UnknownName
from rollyard.specs import Frozen


class ModelConfig(Frozen):
    """Stored in every checkpoint, so a new field needs a default that means the old behaviour."""

    image_size: int
    max_prompt_words: int = 48
    horizon: int = 16
    execute: int = 8


@dataclass(frozen=True)
class Preset:
    description: str
    config: ModelConfig
    steps: int
    batch_size: int
    learning_rate: float


@dataclass(frozen=True)
class BackendEntry:
    loader: str  # module:function(folder, CheckpointInfo) → Model
    trainer: str  # module:function(TrainingJob, TrainingObserver)
    presets: Mapping[str, Preset]
    distributed: bool = False  # whether its trainer honours hosts and fsdp_devices
    tuner: str | None = None  # the RL trainer, module:function(folder, CheckpointInfo, Tuning) → a Tunable
    tuning_rate: float = 5e-5  # GRPO's default learning rate
    guidable: bool = False  # its models implement Real-Time Chunking
    package: str | None = None  # for a built-in back end: what a worker needs to run it, such as torch


backends: Registry[BackendEntry] = Registry(
    "policy back end",
    "rollyard.policies",
    BackendEntry,
    {name: f"policies.{name}.entry:ENTRY" for name in ("flow", "act")},
)


def presets() -> dict[str, tuple[str, Preset]]:
    """Each preset by its name, with the name of its back end."""
    entries = reversed(backends.loaded().items())  # so that a built-in keeps its name
    return {name: (backend, preset) for backend, entry in entries for name, preset in entry.presets.items()}


def find_preset(name: str) -> tuple[str, Preset]:
    known = presets()
    if name not in known:
        raise UnknownName("preset", name, known)
    return known[name]
