"""The JSON API under /api/v1/. webapp.access has already checked the sign-in."""

from typing import Annotated, Any, Literal, Union

from django.contrib.auth.models import User
from django.db.models import OuterRef, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from ninja import Field, NinjaAPI, Schema, Status
from ninja.errors import ValidationError
from ninja.pagination import LimitOffsetPagination, paginate
from ninja.security import HttpBearer, SessionAuth
from pydantic import ConfigDict, TypeAdapter

from jobs.catalog import benchmarks, episode_index
from jobs.errors import BadParameters, Refused
from jobs.kind import run_kinds
from jobs.kinds.stress import retraining
from jobs.launch import launching, registered_servers, row_actions, sweeps
from jobs.models import Benchmark, Checkpoint, Dataset, Episode, LogLine, MetricPoint, Run, Worker
from jobs.queue import lifecycle
from jobs.results import cached_boards, comparison, episode_results, rules
from jobs.results.episode_sets import NamedSet
from rollyard.keys import Split
from rollyard.version import CLIENT_PROTOCOL, __version__
from simulators.perturbations.condition import ConditionText
from webapp.access import member
from webapp.api import benchmarks as benchmark_routes
from webapp.api import episode_table, evaluations, pushes, recordings, schemas, strict, training, uploads
from webapp.api.schemas import Problem, RunOut

Id = Annotated[int, Field(ge=0, lt=2**63)]


