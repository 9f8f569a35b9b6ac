"""Makes ordinary episodes of what an outside evaluator reports, as it runs or afterwards."""

import hashlib
import json
import logging
import shutil
import subprocess
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import av
import numpy as np

from episodes import child_environment
from episodes.keys import EpisodeKey
from episodes.recorder import Recorder
from episodes.recording import EpisodeInfo
from episodes.specs import Specs, VectorSpec
from jobs.claims import MAX_ATTEMPTS, Claim
from jobs.errors import ClaimLost, RunFailed
from jobs.executors.base import Executor, add_warning
from jobs.executors.rollouts import commit_episode
from jobs.executors.stage import PolicyStage
from jobs.kinds.playing import PlayerParams
from jobs.models import Benchmark, Run
from jobs.recipes import behavior_results, commands, config
from jobs.recipes.behavior_results import BadResult, Result
from jobs.recipes.parameters import own_values
from jobs.recipes.programs import Program
from jobs.results import fingerprints
from jobs.rollout.relay import Relay
from jobs.rollout.servers import ServerLost
from policies.base import ConnectionLost, PolicyError, PolicyUnusable
from policies.serving import behavior, listening
from policies.serving.remote import RemotePolicy
from policies.training import HostLost

logger = logging.getLogger(__name__)

_VIDEO = "evaluator"


class RecipeEvaluateExecutor(Executor):
    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self._recipe = config.find(run.params["recipe"], "evaluate")
        assert self._recipe.evaluate is not None
        if problem := commands.host_problem(self._recipe):
            raise RunFailed(problem)
        self._rules, self._values = self._recipe.evaluate, own_values(self._recipe.parameters, run.params)
        self._tasks = Benchmark.objects.get(runs=run).tasks
        self._prompts = (
            dict.fromkeys(self._tasks, run.params["prompt"]) if run.params["prompt"] else self._read_prompts()
        )
        given = {name: value for name, value in self._values.items() if value is not None}
        self._conditions = {**given, "simulator": self._recipe.name, **_revision(commands.directory(self._recipe))}
        known = PlayerParams.model_fields.keys() & run.params.keys()  # an older run lacks newer parameters
        player = PlayerParams.model_validate({name: run.params[name] for name in known})
        self._stage = PolicyStage(player, 0, "behavior_openpi")

    def execute(self, claim: Claim) -> None:
        self._stage.prepare(claim)
        key, folder = EpisodeKey.model_validate(claim.item.payload), self.scratch / claim.token
        output, execution = folder.with_suffix(".output"), self._stage.execution
        if key.task not in self._prompts:
            add_warning(claim, "The recipe has no file of prompts, so each task's name is its prompt.")
        prompt = self._prompts.get(key.task, key.task.replace("_", " "))
        with claim.writing():
            execution |= {"prompt": prompt} if self.run.params["prompt"] else {}
            Run.objects.filter(pk=self.run.pk).update(checkpoint=self._stage.checkpoint, execution=execution)
        trained = base.trained if isinstance(base := self._stage.base, RemotePolicy) else None
        relay = Relay(self._stage.policy, trained, key, prompt, folder, self.run.params["frame_stride"])
        self._play(claim, relay, key, output)
        relay.end_episode()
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
            _join(claim, info, relay.recorder, self._result(output, key))
        info.metrics |= relay.metrics()
        fingerprint = fingerprints.build(self._conditions, relay.specs, self._tasks, 0)
        commit_episode(claim, relay.recorder.finish(info), folder, fingerprint)
        shutil.rmtree(output, ignore_errors=True)

    def close(self) -> None:
        self._stage.close()

    def _play(self, claim: Claim, relay: Relay, key: EpisodeKey, output: Path) -> None:
        output.mkdir()
        with listening.listen(lambda: nullcontext(relay), listening.LOOPBACK, 0) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            host, port = server.socket.getsockname()
            ours = {"task": key.task, "instance": key.index, "host": host, "port": port, "output": output}
            invocation = commands.invocation(self._recipe, self._rules.command, self._values | ours)
            with Program(self._recipe.title, invocation, self.scratch) as program:
                for _ in program.output():
                    if relay.failure:
                        return
                    if not claim.held():
                        raise ClaimLost(f"{claim.item.key} is no longer ours")
                    if time.monotonic() - relay.heard_at > self._rules.silence_seconds:
                        raise HostLost(f"{self._recipe.title} was silent for {self._rules.silence_seconds:g} s")
                if not relay.failure:
                    program.check()

    def _result(self, output: Path, key: EpisodeKey) -> Result:
        if len(files := behavior_results.files_in(output)) != 1:
            raise RunFailed(f"{self._recipe.title} wrote {len(files)} result files for {key.task} #{key.index}, not 1.")
        return _read(files[0])

    def _read_prompts(self) -> dict[str, str]:
        if not self._rules.prompts:
            return {}
        file = (commands.directory(self._recipe) or config.path().parent) / Path(self._rules.prompts).expanduser()
        try:
            entries = json.loads(file.read_bytes())
            found = {
                task: entries[task]["task"] if isinstance(entries[task], dict) else entries[task]
                for task in self._tasks
            }
        except KeyError as error:
            raise RunFailed(f"{file} has no prompt under {error}.") from error
        except (OSError, ValueError, TypeError) as error:
            raise RunFailed(f"Cannot read the prompts in {file}: {error}") from error
        if wrong := [task for task, prompt in found.items() if not isinstance(prompt, str)]:
            raise RunFailed(f"The prompt of {wrong[0]} in {file} is not text.")
        return found


