"""LIBERO behind the Simulator contract."""

import gc
import os
import sys
from importlib.metadata import version
from typing import Any

import numpy as np

from rollyard.env import protocol, resets
from rollyard.env.base import Scene
from simulators.libero.assets import package_folder
from simulators.libero.starts import read_starts
from simulators.libero.tasks import RULES, TASKS, USUAL_RULES
from simulators.robosuite.panda import PandaSimulator, Table

_SETTLING_STEPS = 10  # objects start a little above the table
_IDLE = np.array([0.0] * 6 + [-1.0])
_TABLES = {  # by LIBERO's type of arena
    "table": Table("table_texture", (0, 0, 0.9)),
    "kitchen": Table("table_texture", (0, 0, 0.9)),
    "living_room": Table("living_room_table", (0, 0, 0.425)),
    "study": Table("desk", (-0.2, 0, 0.88)),
    "floor": Table("floorplane", (0, 0, 0)),
}

os.environ["LIBERO_CONFIG_PATH"] = os.path.join(sys.prefix, "libero")  # ~/.libero may point at another copy

from libero.libero.envs import OffScreenRenderEnv  # noqa: E402

from simulators.libero.stages import parts_of  # noqa: E402


class Libero(PandaSimulator):
    _task: str | None = None
    _wrapper: Any = None

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        rules = config.get("rules", USUAL_RULES)  # a stored benchmark may lack it
        self._step_limits, self._first_seed, self._idle_resets = RULES[rules]
        self._conditions = {"simulator": "libero", "simulator_version": f"hf-libero {version('hf-libero')}"}
        if rules != USUAL_RULES:
            self._conditions["rules"] = rules

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [
            {protocol.NAME: name, protocol.PROMPT: task.prompt, protocol.HORIZON: self._step_limits[task.suite]}
            for name, task in TASKS.items()
        ]

    def reset(self, token: dict[str, Any]) -> Scene:
        """Beyond the official initial states, LIBERO's own sampler places the objects."""
        name, seed = resets.task_and_seed(token, TASKS, "LIBERO")
        index, task = resets.fixed_start(token), TASKS[name]
        self._factors.undo()
        if name != self._task:
            self._build(name)
        self._make_current()
        if index is not None and self._first_seed is not None:
            seed = self._first_seed + index
        # Each of LIBERO's resets adds the samplers of open drawers and lit stoves again, and their draws shift those
        # that place the fixtures. So an episode gets as many as it would in an unbroken run of its task.
        earlier_resets = 0 if index is None else self._idle_resets + index
        self._env.object_property_initializers = self._samplers * (1 + earlier_resets)
        self._wrapper.seed(seed % 2**32)  # fixtures are placed by the seed, not by the initial state
        seen = self._wrapper.reset()
        if index is not None and index < len(self._starts):
            seen = self._wrapper.set_init_state(self._starts[index])
        for _ in range(_SETTLING_STEPS):
            seen = self._env.step(_IDLE)[0]
        parts = parts_of(self._env, task.prompt)
        return self._begin(seen, task.prompt, self._step_limits[task.suite], self._conditions, parts)

    def _table(self) -> Table:
        env = self._env
        regions = [goal[-1] for goal in env.parsed_problem["goal_state"] if goal[-1] in env.sim.model.site_names]
        return _TABLES[env._arena_type]._replace(goals=[env.sim.data.get_site_xpos(name) for name in regions])

    def _build(self, name: str) -> None:
        self.close()
        self._task, self._wrapper = None, None
        gc.collect()
        task, root = TASKS[name], package_folder()
        self._wrapper = OffScreenRenderEnv(
            bddl_file_name=str(root / "bddl_files" / task.folder / f"{task.file}.bddl"),
            ignore_done=True,  # the server counts steps
            **self._camera_options,
        )
        self._env = self._wrapper.env
        self._samplers = list(self._env.object_property_initializers)
        size = len(self._wrapper.get_sim_state())
        self._starts = read_starts(root / "init_files" / task.folder / f"{task.file}.pruned_init", size)
        self._task = name
