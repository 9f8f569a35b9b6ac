"""A simulator with two textured cameras, and an instruction that changes in mid-episode."""

import numpy as np

from rollyard.env.base import Scene, Simulator, Transition

RED = "put the red cup on the shelf"
PROMPTS = {"red": RED, "red-again": RED, "blue": "fetch the blue cup", "stuck": "wait"}
HEIGHT, WIDTH = 32, 48


class Gallery(Simulator):
    def __init__(self, config):
        pass

    def tasks(self, spec):
        """It tells the instruction of `stuck` only at a reset, as a member's environment does."""
        return [{"name": name} | ({} if name == "stuck" else {"task": text}) for name, text in PROMPTS.items()]

    def reset(self, token):
        assert not any(key.startswith("perturb") for key in token), "it must learn nothing of a generic factor"
        self.task, self.start, self.steps, self.hand = token["task"], token["fixed_start"], 0, np.zeros(2)
        specs = {
            "cameras": [{"name": name, "height": HEIGHT, "width": WIDTH} for name in ("left", "right")],
            "state": {"names": ["x", "y"]},
            "action": {"names": ["dx", "dy"], "low": [-1, -1], "high": [1, 1]},
            "control_dt": 0.05,
        }
        return Scene(PROMPTS[self.task], specs, 8, str(self.start), {"simulator": "gallery"})

    def step(self, action):
        self.steps, self.hand = self.steps + 1, self.hand + 0.1 * action
        return Transition(goal_met=False)

    def observe(self, cameras):
        return {"state": np.float32(self.hand), "sim_state": self.hand} | {name: self.picture(name) for name in cameras}

    def picture(self, camera):
        moment = 0 if self.task == "stuck" else self.steps
        pixels = np.random.default_rng([self.start, moment, len(camera)]).integers(
            64, 192, (HEIGHT, WIDTH, 3), np.uint8
        )
        pixels[..., 0] = np.linspace(64, 192, WIDTH)
        return pixels

    def prompt(self):
        return "close the cupboard" if self.steps >= 2 else None

    def expert_action(self):
        return np.float32(np.clip(1 - self.hand, -1, 1))
