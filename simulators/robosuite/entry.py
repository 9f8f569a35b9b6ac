"""robosuite as the registry sees it. Imports no physics."""

from pathlib import Path

from rollyard.env.mujoco_factors.names import MUJOCO_FACTORS
from rollyard.specs import Frozen
from simulators.registry import SimulatorEntry
from simulators.robosuite.tasks import CAMERAS, INSTRUCTIONS
from simulators.settings import Control, Resolution


class PandaConfig(Frozen):
    resolution: Resolution = 256
    control: Control = "native"


ENTRY = SimulatorEntry(
    title="robosuite",
    adapter="simulators.robosuite.adapter:Robosuite",
    config=PandaConfig,
    tasks=INSTRUCTIONS,
    cameras_of=lambda config: list(CAMERAS),
    description="Lift and PickPlaceCan with a Panda arm.",
    factors=MUJOCO_FACTORS,
    replay_config={"resolution": 480},
    pins=Path(__file__).with_name("pins.txt"),
)
