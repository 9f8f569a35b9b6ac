"""What the benchmarks that need no database share: demonstrations, a training job, and clients of a policy server."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from episodes.loading.survey import Source
from jobs.processes.servers import ServerProcess, start_env_server
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.baselines import ExpertPolicy
from policies.registry import find_preset
from policies.samples import observations
from policies.serving.remote import Endpoint, RemoteChunkPolicy
from policies.training import TrainingJob, TrainingObserver
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from simulators.client import EnvClient
from simulators.metaworld.entry import ENTRY as META_WORLD
from simulators.metaworld.entry import MetaWorldConfig

TASK, CLIENTS = "pick-place", 16


@contextmanager
def simulator(adapter: str, config: Mapping[str, Any]) -> Iterator[EnvClient]:
    with closing(start_env_server(adapter, config)) as server, closing(EnvClient(server.url)) as env:
        yield env


def demonstrations(folder: Path, count: int) -> Source:
    with simulator(META_WORLD.adapter, MetaWorldConfig().model_dump(mode="json")) as env:
        return demonstrations_in(env, TASK, folder, count)


def demonstrations_in(env: EnvClient, task: str, folder: Path, count: int) -> Source:
    """As `collect` would record them. Those that the folder holds already are used again."""
    folders = [folder / str(index) for index in range(count)]
    for index, each in enumerate(folders):
        if not each.exists():
            key = EpisodeKey(task=task, split="train", seed=0, index=index)
            run_episode(env, ExpertPolicy(), EpisodeSettings(key, frame_stride=2), each)
    return Source("demonstrations", folders, 1.0)


def job_for(preset_name: str, source: Source, scratch: Path, steps: int, **more: Any) -> TrainingJob:
    _, preset = find_preset(preset_name)
    usual: dict[str, Any] = {
        "config": preset.config,
        "batch_size": preset.batch_size,
        "learning_rate": preset.learning_rate,
    }
    return TrainingJob(
        sources=[source], steps=steps, seed=0, save_steps={steps}, scratch=scratch, lineage={}, **usual | more
    )


class Observer(TrainingObserver):
    """Keeps what it is told."""

    def __init__(self) -> None:
        self.paces: list[float] = []
        self.losses: list[float] = []

    def progress(self, step: int, metrics: Mapping[str, float]) -> None:
        self.paces.append(metrics["steps_per_second"])
        self.losses.append(metrics["loss"])

    def warn(self, message: str) -> None:
        print(message)

    def saved(self, folder: Path) -> None:
        self.checkpoint = folder


def compare_batching(
    title: str, start: Callable[[int], ServerProcess], recording: Recording, turns: int = 3
) -> tuple[float, float]:
    """How many times as many chunks batching infers, and the share that it adds to a lone client's wait.

    `start` takes the batch size. Both servers share one core, and are asked in turns from the others.
    """
    seen, mine = next(observations(recording, recording.specs.camera_names)), cores()

    def waits_of(policy: RemoteChunkPolicy, until: float) -> list[float]:
        seconds = []
        while (began := time.perf_counter()) < until:
            policy.infer_chunk(seen, 0)
            seconds.append(time.perf_counter() - began)
        return seconds

    chunks, seconds = dict.fromkeys((1, CLIENTS), 0), dict.fromkeys((1, CLIENTS), 0.0)
    lone: dict[int, list[float]] = defaultdict(list)
    with ExitStack() as opened, ThreadPoolExecutor(CLIENTS) as threads:
        opened.callback(os.sched_setaffinity, 0, mine)
        os.sched_setaffinity(0, mine[:1])
        servers = {batch: opened.enter_context(closing(start(batch))) for batch in chunks}
        os.sched_setaffinity(0, mine[1:] or mine)
        crowds = {
            batch: [
                opened.enter_context(closing(RemoteChunkPolicy(Endpoint(server.url), recording.specs)))
                for _ in range(CLIENTS)
            ]
            for batch, server in servers.items()
        }
        for batch, crowd in [*crowds.items()] * turns:
            began = time.perf_counter()
            chunks[batch] += sum(map(len, threads.map(partial(waits_of, until=began + 2), crowd)))
            seconds[batch] += time.perf_counter() - began
            lone[batch] += waits_of(crowd[0], time.perf_counter() + 1)
    plain, batched = (chunks[batch] / seconds[batch] for batch in chunks)
    plain_wait, wait = (1000 * statistics.median(lone[batch]) for batch in chunks)
    print(f"{title}, {CLIENTS} clients: {batched:.0f} chunks/s in batches, {plain:.0f} without: {batched / plain:.1f}×")
    print(f"{title}, a lone client: {wait:.1f} ms with batching on, {plain_wait:.1f} ms with it off", flush=True)
    return batched / plain, wait / plain_wait - 1


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def pinned(*which: int) -> list[str]:
    """Put before a command."""
    return ["taskset", "-c", ",".join(map(str, which))]
