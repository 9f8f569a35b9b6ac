"""Evaluations of a policy that runs in the client's process."""

from typing import Annotated, Any

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from ninja import Field, Router, Schema, Status

from jobs.launch.client_policies import ClientEvaluation, launch_evaluation
from jobs.models import Run
from jobs.results.run_figures import figures_of, warnings_of
from webapp.access import member
from webapp.api.schemas import Problem, RunOut

router = Router()


class EvaluationIn(Schema, ClientEvaluation):
    pass


class EvaluationOut(Schema):
    run: RunOut
    tunnel: dict[str, Any] = Field(description="What the client needs in order to dial the run's tunnel.")


class FiguresOut(Schema):
    metric: str
    value: float | None
    interval: tuple[float, float] | None = Field(description="The 95% confidence interval of `value`.")
    episodes: int
    successes: int
    errors: int
    warnings: list[str] = Field(description="Such as that the leaderboard does not count this result.")


@router.post("evaluations", response={201: EvaluationOut, 422: Problem})
def begin_evaluation(request: HttpRequest, body: EvaluationIn) -> Status[dict[str, Any]]:
    run = launch_evaluation(body, member(request))
    assert run.tunnel is not None
    return Status(201, {"run": run, "tunnel": run.tunnel.grant()})


@router.get("evaluations/{int:run_id}", response=FiguresOut)
def get_figures(request: HttpRequest, run_id: Annotated[int, Field(ge=0, lt=2**63)]) -> dict[str, Any]:
    """Of any evaluation, over its own episodes."""
    run = get_object_or_404(Run.evaluations(perturbed_too=True), pk=run_id)
    return figures_of(run) | {"warnings": warnings_of(run)}
