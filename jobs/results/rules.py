"""How the rules of some evaluations differ from their benchmark's."""

from collections.abc import Sequence
from typing import Any

from jobs.models import Benchmark, Run
from jobs.recipes import config
from jobs.results import fingerprints
from jobs.results.fingerprints import Fingerprint
from rollyard.env.protocol import HORIZON

_STEP_LIMITS = (HORIZON, "max_steps")  # in a fingerprint: Rollyard's, and an external evaluator's


def given_limit(runs: Sequence[Run]) -> int | None:
    """The step limit that these runs were launched with, or None if any of them kept the default."""
    limits = [run.params.get("max_steps") for run in runs]
    return limits[0] if all(limits) else None


def departures(benchmark: Benchmark, fingerprint: Fingerprint, limit: int | None) -> dict[str, str]:
    """A field of the fingerprint → a phrase such as 'step limit 60, not 500'. `limit` is from `given_limit`."""
    expected: dict[str, Any] = {"delay": 0, "success_rule": benchmark.success_rule, "tasks": sorted(benchmark.tasks)}
    if benchmark.max_steps:
        expected[HORIZON] = benchmark.max_steps
    if benchmark.has_own_evaluator and (recipe := config.load().recipes.get(benchmark.simulator)):
        expected |= {name: each.default for name, each in recipe.parameters.items() if each.default is not None}
    found = {
        name: fingerprints.difference(name, fingerprint[name], value)
        for name, value in expected.items()
        if fingerprint.get(name, value) != value
    }
    if limit and limit != (usual := benchmark.max_steps or _simulators_limit(benchmark)):
        found[HORIZON] = fingerprints.difference(HORIZON, limit, usual) if usual else f"step limit {limit}"
    return found


def of_earlier_code(benchmark: Benchmark, fingerprint: Fingerprint) -> bool:
    """Whether a member's environment is served, or was last served, with other code than gave these results."""
    served = benchmark.config.get("code_version") if benchmark.tunnel_id else None
    return bool(served) and fingerprint.get("simulator_version") != served


def remarks(
    fingerprint: Fingerprint, departed: dict[str, str], first: Fingerprint, first_departed: dict[str, str]
) -> list[str]:
    """Lists the departures, then what else differs from the first results shown, such as a simulator's version."""
    told = {*departed, *first_departed}
    if HORIZON in told:
        told.update(_STEP_LIMITS)
    own, other = ({name: each[name] for name in each if name not in told} for each in (fingerprint, first))
    return [*departed.values(), *fingerprints.differences(own, other)]


def of_runs(runs: Sequence[Run]) -> dict[str, str]:
    """The departures of runs with one fingerprint."""
    benchmark = runs[0].benchmark
    return departures(benchmark, runs[0].fingerprint, given_limit(runs)) if benchmark else {}


def remarks_on(groups: Sequence[Sequence[Run]]) -> list[list[str]]:
    """`remarks` for each group of runs of one benchmark. The first group that follows its rules is the reference."""
    told = [(runs[0].fingerprint, of_runs(runs)) for runs in groups]
    first = min(told, key=lambda each: bool(each[1]))
    return [remarks(*each, *first) for each in told]


def _simulators_limit(benchmark: Benchmark) -> Any:
    """Only the simulator knows its default step limit, so it is read from the latest run that used the default."""
    kept = benchmark.runs.filter(params__max_steps=None, fingerprint__has_key=HORIZON).order_by("-pk")
    return (kept.values_list("fingerprint", flat=True).first() or {}).get(HORIZON)
