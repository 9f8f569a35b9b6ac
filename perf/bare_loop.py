"""The baseline of perf.rollouts: physics, renders and inference in one process, with nothing recorded or sent."""

import json
import sys
import time
from pathlib import Path

import numpy as np

from rollyard.keys import EpisodeKey
from simulators.metaworld.adapter import MetaWorld

TASK = "pick-place"
CAMERAS = ["corner", "wrist"]


def main() -> None:
    """With a checkpoint, a count and a seed, prints each episode's steps and end time. Without, takes one step."""
    simulator = MetaWorld({"cameras": CAMERAS, "resolution": 224, "quality": "fast"})
    if not sys.argv[1:]:
        simulator.reset({"task": TASK, "seed": 0})
        simulator.observe(CAMERAS)
        simulator.step(simulator.expert_action())
        print(json.dumps([[1, time.time()]]))
        return simulator.close()

    from policies.checkpoint import load_model
    from rollyard.policy.observation import Observation

    model, finished = load_model(Path(sys.argv[1])), []
    for index in range(int(sys.argv[2])):
        key = EpisodeKey(task=TASK, split="test", seed=int(sys.argv[3]), index=index)
        scene, steps, won = simulator.reset({"task": TASK, "seed": key.reset_seed()}), 0, False
        while not won and steps < (scene.horizon or 0):
            if (offset := steps % model.execute) == 0:
                seen = simulator.observe(CAMERAS)
                observation = Observation(steps, scene.prompt, seen["state"], {name: seen[name] for name in CAMERAS})
                actions = np.clip(model.infer_chunk(observation, key.noise_key(steps)).actions, -1, 1)
            won, steps = simulator.step(actions[offset]).goal_met, steps + 1
        simulator.observe(CAMERAS)  # a recording ends with the last frame
        finished.append([steps, time.time()])
    print(json.dumps(finished))
    return simulator.close()


if __name__ == "__main__":
    main()
