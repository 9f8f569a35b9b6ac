"""A frame for every step of an export: the recorded ones where they are complete, else rendered again by replay."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from episodes.formats.exporting import Frames, recorded_frames, sparse_cameras
from jobs.catalog import installations
from jobs.errors import RunFailed
from jobs.models import Benchmark
from jobs.rollout.replay import ReplayDiverged, replay_frames
from jobs.serving.simulator import SimulatorHandle
from rollyard.recording import EpisodeInfo, Recording
from rollyard.specs import CameraSpec
from simulators.client import EnvClient, SimulatorError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    title: str
    folder: Path
    benchmark: Benchmark | None = None  # the one that it was recorded on


class FrameSource:
    def __init__(self, cameras: Sequence[CameraSpec], simulator: SimulatorHandle) -> None:
        self._cameras, self._names, self._simulator = cameras, [camera.name for camera in cameras], simulator
        self._stand_ins: dict[str, Benchmark | None] = {}
        self.replayed = self._compared = self._unlike = self._largest_difference = 0

    def check(self, origins: Sequence[Origin]) -> int:
        """Returns the total of steps. Refuses an episode that cannot be replayed, before anything is written."""
        steps = to_replay = 0
        for origin in origins:
            recording = Recording(origin.folder)
            steps += recording.info.steps
            if sparse_cameras(recording.info, self._names):
                self._benchmark(origin, recording)
                to_replay += 1
        if to_replay:
            logger.info("%s of the %s episodes lack frames at some steps, and are replayed", to_replay, len(origins))
        return steps

    def frames(self, origin: Origin, recording: Recording) -> Frames:
        sparse = sparse_cameras(recording.info, self._names)
        complete = recorded_frames(recording, [name for name in self._names if name not in sparse])
        if not sparse:
            return complete
        replayed = self._replay(origin, recording, sparse)
        return (kept | rendered for kept, rendered in zip(complete, replayed, strict=True))

    def mismatch(self) -> str | None:
        """A warning, if the replays did not look exactly like the recordings."""
        if not self._unlike:
            return None
        return (
            f"{self._unlike:,} of {self._compared:,} recorded frames came out differently in the replay, by up to "
            f"{self._largest_difference} of 255 levels. The states match, so this worker renders differently. "
            "Replayed cameras hold only its frames, so that they do not flicker."
        )

    def _replay(self, origin: Origin, recording: Recording, cameras: list[str]) -> Frames:
        env, info = self._env(self._benchmark(origin, recording)), recording.info
        recorded = {name: (set(info.frame_steps.get(name, ())), recording.frames(name)) for name in cameras}
        try:
            for step, images in zip(range(info.steps), replay_frames(env, recording, cameras), strict=False):
                for name, (steps, frames) in recorded.items():
                    if step in steps:
                        self._compare(images[name], next(frames)[1])
                yield images
        except (ReplayDiverged, SimulatorError) as error:
            raise self._refusal(origin, info, str(error)) from error
        self.replayed += 1

    def _compare(self, replayed: np.ndarray, recorded: np.ndarray) -> None:
        self._compared += 1
        if not np.array_equal(replayed, recorded):
            self._unlike += 1
            difference = int(np.abs(replayed.astype(np.int16) - recorded).max())
            self._largest_difference = max(self._largest_difference, difference)

    def _benchmark(self, origin: Origin, recording: Recording) -> Benchmark:
        info = recording.info
        if info.reset_token is None or recording.column("sim_state") is None:
            imported = "It was imported from a source that lacks them."
            raise self._refusal(origin, info, imported if info.source else "It has no reset token or simulator states.")
        benchmark = origin.benchmark or self._stand_in(info)
        if benchmark is None:
            raise self._refusal(origin, info, "It was recorded elsewhere, and no benchmark here has its cameras.")
        if benchmark.tunnel_id and not info.start_hash:
            raise self._refusal(origin, info, "Its environment does not repeat, so collect with frame_stride=1.")
        if benchmark.simulator not in installations.usable():
            raise self._refusal(origin, info, f"The simulator '{benchmark.simulator}' is not installed.")
        return benchmark

    def _stand_in(self, info: EpisodeInfo) -> Benchmark | None:
        """Finds a benchmark to replay an imported download on. It names its simulator, but not the settings."""
        simulator, key = info.conditions.get("simulator"), repr(info.conditions)
        if key not in self._stand_ins and simulator in installations.usable():
            alike = Benchmark.objects.filter(simulator=simulator, tunnel=None)  # served ones have nothing in common
            distinct = {repr(each.config): each for each in alike}
            for benchmark in distinct.values():
                start = self._env(benchmark).reset(info.reset_token or {})
                if set(self._cameras) <= set(start.specs.cameras):
                    self._stand_ins[key] = benchmark
                    if start.conditions == info.conditions:  # these hold the render quality
                        break
        return self._stand_ins.get(key)

    def _env(self, benchmark: Benchmark) -> EnvClient:
        """Uses the benchmark's own settings, and not a replay's higher quality, so that the pixels are the same."""
        return self._simulator.use(benchmark).client_or_failure()

    def _refusal(self, origin: Origin, info: EpisodeInfo, cause: str) -> RunFailed:
        cameras = sparse_cameras(info, self._names)
        have = sum(step < info.steps for step in info.frame_steps.get(cameras[0], ()))
        return RunFailed(
            f"{origin.title} has frames of '{cameras[0]}' at {have:,} of its {info.steps:,} steps, and cannot be "
            f"replayed for the rest. {cause}\nLeave out that episode, or these cameras: {', '.join(cameras)}. "
            "The Episodes page makes a dataset of the episodes that you choose."
        )
