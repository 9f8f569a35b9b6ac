"""Launches the evaluation of a policy that runs in the caller's own process."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from django.contrib.auth.models import User
from django.db import transaction
from pydantic import Field

from jobs.catalog import outputs
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Output, Run, Tunnel
from jobs.models.checkpoints import ClientInfo
from jobs.params import NOT_A_FLAG, STEP_MARK, Line, NewName, Params
from jobs.serving.client import offered_through
from rollyard.policy.traits import LARGEST_IMAGE, LONGEST_HISTORY, MOST_CONNECTIONS

_IDENTITY = ("name", "weights", "cameras", "history", "image_size")  # all must agree for two runs to share a version
_SET_BY_THE_CLIENT = ("policy", "recipe", "results")


class TrainingStep(Params):
    run: Annotated[int, Field(ge=1, lt=2**63), NOT_A_FLAG]
    step: Annotated[int, Field(ge=0, lt=2**31), NOT_A_FLAG]


class ClientEvaluation(Params):
    kind: Literal["evaluate", "stress"] = "evaluate"
    name: NewName
    weights: Line | None = None
    cameras: Annotated[list[Line], Field(max_length=100)] | None = None
    history: Annotated[int, Field(ge=1, le=LONGEST_HISTORY)] | None = None
    image_size: Annotated[int, Field(ge=1, le=LARGEST_IMAGE)] | None = None
    connections: Annotated[int, Field(ge=1, le=MOST_CONNECTIONS)] = 1
    training: TrainingStep | None = None
    params: dict[str, Any] = Field(description="Those of that kind of run, without `policy`.")
    tags: list[str] = Field(default_factory=list)
    notes: str = ""
    provenance: dict[str, Any] = Field(default_factory=dict)


@transaction.atomic
def launch_evaluation(request: ClientEvaluation, owner: User) -> Run:
    """The run waits until its tunnel is dialled. A launch that is refused leaves no version behind."""
    if given := [name for name in _SET_BY_THE_CLIENT if name in request.params]:
        raise BadParameters({given[0]: "An evaluation of your own policy does not take this."})
    values: Mapping[str, Any] = request.params | request.model_dump(include={"tags", "notes"}, exclude_defaults=True)
    version = _version(request, _training(request.training, owner))
    with offered_through(Tunnel.objects.create(owner=owner, connections=request.connections)):
        return launch(request.kind, {**values, "policy": version.name}, owner=owner, provenance=request.provenance)


def _training(asked: TrainingStep | None, user: User) -> Run | None:
    if asked is None:
        return None
    run = Run.objects.select_for_update().filter(pk=asked.run).first()
    if run is None or not run.spec.trains or run.items.exists():
        raise BadParameters({"training": f"There is no run {asked.run} that a client's training has logged."})
    if run.owner_id != user.pk and not user.is_superuser:
        raise BadParameters({"training": f"Run {run.pk} is somebody else's."})
    return run


def _version(request: ClientEvaluation, training: Run | None) -> Checkpoint:
    step = request.training.step if request.training else 0
    name = f"{training.params['name']}{STEP_MARK}{step}" if training else request.name
    identity = request.model_dump(include={*_IDENTITY}) | {"name": name}
    # The lock makes the second of two evaluations with equal weights wait, and then find the first one's version.
    namesake = Output.objects.select_for_update().filter(kind=Output.CHECKPOINT, name=name).first()
    versions = Checkpoint.objects.filter(name__startswith=name, info_json__backend=ClientInfo(name=name).backend)
    if namesake and not training and not versions.filter(name=name).exists():
        raise BadParameters({"name": f"'{name}' is another kind of policy, so yours cannot be a version of it."})
    for earlier in versions.filter(run=training).order_by("pk") if request.weights else ():
        if identity.items() <= earlier.info_json.items():
            return earlier
    output = outputs.reserve_version(name, training)
    info = ClientInfo(**identity, lineage={"run": training.pk, "params": training.params} if training else {})
    fields = {"run": training, "dataset": training.dataset if training else None, "step": step, "colour": output.pk}
    version = Checkpoint.objects.create(name=output.name, bytes=0, info_json=info.model_dump(mode="json"), **fields)
    version.learnt_from.set(outputs.datasets_needed_by(training) if training else [])
    return version
