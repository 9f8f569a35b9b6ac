"""Benchmarks whose environment a member serves from their own process."""

from typing import Annotated, Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db import transaction
from pydantic import Field

from jobs.catalog import benchmarks, provenance
from jobs.errors import BadParameters, Refused
from jobs.models import Benchmark, Run, Tunnel
from jobs.models.tunnels import new_key
from jobs.params import NOT_A_FLAG
from rollyard.policy.traits import MOST_CONNECTIONS
from simulators.serve_env.entry import ServedConfig

_SIMULATOR = "serve_env"
_FIXED = ("tasks", "prompts", "metric", "success_rule", "max_steps")

TaskName = Annotated[str, Field(pattern=r"^[\w][\w .,+=()-]{0,99}$")]  # it becomes part of keys and file names


class Offer(benchmarks.Definition):
    tasks: list[TaskName] = Field(min_length=1, max_length=1000)
    config: ServedConfig = ServedConfig()
    connections: Annotated[int, Field(ge=1, le=MOST_CONNECTIONS), NOT_A_FLAG] = 1
    provenance: dict[str, Any] = Field(default_factory=dict)


@transaction.atomic
def serve(offer: Offer, user: User) -> Benchmark:
    """Creates the benchmark on first use. Its tunnel gets a new key, which shuts out any earlier process."""
    terms = {"owner": user, "connections": offer.connections, "provenance": provenance.checked(offer.provenance)}
    config = offer.config.model_dump() | {"first_expert_code": offer.config.expert_code}
    fields = offer.fields(offer.tasks) | {"config": config}
    benchmark, is_new = Benchmark.objects.select_for_update().get_or_create(
        name=offer.name,
        defaults=fields | {"simulator": _SIMULATOR, "creator": user, "tunnel": lambda: Tunnel.objects.create(**terms)},
    )
    if not is_new:
        _check_may_serve(benchmark, user, fields)
        config["first_expert_code"] = benchmark.config.get("first_expert_code") or offer.config.expert_code
        Tunnel.objects.filter(benchmark=benchmark).update(client_key=new_key(), connected=False, **terms)
        changeable = {name: fields[name] for name in ("config", "description") if fields[name]}
        Benchmark.objects.filter(pk=benchmark.pk).update(**changeable)
    return Benchmark.objects.select_related("tunnel").get(pk=benchmark.pk)


def expert_settings(benchmark: Benchmark) -> dict[str, str]:
    """The execution settings that give a changed expert a leaderboard row of its own."""
    code = benchmark.config.get("expert_code", "")
    return {} if code == benchmark.config.get("first_expert_code", "") else {"code": code}


def record_code(run: Run) -> None:
    """Adds the commit and the packages of the process that now serves the run's benchmark, if one does."""
    if tunnel := Tunnel.objects.filter(benchmark__runs=run).first():
        provenance.record(run, provenance.Role.ENVIRONMENT, tunnel.provenance)


def _check_may_serve(benchmark: Benchmark, user: User, fields: dict[str, Any]) -> None:
    if (tunnel := benchmark.tunnel) is None:
        what = "built in" if benchmark.built_in else f"a benchmark of {benchmark.simulator}"
        raise BadParameters({"name": f"'{benchmark}' is {what}, so nobody can serve it. Choose another name."})
    if benchmark.creator_id != user.pk and not user.is_superuser:
        who = f"{benchmark.creator.username}, who created it, or an" if benchmark.creator else "an"
        raise PermissionDenied(f"Only {who} administrator may serve '{benchmark}'. Choose another name.")
    stored = {name: getattr(benchmark, name) for name in _FIXED} | {"tasks": sorted(benchmark.tasks)}
    offered = fields | {"tasks": sorted(fields["tasks"])}
    if changes := [
        f"{name}={stored[name]!r}, not {offered[name]!r}" for name in _FIXED if stored[name] != offered[name]
    ]:
        advice = "A benchmark cannot be edited, so that its results stay comparable. Serve this under another name."
        raise BadParameters({"name": f"'{benchmark}' was defined with {'; '.join(changes)}. {advice}"})
    if tunnel.online:
        whose = f" of {tunnel.owner.username}" if tunnel.owner else ""
        raise Refused(
            f"Another process{whose} is serving '{benchmark}'. Stop it first. "
            f"If its host has died or lost its link, the name is free within {settings.SILENT_SECONDS} s."
        )
