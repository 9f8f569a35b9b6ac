"""What a kind of run declares. Each kind lives in a folder of jobs/kinds, or in a plug-in."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from episodes.registry import Registry

if TYPE_CHECKING:
    from django.db.models import QuerySet

    from jobs.models import Episode, Output, Requirement, Run, Worker
    from jobs.params import Params
    from jobs.queue.backlog import EpisodeGrid
    from jobs.queue.claims import Claim
    from jobs.serving.source import PolicySource

P = TypeVar("P", bound="Params")

# What a run does with a GPU: nothing, little more than render, load a model, or take all of its memory.
GpuUse = Literal["none", "light", "model", "whole"]


@dataclass(frozen=True)
class GpuModel:
    """A model that a run loads onto its GPU."""

    key: str  # runs of one kind with equal keys need equally much memory
    megabytes: int = 0  # a generous estimate, until it has been measured; 0 if there is none
    shared: bool = False  # a run's slots on one GPU share one copy


@dataclass(frozen=True)
class Plan:
    """What a launch creates."""

    title: str
    params: Params  # with defaults such as the name filled in
    items: Mapping[str, dict[str, Any]] | EpisodeGrid  # key → payload, in the order to work on them
    needs: Sequence[Output | None] = ()  # datasets and checkpoints to wait for
    requires: Sequence[Requirement] = ()  # what a worker must have to take the run
    makes: Sequence[tuple[str, str]] = ()  # (kind of output, name)
    policy: PolicySource | None = None  # what the checkpoints that it makes will be
    fields: Mapping[str, Any] = field(default_factory=dict)  # columns to set on the Run
    followers: Sequence[tuple[str, dict[str, Any]]] = ()  # (kind, params) of runs to launch with it
    stages: Mapping[str, int] = field(default_factory=dict)  # key → stage, where that is not 0
    most_gpus: int | None = None  # that it can use, if there is a limit
    gpu: GpuModel | GpuUse | None = None  # where the parameters decide this; None is the kind's `gpu_use`


@dataclass(frozen=True)
class Curve:
    """How a metric is drawn."""

    title: str  # an empty title hides the metric
    percent: bool = False
    smooth: bool = False


class Executor(ABC, Generic[P]):
    """Does the work, in the run's own process. It is built once, so servers and models stay loaded between items."""

    def __init__(self, run: Run, scratch: Path) -> None:
        self.run, self.scratch = run, scratch
        self.params: P = run.parameters
        self.opened = ExitStack()  # for what must be closed when the process has done its work

    @abstractmethod
    def execute(self, claim: Claim) -> None:
        """Does the item's work and ends with `claim.committing()`."""

    def close(self) -> None:
        """Stops whatever it started."""
        self.opened.close()


