"""Turns what an external evaluator reports into episodes, as it runs or from its result files."""

import hashlib
import json
import logging
import shutil
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import av
import numpy as np

from episodes.recorder import Recorder
from jobs.errors import ClaimLost, RunFailed, WorkerFault
from jobs.kind import Executor
from jobs.kinds.common.rollout_executor import commit_episode
from jobs.kinds.evaluate.past_results import PastResultsParams
from jobs.kinds.evaluate.recipe_spec import RecipeEvaluateParams
from jobs.models import Benchmark, Run
from jobs.processes import child_environment
from jobs.processes.process import ProcessFailed, output_of
from jobs.processes.servers import ServerLost
from jobs.queue import faults
from jobs.queue.claims import MAX_ATTEMPTS, Claim
from jobs.recipes import behavior_results, commands, config
from jobs.recipes.behavior_results import Result
from jobs.recipes.parameters import own_values
from jobs.results import fingerprints
from jobs.rollout.relay import Relay
from jobs.serving.handle import PolicyHandle, RolloutContext
from jobs.serving.source import resolve
from policies.base import ConnectionLost, PolicyError, PolicyUnusable
from policies.serving import behavior
from policies.training import HostLost
from rollyard.keys import EpisodeKey
from rollyard.policy import websocket_server
from rollyard.recording import EpisodeInfo
from rollyard.specs import Specs, VectorSpec

logger = logging.getLogger(__name__)

_VIDEO = "evaluator"


class RecipeEvaluateExecutor(Executor[RecipeEvaluateParams]):
    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self._recipe = config.find(self.params.recipe, "evaluate")
        assert self._recipe.evaluate is not None
        if problem := commands.host_problem(self._recipe):
            raise RunFailed(problem)
        self._rules, self._values = self._recipe.evaluate, own_values(self._recipe.parameters, run.params)
        self._tasks = Benchmark.objects.get(runs=run).tasks
        self._prompts = dict.fromkeys(self._tasks, self.params.prompt) if self.params.prompt else self._read_prompts()
        given = {name: value for name, value in self._values.items() if value is not None}
        self._conditions = {**given, "simulator": self._recipe.name, **_revision(commands.directory(self._recipe))}
        self._source = resolve(self.params.policy)
        self._handle: PolicyHandle | None = None

    def execute(self, claim: Claim) -> None:
        if self._handle is None:
            turn = self._source.take_turn(claim, self.params.connections)
            self._handle = self._source.open(self.params, RolloutContext("behavior_openpi", turn, run_id=self.run.pk))
            self.opened.callback(self._handle.close)
        key, folder = EpisodeKey.model_validate(claim.item.payload), self.scratch / claim.token
        output, handle = folder.with_suffix(".output"), self._handle
        if key.task not in self._prompts:
            claim.warn("The recipe has no file of prompts, so each task's name is its prompt.")
        prompt = self._prompts.get(key.task, key.task.replace("_", " "))
        execution = handle.execution | ({"prompt": prompt} if self.params.prompt else {})
        claim.update_run(checkpoint=self._source.checkpoint, execution=execution)
        relay = Relay(handle.policy, handle.trained_specs, key, prompt, folder, self.params.frame_stride)
        self._run_evaluator(claim, relay, key, output)
        relay.end_episode()
        if relay.failure and faults.is_of_our_gpu(self.run, str(relay.failure)):
            raise WorkerFault(str(relay.failure))
        if isinstance(relay.failure, ConnectionLost) and claim.item.attempts < MAX_ATTEMPTS:
            raise ServerLost(f"{relay.failure}. The episode starts again")
        if isinstance(relay.failure, PolicyUnusable):
            raise relay.failure
        if relay.failure and not isinstance(relay.failure, PolicyError):
            raise RunFailed(f"{self._recipe.title} does not keep to the protocol: {relay.failure}")
        if relay.recorder is None or relay.specs is None:
            raise RunFailed(f"{self._recipe.title} ended without asking for an action. The log has its output.")
        info = EpisodeInfo(task=key.task, key=key, prompt=prompt, conditions=self._conditions)
        if relay.failure:
            info.outcome, info.error = "error", str(relay.failure)
        else:
            _add_result(claim, info, relay.recorder, self._result(output, key))
        info.metrics |= relay.metrics()
        fingerprint = fingerprints.build(self._conditions, relay.specs, self._tasks, 0)
        commit_episode(claim, relay.recorder.finish(info), folder, fingerprint)
        shutil.rmtree(output, ignore_errors=True)

    def _run_evaluator(self, claim: Claim, relay: Relay, key: EpisodeKey, output: Path) -> None:
        output.mkdir()
        with websocket_server.listen(lambda: nullcontext(relay), websocket_server.LOOPBACK, 0) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            host, port = server.socket.getsockname()
            ours = {"task": key.task, "instance": key.index, "host": host, "port": port, "output": output}
            invocation = commands.invocation(self._recipe, self._rules.command, self._values | ours)
            with commands.Program(self._recipe.title, invocation, self.scratch) as program:
                for _ in program.output():
                    if relay.failure:
                        return
                    if not claim.held():
                        raise ClaimLost(f"{claim.item.key} is no longer ours")
                    if time.monotonic() - relay.last_request_at > self._rules.silence_seconds:
                        raise HostLost(f"{self._recipe.title} was silent for {self._rules.silence_seconds:g} s")
                if not relay.failure:
                    program.check()

    def _result(self, output: Path, key: EpisodeKey) -> Result:
        if len(files := behavior_results.files_in(output)) != 1:
            raise RunFailed(f"{self._recipe.title} wrote {len(files)} result files for {key.task} #{key.index}, not 1.")
        return behavior_results.read(files[0])

    def _read_prompts(self) -> dict[str, str]:
        if not self._rules.prompts:
            return {}
        file = (commands.directory(self._recipe) or config.path().parent) / Path(self._rules.prompts).expanduser()
        try:
            entries = json.loads(file.read_bytes())
            found = {task: entries[task] for task in self._tasks}
            found = {task: each["task"] if isinstance(each, dict) else each for task, each in found.items()}
        except KeyError as error:
            raise RunFailed(f"{file} has no prompt under {error}.") from error
        except (OSError, ValueError, TypeError) as error:
            raise RunFailed(f"Cannot read the prompts in {file}: {error}") from error
        if wrong := [task for task, prompt in found.items() if not isinstance(prompt, str)]:
            raise RunFailed(f"The prompt of {wrong[0]} in {file} is not text.")
        return found


