"""Plays and commits the episodes of `collect` and `evaluate` runs."""

import logging
from pathlib import Path
from typing import Any

from episodes.keys import EpisodeKey
from episodes.recorder import write_info
from episodes.recording import EpisodeInfo
from jobs import lifecycle, platforms
from jobs.claims import MAX_ATTEMPTS, Claim
from jobs.episode_records import episode_record
from jobs.errors import RunFailed
from jobs.executors.base import Executor, add_warning
from jobs.executors.preflight import run_preflight
from jobs.executors.stage import PolicyStage, SimulatorStage
from jobs.kinds import rollouts
from jobs.kinds.collect import CollectParams
from jobs.kinds.evaluate import MEASURED, EvaluateParams
from jobs.models import Benchmark, Run, WorkItem
from jobs.params import EXPERT, ZERO
from jobs.results import fingerprints
from jobs.rollout.latency import measure_delay
from jobs.rollout.loop import EpisodePlan, run_episode
from jobs.rollout.servers import ServerLost
from policies.base import Policy, PolicyError, PolicyUnusable
from policies.baselines import NoisyPolicy
from policies.checks import Waiver
from simulators import wire
from simulators.client import SimulatorLost
from simulators.registry import simulators

logger = logging.getLogger(__name__)

# These two look at no camera, so their videos need frames of their own. Nothing moves much under `zero`.
_VIDEO_STRIDES = {EXPERT: 8, ZERO: 64}
_ERRORS_BEFORE_GIVING_UP = 10


class RolloutExecutor(Executor):
    def __init__(
        self,
        run: Run,
        scratch: Path,
        params: rollouts.RolloutParams,
        frame_stride: int | None,
        delay: int = 0,
        batch: int = 1,
    ) -> None:
        super().__init__(run, scratch)
        self._params, self._frame_stride, self._delay = params, frame_stride, delay
        self.benchmark = Benchmark.objects.get(runs=run)
        simulator = self.benchmark.simulator
        self.policy_stage = PolicyStage(params, delay, simulators.get(simulator).layout, run.pk, batch)
        self._platform = platforms.describe(simulators.get(simulator))
        self._waiver = Waiver.of(params.ignore_mismatch)
        self.simulator_stage = SimulatorStage(simulator, self.benchmark.config, params.simulator_timeout)
        self._introduced = False
        self._suite_conditions: dict[str, Any] = {}

    def policy(self) -> Policy:
        return self.policy_stage.policy

    def introduce(self, claim: Claim) -> None:
        """Runs once per process, before its first episode."""
        self.policy_stage.prepare(claim, self._waiver)
        policy = self.policy()
        if not (self._params.max_steps or self.benchmark.max_steps):
            horizons = {task[wire.NAME]: task.get(wire.HORIZON) for task in self.simulator_stage.client.tasks()}
            if len({horizons.get(task) for task in self.benchmark.tasks}) > 1:
                listed = [f"{task} {horizons.get(task)}" for task in sorted(self.benchmark.tasks)]
                self._suite_conditions = {wire.HORIZON: listed}
        with claim.writing():
            Run.objects.filter(pk=self.run.pk).update(
                checkpoint=self.policy_stage.checkpoint,
                execution=self.policy_stage.execution,
                privileged=policy.privileged,
                repeatable=policy.repeatable,
            )
        self._check_fit(claim)

    def _check_fit(self, claim: Claim) -> None:
        """Every process checks for itself: workers may differ, and a retry may follow a repair."""
        checks = run_preflight(self.simulator_stage.client, self.policy_stage, self.benchmark.tasks, self.episode_plan)
        mismatches = [check for check in checks if check["verdict"] == "mismatch"]
        objections = [
            f"{each['name']}: {each['detail']}" for each in mismatches if not self._waiver.covers(each["name"])
        ]
        with claim.writing() as run:
            Run.objects.filter(pk=run.pk).update(preflight=checks)
            if not objections:
                Run.objects.filter(pk=run.pk).update(
                    waived=sorted({*run.waived, *(each["name"] for each in mismatches)})
                )
                platforms.note(run, self._platform)
        if objections:
            raise RunFailed("\n".join(["The preflight stopped this run.", *objections]))

    def episode_plan(self, key: EpisodeKey) -> EpisodePlan:
        max_steps = self._params.max_steps or self.benchmark.max_steps
        return EpisodePlan(
            key, max_steps, self.benchmark.success_rule, self._frame_stride, self._params.episode_timeout
        )

    def execute(self, claim: Claim) -> None:
        try:
            self._execute(claim)
        except SimulatorLost:
            self.policy_stage.hang_up()  # our turn at its server ends with the claim
            raise
        except (PolicyError, PolicyUnusable) as error:
            if self.policy_stage.server_has_died():
                raise ServerLost(f"The policy server died. {error}") from error
            raise

    def _execute(self, claim: Claim) -> None:
        key = EpisodeKey.model_validate(claim.item.payload)
        if not self._introduced:
            try:
                self.introduce(claim)
            except SimulatorLost:
                self.simulator_stage.close()
                raise
            self._introduced = True
        plan = self.episode_plan(key)
        info, folder = play(claim, self.simulator_stage, self.policy(), plan, self.scratch / claim.token)
        if info.outcome == "error" and claim.item.attempts < MAX_ATTEMPTS and self.policy_stage.server_has_died():
            raise ServerLost(f"The policy server died. {info.error}")
        if info.solved_at_reset:
            add_warning(
                claim, f"Some {key.task} scenes start with the goal met. They count as failures for every policy."
            )
        conditions = info.conditions | self._suite_conditions
        fingerprint = (
            fingerprints.build(conditions, info.specs, self.benchmark.tasks, self._delay) if info.specs else None
        )
        commit_episode(claim, info, folder, fingerprint)

    def close(self) -> None:
        self.simulator_stage.close()
        self.policy_stage.close()