class PastResultsExecutor(Executor):
    """These episodes have a score and a video, and no states or actions."""

    def execute(self, claim: Claim) -> None:
        file, folder = Path(claim.item.payload["file"]), self.scratch / claim.token
        result, nothing = _read(file), VectorSpec(names=())
        specs = Specs(cameras=(), state=nothing, action=nothing, control_dt=behavior.CONTROL_DT)
        recorder = Recorder(folder, specs)
        recorder.add_observation(np.zeros(0))
        for _ in range(result.steps):
            recorder.add_action(np.zeros(0))
            recorder.add_observation(np.zeros(0))
        key = EpisodeKey(task=result.task, split="test", seed=0, index=result.instance, sample=result.rollout)
        if key.sample:
            add_warning(claim, "Some instances have several rollouts. All are kept, and leaderboards count the first.")
        conditions = {"simulator": "behavior", "source": "imported result files"}
        info = EpisodeInfo(task=key.task, key=key, conditions=conditions, source={"path": str(file)})
        _join(claim, info, recorder, result)
        fingerprint = fingerprints.build(conditions, specs, Benchmark.objects.get(runs=self.run).tasks, 0)
        commit_episode(claim, recorder.finish(info), folder, fingerprint)


def _read(file: Path) -> Result:
    try:
        return behavior_results.read(file)
    except BadResult as error:
        raise RunFailed(f"{error}.") from error


def _join(claim: Claim, info: EpisodeInfo, recorder: Recorder, result: Result) -> None:
    info.outcome, info.score = "success" if result.success else "failure", result.score
    info.metrics = {**result.metrics, "instance_id": result.instance}
    info.start_hash = hashlib.sha256(f"behavior {result.task} {result.instance}".encode()).hexdigest()[:32]
    if result.video is None:
        add_warning(claim, "The evaluator left no video of some episodes.")
        return
    try:
        recorder.add_video(_VIDEO, result.video)
        info.lossy_frames = True
    except (av.FFmpegError, IndexError) as error:
        add_warning(claim, f"The video {result.video.name} cannot be read, so its episode has none: {error}")


def _revision(checkout: Path | None) -> dict[str, Any]:
    """Results of different versions of a simulator are not ranked together."""
    if checkout is None or not (checkout / ".git").exists() or not shutil.which("git"):
        return {}
    command = ["git", "-C", str(checkout), "rev-parse", "HEAD"]
    asked = subprocess.run(command, env=child_environment.listed(), capture_output=True, text=True, check=False)
    return {} if asked.returncode else {"simulator_revision": asked.stdout[:12]}
