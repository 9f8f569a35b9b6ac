"""Evaluation presets: how somebody else evaluates a family of checkpoints, and the score that they published."""

import tomllib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from jobs.params import EXPERT, ZERO, ChunkSteps, EpisodeCount, Line
from policies.chunking import RECEDING
from rollyard.specs import Frozen

Percent = Annotated[float, Field(ge=0, le=100)]

# Every preset fixes these parameters of `evaluate` too.
_USUAL = {"split": "test", "seed": 0, "max_steps": None, "mode": RECEDING, "chunk_length": None, "delay": 0}
_IF_UNSET = {"max_steps": "the benchmark's own limit", "execute": "the policy's own", "chunk_length": "the whole chunk"}


class Published(Frozen):
    """The success rates of one checkpoint, in percent as its source gives them."""

    checkpoint: Line
    source: Line
    url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    overall: Percent
    groups: dict[str, Percent] = Field({})


class Preset(Frozen):
    name: Line
    title: Line
    benchmark: Line  # which fixes the rules: step limits, initial states, rendering and prompts
    layout: Line
    episodes: EpisodeCount
    execute: ChunkSteps | None = None  # None keeps the checkpoint's own
    groups: dict[Line, tuple[str, ...]] = Field({})  # the tasks of each figure, as names or patterns such as goal-*
    published: Published | None = None
    unpublished: str = "No score is published for this preset."
    differences: tuple[str, ...] = ()  # from the evaluation that it follows

    @model_validator(mode="after")
    def _scores_are_of_its_groups(self) -> Self:
        if self.published and (stray := self.published.groups.keys() - self.groups.keys()):
            raise ValueError(f"published.groups has {', '.join(sorted(stray))}, which groups lacks")
        return self

    def departures(self, params: Mapping[str, Any]) -> list[str]:
        """How an evaluation's parameters differ from it, in phrases such as 'episodes is 2, not 50'."""
        of_models = {} if params["policy"] in (EXPERT, ZERO) else {"layout": self.layout, "execute": self.execute}
        fixed = {"episodes": self.episodes, **of_models, **_USUAL}
        found = [_departure(name, params[name], value) for name, value in fixed.items() if params[name] != value]
        return [*found, f"it is perturbed by {params['perturb']}"] if params.get("perturb") else found

    def tasks_of(self, group: str, tasks: Iterable[str]) -> list[str]:
        return [task for task in tasks if any(fnmatchcase(task, pattern) for pattern in self.groups[group])]


def _departure(name: str, given: Any, fixed: Any) -> str:
    if given is None:
        return f"{name} cannot be set for this policy"
    return f"{name} is {given}, not {_IF_UNSET[name] if fixed is None else fixed}"


PRESETS = {
    name: Preset(name=name, **fields)
    for name, fields in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items()
}
