"""LIBERO as the registry sees it. Imports no physics."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from rollyard.env.mujoco_factors.names import MUJOCO_FACTORS
from simulators.libero.tasks import STEP_LIMITS, TASKS
from simulators.registry import SimulatorEntry, Suite
from simulators.robosuite.entry import PandaConfig
from simulators.robosuite.tasks import CAMERAS

_FOUR_SUITES = tuple(name for name, task in TASKS.items() if task.suite != "90")


class LiberoConfig(PandaConfig):
    rules: Literal["openpi", "lerobot"] = Field(
        "openpi",
        title="Rules",
        description="LeRobot allows 280 steps on Spatial, not 220, and seeds the test episodes from 1000.",
    )


ENTRY = SimulatorEntry(
    title="LIBERO",
    adapter="simulators.libero.adapter:Libero",
    config=LiberoConfig,
    cameras_of=lambda config: list(CAMERAS),
    tasks={name: task.prompt for name, task in TASKS.items()},
    suites={
        suite: Suite(
            tuple(name for name, task in TASKS.items() if task.suite == suite),
            f"LIBERO-{suite.capitalize()}, from its official initial states.",
        )
        for suite in STEP_LIMITS
    }
    | {
        "openpi": Suite(_FOUR_SUITES, "Spatial, Object, Goal and 10 together, as OpenPI evaluates them."),
        "lerobot": Suite(
            _FOUR_SUITES,
            "Spatial, Object, Goal and 10 together, as LeRobot evaluates them.",
            config={"rules": "lerobot"},
        ),
    },
    description="The Spatial, Object, Goal, 10 and 90 suites, from their official initial states.",
    factors=MUJOCO_FACTORS,
    replay_config={"resolution": 480},
    pins=Path(__file__).with_name("pins.txt"),
    assets="simulators.libero.assets",
    task_benchmarks=False,
    layout="libero",
)
