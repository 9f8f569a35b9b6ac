"""Environments as a lab writes them."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

PLANE = spaces.Box(-1, 1, (2,), np.float32)


class Reach(gymnasium.Env):
    """A point must get within 0.1 of its goal. It truncates itself after 30 steps, and registers nothing."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 20}
    action_space = PLANE
    observation_space = spaces.Dict(
        {
            "position": PLANE,
            "goal": PLANE,
            "wrist": spaces.Box(0, 255, (3, 16, 24), np.uint8),
            "instruction": spaces.Text(40),
            "is_success": spaces.Discrete(2),
        }
    )

    def __init__(self, speed=0.1):
        self.speed = speed

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal, self.steps = np.zeros(2), self.np_random.uniform(0.4, 0.9, 2), 0
        return self.seen(), {}

    def step(self, action):
        self.position, self.steps = self.position + self.speed * action, self.steps + 1
        return self.seen(), -self.distance, False, self.steps == 30, {"is_success": self.distance < 0.1}

    @property
    def distance(self):
        return float(np.linalg.norm(self.goal - self.position))

    def seen(self):
        wrist = np.zeros((3, 16, 24), np.uint8)
        wrist[0, int(7 + 7 * np.clip(self.position[0], -1, 1))] = 255
        vectors = {"position": np.float32(self.position), "goal": np.float32(self.goal)}
        return {**vectors, "wrist": wrist, "instruction": "reach the goal", "is_success": int(self.distance < 0.1)}


def towards_the_goal(obs):
    return np.clip(10 * (obs["goal"] - obs["position"]), -1, 1)


class Duck:
    """It has Gymnasium's methods and nothing else. Its observation is whatever it is given, plus its seed."""

    class action_space:
        shape, low, high = (1,), -1.0, 1.0

    def __init__(self, **seen):
        self.seen = seen

    def reset(self, seed):
        self.start = seed
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 1.0, False, False, {}

    def observe(self):
        return {"x": np.float32([self.start % 100]), **self.seen}


class Crane:
    """It holds a cube from step 3 to step 5 and again at step 8, whatever the policy does."""

    class action_space:
        shape, low, high = (1,), -1.0, 1.0

    def reset(self, seed):
        self.steps, self.start = 0, seed % 7
        return self.seen(), {}

    def step(self, action):
        self.steps += 1
        info = {"is_success": False, "aligned": np.False_, "dropped": self.steps == 6}
        return self.seen(), 0.0, False, self.steps == 10, info

    def seen(self):
        return {"angle": np.float32([self.start]), "cube": [0.25, self.steps], "grasped": self.steps in (3, 4, 5, 8)}
