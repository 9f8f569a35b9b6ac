"""LIBERO as the registry sees it. Imports no physics."""

from pathlib import Path

from simulators.libero.tasks import STEP_LIMITS, TASKS
from simulators.registry import SimulatorEntry, Suite
from simulators.robosuite.entry import PandaConfig

ENTRY = SimulatorEntry(
    title="LIBERO",
    adapter="simulators.libero.adapter:Libero",
    config=PandaConfig,
    tasks={name: task.prompt for name, task in TASKS.items()},
    suites={
        suite: Suite(
            tuple(name for name, task in TASKS.items() if task.suite == suite),
            f"LIBERO-{suite.capitalize()}, from its official initial states.",
        )
        for suite in STEP_LIMITS
    },
    description="The Spatial, Object, Goal, 10 and 90 suites, from their official initial states.",
    replay_config={"resolution": 480},
    pins=Path(__file__).with_name("pins.txt"),
    assets="simulators.libero.assets",
    task_benchmarks=False,
    layout="libero",
)
