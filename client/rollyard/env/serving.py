"""`serve_env`: makes a benchmark of an environment that runs in this process."""

import math
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from numbers import Integral, Real
from typing import Any, Literal

from rollyard import provenance
from rollyard.console import say
from rollyard.dashboard import Dashboard, dashboard, retrying
from rollyard.env import code_version
from rollyard.env.reporting import Sources, by_name
from rollyard.env.tasks import Tasks
from rollyard.env.trial import Options, Task, try_out
from rollyard.errors import RollyardError
from rollyard.tunnel import Tunnel

Factory = Callable[[], Any]
Metric = Literal["success", "score", "return"]

_SECONDS_TO_CONNECT = 30
_SECONDS_TO_NOTICE = 3  # for the dashboard to learn that the process before this one has ended


class ServedEnv:
    """A benchmark that a thread of this process serves, until `stop` or the end of a `with` block."""

    def __init__(self, name: str, url: str, tunnel: Tunnel) -> None:
        self.name, self.url, self._tunnel = name, url, tunnel
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name=f"serve_env {name}", daemon=True)

    def __repr__(self) -> str:
        return f"<ServedEnv {self.name}, {'stopped' if self._tunnel.stopped.is_set() else 'serving'}: {self.url}>"

    def __enter__(self) -> "ServedEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Raises whatever stopped it earlier. Runs that are under way wait until it is served again."""
        self._tunnel.stop()
        self._thread.join()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _start(self) -> None:
        self._thread.start()
        try:
            for _ in range(100 * _SECONDS_TO_CONNECT):
                if self._tunnel.connected.wait(0.01):
                    return
                if not self._thread.is_alive():
                    break
            raise RollyardError(f"Could not connect in {_SECONDS_TO_CONNECT} s. A proxy must pass websockets on.")
        except BaseException:
            self.stop()
            raise

    def _serve(self) -> None:
        try:
            self._tunnel.serve()
        except BaseException as error:  # noqa: BLE001 (`stop` raises it)
            self._failure = error
            say(f"Stopped serving {self.name}. {error}")


@dataclass(frozen=True)
class Benchmark:
    """A user's environments, tried out and found to fit together."""

    tasks: Mapping[str, Task]
    metric: str
    conditions: Mapping[str, Any]  # its part of the fingerprint
    repeatable: bool

    @property
    def expert_code(self) -> str:
        return code_version.digest({name: task.expert_code for name, task in self.tasks.items()})

    def simulator(self) -> Tasks:
        return Tasks(self.tasks, self.conditions, repeatable=self.repeatable)


