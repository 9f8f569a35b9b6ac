"""Episodes together with what is known of their policies, for a client that makes one table of them."""

from datetime import datetime
from typing import Annotated, Any

from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest
from ninja import Field, Query, Router, Schema
from pydantic import BaseModel

from episodes.registry import UnknownName
from jobs.catalog import benchmarks, episode_index
from jobs.errors import BadParameters
from jobs.models import Dataset, Episode, Run, Tag
from jobs.models.episodes import NO_VALUE, UNPERTURBED
from rollyard.keys import Split
from rollyard.recording import Outcome
from webapp.api.recordings import recording_key
from webapp.api.schemas import ConditionFilter, Problem

router = Router()

_ANY_CONDITION = "any"
_Id = Annotated[int, Field(ge=0, lt=2**63)]


class Selection(Schema):
    run: _Id | None = Field(None, description="A training also gives the episodes of its checkpoints.")
    policy: str | None = None
    benchmark: str | None = None
    dataset: str | None = None
    task: str | None = None
    split: Split | None = None
    outcome: Outcome | None = None
    stage: str | None = None
    cause: str | None = None
    perturb: ConditionFilter | None = Field(
        None, description="A condition, or `any`. Without it, perturbed episodes come only with their run or dataset."
    )
    label: str | None = None
    tag: str | None = Field(None, description="On the episode, its run, its checkpoint or that one's training.")
    after: _Id = Field(0, description="The `next` of the page before.")
    limit: int = Field(2000, ge=1, le=10_000)


class TableEpisode(BaseModel):  # a Schema takes eight times as long for each
    id: int
    run_id: int
    item_id: int | None = Field(description="An episode that is retried gets a new `id`, and keeps this.")
    task: str
    split: str
    seed: int | None
    index: int
    sample: int
    outcome: str
    score: float | None
    total_reward: float | None
    stage: str
    cause: str
    cause_step: int | None
    perturb: str
    label: str
    labelled_by: str
    steps: int
    error: str
    solved_at_reset: bool
    inference_ms: float | None
    notes: str
    created_at: datetime
    tags: list[str]
    recording_key: str


class TableRun(Schema):
    id: int
    kind: str
    policy: str | None
    benchmark: str | None
    params: dict[str, Any]
    archived: bool
    training: int | None = Field(description="The run that made its checkpoint.")
    step: int | None = Field(description="The training step of its checkpoint.")
    config: dict[str, Any] = Field(description="That training's settings.")
    tags: list[str] = Field(description="Its own, its checkpoint's and that training's.")


class TablePage(Schema):
    episodes: list[TableEpisode]
    runs: list[TableRun] = Field(description="Those of this page's episodes.")
    count: int | None = Field(description="How many episodes match. Only the first page says it.")
    next: int | None = Field(description="What to give as `after` for the next page. Null on the last.")


_STORED = [name for name in TableEpisode.model_fields if name not in ("tags", "recording_key")]


@router.get("episode-table", response={200: TablePage, 422: Problem})
def get_episode_table(request: HttpRequest, selection: Query[Selection]) -> dict[str, Any]:
    """Its pages go by id, so that none shifts when episodes are added or deleted meanwhile."""
    matching = _matching(selection)
    found = list(matching.filter(pk__gt=selection.after).order_by("pk").values(*_STORED, "path")[: selection.limit + 1])
    episodes = {each["id"]: each for each in found[: selection.limit]}
    for each in episodes.values():
        each |= {"tags": [], "recording_key": recording_key(each["path"], each["created_at"])}
    links = Episode.tags.through.objects.filter(episode__in=episodes).order_by("tag__name")
    for pk, name in links.values_list("episode", "tag__name"):
        episodes[pk]["tags"].append(name)
    runs = Run.objects.filter(pk__in={each["run_id"] for each in episodes.values()}).order_by("pk")
    runs = runs.defer("preflight").select_related("benchmark")
    runs = runs.prefetch_related("tags", "checkpoint__tags", "checkpoint__run__tags")
    return {
        "episodes": list(episodes.values()),
        "runs": [_described(run) for run in runs],
        "count": None if selection.after else matching.count(),
        "next": max(episodes) if len(found) > selection.limit else None,
    }


def _matching(selection: Selection) -> QuerySet[Episode]:
    """A name that nothing has is refused, since an empty table would hide the typing error."""
    episodes = Episode.objects.filter(**selection.model_dump(include={"task", "split", "outcome"}, exclude_none=True))
    endings = selection.model_dump(include={"stage", "cause", "perturb", "label"})
    if selection.perturb == _ANY_CONDITION:
        endings["perturb"] = None
    elif selection.perturb is None and selection.dataset is None:  # or a stress test would lower a policy's mean
        episodes = episodes.filter(UNPERTURBED | Q(run=selection.run) if selection.run else UNPERTURBED)
    for column, value in endings.items():
        if value and value != NO_VALUE:
            _require(column, value, Episode.objects.exclude(**{column: ""}), column, f"{column} of an episode")
    episodes = episodes.filter(episode_index.ending(**endings))
    if (run := selection.run) is not None:
        if not Run.objects.filter(pk=run).exists():
            raise BadParameters({"run": f"There is no run {run}."})
        episodes = episodes.filter(run__in=Run.objects.filter(Q(pk=run) | Q(checkpoint__run=run)))
    if (policy := selection.policy) is not None:
        _require("policy", policy, Run.objects.exclude(policy=""), "policy", "policy with a run")
        episodes = episodes.filter(run__policy=policy)
    if selection.benchmark is not None:
        episodes = episodes.filter(run__benchmark=benchmarks.find(selection.benchmark))
    if (dataset := selection.dataset) is not None:
        _require("dataset", dataset, Dataset.objects.all(), "name", "finished dataset")
        episodes = episodes.filter(pk__in=Episode.objects.filter(datasets__name=dataset))
    if selection.task is not None:
        _require("task", selection.task, Episode.objects.all(), "task", "task with an episode")
    if (tag := selection.tag) is not None:
        _require("tag", tag, Tag.objects.all(), "name", "tag")
        runs = Run.objects.filter(
            Q(tags__name=tag) | Q(checkpoint__tags__name=tag) | Q(checkpoint__run__tags__name=tag)
        )
        episodes = episodes.filter(Q(run__in=runs) | Q(pk__in=Episode.objects.filter(tags__name=tag)))
    return episodes


def _require(parameter: str, name: str, records: QuerySet[Model], column: str, what: str) -> None:
    if not records.filter(**{column: name}).exists():
        known = records.values_list(column, flat=True).distinct()
        raise BadParameters({parameter: str(UnknownName(what, name, known))})


def _described(run: Run) -> dict[str, Any]:
    checkpoint = run.checkpoint
    training = checkpoint.run if checkpoint else None
    return {
        **{name: getattr(run, name) for name in ("id", "kind", "params", "archived")},
        "policy": run.policy or None,
        "benchmark": run.benchmark.name if run.benchmark else None,
        "training": training.pk if training else None,
        "step": checkpoint.step if checkpoint and (training or checkpoint.step) else None,  # a server is stored with 0
        "config": training.spec.config(training) if training else {},
        "tags": sorted({tag.name for each in (run, checkpoint, training) if each for tag in each.tags.all()}),
    }
