"""Rollyard's own MuJoCo tasks, as the registry sees them. Imports no physics."""

from typing import Literal

from pydantic import Field

from episodes.specs import Frozen
from simulators.arena.tasks import INSTRUCTIONS
from simulators.registry import SimulatorEntry


class ArenaConfig(Frozen):
    cameras: tuple[Literal["front", "wrist"], ...] = Field(
        ("front", "wrist"), min_length=1, max_length=2, title="Cameras"
    )
    resolution: int = Field(128, ge=16, le=1024, title="Resolution", description="Pixels per side.")
    quality: Literal["fast", "high"] = Field(
        "fast", title="Render quality", description="High adds shadows and smooth edges."
    )


ENTRY = SimulatorEntry(
    title="Arena",
    adapter="simulators.arena.adapter:Conveyor",
    config=ArenaConfig,
    tasks=INSTRUCTIONS,
    description="A conveyor that changes speed without warning: a task in which reacting late costs.",
    has_expert=True,
    replay_config={"resolution": 480, "quality": "high"},
)
