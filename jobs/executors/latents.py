"""Gathers latents and stores their map."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from episodes.recording import Recording
from episodes.specs import Specs
from jobs import storage
from jobs.claims import Claim
from jobs.corrections import base_of
from jobs.errors import RunFailed
from jobs.executors.base import Executor, add_warning
from jobs.external_servers import use_of
from jobs.hosting import planner_of
from jobs.models import Checkpoint, Episode, Run
from jobs.results.latent_map import POINT, LatentMap
from policies.base import Planner
from policies.samples import observations
from policies.serving.openpi import PREFIX_Z
from policies.serving.remote import spec_mismatches

logger = logging.getLogger(__name__)

MAX_PLAYED_STEPS = 200_000
MAX_TRAINING_STEPS = 20_000
_EPISODES_PER_REPORT = 20


class LatentsExecutor(Executor):
    """Latents of different checkpoints share no space, so one checkpoint encodes every frame that is not its own."""

    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self._opened = ExitStack()
        self._planners: dict[Specs | None, Planner] = {}

    def close(self) -> None:
        self._opened.close()

    def execute(self, claim: Claim) -> None:
        checkpoint = self.run.checkpoint
        played = list(
            Episode.objects.filter(run__in=self.run.params["runs"], steps__gt=0).select_related("run").order_by("pk")
        )
        if gone := set(self.run.params["runs"]) - {episode.run_id for episode in played}:
            raise RunFailed(f"The episodes of run {min(gone)} have been deleted.")
        played = self._thinned(claim, played, MAX_PLAYED_STEPS, "runs'")
        dataset = checkpoint.dataset if checkpoint and not checkpoint.is_controller else None
        training = list(dataset.ordered_episodes().select_related("run")) if dataset else []
        training = self._thinned(claim, training, MAX_TRAINING_STEPS, "training")
        episodes = [(episode, False) for episode in played] + [(episode, True) for episode in training]
        points, latents, known = [], [], self._earlier_latents(checkpoint)
        for done, (episode, in_training) in enumerate(episodes):
            for step, latent in known.get(episode.pk) or self._latents(claim, episode, checkpoint):
                points.append((episode.pk, step, in_training, 0, 0, 0))
                latents.append(latent.ravel())
            if done % _EPISODES_PER_REPORT == 0:
                with claim.writing():
                    Run.objects.filter(pk=self.run.pk).update(progress=done / len(episodes))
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
            Run.objects.filter(pk=self.run.pk).update(result=result)

    def _earlier_latents(self, checkpoint: Checkpoint | None) -> dict[int, list[tuple[int, np.ndarray]]]:
        """The training data's latents from this checkpoint's last map: encoding them is most of the work."""
        known: dict[int, list[tuple[int, np.ndarray]]] = defaultdict(list)
        maps = Run.objects.filter(kind="latents", status=Run.Status.SUCCEEDED, checkpoint=checkpoint)
        if checkpoint and (earlier := maps.order_by("pk").last()):
            stored = LatentMap.load(storage.local_path(earlier.result["path"]))
            training = stored.points["training"]
            for point, latent in zip(stored.points[training], stored.latents[training], strict=True):
                known[int(point["episode"])].append((int(point["step"]), latent))
        return known

    def _latents(self, claim: Claim, episode: Episode, checkpoint: Checkpoint | None) -> list[tuple[int, np.ndarray]]:
        recording = Recording(storage.local_path(episode.path))
        if checkpoint is None or episode.run.checkpoint_id == checkpoint.pk:
            return list(zip(*recording.stream(PREFIX_Z), strict=True)) if episode.has_latents else []
        # A key mapping may bind another tool's model to other cameras in each benchmark. One server runs at a time.
        if (seen_as := None if base_of(checkpoint).is_ours else recording.specs) not in self._planners:
            self._opened.close()
            base = base_of(checkpoint)
            planner = planner_of(base, seen_as, episode.run.benchmark, use_of(claim, base))
            self._planners = {seen_as: self._opened.enter_context(planner)}
        model = self._planners[seen_as]
        if problems := spec_mismatches(model.specs, recording.specs):
            raise RunFailed(
                f"{checkpoint.name} cannot encode the episodes of run {episode.run_id}. {' '.join(problems)}"
            )
        chunks = model.plan_episode(partial(observations, recording, model.specs.camera_names), lambda step: 0)
        extras = [(step, chunk.extras) for step, chunk in chunks.items()]
        if any(PREFIX_Z not in found for _, found in extras):
            raise RunFailed(f"{checkpoint.name} gives no latents.")
        return [(step, found[PREFIX_Z]) for step, found in extras]

    def _thinned(self, claim: Claim, episodes: Sequence[Episode], most_steps: int, whose: str) -> list[Episode]:
        every = max(1, -(-sum(episode.frames for episode in episodes) // most_steps))
        if every > 1:
            add_warning(
                claim, f"The map holds one in {every} of the {whose} episodes, to stay near {most_steps:,} steps."
            )
        return list(episodes[::every])