def serve_env(
    make_env: Factory | Mapping[str, Factory],
    *,
    name: str,
    cameras: Sequence[str] | None = None,
    state: Sequence[str] | None = None,
    prompt: str | Mapping[str, str] | None = None,
    success: str | Callable[..., Any] | Literal[False] | None = None,
    score: str | Callable[..., float] | None = None,
    expert: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    stages: Sources | Mapping[str, Sources] | None = None,
    events: Sources | Mapping[str, Sources] | None = None,
    positions: Sources | Mapping[str, Sources] | None = None,
    metric: Metric | None = None,
    success_rule: Literal["ever", "at_end"] | None = None,
    max_steps: int | None = None,
    rate: float | None = None,
    version: str | int | None = None,
    description: str | None = None,
    repeatable: bool = True,
    connections: int = 1,
    block: bool = True,
) -> ServedEnv:
    """Serves a Gymnasium environment as the benchmark `name`, which is created on first use.

    `make_env` builds it, or maps tasks to such functions. `cameras`, `state` and `prompt` are keys of its observation,
    and `success` and `score` are keys of its info. What is left out is guessed, and printed. `expert` takes `obs`,
    `env` or `info`, by its parameters' names, and returns an action. Change `version` when the assets change.

    `stages` lists keys of the info that turn true on the way to a success, in order, and `events` lists others, such
    as `dropped`. `positions` lists keys of points, such as `hand`, `object` and `goal`. Each may also map names to keys
    or functions. No policy sees them.

    It serves until Ctrl-C. With `block=False` a thread serves, and it returns once that is connected.
    """
    site = dashboard()
    site.get("version")  # a wrong address or token is said at once, and only a later absence is waited out
    options = Options(
        _keys("cameras", cameras),
        _keys("state", state),
        success=success,
        score=score,
        max_steps=max_steps,
        rate=rate,
        repeatable=repeatable,
        connections=connections,
    )
    reported = {"stages": stages, "events": events, "positions": positions}
    benchmark = prepare(
        make_env, name, options, prompt=prompt, expert=expert, metric=metric, version=version, reported=reported
    )
    definition = {"name": name, "description": description, "tasks": list(benchmark.tasks), "max_steps": max_steps}
    body = definition | {
        "metric": benchmark.metric,
        "success_rule": success_rule,
        "config": {
            "code_version": benchmark.conditions["simulator_version"],
            "cameras": [camera["name"] for camera in next(iter(benchmark.tasks.values())).specs["cameras"]],
            "expert": expert is not None,
            "repeatable": repeatable,
            "expert_repeatable": repeatable and all(task.expert_repeats for task in benchmark.tasks.values()),
            "expert_code": benchmark.expert_code if expert is not None else "",
        },
        "connections": connections,
        "provenance": provenance.capture(),
    }
    grant = _offer(site, body)
    tunnel = Tunnel(site, grant, lambda connection: benchmark.simulator().serve(connection))
    served = ServedEnv(name, site.link(grant["page"]), tunnel)
    if not block:
        served._start()
        say(f"Serving {name}: {served.url}")
        return served
    say(f"Serving {name} until Ctrl-C: {served.url}")
    try:
        tunnel.serve()
    except KeyboardInterrupt:
        say(f"Stopped serving {name}. Its runs wait until it is served again.")
    return served


def prepare(
    make_env: Factory | Mapping[str, Factory],
    name: str,
    options: Options,
    *,
    prompt: str | Mapping[str, str] | None = None,
    expert: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    metric: str | None = None,
    version: str | int | None = None,
    reported: Mapping[str, Any] | None = None,
) -> Benchmark:
    """Tries each task out, and says what was chosen. It needs no dashboard."""
    factories = _factories(make_env, name)
    _check(options, metric)
    prompts, experts = _per_task("prompt", prompt, factories), _per_task("expert", expert, factories)
    if not all(each is None or callable(each) or hasattr(each, "act") for each in experts.values()):
        raise RollyardError("expert: give a function that takes obs or env, and returns an action.")
    sources = {option: _sources(option, given, factories) for option, given in (reported or {}).items()}
    own: dict[str, dict[str, Any]] = {
        task: {option: each[task] for option, each in sources.items()} for task in factories
    }
    tasks = {
        task: try_out(task, factory, replace(options, prompt=prompts[task], expert=experts[task], **own[task]))
        for task, factory in factories.items()
    }
    _require_equal_specs(tasks)
    chosen = _metric(metric, tasks, options)
    code = code_version.digest({name: task.code for name, task in tasks.items()})
    conditions = {
        "simulator": "serve_env",
        "simulator_version": code if version is None else f"{code}+{version}",
        "packages": sorted({package for task in tasks.values() for package in task.code.packages}),
        **_merged({name: task.setup.conditions for name, task in tasks.items()}),
        **({} if options.repeatable else {"repeatable": False}),
    }
    said = _merged({name: task.said for name, task in tasks.items()})
    said |= {"metric" if metric else "metric (guessed)": chosen, "code version": conditions["simulator_version"]}
    lines = [f"  {topic}: {text if isinstance(text, str) else '; '.join(text)}" for topic, text in said.items()]
    say("\n".join([f"{name}, with the task{'s' if len(tasks) > 1 else ''} {', '.join(tasks)}:", *lines]))
    return Benchmark(tasks, chosen, conditions, options.repeatable)


