"""Meta-World as the registry sees it. Imports no physics."""

from typing import Literal

from pydantic import Field

from rollyard.env.mujoco_factors.names import CAMERA, MUJOCO_FACTORS
from rollyard.specs import Frozen
from simulators.metaworld.lerobot_prompts import LEROBOT_PROMPTS
from simulators.metaworld.tasks import INSTRUCTIONS, MT10
from simulators.registry import SimulatorEntry, Suite
from simulators.settings import Resolution


class MetaWorldConfig(Frozen):
    cameras: tuple[Literal["corner", "wrist", "fingers", "overview", "top"], ...] = Field(
        ("corner", "wrist"), min_length=1, max_length=5, title="Cameras"
    )
    resolution: Resolution = 224
    quality: Literal["fast", "high"] = Field(
        "fast",
        title="Render quality",
        description="High adds shadows, reflections and smooth edges, and is about ten times slower without a GPU.",
    )
    rules: Literal["rollyard", "lerobot"] = Field(
        "rollyard",
        title="Rules",
        description="LeRobot seeds the test episodes from 1000, and its first frame may show things where they were "
        "before the reset.",
    )


ENTRY = SimulatorEntry(
    title="Meta-World",
    adapter="simulators.metaworld.adapter:MetaWorld",
    config=MetaWorldConfig,
    tasks=INSTRUCTIONS,
    cameras_of=lambda config: config["cameras"],
    suites={
        "demo": Suite(
            ("pick-place", "door-open", "drawer-open", "button-press-topdown"),
            "Four tasks that a small policy learns in minutes, with half the usual time to solve them.",
            max_steps=250,
        ),
        "mt3": Suite(("reach", "push", "pick-place"), "Three tasks whose goal moves from episode to episode."),
        "mt10": Suite(MT10, "The ten tasks of Meta-World's MT10."),
        "mt50": Suite(tuple(INSTRUCTIONS), "All fifty Meta-World tasks."),
        "lerobot": Suite(
            tuple(INSTRUCTIONS),
            "All fifty tasks as LeRobot evaluates them, with its camera, prompts and initial states.",
            config={"cameras": ["corner"], "resolution": 480, "quality": "high", "rules": "lerobot"},
            prompts=LEROBOT_PROMPTS,
        ),
    },
    description="Fifty tabletop tasks for a Sawyer arm, each with a scripted expert.",
    has_expert=True,
    factors=MUJOCO_FACTORS,
    idle_factors=lambda tasks, config: {CAMERA} if {"wrist", "fingers"}.issuperset(config["cameras"]) else set(),
    replay_config={"resolution": 480, "quality": "high"},
)
