"""A simulator with scripted events, registered as any plug-in would be. A hand moves on a plane towards a dot."""

import os
import time
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from rollyard.env.base import Scene, Simulator, Transition
from simulators.registry import SimulatorEntry, Suite

GOAL_STEPS = {"goal-at-20": range(20, 99), "goal-5-to-7": range(5, 8), "solved": range(99)}
TASKS = ["point", "point-too", "never", "slow", "fragile", "dies-once", "dies", "brief", *GOAL_STEPS]
STEP_LIMITS = {"brief": 9}
RED, BLUE = (255, 0, 0), (0, 0, 255)


class Config(BaseModel):
    height: int = 32
    width: int = 32
    counts_renders: bool = False  # a benchmark's episodes can be replayed only if looking leaves the state alone


class Toy(Simulator):
    def __init__(self, config):
        if cause := os.environ.get("TOY_REFUSES"):
            raise RuntimeError(cause)
        self.shape = (config["height"], config["width"])
        self.renders, self.counts_renders = 0, config.get("counts_renders", True)

    def tasks(self, spec):
        return [{"name": name, "task": f"do {name}", "horizon": STEP_LIMITS.get(name, 20)} for name in TASKS]

    def reset(self, token):
        self.task, self.steps = token["task"], 0
        if self.task not in TASKS:
            raise ValueError(f"no task {self.task}")
        if broken("reset") or (self.task == "brief" and os.environ.get("TOY_LACKS_BRIEF")):
            raise RuntimeError("cannot make a context")
        if broken("crash"):
            os._exit(1)
        self.hand, self.goal = np.zeros(2), np.random.default_rng(token["seed"]).uniform(0.25, 0.75, 2)
        specs = {
            "cameras": [{"name": "front", "height": self.shape[0], "width": self.shape[1]}],
            "state": {"names": ["x", "y"]},
            "action": {"names": ["dx", "dy"], "low": [-1, -1], "high": [1, 1]},
            "control_dt": 0.05,
        }
        conditions = {"simulator": "toy", "physics_version": os.environ.get("TOY_PHYSICS", "1")}
        return Scene(
            f"do {self.task}",
            specs,
            STEP_LIMITS.get(self.task, 20),
            self.goal.tobytes().hex(),
            conditions,
            self.goal_met(),
        )

    def step(self, action):
        self.steps += 1
        if first_time("TOY_HANGS_UNLESS"):
            time.sleep(3600)
        while (gate := os.environ.get("TOY_WAITS_FOR")) and not Path(gate).exists():
            Path(f"{gate}.{os.getpid()}").touch()
            time.sleep(0.05)
        self.hand = self.hand + 0.1 * action
        if self.task == "slow":
            time.sleep(0.02)
        if self.task == "fragile" and action[0] == -1:
            raise RuntimeError("the arm fell off")
        if self.task.startswith("dies") and self.steps == 3:
            marker = Path(os.environ["ROLLYARD_HOME"]) / "toy-died"
            if self.task == "dies" or not marker.exists():
                marker.touch()
                os._exit(1)
        return Transition(goal_met=self.goal_met(), reward=-float(np.linalg.norm(self.goal - self.hand)))

    def goal_met(self):
        if self.task in GOAL_STEPS:
            return self.steps in GOAL_STEPS[self.task]
        return self.task not in ("never", "slow") and np.linalg.norm(self.goal - self.hand) < 0.1

    def observe(self, cameras):
        if cameras and (broken("render") or first_time("TOY_DROPS_A_FRAME_UNLESS")):
            raise RuntimeError("the framebuffer is not complete")
        self.renders += len(cameras) * self.counts_renders
        seen = {"state": self.hand.astype(np.float32), "sim_state": np.array([*self.goal, self.renders])}
        return seen | {name: picture(self.shape, self.goal, self.steps) for name in cameras}

    def expert_action(self):
        return np.clip(10 * (self.goal - self.hand), -1, 1).astype(np.float32)


def first_time(variable):
    if not (mark := os.environ.get(variable)) or Path(mark).exists():
        return False
    Path(mark).touch()
    return True


def broken(part):
    """TOY_BROKEN lists parts with the GPUs on which they fail, as in reset:0,render:1."""
    return f"{part}:{os.environ.get('CUDA_VISIBLE_DEVICES')}" in os.environ.get("TOY_BROKEN", "").split(",")


def picture(shape, goal, step):
    """Red top left, blue bottom right, a white dot at the goal, and the step in one pixel of the top row."""
    height, width = shape
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 5, : width // 5], pixels[-height // 5 :, -width // 5 :] = RED, BLUE
    row, column = int(goal[1] * height), int(goal[0] * width)
    pixels[row - 2 : row + 2, column - 2 : column + 2] = 255
    pixels[0, width // 2, 1] = step % 256
    pixels[-1, 0] = int(os.environ.get("TOY_RENDERER", "0"))
    return pixels


ENTRY = SimulatorEntry(
    title="Toy",
    adapter="toy_simulator:Toy",
    config=Config,
    tasks={name: f"do {name}" for name in TASKS},
    suites={"pair": Suite(("point", "point-too"))},
    has_expert=True,
    renders=False,
)
