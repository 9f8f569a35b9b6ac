"""Decides from its header whether a run is taken. It is asked before the upload, and again of what has arrived."""

from dataclasses import dataclass
from typing import Any

from django.contrib.auth.models import User

from episodes.registry import UnknownName
from jobs.catalog import testbeds
from jobs.errors import BadParameters, Refused, blaming
from jobs.kind import RunKind, choose_variant
from jobs.kinds.common import rollouts
from jobs.launch import allowlist
from jobs.models import Benchmark, Push, Run
from jobs.params import numbers_in, validate
from jobs.push import identity
from jobs.push.description import FORMAT_VERSION, Header
from jobs.serving.options import PolicyOptions
from rollyard.keys import EpisodeKey
from simulators.registry import simulators


@dataclass(frozen=True)
class Admitted:
    variant: str
    spec: RunKind[Any]
    params: dict[str, Any]  # with every default filled in
    benchmark: Benchmark

    @property
    def split(self) -> Any:
        return self.params.get("split", "test")

    @property
    def perturb(self) -> str:
        return self.params.get("perturb") or ""

    @property
    def indices(self) -> list[int] | range:
        if self.benchmark.has_own_evaluator:
            return numbers_in(self.params["instances"])
        return range(self.params["episodes"] or 0)

    def keys(self) -> set[EpisodeKey]:
        """Exactly the episodes that a run with these parameters has."""
        where = {"split": self.split, "seed": self.params.get("seed", 0)}
        return {EpisodeKey(task=task, index=index, **where) for task in self.benchmark.tasks for index in self.indices}


def present(header: Header) -> Run | None:
    """The run here, if this push has nothing to add to it. That includes a push from the dashboard's own home."""
    if (own := Run.objects.filter(pk=header.number).first()) and identity.origin_of(own) == header.origin:
        return own
    push = Push.objects.filter(origin=header.origin).first()
    if push is None or push.run is None:
        return None
    return None if header.finished_at > push.finished_at and push.run.result.get("errors") else push.run


def was_deleted(header: Header) -> bool:
    return Push.objects.filter(origin=header.origin, run=None).exists()


def admit(header: Header, user: User) -> Admitted:
    """Raises BadParameters or Refused, and changes nothing."""
    if header.format_version != FORMAT_VERSION:
        raise Refused("This run was packed by another version of Rollyard. Use the same version on both sides.")
    benchmark = _benchmark(header)
    with blaming("kind", UnknownName):
        variant, spec = choose_variant(header.kind, header.params)
    if not (spec.ranked and spec.evaluates):
        raise BadParameters({"kind": "Only an evaluation that rolled a policy out can be pushed."})
    model = spec.form_model(header.params)
    allowlist.check(user, model, header.params)
    for address in (header.policy.name, header.policy.address):
        allowlist.check(user, PolicyOptions, {"policy": address})
    admitted = Admitted(variant, spec, validate(model, header.params).model_dump(mode="json"), benchmark)
    if admitted.params.get("benchmark", benchmark.name) != benchmark.name:
        raise BadParameters({"benchmark": f"The run's parameters name another benchmark than {benchmark.name}."})
    if benchmark.has_own_evaluator == ("benchmark" in admitted.params):
        raise BadParameters({"benchmark": f"{benchmark.name} is not evaluated in the way that this run was."})
    testbeds.checked_condition(admitted.perturb, benchmark)
    rollouts.check_total("episodes", len(admitted.indices) * len(benchmark.tasks))
    if entry := simulators.loaded().get(benchmark.simulator):
        rollouts.check_published(
            entry, benchmark, admitted.split, admitted.params.get("seed", 0), len(admitted.indices)
        )
    # It may have arrived from somebody else just now, which is no refusal.
    if (earlier := Run.objects.filter(push__origin=header.origin).first()) and not present(header):
        require_replaceable(earlier, user)
    return admitted


def require_replaceable(run: Run, user: User) -> None:
    """Whether the user may replace the errors of a run that was pushed before."""
    if run.owner_id != user.pk and not user.is_superuser:
        raise Refused(f"{run.reported_by} reported this as run {run.pk}. Only they can replace its errors.")
    if run.report_entries.exists():
        raise Refused(f"This is run {run.pk} on the dashboard, which a report pins. So its errors must stay.")


def _benchmark(header: Header) -> Benchmark:
    name = header.benchmark.name
    if (benchmark := Benchmark.objects.filter(name=name).first()) is None:
        raise Refused(f"The dashboard has no benchmark '{name}', and a push creates none. Define it there first.")
    if unlike := identity.differences(header.benchmark, identity.definition_of(benchmark)):
        raise Refused(
            f"The benchmark '{name}' was defined otherwise than on the dashboard: {'; '.join(unlike)}. "
            "Get the dashboard's definition with `rollyard pull --benchmark`, in a new home, and evaluate again."
        )
    return benchmark
