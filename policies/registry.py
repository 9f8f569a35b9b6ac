"""The policy back ends that Rollyard knows, described without importing JAX or torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import BaseModel

from episodes.registry import Registry, UnknownName


@dataclass(frozen=True)
class Preset:
    description: str
    config: BaseModel
    steps: int
    batch_size: int
    learning_rate: float


@dataclass(frozen=True)
class BackendEntry:
    loader: str  # module:function(folder, CheckpointInfo) → Model
    trainer: str  # module:function(TrainingJob, TrainingObserver)
    presets: Mapping[str, Preset]


backends: Registry[BackendEntry] = Registry(
    "policy back end", "rollyard.policies", {"flow": "policies.flow.entry:ENTRY"}
)


def presets() -> dict[str, tuple[BackendEntry, Preset]]:
    entries = reversed(backends.load_all()[0].values())  # so that a built-in keeps its name
    return {name: (entry, preset) for entry in entries for name, preset in entry.presets.items()}


def find_preset(name: str) -> tuple[BackendEntry, Preset]:
    known = presets()
    if name not in known:
        raise UnknownName("preset", name, known)
    return known[name]
