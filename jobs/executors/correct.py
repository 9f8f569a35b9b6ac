"""Runs the frozen base over a dataset, trains a head on the tuples, and registers it."""

import logging
import pkgutil
from collections.abc import Sequence
from pathlib import Path

from episodes.loading.survey import Surveyed, pooled, survey
from episodes.recording import Recording
from episodes.specs import Specs
from jobs import corrections, storage
from jobs.claims import Claim
from jobs.errors import RunFailed
from jobs.executors.base import Executor, add_warning
from jobs.executors.progress import Progress
from jobs.executors.trained import OneCheckpoint, source_of
from jobs.external_servers import use_of
from jobs.hosting import planner_of
from jobs.kinds.correct import CorrectParams
from jobs.models import Checkpoint, Dataset, Run
from policies.base import Planner
from policies.correction.info import PRESETS, Base, CorrectionInfo
from policies.correction.tuples import HeadJob, Planned, Tuples, cache_plans, is_cached
from policies.samples import fine_tuning_problem, hold_out
from policies.transforms import QuantileScale

logger = logging.getLogger(__name__)

_SHARE_OF_BUILDING = 0.3  # of the progress bar


class CorrectExecutor(Executor):
    def execute(self, claim: Claim) -> None:
        params = CorrectParams.model_validate(self.run.params)
        parent, dataset = Checkpoint.objects.get(name=params.policy), Dataset.objects.get(name=params.dataset)
        with claim.writing():
            Run.objects.filter(pk=self.run.pk).update(dataset=dataset)
            self.run.metrics.all().delete()  # an earlier attempt's
        data_specs = Specs.model_validate(dataset.specs)
        with planner_of(parent, data_specs, use=use_of(claim, parent)) as planner:
            if problem := fine_tuning_problem(planner.specs, dataset.name, data_specs):
                raise RunFailed(problem)
            base, cameras = _described(parent, planner, params.latents), params.camera_places(planner.specs)
            episodes = _usable(claim, dataset, planner.specs)
            plans = self._cached_plans(claim, parent, planner, base, episodes)
        training, held_out = hold_out(episodes)
        states, labels, weights = pooled([training], [1])
        info = CorrectionInfo(
            config=PRESETS[params.preset].config,
            base=base,
            specs=planner.specs,
            cameras=cameras,
            state=QuantileScale.fit(states, weights),
            action=QuantileScale.fit(labels, weights),
            lineage={"run": self.run.pk, "params": self.run.params, "dataset_episodes": dataset.episode_count},
        )
        scratch = self.scratch / claim.token

        def tuples(name: str, chosen: Sequence[Surveyed]) -> Tuples:
            return Tuples(info, [Planned(each.folder, plans[each.folder]) for each in chosen], scratch / name)

        job = HeadJob(
            info,
            tuples("training", training),
            tuples("held-out", held_out) if held_out else None,
            **params.model_dump(include={"steps", "batch_size", "learning_rate", "seed"}),
            folder=scratch / "head",
        )
        logger.info("Training on %s tuples of %s episodes", f"{len(job.training):,}", f"{len(training):,}")
        records = OneCheckpoint(claim, CorrectionInfo, dataset, parent, job.steps, _SHARE_OF_BUILDING)
        pkgutil.resolve_name("policies.correction.trainer:train")(job, records)

    def _cached_plans(
        self, claim: Claim, parent: Checkpoint, planner: Planner, base: Base, episodes: Sequence[Surveyed]
    ) -> dict[Path, Path]:
        """Recording → its plans. A server may serve another model tomorrow, so its plans serve only this run."""
        kind = f"run-{self.run.pk}" if parent.is_server else f"{base.identity}-latents-{base.latent_width}"
        folder = storage.working_path(storage.plans_folder(parent.pk)) / kind
        files = {each.folder: folder / f"{each.folder.parent.name}-{each.folder.name}.npz" for each in episodes}
        missing = [recording for recording, file in files.items() if not is_cached(file)]
        logger.info("Running %s on %s episodes; %s are cached", parent.name, len(missing), len(files) - len(missing))
        for recording in Progress(claim).counting(missing, round(len(missing) / _SHARE_OF_BUILDING)):
            cache_plans(planner, base.latent_width, Recording(recording), files[recording])
        return files


def _described(parent: Checkpoint, planner: Planner, wants_latents: bool) -> Base:
    latent = corrections.probe(planner)
    if wants_latents and latent is None:
        raise RunFailed(f"{parent.name} gives no latents. Set latents=false to train a head without them.")
    return Base(
        name=parent.name,
        identity=corrections.identity(parent),
        horizon=planner.horizon,
        latent_width=len(latent) if wants_latents and latent is not None else 0,
        probe=latent.tolist() if parent.is_server and latent is not None else (),
    )


def _usable(claim: Claim, dataset: Dataset, specs: Specs) -> list[Surveyed]:
    usable = [each for each in survey(source_of(dataset, 1), specs.camera_names) if each.finite]
    if not usable:
        raise RunFailed(f"The dataset '{dataset.name}' has no episode with finite values, actions and frames.")
    if left_out := dataset.episode_count - len(usable):
        add_warning(claim, f"Episodes left out, for lacking frames or holding NaN or infinity: {left_out}.")
    return usable