def _offer(site: Dashboard, body: dict[str, Any]) -> dict[str, Any]:
    deadline = time.monotonic() + _SECONDS_TO_NOTICE
    while True:
        try:
            return retrying(partial(site.post, "environments", body))
        except RollyardError as error:
            if error.status != HTTPStatus.CONFLICT or time.monotonic() > deadline:
                raise
        time.sleep(0.25)


def _factories(make_env: Factory | Mapping[str, Factory], name: str) -> Mapping[str, Factory]:
    factories = make_env if isinstance(make_env, Mapping) else {re.sub(r"[^\w.-]+", "-", name).lstrip(".-"): make_env}
    if not factories or not all(isinstance(task, str) and callable(each) for task, each in factories.items()):
        example = 'lambda: gymnasium.make("Pendulum-v1")'
        raise RollyardError(
            f"Give a function that makes the environment, such as {example}, or a dict of them by task."
        )
    return factories


def _keys(option: str, given: Sequence[str] | None) -> list[str] | None:
    keys = [given] if isinstance(given, str) else given
    if keys is not None and not (isinstance(keys, Sequence) and len(set(keys)) == len(keys)):
        raise RollyardError(f"{option}: give a list of the observation's keys, each of them once.")
    return None if keys is None else [str(key) for key in keys]


def _check(options: Options, metric: str | None) -> None:
    """The dashboard checks these too, but the trial comes first."""
    for option, count in (("max_steps", options.max_steps), ("connections", options.connections)):
        if count is not None and not (isinstance(count, Integral) and count > 0):
            raise RollyardError(f"{option}: give a whole number from 1, not {count!r}.")
    if options.rate is not None and not (isinstance(options.rate, Real) and 0 < options.rate < math.inf):
        raise RollyardError(f"rate: give the steps per simulated second, not {options.rate!r}.")
    if metric not in (None, "success", "score", "return"):
        raise RollyardError(f'metric: give "success", "score" or "return", not {metric!r}.')


def _per_task(option: str, given: Any, tasks: Mapping[str, Factory]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(tasks, given)
    if set(given) != set(tasks):
        raise RollyardError(f"{option}: give one for each of the tasks {', '.join(tasks)}, or one for all.")
    return given


def _sources(option: str, given: Any, tasks: Mapping[str, Factory]) -> dict[str, Any]:
    """By task. A dict that holds lists or dicts is by task, and any other is by name."""
    if (
        isinstance(given, Mapping)
        and given
        and all(isinstance(each, list | tuple | Mapping) for each in given.values())
    ):
        return {task: by_name(option, each) for task, each in _per_task(option, given, tasks).items()}
    return dict.fromkeys(tasks, by_name(option, given))


def _require_equal_specs(tasks: Mapping[str, Task]) -> None:
    (first_name, first), *others = tasks.items()
    for name, task in others:
        for part, spec in task.specs.items():
            if spec != first.specs[part]:
                raise RollyardError(
                    f"One policy must fit all tasks of a benchmark, but these differ in their {part}. {first_name} has "
                    f"{first.specs[part]}, and {name} has {spec}. Serve them under two names."
                )


def _metric(given: str | None, tasks: Mapping[str, Task], options: Options) -> str:
    lacking = [name for name, task in tasks.items() if not task.has_success]
    metric = given or ("score" if options.score else "return" if len(lacking) == len(tasks) else "success")
    if metric == "success" and lacking:
        advice = 'Name its key with success=, or give metric="return".'
        raise RollyardError(f"Nothing says when an episode of {lacking[0]} succeeds. {advice}")
    if metric == "score" and not options.score:
        raise RollyardError("To rank by score, name the key of the info that runs from 0 to 1, with score=.")
    return metric


def _merged(by_task: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each value once where all tasks agree, and else as a list by task."""
    merged = {}
    for key in dict.fromkeys(key for values in by_task.values() for key in values):
        first, *others = (values.get(key) for values in by_task.values())
        listed = sorted(f"{task}: {values[key]}" for task, values in by_task.items() if key in values)
        merged[key] = first if all(other == first for other in others) else listed
    return merged
