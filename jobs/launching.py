"""Turns a request into a queued run, or refuses it whole."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from django.contrib.auth.models import User
from django.db import transaction
from pydantic import Field

from episodes.registry import UnknownName
from jobs import abilities, backlog, dispatch, lifecycle, outputs, reach
from jobs.errors import BadParameters, Refused, within
from jobs.kinds.registry import Plan, RunKind, kind_of
from jobs.models import Group, Output, Run, WorkItem
from jobs.params import NOT_A_FLAG, Params, field, validate

Priority = Literal["low", "normal", "high"]


class Placement(Params):
    """Every kind takes these. They decide where and when a run is done, and are not among its parameters."""

    priority: Priority = field("normal", title="Priority", advanced=True)
    gpus: Annotated[int, Field(ge=1, le=64), NOT_A_FLAG] | None = field(
        None,
        title="GPUs",
        description="Waits for a worker with this many. Empty takes one if there is one.",
        advanced=True,
    )


def launch(
    kind: str,
    values: Mapping[str, Any],
    *,
    owner: User | None = None,
    group: Group | None = None,
    after: Sequence[Output] = (),
    inline: bool = False,
) -> Run:
    """Raises BadParameters and queues nothing, or returns the queued run.

    `after` adds outputs to wait for. With `inline`, the caller does the work and no worker is told.
    """
    run_kind, params, placement = _checked(kind, values, owner)  # it may walk a folder, so it holds no lock
    with transaction.atomic():  # a plan chooses a free name, which must stay free
        return _queue(kind, run_kind.plan(params), placement, owner, group, after, inline)


def launch_group(name: str, kind: str, cells: Sequence[Mapping[str, Any]], owner: User | None) -> Group:
    """All of them, or none. They are planned before anything is written, so that no other writer waits for that."""
    checked = [_checked(kind, values, owner) for values in cells]
    plans = [(run_kind.plan(params), placement) for run_kind, params, placement in checked]
    with transaction.atomic():
        group = Group.objects.create(name=name)
        for plan, placement in plans:
            _queue(kind, plan, placement, owner, group)
    return group


def _checked(kind: str, values: Mapping[str, Any], owner: User | None) -> tuple[RunKind, Params, Placement]:
    try:
        run_kind = kind_of(kind, values)
    except UnknownName as error:
        raise BadParameters({"kind": str(error)}) from error
    placed = {name: value for name, value in values.items() if name in Placement.model_fields}
    placement, values = validate(Placement, placed), {name: values[name] for name in values if name not in placed}
    reach.check(owner, run_kind.params, values)
    return run_kind, validate(run_kind.params, values), placement


def _queue(
    kind: str,
    plan: Plan,
    placement: Placement,
    owner: User | None,
    group: Group | None,
    after: Sequence[Output] = (),
    inline: bool = False,
) -> Run:
    if gone := {*plan.needs} - {*outputs.lock(plan.needs)}:
        raise BadParameters({output.kind: f"The {output} has just been deleted." for output in gone})
    if plan.followers and group is None:
        group = Group.objects.create(name=plan.title[:200])
    run = Run(
        kind=kind,
        title=plan.title[:400],
        params=plan.params.model_dump(mode="json"),
        inputs=[str(output) for output in plan.needs],
        owner=owner,
        group=group,
        priority=Run.PRIORITIES[placement.priority],
        gpus=placement.gpus or 0,
        **plan.fields,
    )
    run.requires = abilities.required(run, list(plan.needs))
    run.save()
    run.needs.add(*plan.needs, *after)
    for output_kind, name in plan.makes:
        outputs.reserve(output_kind, name, run)
    if isinstance(plan.items, backlog.EpisodeGrid):
        backlog.begin(run, plan.items)
    else:
        WorkItem.objects.bulk_create(
            _item(run, key, payload, plan.stages.get(key, 0)) for key, payload in plan.items.items()
        )
    for follower_kind, follower_values in plan.followers:
        launch(
            follower_kind, follower_values | {"priority": placement.priority}, owner=owner, group=group, inline=inline
        )
    if inline:
        dispatch.hold_back([run.pk])
    else:
        transaction.on_commit(lambda: dispatch.send(run.pk))
    return run


def clone(run: Run, owner: User | None) -> Run:
    """The same run again, and so not on a namesake of what it was launched on."""
    if lost := lifecycle.lost_input(run):
        raise Refused(lost)
    return launch(run.kind, lifecycle.cloned_params(run), owner=owner)


def _item(run: Run, key: str, payload: dict[str, Any], stage: int) -> WorkItem:
    status = WorkItem.Status.LATER if stage else WorkItem.Status.PENDING
    return WorkItem(run=run, key=key, payload=payload, stage=stage, status=status)


@transaction.atomic
def launch_pipeline(
    collect: Mapping[str, Any], train: Mapping[str, Any], evaluate: Mapping[str, Any], *, owner: User | None = None
) -> Group:
    """Collect → train → evaluate, each waiting on the one before. Errors name fields as `train.steps`."""
    group = Group.objects.create(name="Pipeline")

    def stage(kind: str, values: Mapping[str, Any]) -> Run:
        with within(kind):
            return launch(kind, values, owner=owner, group=group)

    collected = stage("collect", collect).params
    policy = stage("train", {**train, "dataset": collected["name"]}).params["name"]
    stage("evaluate", {**evaluate, "policy": policy, "benchmark": collected["benchmark"]})
    group.name = f"Collect, train and evaluate {policy}"
    group.save()
    return group
