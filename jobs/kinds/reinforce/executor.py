"""Rolls out the episodes of a `reinforce` run, and updates the policy between them. Any worker can take any item."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jobs.catalog import readers, served_environments
from jobs.errors import RunFailed
from jobs.kind import Executor
from jobs.kinds.common.rollout_executor import commit_episode, roll_out
from jobs.kinds.common.training_records import add_checkpoint
from jobs.kinds.reinforce.spec import ReinforceParams, checkpoint_names, update_key
from jobs.models import Benchmark, Episode, Run, WorkItem
from jobs.models.checkpoints import Info
from jobs.queue.claims import Claim
from jobs.results.grouping import grouped
from jobs.results.metrics import METRICS, Success
from jobs.rollout.settings import EpisodeSettings
from jobs.serving.simulator import SimulatorHandle
from jobs.serving.source import resolve
from jobs.storage import artifacts, storage
from policies import profile
from policies.checkpoint import read_as, write_info
from policies.reinforcement import grpo
from policies.reinforcement.contract import Actor, Tuning
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording

logger = logging.getLogger(__name__)

_STATE = "state"  # in an update's payload: where its weights and optimiser are stored


class ReinforceExecutor(Executor[ReinforceParams]):
    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self._source = resolve(self.params.policy)
        self._benchmark, self._start = Benchmark.objects.get(runs=run), self._source.stored
        self._simulator = SimulatorHandle().use(self._benchmark)
        self.opened.callback(self._simulator.close)
        served_environments.record_code(run)
        self._actor: Actor | None = None
        self._updates: int | None = 0  # how many the actor's weights have had; None during one

    def execute(self, claim: Claim) -> None:
        iteration, benchmark = claim.item.payload["iteration"], self._benchmark
        actor = self._actor_after(iteration - 1)
        if "key" not in claim.item.payload:
            self._update(claim, actor, iteration)
            return
        key = EpisodeKey.model_validate(claim.item.payload["key"])
        max_steps = self.params.max_steps or benchmark.max_steps
        settings = EpisodeSettings(key, max_steps, benchmark.success_rule, for_return=benchmark.ranks_by_return)
        info, folder = roll_out(claim, self._simulator, actor, settings, self.scratch / claim.token)
        commit_episode(claim, info, folder, None, quietly=info.outcome != "error")

    def _actor_after(self, updates: int) -> Actor:
        if self._actor is None or (self._updates != updates and not updates):
            params = self.params
            tuning = Tuning(params.learning_rate or 0, params.noise or 0, params.seed)
            actor = self._source.actor(tuning, params.lora_rank, params.feature_servers)
            self._actor = self.opened.enter_context(actor)
            self._updates = 0
        if self._updates != updates:
            self._actor.resume(storage().local_path(self._state_path(updates)))
            self._updates = updates
        return self._actor

    def _state_path(self, updates: int) -> str:
        return self.run.items.get(key=update_key(updates)).payload[_STATE]

    def _update(self, claim: Claim, actor: Actor, iteration: int) -> None:
        params = self.params
        episodes = list(self.run.episodes.filter(item__stage=claim.item.stage - 1).order_by("item_id"))
        groups = grouped(episodes, lambda each: (each.task, each.index))
        if all(episode.outcome == "error" for episode in episodes):
            raise RunFailed(f"Every episode of iteration {iteration} ended in an error. The first: {episodes[0].error}")
        self._updates = None
        metrics = _outcomes(episodes, self._benchmark) | grpo.update(
            actor,
            [[Recording(storage().local_path(each.path)) for each in group] for group in groups.values()],
            grpo.Objective(**params.model_dump(include={"reward", "discount", "clip", "kl", "epochs", "batch_size"})),
            np.random.default_rng([params.seed, iteration]),
        )
        _warn(claim, metrics)
        folder = self.scratch / claim.token
        info = self._save(actor, folder, iteration)
        names = checkpoint_names(params)
        with claim.storing(folder) as stored, claim.committing() as run:
            claim.record_metrics(iteration, metrics)
            WorkItem.objects.filter(pk=claim.item.pk).update(payload=claim.item.payload | {_STATE: stored[0]})
            if iteration in names:
                add_checkpoint(run, names[iteration], stored, info, [], self._start, self._start.dataset)
            obsolete = _discard(list(groups.values()), params.keep_groups)
            if iteration > 1 and iteration - 1 not in names:
                obsolete.append(self._state_path(iteration - 1))
            artifacts.discard_paths(obsolete)
        self._updates = iteration
        metric, useful = METRICS[self._benchmark.metric], metrics["useful_groups"]
        reached = f"{metric.name} {metric.text(metrics[metric.name])} in {len(episodes)} episodes"
        outcome = f"{reached}; {useful} of {len(groups)} groups were useful"
        logger.info("Iteration %s: %s", iteration, outcome)

    def _save(self, actor: Actor, folder: Path, iteration: int) -> Info:
        source = storage().local_path(self._start.path)
        folder.mkdir()
        actor.save(folder)
        if (source / profile.FILE).exists():
            shutil.copyfile(source / profile.FILE, folder / profile.FILE)
        info = read_as(type(self._start.info), source)
        lineage = info.lineage | {"reinforced": {"run": self.run.pk, "params": self.run.params}}
        changes = {"step": iteration, "metrics": {}, "lineage": lineage}
        info = info.model_copy(update=changes | ({"adapter": True} if self.params.lora_rank else {}))
        write_info(folder, info)
        return info


def _outcomes(episodes: Sequence[Episode], benchmark: Benchmark) -> dict[str, float]:
    """As on a leaderboard, an error counts as a failure, and is left out of a mean return."""
    ranked_by = METRICS[benchmark.metric]
    found = {
        metric.name: metric.mean(np.array([metric.value(each) for each in episodes if metric.has_value(each)]))
        for metric in ([METRICS[Success.name], ranked_by] if ranked_by.bounded else [ranked_by])
    }
    errors = sum(each.outcome == "error" for each in episodes)
    return found | ({"errors": errors} if errors else {})


def _warn(claim: Claim, metrics: dict[str, float]) -> None:
    if not metrics["useful_groups"]:
        claim.warn(
            "In some iterations every group had one outcome, so nothing was learnt from them. If all failed, raise "
            "the step limit, lower the noise, or start from a better policy.",
        )
    if metrics.get("first_ratio_error", 0) > grpo.RATIO_TOLERANCE:
        claim.warn("Before an update, some log-probabilities differed from the recorded ones. The update is biased.")


def _discard(groups: list[list[Episode]], keep: int) -> list[str]:
    """Deletes the records of all but `keep` groups, mixed ones first, and returns their paths.

    Errors stay, and so does what somebody has tagged, labelled, annotated, replayed, mapped or put in a dataset.
    """
    groups = sorted(groups, key=lambda group: len({(each.outcome, each.score) for each in group}) == 1)
    unwanted = Episode.objects.filter(pk__in=[each.pk for group in groups[keep:] for each in group])
    unwanted = unwanted.filter(memberships=None, tags=None, replay=None, notes="", label="").exclude(outcome="error")
    for _, read in readers.of_episodes():
        unwanted = unwanted.exclude(pk__in=read)
    paths = list(unwanted.values_list("path", flat=True))
    unwanted.delete()
    return paths
