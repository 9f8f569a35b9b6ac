"""The kinds of run. A kind's module is light; its executor is imported only by the run's own subprocess."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import QuerySet

from episodes.registry import Registry
from jobs.backlog import EpisodeGrid
from jobs.models import Episode, Output, Run
from jobs.params import Params


@dataclass(frozen=True)
class Plan:
    """What a launch creates."""

    title: str
    params: Params  # with defaults such as the name filled in
    items: Mapping[str, dict[str, Any]] | EpisodeGrid  # key → payload, in the order to work on them
    needs: Sequence[Output] = ()
    makes: Sequence[tuple[str, str]] = ()  # (kind of output, name)
    fields: Mapping[str, Any] = field(default_factory=dict)  # of the Run
    followers: Sequence[tuple[str, dict[str, Any]]] = ()  # (kind, params) of runs to launch with it
    stages: Mapping[str, int] = field(default_factory=dict)  # key → stage, where that is not 0


@dataclass(frozen=True)
class RunKind:
    title: str
    description: str
    params: type[Params]
    plan: Callable[[Any], Plan]  # raises BadParameters
    executor: str  # module:Class, a jobs.executors.base.Executor
    finish: Callable[[Run], dict[str, Any]]  # runs in the last commit and returns the result; may raise RunFailed
    in_menu: bool = True  # False for kinds that pages launch by themselves
    retries_errors: bool = False  # a run that succeeded can be retried, to replace the episodes that ended in an error
    makes_dataset: bool = False  # its episodes exist for that dataset, and go when no dataset holds them
    reads: Callable[[Run], QuerySet[Episode]] | None = None  # other runs' episodes, which must stay while it is active
    replays: bool = False  # it renders what it reads again, in its simulator
    shows_inputs: bool = False  # its result shows what it read, so that must stay while the run exists
    # parameter → module:function(its value) → the RunKind that takes over when that parameter is given
    variants: Mapping[str, str] = field(default_factory=dict)


run_kinds: Registry[RunKind] = Registry(
    "kind of run",
    "rollyard.run_kinds",
    RunKind,
    {
        **{
            name: f"jobs.kinds.{name}:KIND"
            for name in (
                "collect",
                "train",
                "correct",
                "reinforce",
                "evaluate",
                "replay",
                "latents",
                "install",
                "register",
            )
        },
        **{name: f"jobs.kinds.{name}ing:KIND" for name in ("import", "export")},
    },
)


def kind_of(name: str, params: Mapping[str, Any]) -> RunKind:
    """Raises BadParameters if the parameters name a recipe that this host lacks."""
    kind = run_kinds.get(name)
    for parameter, variant in kind.variants.items():
        if parameter in params:
            return pkgutil.resolve_name(variant)(params[parameter])
    return kind
