"""The checks of `perf.gpu`, each of which runs in a process of its own. Each returns what it found, or raises."""

import argparse
import pkgutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from jobs.processes.servers import ServerProcess, start_policy_server
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from perf import dot, offline
from policies.baselines import ExpertPolicy
from policies.registry import backends, find_preset
from policies.reinforcement import grpo
from policies.reinforcement.chunks import ChunkActor
from policies.reinforcement.contract import OLD_LOG_PROB, Tuning
from policies.samples import observations
from policies.serving.remote import Endpoint, RemoteChunkPolicy
from rollyard import devices
from rollyard.errors import DeviceUnavailable
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from simulators.arena.entry import ENTRY as ARENA
from simulators.arena.entry import ArenaConfig
from simulators.arena.tasks import CONVEYOR

_FRAMES, _TRAINING_STEPS, _MINIBATCH = 50, 200, 16
_NOISE = 0.2  # GRPO's default
_BATCHING_TOLERANCE = 0.02  # in actions from −1 to 1. A batch rounds differently, and on a GPU in TF32


class Failed(RuntimeError):
    pass


def rendering(preset: str, scratch: Path) -> str:
    config = ArenaConfig(cameras=("front",), resolution=224).model_dump(mode="json")
    simulator = pkgutil.resolve_name(ARENA.adapter)(config)  # which chooses the GL back end
    from OpenGL import GL

    with closing(simulator):
        simulator.reset({"task": CONVEYOR, "seed": 0})
        simulator.observe(["front"])
        began = time.perf_counter()
        for _ in range(_FRAMES):
            simulator.observe(["front"])
        milliseconds = 1000 * (time.perf_counter() - began) / _FRAMES
        vendor, renderer = (GL.glGetString(name).decode() for name in (GL.GL_VENDOR, GL.GL_RENDERER))
    if devices.gpus_given() and "NVIDIA" not in vendor:
        raise Failed(f"MuJoCo draws with {renderer}, and not on the GPU. Install NVIDIA's EGL library.")

    def episode(name: str) -> np.ndarray:
        settings = EpisodeSettings(_key(CONVEYOR, 0), max_steps=20, frame_stride=2)
        with offline.simulator(ARENA.adapter, config) as env:
            if error := run_episode(env, ExpertPolicy(), settings, scratch / name).error:
                raise Failed(error)
        return np.stack([pixels for _, pixels in Recording(scratch / name).frames("front")])

    first, second = episode("rendered"), episode("rendered-again")
    if np.array_equal(first[0], first[-1]):
        raise Failed(f"On {renderer}, the frames do not change as the scene moves.")
    if not np.array_equal(first, second):
        raise Failed(f"On {renderer}, two processes drew one episode with {np.sum(first != second)} different values.")
    return f"{renderer}; {milliseconds:.1f} ms a frame; {len(first)} frames are equal in two processes"


def training(preset: str, scratch: Path) -> str:
    backend, chosen = find_preset(preset)
    entry, observer = backends.get(backend), offline.Observer()
    with offline.simulator(dot.ADAPTER, {"resolution": chosen.config.image_size}) as env:
        source = offline.demonstrations_in(env, dot.TASK, scratch / preset / "episodes", offline.CLIENTS)
    job = offline.job_for(preset, source, scratch / preset, _TRAINING_STEPS, bfloat16=True)
    if not devices.gpus_given():  # most CPUs only emulate bfloat16
        job = replace(job, batch_size=4)
    pkgutil.resolve_name(entry.trainer)(job, observer)
    observer.checkpoint.rename(_checkpoint(preset, scratch))
    first, last = observer.losses[0], statistics.mean(observer.losses[-10:])
    if not last < 0.7 * first:
        raise Failed(f"In {job.steps} steps, the loss went only from {first:.3f} to {last:.3f}.")
    pace = f"{statistics.median(observer.paces):.1f} steps/s with batches of {job.batch_size}"
    return f"{_DEVICES[str(entry.package)]()}; {pace}; the loss fell from {first:.3f} to {last:.3f}"


