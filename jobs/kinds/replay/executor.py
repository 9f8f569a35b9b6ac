"""Renders and stores replays."""

import logging
from contextlib import closing
from pathlib import Path

from episodes.video import VideoWriter
from jobs.errors import RunFailed
from jobs.kind import Executor
from jobs.kinds.replay.spec import ReplayParams
from jobs.models import Benchmark, Episode, Replay, Run
from jobs.queue.claims import Claim
from jobs.rollout.replay import ReplayDiverged, replay_frames
from jobs.serving.simulator import SimulatorHandle
from jobs.storage import artifacts, storage
from rollyard.recording import Recording, video_file
from simulators.client import EnvClient, SimulatorLost
from simulators.registry import simulators

logger = logging.getLogger(__name__)


class ReplayExecutor(Executor[ReplayParams]):
    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self._simulator = self.opened.enter_context(closing(SimulatorHandle()))

    def execute(self, claim: Claim) -> None:
        if not (wanted := Episode.objects.filter(pk=claim.item.payload["episode"])).exists():
            raise RunFailed(f"Episode {claim.item.payload['episode']} has been deleted.")
        wanted = wanted.filter(replay=None)
        episode = wanted.select_related("run__benchmark").first()
        if episode is None or episode.run.benchmark is None:
            with claim.committing():
                logger.info("%s already has a replay", claim.item.key)
            return
        folder = self.scratch / claim.token
        try:
            cameras = self._render(claim, self._env(episode.run.benchmark), episode, folder)
        except SimulatorLost:
            self._simulator.close()
            raise
        except ReplayDiverged as error:
            raise RunFailed(f"Episode {episode.pk} ({episode}) cannot be replayed. {error}") from error
        with claim.storing(folder) as (path, size), claim.committing() as run:
            if wanted.exists():
                Replay.objects.create(episode=episode, run=run, path=path, bytes=size, cameras=cameras)
            else:  # another run was quicker
                artifacts.discard_paths([path])
        logger.info("Replayed %s: all %s states match the recording", episode, episode.steps + 1)

    def _env(self, benchmark: Benchmark) -> EnvClient:
        simulator = self._simulator.use(benchmark, simulators.get(benchmark.simulator).replay_config)
        return simulator.client if self.run.benchmark_id else simulator.client_or_failure()

    def _render(self, claim: Claim, env: EnvClient, episode: Episode, folder: Path) -> list[str]:
        recording = Recording(storage().local_path(episode.path))
        frames = replay_frames(env, recording)
        if self.run.items.count() == 1:  # with several items, each commit moves the progress bar
            frames = claim.counting(frames, episode.steps + 1)
        writers: dict[str, VideoWriter] = {}
        for step, images in enumerate(frames):
            for camera, pixels in images.items():
                if camera not in writers:
                    height, width, _ = pixels.shape
                    path, control_dt = folder / video_file(camera), recording.specs.control_dt
                    writers[camera] = VideoWriter(path, height, width, control_dt, lossless=False)
                writers[camera].add(step, pixels)
        for writer in writers.values():
            writer.close()
        return list(writers)
