"""`replay`: renders recorded episodes again at every step, in high quality."""

from typing import Any

from django.db.models import QuerySet

from jobs.errors import BadParameters
from jobs.kind import Plan, RunKind
from jobs.models import Benchmark, Episode, Run, WorkItem
from jobs.params import IdList, Params, field
from jobs.queue import requirements


class ReplayParams(Params):
    episodes: IdList = field(title="Episodes", description="Their ids, such as 12,13.", max_length=500)


def item_key(episode_id: int) -> str:
    return f"episode {episode_id}"


def pending_replay(episode: Episode) -> Run | None:
    return Run.objects.filter(
        kind="replay",
        status__in=Run.ACTIVE,
        items__key=item_key(episode.pk),
        items__status__in=[WorkItem.Status.PENDING, WorkItem.Status.CLAIMED],
    ).first()


class Replay(RunKind[ReplayParams]):
    title = "Replay"
    description = "Render recorded episodes again at every step, in high quality."
    params = ReplayParams
    executor = "jobs.kinds.replay.executor:ReplayExecutor"
    in_menu = False

    def plan(self, params: ReplayParams) -> Plan:
        episodes = Episode.objects.filter(pk__in=params.episodes)
        if unknown := set(params.episodes) - set(episodes.values_list("pk", flat=True)):
            raise BadParameters({"episodes": f"There is no episode {min(unknown)}."})
        wanted = list(
            episodes.filter(replay=None, steps__gt=0, run__benchmark__isnull=False)
            .exclude(run__benchmark__config__has_key="evaluator")
            .order_by("run_id", "task", "pk")
        )
        if not wanted:
            raise BadParameters({"episodes": "Each of these already has a replay, or has no steps from a simulator."})
        served = episodes.filter(replay=None, steps__gt=0, run__benchmark__tunnel__isnull=False)
        if blind := served.filter(frames=0).first():
            raise BadParameters({"episodes": f"Episode {blind.pk} has no camera, so there is nothing to render."})
        if unrepeatable := served.filter(start_hash="").first():
            raise BadParameters({"episodes": f"The environment of episode {unrepeatable.pk} does not repeat."})
        first, *others = Benchmark.objects.filter(runs__in={episode.run_id for episode in wanted}).distinct()
        return Plan(
            title=f"Replay {wanted[0] if len(wanted) == 1 else f'{len(wanted)} episodes'}",
            params=params,
            items={item_key(episode.pk): {"episode": episode.pk} for episode in wanted},
            requires=requirements.of_simulators(requirements.simulators_of(episodes.filter(replay=None))),
            fields={"benchmark": first} if first.tunnel_id and not others else {},  # so that it waits for its process
        )

    def reads(self, run: Run) -> QuerySet[Episode]:
        return Episode.objects.filter(pk__in=run.params["episodes"], replay=None)

    def finish(self, run: Run) -> dict[str, Any]:
        return {"replays": run.replays.count()}