def ratio(preset: str, scratch: Path) -> str:
    """Samples chunks one at a time, as a rollout does, and scores them in minibatches, as an update does."""
    backend, chosen = find_preset(preset)
    actor, parts = ChunkActor(_checkpoint(preset, scratch), Tuning(backends.get(backend).tuning_rate, _NOISE)), []
    with offline.simulator(dot.ADAPTER, {"resolution": chosen.config.image_size}) as env:
        for index in range(8):
            folder = scratch / preset / f"explored-{index}"
            if error := run_episode(env, actor, EpisodeSettings(_key(dot.TASK, index)), folder).error:
                raise Failed(error)
            parts.append(actor.transitions(Recording(folder)))
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    rows["advantage"] = np.resize([1.0, -1.0], len(rows[OLD_LOG_PROB]))
    metrics = grpo.optimise(actor, rows, grpo.Objective(batch_size=_MINIBATCH), np.random.default_rng(0))
    found = f"the ratio is {metrics['first_ratio_error']:.1e} from 1 before the update"
    if not metrics["first_ratio_error"] <= grpo.RATIO_TOLERANCE:
        raise Failed(f"{found}, past the tolerance of {grpo.RATIO_TOLERANCE}")
    return f"{found}, within {grpo.RATIO_TOLERANCE}"


def repeating(preset: str, scratch: Path) -> str:
    recordings, answers = _demonstrations(preset, scratch), []
    for _ in range(2):
        with closing(start_policy_server(_checkpoint(preset, scratch))) as server:
            answers += [_chunks(server, recordings), _chunks(server, recordings)]
    if np.array_equal(answers[0][0], answers[0][1]):
        raise Failed("Different observations give the same chunk.")
    for later, when in zip(answers[1:], ("in one server", "after a restart", "after a restart"), strict=True):
        if not np.array_equal(answers[0], later):
            raise Failed(
                f"The same requests give actions that differ by {np.abs(answers[0] - later).max():.1e} {when}."
            )
    return f"{len(recordings)} chunks repeat bit for bit, also after a restart"


def batching(preset: str, scratch: Path) -> str:
    recordings = _demonstrations(preset, scratch)
    with ExitStack() as opened:
        start = partial(start_policy_server, _checkpoint(preset, scratch))
        servers = {batch: opened.enter_context(closing(start(batch))) for batch in (1, offline.CLIENTS)}
        alone, together = (_chunks(server, recordings) for server in servers.values())
        if not (difference := np.abs(alone - together).max()) <= _BATCHING_TOLERANCE:
            raise Failed(f"Batched actions differ from lone ones by {difference:.1e}, past {_BATCHING_TOLERANCE}.")
        gain, _ = offline.compare_batching(preset, servers.__getitem__, recordings[0], turns=1)
    found = f"{offline.CLIENTS} clients get {gain:.1f} times as many chunks"
    if devices.gpus_given() and gain <= 1:
        raise Failed(f"With batching, {found}.")
    return f"{found}; actions differ by {difference:.1e} from lone ones"


def _key(task: str, index: int) -> EpisodeKey:
    return EpisodeKey(task=task, split="train", seed=0, index=index)


def _checkpoint(preset: str, scratch: Path) -> Path:
    return scratch / preset / "checkpoint"


def _demonstrations(preset: str, scratch: Path) -> list[Recording]:
    return [Recording(folder) for folder in sorted((scratch / preset / "episodes").iterdir())]


def _chunks(server: ServerProcess, recordings: list[Recording]) -> np.ndarray:
    """A client for each recording asks about its first observation, all at once."""
    specs = recordings[0].specs
    seen = [next(observations(each, specs.camera_names)) for each in recordings]
    with ExitStack() as opened, ThreadPoolExecutor(len(seen)) as threads:
        clients = [opened.enter_context(closing(RemoteChunkPolicy(Endpoint(server.url), specs))) for _ in seen]
        return np.stack(list(threads.map(lambda n: clients[n].infer_chunk(seen[n], n).actions, range(len(seen)))))


def _jax_device() -> str:
    import jax

    device = devices.require_jax_device()
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
    return f"JAX {jax.__version__} on {device.device_kind}" + (f", {peak / 2**30:.1f} GB" if peak else "")


def _torch_device() -> str:
    import torch

    if devices.torch_device().type == "cpu":
        return f"torch {torch.__version__} on cpu"
    peak = torch.cuda.max_memory_allocated()
    return f"torch {torch.__version__} on {torch.cuda.get_device_name()}, {peak / 2**30:.1f} GB"


_DEVICES = {"jax": _jax_device, "torch": _torch_device}
_CHECKS: dict[str, Callable[[str, Path], str]] = {
    check.__name__: check for check in (rendering, training, ratio, repeating, batching)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=_CHECKS)
    parser.add_argument("preset")
    parser.add_argument("scratch", type=Path)
    args = parser.parse_args()
    try:
        print(_CHECKS[args.check](args.preset, args.scratch))
    except (Failed, DeviceUnavailable) as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