class PastResultsExecutor(Executor[PastResultsParams]):
    """These episodes have a score and a video, and no states or actions."""

    def execute(self, claim: Claim) -> None:
        file, folder = Path(claim.item.payload["file"]), self.scratch / claim.token
        result, nothing = behavior_results.read(file), VectorSpec(names=())
        specs = Specs(cameras=(), state=nothing, action=nothing, control_dt=behavior.CONTROL_DT)
        recorder = Recorder(folder, specs)
        recorder.add_observation(np.zeros(0))
        for _ in range(result.steps):
            recorder.add_action(np.zeros(0))
            recorder.add_observation(np.zeros(0))
        key = EpisodeKey(task=result.task, split="test", seed=0, index=result.instance, sample=result.rollout)
        if key.sample:
            claim.warn("Some instances have several rollouts. All are kept, and leaderboards count the first.")
        conditions = {"simulator": "behavior", "source": "imported result files"}
        info = EpisodeInfo(task=key.task, key=key, conditions=conditions, source={"path": str(file)})
        _add_result(claim, info, recorder, result)
        fingerprint = fingerprints.build(conditions, specs, Benchmark.objects.get(runs=self.run).tasks, 0)
        commit_episode(claim, recorder.finish(info), folder, fingerprint)


def _add_result(claim: Claim, info: EpisodeInfo, recorder: Recorder, result: Result) -> None:
    info.outcome, info.score = "success" if result.success else "failure", result.score
    info.metrics = {**result.metrics, "instance_id": result.instance}
    info.start_hash = hashlib.sha256(f"behavior {result.task} {result.instance}".encode()).hexdigest()[:32]
    if result.video is None:
        claim.warn("The evaluator left no video of some episodes.")
        return
    try:
        recorder.add_video(_VIDEO, result.video)
        info.lossy_frames = True
    except (av.FFmpegError, IndexError) as error:
        claim.warn(f"The video {result.video.name} cannot be read, so its episode has none: {error}")


def _revision(checkout: Path | None) -> dict[str, Any]:
    """Results of different versions of a simulator are not ranked together."""
    if checkout is None or not (checkout / ".git").exists() or not shutil.which("git"):
        return {}
    try:
        commit = output_of(["git", "-C", str(checkout), "rev-parse", "HEAD"], child_environment.listed())
    except ProcessFailed as error:
        logger.info("git does not tell the evaluator's revision: %s", error)
        return {}
    return {"simulator_revision": commit[:12]}
