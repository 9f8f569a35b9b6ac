"""The button that leads to a stress test, with the number of episodes that it would play."""

from typing import Any, NamedTuple

from django import template
from django.urls import reverse

from jobs.errors import BadParameters
from jobs.kinds.stress.planning import Design, StressParams, design
from jobs.models import Checkpoint, Run
from jobs.params import validate

register = template.Library()


class Offer(NamedTuple):
    url: str
    design: Design | None  # None while the form still has to ask for something


@register.inclusion_tag("stress/button.html")
def stress_checkpoint(checkpoint: Checkpoint) -> dict[str, Offer | None]:
    """On the benchmark of its latest evaluation, or else that of its data."""
    if not checkpoint.loadable:
        return {"offer": None}
    evaluated = Run.evaluations().filter(checkpoint=checkpoint, variant="", archived=False).order_by("pk").last()
    latest = evaluated or (checkpoint.dataset.run if checkpoint.dataset else None)
    benchmark = latest.benchmark.name if latest and latest.benchmark else ""
    return {"offer": _offer({"policy": checkpoint.name, "benchmark": benchmark})}


@register.inclusion_tag("stress/button.html")
def stress_evaluation(run: Run) -> dict[str, Offer | None]:
    """With the evaluation's settings, so that its episodes can be the control."""
    plain = not (run.variant or run.tunnel_id or run.policy_is_elsewhere or run.deleted_inputs())
    if run.status != Run.Status.SUCCEEDED or not plain:
        return {"offer": None}
    usual = {name: each.default for name, each in StressParams.model_fields.items() if name != "episodes"}
    return {"offer": _offer({name: value for name, value in run.params.items() if value != usual.get(name, value)})}


def _offer(values: dict[str, Any]) -> Offer:
    url = reverse("launch", args=["stress"], query=values)
    try:
        return Offer(url, design(validate(StressParams, values)))
    except BadParameters:  # the form says why
        return Offer(url, None)
