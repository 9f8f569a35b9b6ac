"""Finds a run that has already rolled out a stress test's control."""

from collections.abc import Mapping
from typing import Any

from django.db.models import QuerySet

from jobs.kind import kinds_that
from jobs.kinds.common.rollouts import RolloutParams
from jobs.models import Benchmark, Episode, Run
from jobs.results import platforms
from jobs.serving.options import PolicyOptions
from jobs.serving.source import PolicySource

_RUNS_TRIED = 20
_DECIDING = {*PolicyOptions.model_fields, "seed", "max_steps"} - {"policy", "timeout", "connections"}


def donors(
    benchmark: Benchmark, source: PolicySource, split: str, params: RolloutParams, only: int | None = None
) -> list[Run]:
    """The runs whose episodes this policy would repeat exactly, newest first, as far as a launch can know.

    A server or a member's process may hold another model by now, and a pushed run was not seen to run.
    """
    if source.output and not source.checkpoint:
        return []
    runs = (
        (Run.objects.filter(pk=only) if only else Run.objects)
        .filter(
            kind__in=kinds_that(lambda kind: kind.ranked or kind.stresses),
            benchmark=benchmark,
            split=split,
            params__seed=params.seed,
            status=Run.Status.SUCCEEDED,
            **({"checkpoint": source.checkpoint} if source.checkpoint else {"policy": source.name, "checkpoint": None}),
        )
        .filter(variant="", perturb="", archived=False, repeatable=True, reported_by="", server_address="", tunnel=None)
    )
    return [
        run
        for run in runs.defer("preflight").order_by("-pk")[:_RUNS_TRIED]
        if _on_one_platform(run) and _settings(run.params, benchmark) == _settings(dict(params), benchmark)
        if not (run.fingerprint.get("delay") or run.superseded)
    ]


def episodes_of(donor: Run, episodes: int) -> QuerySet[Episode]:
    """Those that a control of so many episodes per task can take."""
    return donor.episodes.filter(perturb="", sample=0, index__lt=episodes).exclude(outcome="error")


def best(runs: list[Run], episodes: int) -> tuple[Run | None, int]:
    """The donor with the most episodes to give, and how many. The newest shows which simulator is in use."""
    counts = {run: count for run in runs if (count := episodes_of(run, episodes).count())}
    if (newest := next(iter(counts), None)) is None:
        return None, 0
    alike = [run for run in counts if (run.fingerprint, run.platforms) == (newest.fingerprint, newest.platforms)]
    donor = max(alike, key=counts.__getitem__)
    return donor, counts[donor]


def _on_one_platform(run: Run) -> bool:
    return len(run.platforms) == 1 and run.platforms != [platforms.UNKNOWN]


def _settings(params: Mapping[str, Any], benchmark: Benchmark) -> dict[str, Any]:
    settings = {name: params.get(name, RolloutParams.model_fields[name].default) for name in _DECIDING}
    return settings | {"max_steps": settings["max_steps"] or benchmark.max_steps}
