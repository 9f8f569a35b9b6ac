"""Serves gym-pusht from this process, collects the expert's episodes, trains a policy on them, and evaluates it."""

import argparse

import gymnasium
from pusht_expert import expert

import rollyard


def make_env() -> gymnasium.Env:
    return gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="pusht-tiny", help="of the dataset and the policy")
parser.add_argument("--demonstrations", type=int, default=200)
parser.add_argument("--steps", type=int, default=10_000, help="of the training")
parser.add_argument("--episodes", type=int, default=50, help="of each evaluation")
args = parser.parse_args()

with rollyard.serve_env(make_env, name="pusht", expert=expert, score="coverage", block=False) as pusht:
    collect = {"episodes": args.demonstrations, "frame_stride": 1, "noise": 0.01}
    rollyard.launch("collect", benchmark="pusht", name=args.name, **collect).wait()
    rollyard.launch("train", dataset=args.name, name=args.name, steps=args.steps).wait()
    for policy in ("expert", "zero", args.name):
        rollyard.launch("evaluate", benchmark="pusht", policy=policy, episodes=args.episodes).wait()
print(f"The leaderboard: {pusht.url}")
