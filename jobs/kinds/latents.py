"""`latents`: maps the per-step latents of some runs, beside those of the training data."""

from typing import Any

from django.db.models import Q, QuerySet

from jobs.errors import BadParameters
from jobs.kinds.registry import Plan, RunKind
from jobs.models import DatasetMember, Episode, Output, Run
from jobs.params import IdList, Params, field


class LatentsParams(Params):
    runs: IdList = field(
        title="Runs", description="Their ids. The first with a checkpoint lends its encoder.", max_length=8
    )


def existing_map(run_ids: list[int]) -> Run | None:
    """A map of just these runs that is on its way, or that none of them has outgrown."""
    maps = Run.objects.filter(kind="latents", params__runs=run_ids, status__in=[*Run.ACTIVE, Run.Status.SUCCEEDED])
    latest = maps.order_by("pk").last()
    outgrown = latest and Run.objects.filter(pk__in=run_ids, episodes__created_at__gt=latest.created_at).exists()
    return None if outgrown else latest


def plan(params: LatentsParams) -> Plan:
    found = Run.objects.in_bulk(params.runs)
    for run_id in params.runs:
        if run_id not in found or not found[run_id].episodes.filter(steps__gt=0).exists():
            raise BadParameters({"runs": f"There is no run {run_id} with episodes."})
    runs = [found[run_id] for run_id in params.runs]
    checkpoint = next((run.checkpoint for run in runs if run.checkpoint), None)
    if checkpoint is None:
        for run in runs:
            if not run.episodes.filter(has_latents=True).exists():
                raise BadParameters(
                    {"runs": f"Run {run.pk} recorded no latents. Add a run of a checkpoint to encode it."}
                )
        if len({run.policy for run in runs}) > 1:
            raise BadParameters({"runs": "Different servers' latents share no space. Add a run of a checkpoint."})
    title = f"Map the latents of run{'s' * (len(runs) > 1)} {', '.join(map(str, params.runs))}"
    encodes = checkpoint is not None and not checkpoint.is_controller  # a controller's latents are all recorded
    needs = list(Output.objects.filter(kind=Output.CHECKPOINT, name=checkpoint.name)) if checkpoint and encodes else []
    return Plan(title=title, params=params, items={"map": {}}, needs=needs, fields={"checkpoint": checkpoint})


def episodes_of(run: Run) -> QuerySet[Episode]:
    """Those of its runs, and the training data beside them."""
    training = DatasetMember.objects.filter(dataset__checkpoints__used_by=run).values("episode")
    return Episode.objects.filter(Q(run__in=run.params["runs"]) | Q(pk__in=training))


def finish(run: Run) -> dict[str, Any]:
    run.refresh_from_db()
    return run.result  # the executor wrote it in this same commit


KIND = RunKind(
    title="Map latents",
    description="Project the per-step latents of some runs to two dimensions, beside the training data.",
    params=LatentsParams,
    plan=plan,
    executor="jobs.executors.latents:LatentsExecutor",
    finish=finish,
    in_menu=False,
    reads=episodes_of,
    shows_inputs=True,
)
