"""Rolls out a stress test's episodes: the policy's, the expert's, and those of a control that can be copied."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from jobs.catalog.episode_records import total_reward
from jobs.kinds.common.rollout_executor import RolloutExecutor, roll_out
from jobs.kinds.stress import reuse
from jobs.kinds.stress.planning import StressParams
from jobs.kinds.stress.trials import ExpertEnding, Seen, Trial
from jobs.kinds.stress.witness import Witness, hash_of_actions
from jobs.models import Episode, Run, WorkItem
from jobs.queue.claims import Claim
from jobs.results import fingerprints
from jobs.rollout.settings import EpisodeSettings
from jobs.serving.handle import PolicyHandle
from jobs.storage import storage
from jobs.storage.base import bytes_in
from policies.baselines import ExpertPolicy
from rollyard.recording import EpisodeInfo, Recording

logger = logging.getLogger(__name__)


class StressExecutor(RolloutExecutor[StressParams]):
    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        # Workers may differ and one task may have changed, so each process tries the donor on an episode of each task.
        self._donor_repeats: dict[tuple[int, str], bool] = {}  # by donor and task

    def frame_stride(self, handle: PolicyHandle) -> int | None:
        return handle.video_stride

    def settings_of(self, claim: Claim) -> EpisodeSettings:
        trial = Trial.model_validate(claim.item.payload)
        return replace(self.episode_settings(trial.key), perturb=trial.perturb)

    def execute_episode(self, claim: Claim, handle: PolicyHandle) -> None:
        trial, folder = Trial.model_validate(claim.item.payload), self.scratch / claim.token
        if trial.by_expert:
            self._execute_by_expert(claim, trial, folder)
            return
        earlier = self._earlier_episode(claim, trial)
        repeats = earlier and self._donor_repeats.get((earlier.run_id, earlier.task))
        if earlier and repeats and _copy(earlier, folder):
            info, trial.reused, trial.seen = Recording(folder).info, True, Seen(actions=hash_of_actions(folder))
        else:
            witness = Witness(handle.policy, lambda: self.simulator.client.altered)
            info, folder = roll_out(claim, self.simulator, witness, self.settings_of(claim), folder)
            trial.reused, trial.seen = False, None if info.outcome == "error" else witness.seen(folder)
            if earlier and repeats is None and trial.seen:
                trial.reused = self._donor_repeats[earlier.run_id, earlier.task] = self._repeats(claim, earlier, info)
        if earlier and trial.reused:
            trial.reuse = earlier.run_id
        with claim.writing():
            _note(claim, trial)
        self.commit(claim, handle, info, folder)

    def _execute_by_expert(self, claim: Claim, trial: Trial, folder: Path) -> None:
        settings = replace(self.settings_of(claim), frame_stride=None)
        info, folder = roll_out(claim, self.simulator, ExpertPolicy(), settings, folder)
        if info.error:
            logger.info("The expert's episode %s ended in an error. %s", claim.item.key, info.error)
        earned = total_reward(folder)
        with claim.storing(folder) as (path, _), claim.committing():
            trial.expert = ExpertEnding(outcome=str(info.outcome), score=info.score, total_reward=earned, path=path)
            _note(claim, trial)

    def _earlier_episode(self, claim: Claim, trial: Trial) -> Episode | None:
        """Since the launch, its donor may have been deleted, archived or superseded, or a first one have finished."""
        if trial.perturb or not all(self._donor_repeats.values()):
            return None
        donors = reuse.donors(self.benchmark, self.source, self.params.split, self.params, only=trial.reuse)
        donor, _ = reuse.best(donors, self.params.episodes or 0)
        if donor is None:
            if trial.reuse:
                claim.warn(f"Run {trial.reuse} can no longer lend its episodes, so the control is played.")
            return None
        same_key = reuse.episodes_of(donor, trial.key.index + 1).filter(**trial.key.model_dump())
        return same_key.select_related("run").first()

    def _repeats(self, claim: Claim, earlier: Episode, info: EpisodeInfo) -> bool:
        """Whether the episode that has just been played shows that the donor's are what this process would play."""
        donor, run = earlier.run, Run.objects.get(pk=self.run.pk)
        reasons = [
            f"this run has {each}"
            for each in fingerprints.differences(self.fingerprint_of(info) or {}, donor.fingerprint)
        ]
        if donor.platforms != [self.platform.name]:
            reasons.append(f"it ran on {donor.platforms[0]}, and this worker has {self.platform.name}")
        if donor.execution != run.execution or not run.repeatable:
            reasons.append("the policy is not served as it was then")
        if any(getattr(earlier, name) != getattr(info, name) for name in ("start_hash", "content_hash", "outcome")):
            reasons.append(f"its episode {earlier} went differently now")
        if earlier.stages != info.stages:
            reasons.append("it did not record the stages that the simulator reports now")
        if reasons:
            claim.warn(f"The control is played, and not reused from run {donor.pk}: {reasons[0]}.")
        return not reasons


def _note(claim: Claim, trial: Trial) -> None:
    WorkItem.objects.filter(pk=claim.item.pk).update(payload=trial.model_dump(mode="json"))


def _copy(episode: Episode, folder: Path) -> bool:
    """A copy outlives its run. False if files are missing, as when that run is being deleted."""
    try:
        shutil.copytree(storage().local_path(episode.path), folder, copy_function=shutil.copyfile)
    except OSError as error:
        logger.warning("Cannot copy %s of run %s, so it is played: %s", episode, episode.run_id, error)
    else:
        if bytes_in(folder) == episode.bytes:
            return True
    shutil.rmtree(folder, ignore_errors=True)
    return False
