"""A hand on a plane, whose two cameras both show a dot. The instruction says to go to it, or to the opposite place."""

import os

import numpy as np
from pydantic import BaseModel

from rollyard.env.base import Scene, Simulator, Transition
from simulators.registry import SimulatorEntry

INSTRUCTIONS = {"towards": "go to the dot", "opposite": "go opposite the dot"}
CAMERAS, SIDE, STEPS = ("left", "right"), 16, 4


class Config(BaseModel):
    pass


class TwoCameras(Simulator):
    def __init__(self, config):
        pass

    def tasks(self, spec):
        return [{"name": name, "task": prompt, "horizon": STEPS} for name, prompt in INSTRUCTIONS.items()]

    def reset(self, token):
        self.cell, self.mass = np.random.default_rng(token["seed"]).integers(0, SIDE, 2), 1
        dot = 0.5 + self.cell / (2 * SIDE)
        self.hand, self.goal = np.full(2, 0.01), dot if token["task"] == "towards" else -dot
        specs = {
            "cameras": [{"name": name, "height": SIDE, "width": SIDE} for name in CAMERAS],
            "state": {"names": ["x", "y"]},
            "action": {"names": ["dx", "dy"], "low": [-9, -9], "high": [9, 9]},
            "control_dt": 0.1,
        }
        conditions = {"simulator": "two cameras", "physics_version": os.environ.get("TOY_VERSION", "1")}
        return Scene(INSTRUCTIONS[token["task"]], specs, STEPS, self.goal.tobytes().hex(), conditions)

    def perturb(self, levels, seed):
        self.mass = levels["mass"]

    def step(self, action):
        self.hand = self.hand + np.clip(action / self.mass, -2 / self.mass, 2 / self.mass)
        distance = float(np.linalg.norm(self.goal - self.hand))
        return Transition(goal_met=distance < 0.02, reward=-distance, score=max(0.0, 1 - distance))

    def observe(self, cameras):
        pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
        pixels[tuple(self.cell)] = 200
        return {"state": self.hand.astype(np.float32), "sim_state": self.goal} | dict.fromkeys(cameras, pixels)

    def expert_action(self):
        return np.float32(self.mass * (self.goal - self.hand) + float(os.environ.get("TOY_EXPERT_BIAS", "0")))


ENTRY = SimulatorEntry(
    title="Two cameras",
    adapter="two_cameras:TwoCameras",
    config=Config,
    tasks=INSTRUCTIONS,
    cameras_of=lambda config: CAMERAS,
    factors=frozenset({"mass"}),
    has_expert=True,
    renders=False,
)
