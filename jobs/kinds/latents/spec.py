"""`latents`: maps the per-step latents of some runs, beside those of the training data."""

from dataclasses import replace

from django.db.models import Q, QuerySet
from django.template.defaultfilters import pluralize

from jobs.errors import BadParameters
from jobs.kind import Plan, RunKind
from jobs.models import DatasetMember, Episode, Run
from jobs.params import IdList, Params, field
from jobs.serving.source import resolve


class LatentsParams(Params):
    runs: IdList = field(
        title="Runs", description="Their ids. The first checkpoint among them encodes all.", max_length=8
    )


def maps() -> QuerySet[Run]:
    return Run.objects.filter(kind="latents")


def existing_map(run_ids: list[int]) -> Run | None:
    """The latest active or finished map of exactly these runs, unless they have gained episodes since."""
    latest = maps().filter(params__runs=run_ids, status__in=[*Run.ACTIVE, Run.Status.SUCCEEDED]).order_by("pk").last()
    outgrown = latest and Run.objects.filter(pk__in=run_ids, episodes__created_at__gt=latest.created_at).exists()
    return None if outgrown else latest


class MapLatents(RunKind[LatentsParams]):
    title = "Map latents"
    description = "Project the per-step latents of some runs to two dimensions, beside the training data."
    params = LatentsParams
    executor = "jobs.kinds.latents.executor:LatentsExecutor"
    gpu_use = "model"
    in_menu, shows_inputs = False, True

    def plan(self, params: LatentsParams) -> Plan:
        found = Run.objects.in_bulk(params.runs)
        for run_id in params.runs:
            if run_id not in found or not found[run_id].episodes.filter(steps__gt=0).exists():
                raise BadParameters({"runs": f"There is no run {run_id} with episodes."})
        runs = [found[run_id] for run_id in params.runs]
        checkpoint = next((run.checkpoint for run in runs if run.checkpoint), None)
        if checkpoint is None:
            for run in runs:
                if not run.episodes.filter(has_latents=True).exists():
                    problem = f"Run {run.pk} recorded no latents. Add a run of a checkpoint to encode it."
                    raise BadParameters({"runs": problem})
            if len({run.policy for run in runs}) > 1:
                raise BadParameters({"runs": "Different servers' latents share no space. Add a run of a checkpoint."})
        title = f"Map the latents of run{pluralize(runs)} {', '.join(map(str, params.runs))}"
        plan = Plan(title=title, params=params, items={"map": {}}, fields={"checkpoint": checkpoint})
        source = checkpoint and resolve(checkpoint.name)
        if not (source and source.capabilities.chunked):  # then only the latents that were recorded can be mapped
            return plan
        return replace(plan, needs=[source.output], requires=source.requirements())

    def reads(self, run: Run) -> QuerySet[Episode]:
        """The episodes of the mapped runs, and those of the checkpoint's training data."""
        training = DatasetMember.objects.filter(dataset__checkpoints__used_by=run).values("episode")
        return Episode.objects.filter(Q(run__in=run.params["runs"]) | Q(pk__in=training))
