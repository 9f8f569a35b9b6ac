"""What the benchmarks that need no database share: demonstrations, a training job, and clients of a policy server."""

import os
import statistics
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from episodes.keys import EpisodeKey
from episodes.loading.survey import Source
from episodes.recording import Recording
from jobs.rollout.loop import EpisodePlan, run_episode
from jobs.rollout.servers import start_env_server, start_policy_server
from policies.baselines import ExpertPolicy
from policies.flow.entry import ENTRY as FLOW
from policies.samples import observations
from policies.serving.remote import Endpoint, RemotePlanner
from policies.training import TrainingJob
from simulators.client import EnvClient
from simulators.metaworld.entry import ENTRY as META_WORLD
from simulators.metaworld.entry import MetaWorldConfig

TASK = "pick-place"


def demonstrations(folder: Path, count: int) -> Source:
    """As `collect` would record them. Those that the folder holds already are used again."""
    folders = [folder / str(index) for index in range(count)]
    with (
        closing(start_env_server(META_WORLD.adapter, MetaWorldConfig().model_dump(mode="json"))) as server,
        closing(EnvClient(server.url)) as env,
    ):
        for index, each in enumerate(folders):
            if not each.exists():
                key = EpisodeKey(task=TASK, split="train", seed=0, index=index)
                run_episode(env, ExpertPolicy(), EpisodePlan(key, frame_stride=2), each)
    return Source("demonstrations", folders, 1.0)


def job_for(preset_name: str, source: Source, scratch: Path, steps: int, **more: Any) -> TrainingJob:
    preset = FLOW.presets[preset_name]
    usual: dict[str, Any] = {
        "config": preset.config,
        "batch_size": preset.batch_size,
        "learning_rate": preset.learning_rate,
    }
    return TrainingJob(
        sources=[source], steps=steps, seed=0, save_steps={steps}, scratch=scratch, lineage={}, **usual | more
    )


class Observer:
    """A TrainingObserver that keeps what it is told."""

    def __init__(self) -> None:
        self.paces: list[float] = []

    def progress(self, step: int, metrics: Mapping[str, float]) -> None:
        self.paces.append(metrics["steps_per_second"])
        self.loss = metrics["loss"]

    def warn(self, message: str) -> None:
        print(message)

    def saved(self, folder: Path) -> None:
        self.checkpoint = folder


def serving_figures(checkpoint: Path, recording: Recording, batch: int, clients: int) -> tuple[float, float]:
    """Plans a second for that many clients at once, and the median milliseconds for a lone one."""
    seen = next(observations(recording, recording.specs.camera_names))
    with closing(start_policy_server(checkpoint, batch)) as server:
        planners = [RemotePlanner(Endpoint(server.url), recording.specs) for _ in range(clients)]
        enough = threading.Event()

        def ask(planner: RemotePlanner) -> list[float]:
            seconds = []
            while not enough.is_set():
                began = time.perf_counter()
                planner.plan(seen, 0)
                seconds.append(time.perf_counter() - began)
            return seconds

        def together(asking: list[RemotePlanner], seconds: float) -> tuple[float, float]:
            enough.clear()
            began = time.perf_counter()
            threading.Timer(seconds, enough.set).start()
            with ThreadPoolExecutor(len(asking)) as threads:
                waits = [wait for each in threads.map(ask, asking) for wait in each]
            return len(waits) / (time.perf_counter() - began), 1000 * statistics.median(waits)

        try:
            return together(planners, 6)[0], together(planners[:1], 3)[1]
        finally:
            for planner in planners:
                planner.close()


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def pinned(*which: int) -> list[str]:
    """Put before a command."""
    return ["taskset", "-c", ",".join(map(str, which))]
