"""Turns a request into a queued run, or refuses it whole."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from django.contrib.auth.models import User
from django.db import transaction
from pydantic import Field

from episodes.registry import UnknownName
from jobs.catalog import outputs
from jobs.catalog.labels import Labels, label_new
from jobs.catalog.provenance import Role, checked, record
from jobs.errors import BadParameters, Refused, blaming, within
from jobs.kind import Plan, RunKind, choose_variant, run_kinds
from jobs.launch import allowlist
from jobs.models import Group, Output, Requirement, Run, WorkItem
from jobs.params import NOT_A_FLAG, Params, field, validate
from jobs.queue import backlog, dispatch, footprints, lifecycle, requirements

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
    gpu_memory: Annotated[float, Field(gt=0, le=4096), NOT_A_FLAG] | None = field(
        None,
        title="GPU memory",
        description="The GB that it needs on each GPU. Other runs may have the rest. Empty measures it.",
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
    provenance: Mapping[str, Any] | None = None,
) -> Run:
    """Raises BadParameters and queues nothing, or returns the queued run.

    `values` may hold those of `Placement` and `Labels` too. `after` adds outputs to wait for. With `inline`, the caller
    does the work and no worker is told. `provenance` describes the client's code.
    """
    request = _checked(kind, values, owner, provenance)  # it may walk a folder, so it holds no lock
    with transaction.atomic():  # a plan chooses a free name, which must stay free
        return _queue(request, request.spec.plan(request.params), owner, group, after, inline)


def launch_group(name: str, kind: str, cells: Sequence[Mapping[str, Any]], owner: User | None) -> Group:
    """Queues all the runs or none. They are planned before the transaction opens, so that no other writer waits."""
    requests = [_checked(kind, values, owner) for values in cells]
    plans = [request.spec.plan(request.params) for request in requests]
    with transaction.atomic():
        group = Group.objects.create(name=name)
        for request, plan in zip(requests, plans, strict=True):
            _queue(request, plan, owner, group)
    return group


class _Request(NamedTuple):
    kind: str
    variant: str
    spec: RunKind[Any]
    params: Params
    placement: Placement
    labels: Labels
    provenance: dict[str, Any]


def _checked(
    kind: str, values: Mapping[str, Any], owner: User | None, provenance: Mapping[str, Any] | None = None
) -> _Request:
    with blaming("kind", UnknownName):
        variant, spec = choose_variant(kind, values)
    model = spec.form_model(values)
    placed = {name: value for name, value in values.items() if name in Placement.model_fields}
    # A recipe may have a parameter of its own that is called `tags` or `notes`.
    labelled = {name: values[name] for name in Labels.model_fields if name in values and name not in model.model_fields}
    placement, labels = validate(Placement, placed), validate(Labels, labelled)
    values = {name: value for name, value in values.items() if name not in placed | labelled}
    allowlist.check(owner, model, values)
    return _Request(kind, variant, spec, validate(model, values), placement, labels, checked(provenance))


def _queue(
    request: _Request,
    plan: Plan,
    owner: User | None,
    group: Group | None,
    after: Sequence[Output] = (),
    inline: bool = False,
) -> Run:
    needs, placement = list(filter(None, plan.needs)), request.placement
    if plan.most_gpus and (placement.gpus or 0) > plan.most_gpus:
        raise BadParameters({"gpus": f"This run can use at most {plan.most_gpus}, and the others would stand idle."})
    if gone := {*needs} - {*outputs.lock(needs)}:
        raise BadParameters({output.kind: f"The {output} has just been deleted." for output in gone})
    if plan.followers and group is None:
        group = Group.objects.create(name=plan.title[:200])
    run = Run(
        kind=request.kind,
        variant=request.variant,
        title=plan.title[:400],
        params=plan.params.model_dump(mode="json"),
        inputs=[str(output) for output in needs],
        owner=owner,
        group=group,
        priority=Run.PRIORITIES[placement.priority],
        gpus=placement.gpus or 0,
        gpu_memory=placement.gpu_memory,
        **plan.fields,
    )
    requires = [*plan.requires, *(requirements.to_fill_frames(needs) if run.needs_frames else ())]
    if request.kind not in run_kinds.built_in:
        requires.append(Requirement(run_kinds.what, request.kind))
    run.requires = list(dict.fromkeys(requires))
    for name, value in footprints.fields_for(run, plan.gpu).items():
        setattr(run, name, value)
    run.save()
    run.needs.add(*needs, *after)
    label_new(run, request.labels)
    record(run, Role.CLIENT, request.provenance)
    for output_kind, name in plan.makes:
        assert plan.policy or output_kind != Output.CHECKPOINT, "A plan that makes a checkpoint must give its `policy`"
        outputs.reserve(output_kind, name, run, plan.policy.promise() if plan.policy else None)
    if isinstance(plan.items, backlog.EpisodeGrid):
        backlog.begin(run, plan.items)
    else:
        WorkItem.objects.bulk_create(_item(run, plan, *each) for each in plan.items.items())
    for follower_kind, follower_values in plan.followers:
        values = follower_values | {"priority": placement.priority, "tags": request.labels.tags}
        launch(follower_kind, values, owner=owner, group=group, inline=inline, provenance=request.provenance)
    if inline:
        dispatch.hold_back([run.pk])
    else:
        transaction.on_commit(lambda: dispatch.send(run.pk))
    return run


def clone(run: Run, owner: User | None) -> Run:
    """Launches the same run again. Refuses if an input was deleted, even if another has taken its name."""
    if lost := lifecycle.lost_input(run):
        raise Refused(lost)
    return launch(run.kind, lifecycle.cloned_params(run) | run.stated_placement, owner=owner)


def _item(run: Run, plan: Plan, key: str, payload: dict[str, Any]) -> WorkItem:
    stage = plan.stages.get(key, 0)
    status = WorkItem.Status.LATER if stage else WorkItem.Status.PENDING
    return WorkItem(run=run, key=key, payload=payload, stage=stage, status=status)


@transaction.atomic
def launch_pipeline(
    collect: Mapping[str, Any],
    train: Mapping[str, Any],
    evaluate: Mapping[str, Any],
    *,
    labels: Mapping[str, Any] | None = None,
    owner: User | None = None,
) -> Group:
    """Collect → train → evaluate, each waiting on the one before. Errors name fields as `train.steps`."""
    shared = validate(Labels, labels or {}).model_dump()
    group = Group.objects.create(name="Pipeline")

    def stage(kind: str, values: Mapping[str, Any]) -> Run:
        with within(kind):
            return launch(kind, {**shared, **values}, owner=owner, group=group)

    collected = stage("collect", collect).params
    policy = stage("train", {**train, "dataset": collected["name"]}).params["name"]
    stage("evaluate", {**evaluate, "policy": policy, "benchmark": collected["benchmark"]})
    group.name = f"Collect, train and evaluate {policy}"
    group.save()
    return group
