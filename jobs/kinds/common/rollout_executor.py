"""Rolls episodes out and commits them."""

import logging
import shutil
from abc import abstractmethod
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from django.template.defaultfilters import pluralize

from episodes.recorder import write_info
from jobs.catalog import benchmarks, served_environments
from jobs.catalog.episode_records import episode_record, total_reward
from jobs.errors import RunFailed, WorkerFault
from jobs.kind import Executor
from jobs.kinds.common import rollouts, simulator_faults
from jobs.models import Benchmark, Run, WorkItem
from jobs.processes import shutdown
from jobs.processes.servers import ServerLost
from jobs.queue import faults, lifecycle
from jobs.queue.claims import MAX_ATTEMPTS, Claim
from jobs.results import fingerprints, platforms
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from jobs.serving.handle import PolicyHandle, RolloutContext
from jobs.serving.simulator import SimulatorHandle
from jobs.serving.source import resolve
from policies.base import Policy, PolicyError, PolicyUnusable
from policies.checks import IMAGE, Check, Waiver
from rollyard.env import protocol
from rollyard.keys import EpisodeKey
from rollyard.recording import EpisodeInfo
from simulators.client import SimulatorLost
from simulators.perturbations.condition import Condition
from simulators.registry import simulators

logger = logging.getLogger(__name__)

_ERRORS_BEFORE_GIVING_UP = 10
_STARTS_THROUGH_A_TUNNEL = 20  # a member's link may be poor, and nobody can retry their policy's errors

Rollout = TypeVar("Rollout", bound=rollouts.RolloutParams)


class RolloutExecutor(Executor[Rollout]):
    delay, batch = 0, 1

    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self.benchmark, self.source = Benchmark.objects.get(runs=run), resolve(self.params.policy)
        self._entry, self._waiver = simulators.get(self.benchmark.simulator), Waiver.of(self.params.ignore_mismatch)
        self.platform = platforms.describe(self._entry)
        self.simulator = SimulatorHandle(self.params.simulator_timeout).use(self.benchmark)
        served_environments.record_code(run)
        self._handle: PolicyHandle | None = None
        self._checked = False
        self._suite_conditions: dict[str, Any] = {}

    @abstractmethod
    def frame_stride(self, handle: PolicyHandle) -> int | None:
        """Steps between the frames that are rendered although the policy does not look at them."""

    def open_policy(self, claim: Claim) -> PolicyHandle:
        turn = self.source.take_turn(claim, self.params.connections, self._waiver)
        context = RolloutContext(self._entry.layout, turn, self.delay, self.batch, self.run.pk)
        return self.source.open(self.params, context)

    def before_first_episode(self, claim: Claim, handle: PolicyHandle) -> None:
        """Runs the preflight and stores the run's settings. Each process does this once."""
        policy = handle.policy
        if not (self.params.max_steps or self.benchmark.max_steps):
            limits = {task[protocol.NAME]: task.get(protocol.HORIZON) for task in self.simulator.client.tasks()}
            if len({limits.get(task) for task in self.benchmark.tasks}) > 1:
                listed = [f"{task} {limits.get(task)}" for task in sorted(self.benchmark.tasks)]
                self._suite_conditions = {protocol.HORIZON: listed}
        if not (repeats := benchmarks.repeats(self.benchmark, with_expert=policy.privileged)):
            what = "Its expert" if benchmarks.repeats(self.benchmark) else "Its environment"
            claim.warn(f"{what} does not repeat: the same seed gives other episodes.")
        traits = {"privileged": policy.privileged, "repeatable": policy.repeatable and repeats}
        of_expert = served_environments.expert_settings(self.benchmark) if policy.privileged else {}
        claim.update_run(checkpoint=self.source.checkpoint, execution=handle.execution | of_expert, **traits)
        # Every process checks for itself: workers may differ, and a retry may follow a repair.
        checks = self._preflight(handle)
        mismatches = {check["name"]: check["detail"] for check in checks if check["verdict"] == "mismatch"}
        objections = [f"{name}: {detail}" for name, detail in mismatches.items() if not self._waiver.covers(name)]
        with claim.writing() as run:
            run.update(preflight=checks)
            if not objections:
                run.update(waived=sorted({*run.waived, *mismatches}))
                platforms.note(run, self.platform)
        if objections:
            raise RunFailed("\n".join(["The preflight stopped this run.", *objections]))

    def _preflight(self, handle: PolicyHandle) -> list[dict[str, Any]]:
        """Checks unperturbed episodes. A finding is dropped if the run's condition mends it, or blanks its camera."""

        def under(condition: str) -> list[dict[str, Any]]:
            env, tasks = self.simulator.client, self.benchmark.tasks
            return handle.preflight(env, tasks, lambda key: replace(self.episode_settings(key), perturb=condition))

        checks = under("")
        doubted = {check["name"] for check in checks if check["verdict"] in ("mismatch", "suspect")}
        if not (self.run.perturb and doubted):
            return checks
        mended = {check["name"]: check for check in under(self.run.perturb) if check["verdict"] == "ok"}
        for name in doubted:
            family, _, camera = name.partition(": ")
            if family == IMAGE and Condition.parse(self.run.perturb).blanks(camera):
                mended[name] = asdict(Check(name, "unchecked", "The run's condition blanks this camera."))
        return [mended.get(check["name"], check) if check["name"] in doubted else check for check in checks]

    def episode_settings(self, key: EpisodeKey) -> EpisodeSettings:
        max_steps = self.params.max_steps or self.benchmark.max_steps
        stride = self.frame_stride(self._handle) if self._handle else None
        rule, timeout = self.benchmark.success_rule, self.params.episode_timeout
        settings = EpisodeSettings(key, max_steps, rule, stride, timeout, for_return=self.benchmark.ranks_by_return)
        settings = replace(settings, perturb=self.run.perturb)
        return replace(settings, starts=_STARTS_THROUGH_A_TUNNEL) if self.run.tunnel_id else settings

    def execute(self, claim: Claim) -> None:
        self._handle = handle = self._handle or self.open_policy(claim)
        try:
            if not self._checked:
                with simulator_faults.ruled_out(self.simulator, claim, self.settings_of(claim)):
                    self.before_first_episode(claim, handle)
                self._checked = True
            self.execute_episode(claim, handle)
        except SimulatorLost:
            self.simulator.close()
            handle.hang_up()  # our turn at its server ends with the claim
            raise
        except (PolicyError, PolicyUnusable) as error:
            if handle.server_has_died():
                raise ServerLost(f"The policy server died. {error}") from error
            raise

    def settings_of(self, claim: Claim) -> EpisodeSettings:
        return self.episode_settings(EpisodeKey.model_validate(claim.item.payload))

    def execute_episode(self, claim: Claim, handle: PolicyHandle) -> None:
        settings = self.settings_of(claim)
        info, folder = roll_out(claim, self.simulator, handle.policy, settings, self.scratch / claim.token)
        self.commit(claim, handle, info, folder)

    def commit(self, claim: Claim, handle: PolicyHandle, info: EpisodeInfo, folder: Path) -> None:
        if info.outcome == "error" and claim.item.attempts < MAX_ATTEMPTS and handle.server_has_died():
            raise ServerLost(f"The policy server died. {info.error}")
        if info.solved_at_reset:
            claim.warn(f"Some {info.task} episodes start with the goal met. They count as failures for every policy.")
        commit_episode(claim, info, folder, self.fingerprint_of(info))

    def fingerprint_of(self, info: EpisodeInfo) -> dict[str, Any] | None:
        conditions, tasks = info.conditions | self._suite_conditions, self.benchmark.tasks
        return fingerprints.build(conditions, info.specs, tasks, self.delay) if info.specs else None

    def close(self) -> None:
        self.simulator.close()
        if self._handle is not None:
            self._handle.close()


