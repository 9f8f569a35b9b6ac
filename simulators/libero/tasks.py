"""LIBERO's tasks, named as `spatial-0`: the suite, and the task's number in LIBERO's own order."""

import json
import re
from pathlib import Path
from typing import NamedTuple

STEP_LIMITS = {"spatial": 220, "object": 280, "goal": 300, "10": 520, "90": 400}  # those of OpenVLA and OpenPI


class Rules(NamedTuple):
    step_limits: dict[str, int]  # by suite
    first_seed: int | None = None  # that of the first official initial state; None keeps each episode's own seed
    idle_resets: int = 0  # before a task's first episode


USUAL_RULES = "openpi"
RULES = {
    USUAL_RULES: Rules(STEP_LIMITS),
    "lerobot": Rules(STEP_LIMITS | {"spatial": 280}, first_seed=1000, idle_resets=1),
}


class Task(NamedTuple):
    suite: str
    file: str  # without its ending

    @property
    def folder(self) -> str:
        return f"libero_{self.suite}"

    @property
    def prompt(self) -> str:
        return re.sub(r"^[A-Z_]+SCENE\d+_", "", self.file).replace("_", " ")


TASKS = {
    f"{suite}-{number}": Task(suite, file)
    for suite, files in json.loads(Path(__file__).with_name("tasks.json").read_text()).items()
    for number, file in enumerate(files)
}
