"""Gathers latents and stores their map."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from jobs.errors import RunFailed
from jobs.kind import Executor
from jobs.kinds.latents.latent_map import POINT, LatentMap
from jobs.kinds.latents.spec import LatentsParams, maps
from jobs.models import Checkpoint, Episode, Run
from jobs.queue.claims import Claim
from jobs.serving.source import source_of
from jobs.storage import storage
from policies.base import ChunkPolicy
from policies.samples import observations
from policies.serving.remote import spec_mismatches
from rollyard.policy.openpi import PREFIX_Z
from rollyard.recording import Recording
from rollyard.specs import Specs

MAX_ROLLOUT_STEPS = 200_000
MAX_TRAINING_STEPS = 20_000


class LatentsExecutor(Executor[LatentsParams]):
    """Latents of different checkpoints share no space, so one checkpoint encodes every frame that is not its own."""

    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self._policies: dict[Specs, ChunkPolicy] = {}

    def execute(self, claim: Claim) -> None:
        checkpoint = self.run.checkpoint
        of_runs = Episode.objects.filter(run__in=self.params.runs, steps__gt=0)
        rollouts = list(of_runs.select_related("run").order_by("pk"))
        if gone := set(self.params.runs) - {episode.run_id for episode in rollouts}:
            raise RunFailed(f"The episodes of run {min(gone)} have been deleted.")
        rollouts = self._thinned(claim, rollouts, MAX_ROLLOUT_STEPS, "runs'")
        dataset = checkpoint.dataset if checkpoint and source_of(checkpoint).capabilities.chunked else None
        training = list(dataset.ordered_episodes().select_related("run")) if dataset else []
        training = self._thinned(claim, training, MAX_TRAINING_STEPS, "training")
        episodes = [(episode, False) for episode in rollouts] + [(episode, True) for episode in training]
        points, latents, known = [], [], self._earlier_latents(checkpoint)
        for episode, in_training in claim.counting(episodes, len(episodes)):
            for step, latent in known.get(episode.pk) or self._latents(claim, episode, checkpoint):
                points.append((episode.pk, step, in_training, 0, 0, 0))
                latents.append(latent.ravel())
        table = np.array(points, POINT)
        if table["training"].all():
            raise RunFailed("These runs have no step with a latent, or with frames to encode.")
        if len({latent.shape for latent in latents}) > 1:
            raise RunFailed("These runs' latents differ in width, so they share no space.")
        latent_map, shown = LatentMap.build(table, np.stack(latents))
        latent_map.save(self.scratch / claim.token)
        with claim.storing(self.scratch / claim.token) as (path, size), claim.committing():
            counts = {"steps": int(np.sum(~table["training"])), "training_steps": int(np.sum(table["training"]))}
            result = {**counts, "width": len(latents[0]), "variance_shown": shown, "path": path, "bytes": size}
            self.run.update(result=result)

    def _earlier_latents(self, checkpoint: Checkpoint | None) -> dict[int, list[tuple[int, np.ndarray]]]:
        """The training data's latents from this checkpoint's last map: encoding them is most of the work."""
        known: dict[int, list[tuple[int, np.ndarray]]] = defaultdict(list)
        finished = maps().filter(status=Run.Status.SUCCEEDED, checkpoint=checkpoint)
        if checkpoint and (earlier := finished.order_by("pk").last()):
            stored = LatentMap.load(storage().local_path(earlier.result["path"]))
            training = stored.points["training"]
            for point, latent in zip(stored.points[training], stored.latents[training], strict=True):
                known[int(point["episode"])].append((int(point["step"]), latent))
        return known

    def _latents(self, claim: Claim, episode: Episode, checkpoint: Checkpoint | None) -> list[tuple[int, np.ndarray]]:
        recording = Recording(storage().local_path(episode.path))
        if checkpoint is None or episode.run.checkpoint_id == checkpoint.pk:
            return list(zip(*recording.stream(PREFIX_Z), strict=True)) if episode.has_latents else []
        # An observation mapping may bind a model to other cameras in each benchmark. One is open at a time.
        if recording.specs not in self._policies:
            self.opened.close()
            source = source_of(checkpoint)
            opening = source.chunk_policy(recording.specs, source.take_turn(claim), episode.run.benchmark)
            self._policies = {recording.specs: self.opened.enter_context(opening)}
        model = self._policies[recording.specs]
        if problems := spec_mismatches(model.specs, recording.specs):
            cause = " ".join(problems)
            raise RunFailed(f"{checkpoint.name} cannot encode the episodes of run {episode.run_id}. {cause}")
        chunks = model.infer_episode(partial(observations, recording, model.specs.camera_names), lambda step: 0)
        extras = [(step, chunk.extras) for step, chunk in chunks.items()]
        if any(PREFIX_Z not in found for _, found in extras):
            raise RunFailed(f"{checkpoint.name} gives no latents.")
        return [(step, found[PREFIX_Z]) for step, found in extras]

    def _thinned(self, claim: Claim, episodes: Sequence[Episode], max_steps: int, whose: str) -> list[Episode]:
        every = max(1, math.ceil(sum(episode.frames for episode in episodes) / max_steps))
        if every > 1:
            claim.warn(f"The map holds one in {every} of the {whose} episodes, to stay near {max_steps:,} steps.")
        return list(episodes[::every])