def roll_out(
    claim: Claim, simulator: SimulatorHandle, policy: Policy, settings: EpisodeSettings, folder: Path
) -> tuple[EpisodeInfo, Path]:
    """Returns the episode and its folder. If its last attempt loses the simulator too, the episode is an error."""
    try:
        with simulator_faults.ruled_out(simulator, claim, settings):
            info = run_episode(simulator.client, policy, settings, folder)
            if simulator_faults.deserves_another_start(simulator, claim, settings, info):
                shutil.rmtree(folder)
                info = run_episode(simulator.client, policy, settings, folder)
                simulator_faults.refuse_a_second(simulator, claim, settings, info)
        if info.error and faults.is_of_our_gpu(claim.item.run, info.error):
            raise WorkerFault(info.error)
        return info, folder
    except SimulatorLost as error:
        simulator.close()
        if claim.item.attempts < MAX_ATTEMPTS:
            raise
        # One episode that kills the simulator must not cost the others.
        cause = f"The simulator was lost in each of {MAX_ATTEMPTS} attempts. {error}"
        folder = folder.with_suffix(".lost")
        info = EpisodeInfo(task=settings.key.task, key=settings.key, outcome="error", error=cause)
        info.perturb = str(settings.condition)
        return write_info(folder, info), folder


def commit_episode(
    claim: Claim, info: EpisodeInfo, folder: Path, fingerprint: dict[str, Any] | None, *, quietly: bool = False
) -> None:
    name = f"{info.task} #{info.key.index}" if info.key else info.task
    name += f" under {info.perturb}" if info.perturb else ""
    if info.outcome == "error":
        shutdown.rule_out()
    if not quietly:
        length = f"{info.steps} step{pluralize(info.steps)}"
        logger.info("%s: %s after %s%s", name, info.outcome, length, info.error and f". {info.error}")
    earned = total_reward(folder)
    with claim.storing(folder) as (path, size), claim.committing() as run:
        if fingerprint:
            _check_fingerprint(run, fingerprint)
        episode_record(info, run=run, item=claim.item, path=path, bytes=size, total_reward=earned).save()
    if info.outcome == "error":
        _give_up_if_hopeless(run)


def _check_fingerprint(run: Run, fingerprint: dict[str, Any]) -> None:
    if not run.fingerprint:
        run.update(fingerprint=fingerprint)
    elif unlike := fingerprints.differences(fingerprint, run.fingerprint):
        what, advice = "This worker's simulator", "Give all workers the same versions"
        if run.benchmark and run.benchmark.tunnel_id:
            what, advice = "The environment that is being served", "Serve that one again and retry"
        raise RunFailed(
            f"{what} differs from the one that began the run: {'; '.join(unlike)}. {advice}, or clone the run."
        )


def _give_up_if_hopeless(run: Run) -> None:
    tried = run.episodes.filter(item__status=WorkItem.Status.DONE)  # the others are errors that Retry will replace
    counts = rollouts.tally(tried)
    tasks_tried = tried.values("task").distinct()  # one broken task says nothing of the others
    hopeless = counts["errors"] == counts["episodes"] >= _ERRORS_BEFORE_GIVING_UP
    if hopeless and tasks_tried.count() >= min(2, len(Benchmark.objects.get(runs=run).tasks)):
        lifecycle.fail(run.pk, rollouts.only_errors(run), rollouts.tally(run.episodes.all()))
