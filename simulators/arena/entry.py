"""Rollyard's own MuJoCo tasks, as the registry sees them. Imports no physics."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from rollyard.env.mujoco_factors.names import ARM_START, CAMERA, FRICTION, MASS, MUJOCO_FACTORS
from rollyard.specs import Frozen
from simulators.arena.tasks import INSTRUCTIONS, WAYPOINTS
from simulators.registry import SimulatorEntry, Suite
from simulators.settings import Resolution


class ArenaConfig(Frozen):
    cameras: tuple[Literal["front", "wrist"], ...] = Field(
        ("front", "wrist"), min_length=1, max_length=2, title="Cameras"
    )
    resolution: Resolution = 128
    quality: Literal["fast", "high"] = Field(
        "fast", title="Render quality", description="High adds shadows and smooth edges."
    )


def _problem(tasks: list[str], config: ArenaConfig) -> str | None:
    if WAYPOINTS in tasks and len(tasks) > 1:
        return f"{WAYPOINTS} has other actions than the rest, so it needs a benchmark of its own."
    if WAYPOINTS in tasks and "wrist" in config.cameras:
        return f"{WAYPOINTS} has only the front camera."
    return None


def _idle_factors(tasks: list[str], config: Mapping[str, Any]) -> set[str]:
    if WAYPOINTS in tasks:  # its camera is the agent's eye, and it has no arm and nothing to move
        return {CAMERA, ARM_START, MASS, FRICTION}
    return set() if "front" in config["cameras"] else {CAMERA}


ENTRY = SimulatorEntry(
    title="Arena",
    adapter="simulators.arena.adapter:Arena",
    config=ArenaConfig,
    tasks=INSTRUCTIONS,
    cameras_of=lambda config: config["cameras"],
    suites={
        WAYPOINTS: Suite(
            (WAYPOINTS,),
            "In first person, visit three named objects in order. Ranked by the share of them reached.",
            config={"cameras": ("front",)},
            metric="score",
        )
    },
    problem=_problem,
    description="A conveyor that changes speed without warning, and a first-person search for named objects.",
    has_expert=True,
    factors=MUJOCO_FACTORS,
    idle_factors=_idle_factors,
    replay_config={"resolution": 480, "quality": "high"},
)
