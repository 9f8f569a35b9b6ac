"""Measures what stages cost: `python -m perf.stages CHECKPOINT`, with the folder of the demo's policy.

Each episode of `metaworld/demo` is rolled out and recorded twice, with and without events and positions. The cost is
the CPU time of the loop, the env server and the policy server together. Exits with 1 if it is 5% or more.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path

import numpy as np
import psutil

from jobs.processes.servers import start_env_server, start_policy_server
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from perf.site import exit_by
from policies.base import Policy
from policies.baselines import ExpertPolicy
from policies.serving.remote import Endpoint, RemotePolicy
from rollyard.keys import EpisodeKey
from simulators.client import EnvClient
from simulators.metaworld.entry import ENTRY

SUITE = ENTRY.suites["demo"]
ADAPTERS = (ENTRY.adapter, "perf.unwatched:MetaWorld")


def cpu_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def cost(name: str, envs: list[EnvClient], policy: Policy, stride: int | None, episodes: int) -> float:
    """In turns, because a virtual machine's speed drifts. A task's first episode, which builds it, does not count."""
    spent, steps = np.zeros((len(SUITE.tasks), episodes + 1, 2)), 0
    for (row, task), index in product(enumerate(SUITE.tasks), range(episodes + 1)):
        key = EpisodeKey(task=task, split="test", seed=0, index=index)
        settings, infos = EpisodeSettings(key, SUITE.max_steps, frame_stride=stride), {}
        for side in (index % 2, 1 - index % 2):
            with tempfile.TemporaryDirectory() as folder:
                began = cpu_seconds()
                infos[side] = run_episode(envs[side], policy, settings, Path(folder))
                spent[row, index, side] = cpu_seconds() - began
        if infos[0].content_hash != infos[1].content_hash or not infos[0].events or infos[1].events:
            raise SystemExit(f"Episode {index} of {task} should differ only in its events. {infos[0].error}")
        steps += infos[0].steps if index else 0
    watched, blind = spent[:, 1:].reshape(-1, 2).T
    share = 1 - blind.sum() / watched.sum()
    margin = 2 * (watched - blind).std() * np.sqrt(len(blind)) / watched.sum()
    paces = f"{steps / watched.sum():.0f} steps per CPU second with stages, and {steps / blind.sum():.0f} without"
    print(f"{name}: {paces}. They cost {share:.1%} ± {margin:.1%}.", flush=True)
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--episodes", type=int, default=20, help="per task")
    args, config = parser.parse_args(), ENTRY.config().model_dump(mode="json")
    with ExitStack() as opened:
        servers = [opened.enter_context(closing(start_env_server(adapter, config))) for adapter in ADAPTERS]
        envs = [opened.enter_context(closing(EnvClient(server.url))) for server in servers]
        model = opened.enter_context(closing(start_policy_server(args.checkpoint)))
        chunked = opened.enter_context(closing(RemotePolicy(Endpoint(model.url))))
        cases = {
            "A chunked camera policy": (chunked, None),
            "The expert, with a frame every 8 steps": (ExpertPolicy(), 8),
            "The expert, with only the last frame": (ExpertPolicy(), None),
        }
        costs = {name: cost(name, envs, policy, stride, args.episodes) for name, (policy, stride) in cases.items()}
    exit_by({f"{name}: under 5%": share < 0.05 for name, share in costs.items()})


if __name__ == "__main__":
    main()
