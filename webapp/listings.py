"""What each list can be searched, filtered and sorted by."""

import operator
from collections.abc import Iterable
from functools import partial, reduce

from django.core.exceptions import BadRequest
from django.db.models import BooleanField, Count, ExpressionWrapper, Q, QuerySet

from jobs.catalog import episode_index, installations
from jobs.kind import kinds_that
from jobs.models import Benchmark, Checkpoint, Dataset, Episode, Report, Run, Tunnel
from jobs.models.episodes import NO_VALUE
from jobs.results import episode_results
from webapp.listing import Filter, Listing, choices, containing, distinct
from webapp.queries import ids, named_set

_MOST_ROWS = 200
_MOST_OPTIONS = 200


def _counted_by(rows: list[str]) -> Q:
    """Each value lists the runs of one row, which counts each episode once."""
    if len(rows) > _MOST_ROWS:
        raise BadRequest(f"At most {_MOST_ROWS} rows can be opened together.")
    return reduce(operator.or_, (episode_results.pooled_episodes(ids([runs], "A run")) for runs in rows))


def _optional(column: episode_index.Indexed, label: str) -> Filter:
    """For a column that may be empty. It has no menu where every episode has its own value, as with drawn levels."""

    def offered(values: Iterable[str]) -> list[str]:
        return [value or NO_VALUE for value in found] if len(found := list(values)) <= _MOST_OPTIONS else []

    def in_use(episodes: QuerySet[Episode]) -> list[tuple[str, str]]:
        values = episodes.order_by().values_list(column, flat=True).distinct()[: _MOST_OPTIONS + 1]
        return [(value, value) for value in offered(sorted(values))]

    def of_all() -> list[str]:
        return offered(episode_index.values_of(column, _MOST_OPTIONS + 1))

    return Filter(column, label, partial(episode_index.having, column), in_use, of_all=of_all)


RUNS = Listing(
    "runs",
    lambda: (
        Run.objects.select_related("checkpoint", "group", "benchmark")
        .defer("preflight", "checkpoint__info_json")
        .prefetch_related("needs", "tags")
    ),
    search=containing("title", "error", "group__name"),
    sorts={"id": "pk", "title": "title", "status": "status", "created": "created_at"},
    filters=(
        Filter("kind", "Kind", "kind", distinct("kind")),
        Filter("status", "Status", "status", choices(*Run.Status.values)),
        Filter("benchmark", "Benchmark", "benchmark__name", distinct("benchmark__name")),
        Filter("group", "Group", "group", by_id=True),
        Filter("checkpoint", "Checkpoint", "checkpoint", by_id=True),
    ),
)

EPISODES = Listing(
    "episodes",
    lambda: Episode.objects.select_related("run__checkpoint").defer("run__preflight", "run__checkpoint__info_json"),
    search=episode_index.matching,
    sorts={"steps": "steps", "score": "score", "return": "total_reward", "created": "pk"},
    default_order=("-run_id", "item_id", "pk"),
    filters=(
        Filter("outcome", "Outcome", "outcome", choices("success", "failure", "error")),
        Filter("task", "Task", "task", distinct("task"), of_all=lambda: episode_index.values_of("task")),
        _optional("stage", "Furthest stage"),
        _optional("cause", "Cause"),
        _optional("label", "Label"),
        _optional("perturb", "Condition"),
        Filter("policy", "Policy", "run__policy", distinct("run__policy"), of_all=episode_index.policies),
        Filter("split", "Split", "split", distinct("split"), of_all=lambda: episode_index.values_of("split")),
        Filter("run", "Run", "run", by_id=True),
        Filter("dataset", "Dataset", "datasets", by_id=True),
        Filter("row", "Row", _counted_by),
        Filter("set", "Set", lambda names: named_set(names[-1]).as_filter()),
    ),
    page_size=36,
)

DATASETS = Listing(
    "datasets",
    Dataset.objects.all,
    search=containing("name", "origin"),
    sorts={"name": "name", "episodes": "episode_count", "steps": "step_count", "created": "created_at"},
    filters=(Filter("benchmark", "Benchmark", "run__benchmark__name", distinct("run__benchmark__name")),),
)

CHECKPOINTS = Listing(
    "checkpoints",
    lambda: Checkpoint.objects.select_related("dataset"),
    search=containing("name", "dataset__name"),
    sorts={"name": "name", "step": "step", "loss": "validation_loss", "size": "bytes", "created": "created_at"},
    filters=(
        Filter("dataset", "Dataset", "dataset__name", distinct("dataset__name")),
        Filter("run", "Run", "run", by_id=True),
    ),
)

BENCHMARKS = Listing(
    "benchmarks",
    lambda: (
        Benchmark.objects.select_related("tunnel__owner")
        .defer("tunnel__provenance")
        .annotate(
            offline=ExpressionWrapper(Tunnel.is_offline("tunnel"), BooleanField()),
            evaluations=Count(
                "runs",
                filter=Q(runs__kind__in=kinds_that(lambda kind: kind.ranked), runs__archived=False, runs__perturb=""),
            ),
            single_task=ExpressionWrapper(Q(tasks__1__isnull=True), BooleanField()),
            absent=ExpressionWrapper(
                ~Q(simulator__in=installations.usable()) & ~Q(config__has_key="evaluator"), BooleanField()
            ),
        )
    ),
    search=containing("name", "description"),
    sorts={"name": "name", "evaluations": "evaluations"},
    default_order=("-evaluations", "built_in", "absent", "single_task", "name"),
    filters=(
        Filter("simulator", "Simulator", "simulator", distinct("simulator")),
        Filter("metric", "Metric", "metric", distinct("metric")),
    ),
    page_size=60,
)

REPORTS = Listing(
    "reports",
    lambda: Report.objects.annotate(run_count=Count("entries")),
    search=containing("name"),
    sorts={"name": "name", "runs": "run_count", "created": "created_at"},
)

BY_NAME = {listing.name: listing for listing in (RUNS, EPISODES, DATASETS, CHECKPOINTS, BENCHMARKS, REPORTS)}
