"""Registers an external tool's checkpoints: those of a finished experiment, and those of a training under way."""

import logging
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from jobs.errors import RunFailed
from jobs.kinds.common.recipes import mapping_for
from jobs.kinds.common.training_records import add_checkpoint, training_data
from jobs.models import Dataset, Run
from jobs.models.checkpoints import RecipeInfo
from jobs.params import STEP_MARK
from jobs.queue.claims import Claim
from jobs.recipes import folders, statistics
from jobs.recipes.schema import Recipe
from policies.checkpoint import write_info
from policies.profile import TrainingProfile
from policies.samples import Mixture
from rollyard.policy.external import WEIGHTS, Statistics
from rollyard.specs import Specs

logger = logging.getLogger(__name__)


class Registrar:
    """`draft` holds the fields that all the checkpoints of one experiment share."""

    def __init__(self, recipe: Recipe, draft: RecipeInfo, dataset: Dataset | None, scratch: Path) -> None:
        self._rules, self._draft, self._dataset, self._scratch = recipe.checkpoints, draft, dataset, scratch

    def register(self, claim: Claim, name: str, step: int, source: Path, metrics: Mapping[str, float]) -> None:
        folder = self._scratch / f"{claim.token}-{step}"
        try:
            folders.take_weights(self._rules, source, folder / WEIGHTS)
        except OSError as error:
            raise RunFailed(f"Cannot take the checkpoint in {source}: {error}") from error
        found = {"step": step, "metrics": dict(metrics), "statistics": self._statistics(claim, folder / WEIGHTS)}
        info = self._draft.model_copy(update=found | {"file": source.name if source.is_file() else None})
        write_info(folder, info)
        if self._profile is not None:
            self._profile.save(folder)
        # The last step of a training that ended early has two names.
        place = f"-step-{step}" if STEP_MARK in name else "-last"
        with claim.storing(folder, place) as stored, claim.writing() as run:
            add_checkpoint(run, name, stored, info, [self._dataset] if self._dataset else [])
        logger.info("Registered %s", name)

    def _statistics(self, claim: Claim, weights: Path) -> Statistics | None:
        if self._rules is None or self._rules.statistics is None:
            return None
        try:
            return statistics.read(self._rules.statistics, weights)
        except statistics.StatisticsError as error:
            claim.warn(f"The preflight cannot use a checkpoint's statistics: {error}.")
            return None

    @cached_property
    def _profile(self) -> TrainingProfile | None:
        if self._dataset is None:
            return None
        data = Mixture([training_data(self._dataset)], partial(logger.debug, "%s"), self._draft.specs)
        return TrainingProfile.of_mixture(data)


def draft_info(run: Run, recipe: Recipe, values: dict[str, Any], specs: Specs | None, **more: Any) -> RecipeInfo:
    mapping = mapping_for(recipe, run.params, specs, recipe.train if more.get("trained_here") else None)
    return RecipeInfo(recipe=recipe.name, config=values, mapping=mapping, specs=specs, **more)