class RunKind(Generic[P]):
    """The web process loads this, so its module imports nothing heavy.

    `page.html` and `summary.html` beside that module are the run's page and its line in a table of runs.
    """

    title = description = ""
    params: type[P]
    executor: str  # its Executor as "module:Class", which only the run's own process imports
    in_menu = True  # False for kinds that pages launch by themselves
    on_workers = True  # False if a member's own process does the work, so that it has no items and no executor
    variants: ClassVar[Mapping[str, RunKind[Any]]] = {}  # parameter → the kind that takes over when it is given

    trains = False  # it ends in a checkpoint, and waits behind shorter runs of its priority
    preemptible = True  # it can give up its slot between two items
    gpu_use: GpuUse = "light"  # a kind that `trains` loads at least a model
    ranked = False  # its episodes go on leaderboards
    stresses = False  # its result is that of a stress test, which can be overlaid and go into reports
    evaluates = False  # it rolls a policy out only to score it, so a token with that scope may launch it
    retries_errors = False  # a run that succeeded can be retried, to replace the episodes that ended in an error
    makes_dataset = False  # its episodes exist for that dataset, and go when no dataset holds them
    improves_policy = False  # its checkpoints are judged against the one that it started from
    several_samples = False  # it rolls each initial state out several times
    installs_simulator = False  # it installs the one that its parameter `simulator` names
    shows_inputs = False  # its result shows what it `reads`, so that must stay while the run exists
    bookkeeping: Sequence[str] = ()  # the parameters that have no effect on the weights, beyond rounding

    curves: ClassVar[Mapping[str, Curve]] = {}  # by metric, in the order of the charts
    step_name = "step"

    def form_model(self, values: Mapping[str, Any]) -> type[P]:
        """The model that checks a launch. A recipe adds its own parameters. May raise BadParameters."""
        return self.params

    def describe(self, values: Mapping[str, Any]) -> str:
        return self.description

    def forms(self) -> list[tuple[str, str]]:
        """The label and the address of each of its launch forms, if it has several."""
        return []

    def plan(self, params: P) -> Plan:
        """Lists the work, or raises BadParameters."""
        raise NotImplementedError

    def forecast(self, values: Mapping[str, Any]) -> str:
        """What its launch form says that these values would set going, and says again as they change."""
        return ""

    def provided_here(self) -> Sequence[Requirement]:
        """Each worker calls this to learn which of this kind's own requirements its host meets."""
        return ()

    def suits(self, worker: Worker, run: Run) -> bool:
        """Whether a worker that meets the run's requirements should take it."""
        return True

    def lacking(self, worker: Worker, run: Run) -> list[str]:
        """What a worker lacks for the run besides its requirements, each to follow "Waiting for a worker with"."""
        return []

    def wants_all_gpus(self, run: Run) -> bool:
        return run.hosts > 1

    def finish(self, run: Run) -> dict[str, Any]:
        """The last commit calls it for the result, by default what the executor stored. May raise RunFailed."""
        run.refresh_from_db()
        return run.result

    def retry_obstacle(self, run: Run) -> str | None:
        return None

    def reads(self, run: Run) -> QuerySet[Episode] | None:
        """Other runs' episodes, which must stay while this run is active."""
        return None

    def metrics(self, run: Run) -> Mapping[str, Sequence[int]]:
        """Maps the name of each metric that the run has logged to steps at which it was NaN or infinite."""
        return dict.fromkeys(run.metrics.values_list("name", flat=True).distinct(), ())

    def curve(self, metric: str) -> Curve:
        return self.curves.get(metric, Curve(metric.replace("_", " ").capitalize()))

    def config(self, run: Run) -> dict[str, Any]:
        """A training's settings, as a table of its checkpoints' episodes shows them."""
        return run.params

    def training_settings(self, run: Run) -> dict[str, Any] | None:
        """What decided its checkpoints' weights, with `seed`, if they do not record that in their own lineage."""
        return None

    def page_context(self, run: Run) -> dict[str, Any]:
        return {}

    def result_lines(self, run: Run) -> Sequence[str]:
        """What `rollyard launch` says of the run's result, beside the JSON."""
        return ()

    def downloads(self, run: Run) -> Mapping[str, str]:
        """Maps the name of each folder in the run's download to its path in storage."""
        return {}


run_kinds: Registry[RunKind[Any]] = Registry("kind of run", "rollyard.run_kinds", RunKind, {})  # see jobs.apps


def kinds_that(have: Callable[[RunKind[Any]], object]) -> list[str]:
    """The names of the kinds for which `have` is true, to filter runs by."""
    return [name for name, kind in run_kinds.loaded().items() if have(kind)]


def choose_variant(name: str, values: Mapping[str, Any]) -> tuple[str, RunKind[Any]]:
    """The parameter that picks a variant, or "", and the kind that then handles the launch."""
    kind = run_kinds.get(name)
    return next((each for each in kind.variants.items() if each[0] in values), ("", kind))


def template_of(owner: object, file: str, default: str) -> str:
    """The template beside the module of this object's class, or else of a class that it inherits from."""
    beside = (Path(inspect.getfile(each)).with_name(file) for each in type(owner).__mro__ if each is not object)
    return next((str(path) for path in beside if path.exists()), default)