class Token(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> User:
        return member(request)


class Page(LimitOffsetPagination):
    class Input(Schema):
        limit: int = Field(1000, ge=1, le=10_000)
        offset: int = Field(0, ge=0, lt=2**31)


api = NinjaAPI(
    title="Rollyard",
    version="1",
    urls_namespace="api",
    docs_url=None,
    auth=[Token(), SessionAuth()],
    docs_decorator=strict.known_parameters_only,
)
api.add_decorator(strict.known_parameters_only, mode="view")
api.add_router("", "webapp.api.provenance.router")
for module in (evaluations, benchmark_routes, training, uploads, pushes, recordings, episode_table):
    api.add_router("", module.router)


@api.exception_handler(BadParameters)
def bad_parameters(request: HttpRequest, error: Any) -> HttpResponse:
    return api.create_response(request, {"detail": str(error), "errors": error.errors}, status=422)


@api.exception_handler(ValidationError)
def bad_request(request: HttpRequest, error: Any) -> HttpResponse:
    said = {str(item["loc"][-1]): item["msg"].removeprefix("Value error, ").rstrip(".") for item in error.errors}
    return bad_parameters(request, BadParameters({name: f"{text}." for name, text in said.items()}))


@api.exception_handler(Refused)
@api.exception_handler(Http404)
def refused_or_not_found(request: HttpRequest, error: Any) -> HttpResponse:
    return api.create_response(request, {"detail": str(error)}, status=409 if isinstance(error, Refused) else 404)


def _params_schema() -> dict[str, Any]:
    models = tuple(kind.params for kind in run_kinds.loaded().values())
    either: Any = Union[models]  # noqa: UP007 (built at run time)
    return {"anyOf": list(TypeAdapter(either).json_schema()["$defs"].values())}


class RunIn(Schema):
    model_config = ConfigDict(extra="forbid")

    kind: str = Field(json_schema_extra={"examples": [*run_kinds.names()]})
    params: dict[str, Any] = Field(default_factory=dict, json_schema_extra=_params_schema())
    tags: list[str] = []
    notes: str = ""
    provenance: dict[str, Any] = {}


class DelaySweepIn(Schema, sweeps.DelaySweepParams):
    pass


class PriorityIn(Schema):
    priority: launching.Priority


class WeaknessIn(Schema):
    model_config = ConfigDict(extra="forbid")

    perturb: ConditionText


class ServerIn(Schema, registered_servers.ServerParams):
    pass


@api.get("version")
def get_version(request: HttpRequest) -> dict[str, Any]:
    """A client works with a server whose `client_protocol` equals its own."""
    return {"version": __version__, "client_protocol": CLIENT_PROTOCOL}


@api.post("runs", response={201: RunOut, 422: Problem})
def launch_run(request: HttpRequest, body: RunIn) -> Status[Run]:
    values = body.params | body.model_dump(include={"tags", "notes"}, exclude_defaults=True)
    return Status(201, launching.launch(body.kind, values, owner=member(request), provenance=body.provenance))


@api.get("runs", response=list[RunOut])
@paginate(Page)
def list_runs(
    request: HttpRequest, kind: str | None = None, status: Run.Status | None = None, policy: str | None = None
) -> QuerySet[Run]:
    runs = Run.objects.filter(**_given(kind=kind, status=status, policy=policy))
    runs = runs.annotate(out_of_bounds_share=episode_results.out_of_bounds(OuterRef("pk")))
    return runs.prefetch_related("needs", "superseded_by", "tags", "devices").order_by("-pk")


@api.get("runs/{int:run_id}", response=RunOut)
def get_run(request: HttpRequest, run_id: Id) -> Run:
    return get_object_or_404(Run, pk=run_id)


@api.post("runs/{int:run_id}/cancel", response={200: RunOut, 409: Problem})
def cancel_run(request: HttpRequest, run_id: Id) -> Run:
    lifecycle.cancel(get_run(request, run_id))
    return get_run(request, run_id)


@api.post("runs/{int:run_id}/retry", response={200: RunOut, 409: Problem})
def retry_run(request: HttpRequest, run_id: Id) -> Run:
    lifecycle.retry(get_run(request, run_id))
    return get_run(request, run_id)


@api.post("runs/{int:run_id}/priority", response={200: RunOut, 422: Problem})
def set_priority(request: HttpRequest, run_id: Id, body: PriorityIn) -> Run:
    Run.objects.filter(pk=run_id).update(priority=Run.PRIORITIES[body.priority])
    return get_run(request, run_id)


@api.get("workers", response=list[schemas.WorkerOut])
@paginate(Page)
def list_workers(request: HttpRequest) -> QuerySet[Worker]:
    return Worker.online().order_by("name")


@api.post("runs/{int:run_id}/clone", response={201: RunOut, 409: Problem, 422: Problem})
def clone_run(request: HttpRequest, run_id: Id) -> Status[Run]:
    return Status(201, launching.clone(get_run(request, run_id), member(request)))


@api.post("runs/{int:run_id}/complete", response={200: list[RunOut], 409: Problem, 422: Problem})
def complete_row(request: HttpRequest, run_id: Id, set: str | None = None) -> list[Run]:
    """Evaluates this run's policy on the leaderboard episodes that it lacks, and returns the new runs."""
    group = row_actions.complete(get_run(request, run_id), _named(set), member(request))
    return list(group.runs.order_by("pk")) if group else []


@api.post("runs/{int:run_id}/retrain", response={201: list[RunOut], 409: Problem, 422: Problem})
def retrain(request: HttpRequest, run_id: Id, body: WeaknessIn) -> Status[list[Run]]:
    """Collects, trains and tests against a weakness that this stress test found, and returns those runs."""
    group = retraining.launch_retraining(get_run(request, run_id), body.perturb, member(request))
    return Status(201, list(group.runs.order_by("pk")))


@api.post("runs/{int:run_id}/supersede", response={200: RunOut, 409: Problem})
def supersede_row(request: HttpRequest, run_id: Id) -> Run:
    row_actions.supersede(get_run(request, run_id))
    return get_run(request, run_id)


@api.post("runs/{int:run_id}/reinstate", response=RunOut)
def reinstate_run(request: HttpRequest, run_id: Id) -> Run:
    get_run(request, run_id).superseded_by.clear()
    return get_run(request, run_id)


@api.get("runs/{int:run_id}/log", response=list[schemas.LogLineOut])
@paginate(Page)
def list_log(request: HttpRequest, run_id: Id, after: Id = 0) -> QuerySet[LogLine]:
    return get_run(request, run_id).log.filter(pk__gt=after).order_by("pk")


@api.get("runs/{int:run_id}/metrics", response=list[schemas.MetricPointOut])
@paginate(Page)
def list_metrics(request: HttpRequest, run_id: Id, name: str | None = None) -> QuerySet[MetricPoint]:
    return get_run(request, run_id).metrics.filter(**_given(name=name)).order_by("name", "step")


@api.get("episodes", response=list[schemas.EpisodeOut])
@paginate(Page)
def list_episodes(
    request: HttpRequest,
    run: Id | None = None,
    dataset: str | None = None,
    task: str | None = None,
    outcome: Literal["success", "failure", "error"] | None = None,
    policy: str | None = None,
    split: Split | None = None,
    row: Annotated[str, Field(pattern=r"^[0-9]{1,15}(,[0-9]{1,15})*$")] | None = None,
    set: str | None = None,
    stage: str | None = None,
    cause: str | None = None,
    perturb: schemas.ConditionFilter | None = None,
    label: str | None = None,
) -> QuerySet[Episode]:
    """With a leaderboard row's `runs` as `row`, and its `set`, these are exactly the episodes that it counts."""
    if dataset is not None and not Dataset.objects.filter(name=dataset).exists():
        raise Http404(f"There is no dataset named '{dataset}'.")
    filters = _given(datasets__name=dataset, task=task, outcome=outcome, run__policy=policy, split=split)
    episodes = Episode.objects.filter(episode_index.ending(stage, cause, perturb, label), **filters)
    if run is not None:
        episodes = episodes.filter(run=get_run(request, run))
    if row:
        episodes = episodes.filter(episode_results.pooled_episodes([int(pk) for pk in row.split(",")]))
    if named := _named(set):
        episodes = episodes.filter(named.as_filter())
    return episodes.order_by("run_id", "task", "index", "sample")


@api.get("episodes/{int:episode_id}", response=schemas.EpisodeOut)
def get_episode(request: HttpRequest, episode_id: Id) -> Episode:
    return get_object_or_404(Episode, pk=episode_id)


@api.get("datasets", response=list[schemas.DatasetOut])
@paginate(Page)
def list_datasets(request: HttpRequest) -> QuerySet[Dataset]:
    return Dataset.objects.order_by("-pk")


@api.get("checkpoints", response=list[schemas.CheckpointOut])
@paginate(Page)
def list_checkpoints(request: HttpRequest) -> QuerySet[Checkpoint]:
    return Checkpoint.objects.select_related("dataset").order_by("-pk")


@api.post("delay-sweeps", response={201: list[RunOut], 422: Problem})
def launch_delay_sweep(request: HttpRequest, body: DelaySweepIn) -> Status[list[Run]]:
    return Status(201, list(sweeps.launch_delay_sweep(body.model_dump(), owner=member(request)).runs.order_by("pk")))


@api.post("servers", response={201: schemas.CheckpointOut, 422: Problem})
def register_server(request: HttpRequest, body: ServerIn) -> Status[Checkpoint]:
    return Status(201, registered_servers.register(body.model_dump(), member(request)))


@api.get("benchmarks", response=list[schemas.BenchmarkOut])
@paginate(Page)
def list_benchmarks(request: HttpRequest) -> QuerySet[Benchmark]:
    return Benchmark.objects.order_by("name")


# Here, because all methods of one path must be on one router.
api.post("benchmarks", response={201: schemas.BenchmarkOut, 422: Problem})(benchmark_routes.define_benchmark)


@api.get("leaderboard", response={200: schemas.LeaderboardOut, 422: Problem})
def get_leaderboard(
    request: HttpRequest, benchmark: str, set: str | None = None, split: Literal["test", "validation"] = "test"
) -> dict[str, Any]:
    found = benchmarks.find(benchmark)
    boards = cached_boards.boards(found, split, by_task=True, asked=_named(set))
    if set and not any(board.as_asked for board in boards):
        raise BadParameters({"set": "No row has all of these episodes."})
    groups = [
        {
            "fingerprint": board.fingerprint,
            "differences": board.differences,
            "earlier_code": board.earlier_code,
            "episodes": board.episodes,
            "set": board.set_name or None,
            "sets": [
                {"set": option.name, "episodes": option.episodes, "rows": option.rows} for option in board.set_options
            ],
            "rows": [schemas.RowOut.fields_of(row) for row in cached_boards.with_runs(board.rows)],
        }
        for board in boards
    ]
    return {"benchmark": found.name, "metric": found.metric, "groups": groups}


@api.get("compare", response={200: schemas.ComparisonOut, 409: Problem, 422: Problem})
def compare_runs(request: HttpRequest, a: Id, b: Id, set: str | None = None) -> dict[str, Any]:
    runs = [get_run(request, a), get_run(request, b)]
    chosen, rows = comparison.on_shared(comparison.rows_of(runs), _named(set))
    if set and not chosen.as_asked:
        raise BadParameters({"set": "These runs do not both have all of these episodes."})
    (test,) = comparison.paired_tests(rows)
    pairing = test.pairing
    return {
        **{name: getattr(pairing, name) for name in ("pairs", "errors_a", "errors_b", "difference", "interval")},
        "only_a": len(pairing.won_by_a),
        "only_b": len(pairing.won_by_b),
        "p_value": test.p_value,
        "verdict": comparison.verdict(rows, [test]),
        "fresh_scenes": test.fresh_episodes,
        "set": chosen.name or None,
        "differences": list(rules.of_runs(runs).values()),
        "waived_a": rows[0].waived,
        "waived_b": rows[1].waived,
        "reported_by_a": rows[0].reported_by,
        "reported_by_b": rows[1].reported_by,
    }


def _named(name: str | None) -> NamedSet | None:
    return NamedSet.parse(name) if name else None


def _given(**filters: Any) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value is not None}
