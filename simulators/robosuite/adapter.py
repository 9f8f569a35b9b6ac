"""robosuite's Panda tasks behind the Simulator contract."""

import gc
from importlib.metadata import version
from typing import Any

from rollyard.env import protocol
from rollyard.env.base import Scene
from rollyard.env.resets import task_and_seed
from simulators.robosuite.panda import PandaSimulator, Table
from simulators.robosuite.stages import PARTS
from simulators.robosuite.tasks import INSTRUCTIONS, STEP_LIMIT

_TABLES = {
    "Lift": Table("table_ceramic", (0, 0, 0.8)),
    "PickPlaceCan": Table("light-wood", (0.1, 0.015, 0.82), (0.2, 0.515)),  # the can's bin; the centre is of both
}


class Robosuite(PandaSimulator):
    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [{protocol.NAME: name, protocol.PROMPT: prompt} for name, prompt in INSTRUCTIONS.items()]

    def reset(self, token: dict[str, Any]) -> Scene:
        import robosuite  # after the GL back end has been chosen

        task, seed = task_and_seed(token, INSTRUCTIONS, "robosuite")
        self._factors.undo()
        self.close()
        gc.collect()  # an old GL context that is freed later takes the new one's objects with it
        # Only a fresh environment repeats: the seed is an argument of its constructor.
        self._env = robosuite.make(
            task, robots="Panda", renderer="mujoco", seed=seed, ignore_done=True, **self._camera_options
        )
        conditions = {"simulator": "robosuite", "simulator_version": version("robosuite")}
        seen = self._env.reset()
        return self._begin(seen, INSTRUCTIONS[task], STEP_LIMIT, conditions, [PARTS[task](self._env)])

    def _table(self) -> Table:
        return _TABLES[type(self._env).__name__]
