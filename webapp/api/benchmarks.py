"""Defining benchmarks, and serving an environment as one."""

from typing import Any

from django.http import HttpRequest
from django.urls import reverse
from ninja import Field, Router, Schema, Status

from jobs.catalog import benchmarks, served_environments
from jobs.errors import within
from jobs.launch import allowlist
from jobs.models import Benchmark
from webapp.access import member
from webapp.api.schemas import Problem

router = Router()


class BenchmarkIn(Schema, benchmarks.Definition):
    simulator: str = Field(description="Such as metaworld.")
    config: dict[str, Any] = Field(default_factory=dict, description="The simulator's own settings.")


class EnvironmentIn(Schema, served_environments.Offer):
    pass


class EnvironmentOut(Schema):
    """What the client needs in order to dial the benchmark's tunnel."""

    id: int
    key: str
    connections: int
    silent_seconds: int
    page: str = Field(description="The path of the benchmark's leaderboard.")


def define_benchmark(request: HttpRequest, body: BenchmarkIn) -> Status[Benchmark]:
    """Members' settings are checked against the allowlist."""
    user, values = member(request), body.model_dump(exclude={"simulator", "config"})
    entry = benchmarks.definable(body.simulator)
    with within("config"):
        allowlist.check(user, entry.config, body.config)
    return Status(201, benchmarks.define(body.simulator, values, body.config, user))


@router.post("environments", response={200: EnvironmentOut, 403: Problem, 409: Problem, 422: Problem})
def serve_environment(request: HttpRequest, body: EnvironmentIn) -> dict[str, Any]:
    """Creates the benchmark on first use. It answers 409 while another process serves it."""
    benchmark = served_environments.serve(body, member(request))
    assert benchmark.tunnel is not None
    return benchmark.tunnel.grant() | {"page": reverse("leaderboard", args=[benchmark.pk])}