def play(
    claim: Claim, simulator: SimulatorStage, policy: Policy, plan: EpisodePlan, folder: Path
) -> tuple[EpisodeInfo, Path]:
    """The episode, and the folder that holds it."""
    try:
        return run_episode(simulator.client, policy, plan, folder), folder
    except SimulatorLost as error:
        simulator.close()
        if claim.item.attempts < MAX_ATTEMPTS:
            raise
        # One scene that kills the simulator must not cost the others.
        cause = f"The simulator was lost in each of {MAX_ATTEMPTS} attempts. {error}"
        folder = folder.with_suffix(".lost")
        return write_info(folder, EpisodeInfo(task=plan.key.task, key=plan.key, outcome="error", error=cause)), folder


def commit_episode(
    claim: Claim, info: EpisodeInfo, folder: Path, fingerprint: dict[str, Any] | None, *, quietly: bool = False
) -> None:
    scene = f"{info.task} #{info.key.index}" if info.key else info.task
    if not quietly:
        logger.info("%s: %s after %s steps%s", scene, info.outcome, info.steps, f". {info.error}" * bool(info.error))
    with claim.storing(folder) as (path, size), claim.committing() as run:
        if fingerprint:
            _check_fingerprint(run, fingerprint)
        episode_record(info, run=run, item=claim.item, path=path, bytes=size).save()
    if info.outcome == "error":
        _give_up_if_hopeless(run)


def _check_fingerprint(run: Run, fingerprint: dict[str, Any]) -> None:
    if not run.fingerprint:
        Run.objects.filter(pk=run.pk).update(fingerprint=fingerprint)
    elif unlike := fingerprints.differences(fingerprint, run.fingerprint):
        raise RunFailed(
            f"This worker's simulator differs from the one that began the run: {'; '.join(unlike)}. "
            "Give all workers the same versions, or clone the run."
        )


def _give_up_if_hopeless(run: Run) -> None:
    tried = run.episodes.filter(item__status=WorkItem.Status.DONE)  # the others are errors that Retry will replace
    counts = rollouts.tally_of(tried)
    tasks_tried = tried.values("task").distinct()  # one broken task says nothing of the others
    hopeless = counts["errors"] == counts["episodes"] >= _ERRORS_BEFORE_GIVING_UP
    if hopeless and tasks_tried.count() >= min(2, len(Benchmark.objects.get(runs=run).tasks)):
        lifecycle.fail(run.pk, rollouts.only_errors(run), rollouts.tally(run))


class CollectExecutor(RolloutExecutor):
    def __init__(self, run: Run, scratch: Path) -> None:
        params = CollectParams.model_validate(run.params)
        super().__init__(run, scratch, params, None if params.perceive_every else params.frame_stride)
        self._noise = params.noise

    def policy(self) -> Policy:
        return NoisyPolicy(super().policy(), self._noise) if self._noise else super().policy()


class EvaluateExecutor(RolloutExecutor):
    def __init__(self, run: Run, scratch: Path) -> None:
        params = EvaluateParams.model_validate(run.params)
        self._measuring, stride = params.delay == MEASURED, params.frame_stride or _VIDEO_STRIDES.get(params.policy)
        super().__init__(
            run, scratch, params, stride, 0 if isinstance(params.delay, str) else params.delay, params.batch or 1
        )

    def introduce(self, claim: Claim) -> None:
        super().introduce(claim)
        if self._measuring:
            self._delay = self._measured_delay(claim)
            self.policy_stage.delay_by(self._delay)

    def _measured_delay(self, claim: Claim) -> int:
        """The first worker's measurement becomes the run's parameter, so that all episodes and any clone share it."""
        plan = self.episode_plan(EpisodeKey(task=self.benchmark.tasks[0], split="train", seed=0, index=0))
        seconds, steps = measure_delay(self.simulator_stage.client, self.policy_stage.base, plan)
        with claim.writing() as run:
            if run.params["delay"] != MEASURED:
                return run.params["delay"]
            Run.objects.filter(pk=run.pk).update(params=run.params | {"delay": steps})
            add_warning(
                claim, f"A plan took {1000 * seconds:.3g} ms, so the delay is {steps} step{'s' * (steps != 1)}."
            )
        return steps
