"""Writes corrected copies of the recordings that change, and stores them all at once. The rest are shared."""

import logging
from pathlib import Path

from django.template.defaultfilters import pluralize

from episodes.amending import amended_info, write_amended
from jobs.catalog.datasets import create_dataset
from jobs.catalog.episode_records import episode_record
from jobs.catalog.prompts import info_of, prompts_in
from jobs.kind import Executor
from jobs.kinds.amend.spec import AmendParams, check
from jobs.models import Dataset, Episode, Run
from jobs.queue.claims import Claim
from jobs.storage import storage
from jobs.storage.base import bytes_in
from rollyard.recording import EpisodeInfo, Recording

logger = logging.getLogger(__name__)


class AmendExecutor(Executor[AmendParams]):
    def execute(self, claim: Claim) -> None:
        params, folder = self.params, self.scratch / claim.token
        parent = Dataset.objects.get(name=params.dataset)
        claim.update_run(dataset=parent)
        originals, specs = list(parent.ordered_episodes()), parent.typed_specs
        check(params, specs, prompts_in(originals) if params.prompts else None)
        control_dt, prompts = params.control_dt(specs), params.new_prompts
        names = dict(Run.objects.filter(episodes__datasets=parent).distinct().values_list("pk", "params__name"))
        copies: dict[Episode, Episode] = {}
        simulated = False
        for number, original in enumerate(claim.counting(originals, len(originals))):
            old = info_of(original)
            if info := amended_info(old, control_dt, prompts, names[original.run_id]):
                simulated |= old.key is not None
                copies[original] = self._copy(original, info, folder / f"{number:06}")
        if simulated and control_dt != specs.control_dt:
            claim.warn(
                "A simulator recorded some of these episodes, and it keeps its own rate. A policy that is trained "
                f"on {params.name} will expect {params.rate:g} Hz, and fail the preflight at any other rate."
            )
        logger.info("Corrected %s of the %s episodes", len(copies), len(originals))
        with claim.storing(folder, in_parts=True) as (path, _), claim.committing() as run:
            for copy in copies.values():
                copy.path = f"{path}/{copy.path}"
            Episode.objects.bulk_create(copies.values(), 500)
            _copy_tags(parent, copies)
            episodes, origin = [copies.get(each, each) for each in originals], self._origin(parent)
            dataset = create_dataset(str(params.name), episodes, run=run, origin=origin)
            dataset.parents.add(parent)
            run.update(result={"dataset": dataset.name, "episodes": len(episodes), "corrected": len(copies)})

    def _copy(self, original: Episode, info: EpisodeInfo, folder: Path) -> Episode:
        info = write_amended(Recording(storage().local_path(original.path)), info, folder)
        kept = {name: getattr(original, name) for name in ("index", "total_reward", "notes", "label", "labelled_by")}
        return episode_record(info, run=self.run, path=folder.name, bytes=bytes_in(folder), **kept)

    def _origin(self, parent: Dataset) -> str:
        specs, changes = parent.typed_specs, []
        if self.params.control_dt(specs) != specs.control_dt:
            changes.append(f"the rate corrected from {1 / specs.control_dt:g} to {self.params.rate:g} Hz")
        if count := len(self.params.new_prompts):
            changes.append(f"{count:,} prompt{pluralize(count)} corrected")
        return f"{parent.name} with {' and '.join(changes)}."


def _copy_tags(parent: Dataset, copies: dict[Episode, Episode]) -> None:
    tagged, successors = Episode.tags.through, {original.pk: copy.pk for original, copy in copies.items()}
    pairs = tagged.objects.filter(episode__datasets=parent).values_list("episode", "tag")
    rows = [tagged(episode_id=successors[episode], tag_id=tag) for episode, tag in pairs if episode in successors]
    tagged.objects.bulk_create(rows, 500)
