"""Runs the frozen base policy over a dataset, trains a residual head on its chunks, and registers the head."""

import logging
from collections.abc import Sequence
from pathlib import Path

from episodes.loading.survey import Surveyed, pooled, survey
from jobs.errors import RunFailed
from jobs.kind import Executor
from jobs.kinds.common.resuming import resume_point
from jobs.kinds.common.training_records import OneCheckpoint, lineage, training_data
from jobs.kinds.correct.spec import CorrectParams
from jobs.models import Checkpoint, Dataset
from jobs.queue.claims import Claim
from jobs.serving import corrected
from jobs.serving.source import resolve
from jobs.storage import paths, storage
from policies.base import ChunkPolicy
from policies.correction.info import PRESETS, Base, CorrectionInfo
from policies.correction.trainer import train
from policies.correction.tuples import CachedEpisode, HeadJob, Tuples, cache_chunks, is_cached
from policies.samples import fine_tuning_problem, hold_out
from policies.transforms import QuantileScale
from rollyard.recording import Recording
from rollyard.specs import Specs

logger = logging.getLogger(__name__)

_SHARE_OF_BUILDING = 0.3  # of the progress bar


class CorrectExecutor(Executor[CorrectParams]):
    def execute(self, claim: Claim) -> None:
        params, source = self.params, resolve(self.params.policy)
        parent, dataset = source.stored, Dataset.objects.get(name=params.dataset)
        with claim.writing():
            self.run.update(dataset=dataset)
            self.run.metrics.filter(step__gt=resume_point(self.run)[0]).delete()  # those steps are taken again
        with source.chunk_policy(dataset.typed_specs, source.take_turn(claim)) as policy:
            if problem := fine_tuning_problem(policy.specs, dataset.name, dataset.typed_specs):
                raise RunFailed(problem)
            base, cameras = _described(parent, policy, params.latents), params.camera_places(policy.specs)
            episodes = _usable(claim, dataset, policy.specs)
            chunks = self._cached_chunks(claim, parent, policy, base, episodes)
        training, held_out = hold_out(episodes)
        states, labels, weights = pooled([training], [1])
        info = CorrectionInfo(
            config=PRESETS[params.preset].config,
            base=base,
            specs=policy.specs,
            cameras=cameras,
            state=QuantileScale.fit(states, weights),
            action=QuantileScale.fit(labels, weights),
            lineage=lineage(self.run, dataset),
        )
        scratch = self.scratch / claim.token

        def tuples(name: str, chosen: Sequence[Surveyed]) -> Tuples:
            return Tuples(info, [CachedEpisode(each.folder, chunks[each.folder]) for each in chosen], scratch / name)

        job = HeadJob(
            info,
            tuples("training", training),
            tuples("held-out", held_out) if held_out else None,
            **params.model_dump(include={"steps", "batch_size", "learning_rate", "seed"}),
            folder=scratch / "head",
        )
        logger.info("Training on %s tuples of %s episodes", f"{len(job.training):,}", f"{len(training):,}")
        records = OneCheckpoint(claim, CorrectionInfo, dataset, parent, job.steps, _SHARE_OF_BUILDING)
        with records.until_stopped():
            train(job, records)

    def _cached_chunks(
        self, claim: Claim, parent: Checkpoint, policy: ChunkPolicy, base: Base, episodes: Sequence[Surveyed]
    ) -> dict[Path, Path]:
        """Maps each recording to its file of chunks. A server's model can change, so only this run uses its chunks."""
        kind = f"run-{self.run.pk}" if not parent.path else f"{base.identity}-latents-{base.latent_width}"
        folder = storage().working_path(paths.chunks_folder(parent.pk)) / kind
        files = {each.folder: folder / f"{each.folder.parent.name}-{each.folder.name}.npz" for each in episodes}
        missing = [recording for recording, file in files.items() if not is_cached(file)]
        logger.info("Running %s on %s episodes; %s are cached", parent.name, len(missing), len(files) - len(missing))
        for recording in claim.counting(missing, round(len(missing) / _SHARE_OF_BUILDING)):
            cache_chunks(policy, base.latent_width, Recording(recording), files[recording])
        return files


def _described(parent: Checkpoint, policy: ChunkPolicy, wants_latents: bool) -> Base:
    latent = corrected.probe(policy)
    if wants_latents and latent is None:
        raise RunFailed(f"{parent.name} gives no latents. Set latents=false to train a head without them.")
    return Base(
        name=parent.name,
        identity=corrected.identity(parent),
        horizon=policy.horizon,
        latent_width=len(latent) if wants_latents and latent is not None else 0,
        probe=latent.tolist() if not parent.path and latent is not None else (),
    )


def _usable(claim: Claim, dataset: Dataset, specs: Specs) -> list[Surveyed]:
    usable = [each for each in survey(training_data(dataset), specs.camera_names) if each.finite]
    if not usable:
        raise RunFailed(f"The dataset '{dataset.name}' has no episode with finite values, actions and frames.")
    if left_out := dataset.episode_count - len(usable):
        claim.warn(f"Episodes left out, for lacking frames or holding NaN or infinity: {left_out}.")
    return usable
