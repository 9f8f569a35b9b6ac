"""The simulators that Rollyard knows, described without importing any of them."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from episodes.registry import Registry

_BUILT_IN = ("metaworld", "arena", "libero", "kinder", "robosuite", "molmospaces", "gymnasium", "remote", "serve_env")


@dataclass(frozen=True)
class Suite:
    tasks: tuple[str, ...]
    description: str = ""
    max_steps: int | None = None  # None keeps the simulator's own step limit
    config: Mapping[str, Any] = field(default_factory=dict)  # where it differs from the defaults
    metric: str = "success"  # or "score" or "return"
    prompts: Mapping[str, str] = field(default_factory=dict)  # by task, in place of the simulator's


@dataclass(frozen=True)
class SimulatorEntry:
    title: str
    adapter: str  # module:Class, built inside the env server from the config as a plain dict
    config: type[BaseModel]
    tasks: Mapping[str, str]  # name → instruction
    suites: Mapping[str, Suite] = field(default_factory=dict)
    has_expert: bool | frozenset[str] = False  # for all tasks, or for these
    factors: frozenset[str] = frozenset()  # the perturbations that its adapter's `perturb` takes
    # Those of `factors` that change nothing in these tasks with this config, such as `camera` if none is fixed.
    idle_factors: Callable[[list[str], Mapping[str, Any]], Set[str]] = lambda tasks, config: frozenset()
    replay_config: Mapping[str, Any] = field(default_factory=dict)  # overrides for good-looking replays
    description: str = ""
    caveat: str = ""  # what has not been run for real
    pins: Path | None = None  # every package of its own virtualenv; None runs it in Rollyard's
    assets: str = ""  # a module that fetches them, run once in that virtualenv
    task_benchmarks: bool = True  # each task is a built-in benchmark too
    layout: str = "rollyard"  # the observation mapping that external policies for it expect
    tasks_of: Callable[[Any], list[str]] | None = None  # where the config names the tasks, and `tasks` is empty
    cameras_of: Callable[[Mapping[str, Any]], Sequence[str] | None] | None = None  # from a config as a plain dict
    scenes_of: Callable[[Any], int] | None = None  # counts a config's initial states, if they are a fixed list
    one_client: bool = False  # an external server that a second worker would disturb
    problem: Callable[[list[str], Any], str | None] | None = None  # why these tasks and this config make no benchmark
    # The defaults that differ for a benchmark that is ranked by return, from the settings that were given.
    return_defaults: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda given: {}
    renders: bool = True  # whether a worker needs a working MuJoCo renderer for it
    runs_elsewhere: bool = False  # on a device that the worker does not know
    tunnelled: bool = False  # a member's process serves each benchmark and defines it, so there is no adapter

    def has_expert_for(self, tasks: list[str]) -> bool:
        return self.has_expert if isinstance(self.has_expert, bool) else self.has_expert.issuperset(tasks)

    def factors_for(self, tasks: list[str], config: Mapping[str, Any]) -> frozenset[str]:
        """Those that a benchmark can be perturbed with."""
        return self.factors - self.idle_factors(tasks, config)


simulators: Registry[SimulatorEntry] = Registry(
    "simulator", "rollyard.simulators", SimulatorEntry, {name: f"simulators.{name}.entry:ENTRY" for name in _BUILT_IN}
)
