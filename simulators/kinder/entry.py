"""KinDER as the registry sees it. Imports no physics."""

from pathlib import Path

from pydantic import Field

from rollyard.specs import Frozen
from simulators.kinder.tasks import INSTRUCTIONS, WITH_EXPERT
from simulators.registry import SimulatorEntry, Suite


class KinderConfig(Frozen):
    overview: bool = Field(False, title="Overview camera", description="A third camera, for the 3-D families.")


ENTRY = SimulatorEntry(
    title="KinDER",
    adapter="simulators.kinder.adapter:Kinder",
    config=KinderConfig,
    tasks=INSTRUCTIONS,
    # KinDER sets no step limit, so these are ours.
    suites={
        task: Suite((task,), f"{prompt.capitalize()}.", max_steps=300 if task in WITH_EXPERT else 1000)
        for task, prompt in INSTRUCTIONS.items()
    },
    has_expert=WITH_EXPERT,
    description="Physical reasoning in 2-D and 3-D. Motion2D and BaseMotion3D have scripted experts.",
    pins=Path(__file__).with_name("pins.txt"),
    layout="kinder",
)
