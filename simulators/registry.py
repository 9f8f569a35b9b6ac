"""The simulators that Rollyard knows, described without importing any of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from episodes.registry import Registry


@dataclass(frozen=True)
class Suite:
    tasks: tuple[str, ...]
    description: str = ""
    max_steps: int | None = None  # None keeps the simulator's own horizon


@dataclass(frozen=True)
class SimulatorEntry:
    title: str
    adapter: str  # module:Class, built inside the env server from the config as a plain dict
    config: type[BaseModel]
    tasks: Mapping[str, str]  # name → instruction
    suites: Mapping[str, Suite] = field(default_factory=dict)
    has_expert: bool = False
    replay_config: Mapping[str, Any] = field(default_factory=dict)  # overrides for good-looking replays


simulators: Registry[SimulatorEntry] = Registry(
    "simulator", "rollyard.simulators", {"metaworld": "simulators.metaworld.entry:ENTRY"}
)
