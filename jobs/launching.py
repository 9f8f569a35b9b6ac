"""Turns a request into a queued run, or refuses it whole."""

from collections.abc import Mapping, Sequence
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction

from episodes.registry import UnknownName
from jobs import dispatch, outputs
from jobs.errors import BadParameters, within
from jobs.kinds.registry import kind_of
from jobs.models import Group, Output, Run, WorkItem
from jobs.params import validate


@transaction.atomic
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
    try:
        run_kind = kind_of(kind, values)
    except UnknownName as error:
        raise BadParameters({"kind": str(error)}) from error
    plan = run_kind.plan(validate(run_kind.params, values))
    if plan.followers and group is None:
        group = Group.objects.create(name=plan.title)
    run = Run.objects.create(
        kind=kind,
        title=plan.title,
        params=plan.params.model_dump(mode="json"),
        inputs=[str(output) for output in plan.needs],
        owner=owner,
        group=group,
        **plan.fields,
    )
    run.needs.set([*plan.needs, *after])
    for output_kind, name in plan.makes:
        outputs.reserve(output_kind, name, run)
    WorkItem.objects.bulk_create(
        _item(run, key, payload, plan.stages.get(key, 0)) for key, payload in plan.items.items()
    )
    for follower_kind, follower_values in plan.followers:
        launch(follower_kind, follower_values, owner=owner, group=group, inline=inline)
    if inline:
        dispatch.hold_back([run.pk])
    else:
        transaction.on_commit(lambda: dispatch.send_due(run.pk))
    return run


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
