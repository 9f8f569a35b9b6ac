"""Closes the loop on a weakness: demonstrations under that factor, a training on them, and the stress test again."""

from dataclasses import dataclass
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction

from jobs.catalog import benchmarks, outputs
from jobs.errors import BadParameters, Refused
from jobs.kinds.common import rollouts
from jobs.kinds.stress import grid
from jobs.kinds.stress.result import StressResult, result_of
from jobs.launch.launching import launch
from jobs.models import Benchmark, Checkpoint, Group, Output, Run
from jobs.results.metrics import Success
from jobs.serving.source import FurtherTraining, source_of
from simulators.perturbations.condition import Condition

_USUAL_DEMONSTRATIONS, _MOST_DEMONSTRATIONS = 50, 200  # per task
_KEPT_IN_COLLECTING = ("noise", "frame_stride", "max_steps", "perceive_every")


@dataclass(frozen=True)
class Retraining:
    """What one button launches. For a policy that Rollyard cannot train, that is only the collection."""

    condition: Condition  # the range to collect under
    collect: dict[str, Any]
    training: FurtherTraining | None
    demonstrations: int
    episodes: int  # of the second stress test

    def __str__(self) -> str:
        span = self.condition.phrase[0].lower() + self.condition.phrase[1:]
        collects = f"Collects {self.demonstrations:,} demonstrations {span}"
        if self.training is None:
            return f"{collects}, for you to train on."
        return f"{collects}, {self.training.description}, and stress-tests the result on {self.episodes:,} episodes."


def offers(test: Run) -> dict[str, Retraining]:
    """By condition, for each weakness that demonstrations can address."""
    result, benchmark = result_of(test) if test.spec.stresses else None, test.benchmark
    if result is None or benchmark is None or not result.weaknesses or _obstacle(test, benchmark):
        return {}
    collect = _like_its_own_data(test.checkpoint, benchmark) | {"successes_only": result.metric == Success.name}
    training = source_of(test.checkpoint).further_training() if test.checkpoint else None
    counts = collect["episodes"] * len(benchmark.tasks), result.episodes
    return {
        finding.perturb: Retraining(condition, collect | {"perturb": str(condition)}, training, *counts)
        for finding in result.weaknesses
        if (condition := _range_against(finding.perturb, result))
    }


def launch_retraining(test: Run, perturb: str, owner: User | None) -> Group:
    """Queues all of its runs, each waiting for the one before, or raises Refused."""
    if (offer := offers(test).get(perturb)) is None:
        raise Refused(_why_not(test, perturb))
    stem = f"{test.policy} {' '.join(offer.condition.levels)}"
    try:
        with transaction.atomic():
            title = f"{'Train' if offer.training else 'Collect for'} {test.policy[:100]} against {perturb}"
            group = Group.objects.create(name=title[:200], remedy_for=test)
            dataset = outputs.unused_name(Output.DATASET, stem)
            launch("collect", offer.collect | {"name": dataset}, owner=owner, group=group)
            if offer.training:
                name = outputs.unused_name(Output.CHECKPOINT, stem)
                launch("train", offer.training.params | {"dataset": dataset, "name": name}, owner=owner, group=group)
                again = test.params | test.stated_placement | {"policy": name, "beside": test.pk}
                launch("stress", again, owner=owner, group=group)
    except BadParameters as error:
        raise Refused(f"The retraining cannot be launched. {error}") from error
    return group


def _obstacle(test: Run, benchmark: Benchmark) -> str | None:
    if not benchmarks.has_expert(benchmark):
        return f"{benchmark.name} has no expert to give demonstrations."
    if test.privileged:
        return f"{test.policy} is privileged, and learns nothing from demonstrations."
    try:
        rollouts.check_split(benchmark, "train")
    except BadParameters as error:
        return " ".join(error.errors.values())
    return None


def _why_not(test: Run, perturb: str) -> str:
    if not test.spec.stresses or (result := result_of(test)) is None or test.benchmark is None:
        return f"Run {test.pk} is no finished stress test."
    found = [finding.perturb for finding in result.weaknesses]
    if perturb not in (*found, *(finding.perturb for finding in result.findings if finding.kind == "reliance")):
        return f"Run {test.pk} found no weakness under '{perturb[:100]}'. It found: {', '.join(found) or 'none'}."
    return _obstacle(test, test.benchmark) or f"Demonstrations cannot show how to succeed under {perturb}."


def _range_against(perturb: str, result: StressResult) -> Condition | None:
    """None if the factor takes away what the task needs, or if the expert never succeeded under it."""
    outcome, factor = next(each for each in result.conditions if each.perturb == perturb), grid.factor_of(perturb)
    if result.metric == Success.name and outcome.expert and not outcome.expert.successes:
        return None
    span = factor and factor.training_range(outcome.level)
    return Condition({outcome.factor: span}) if span else None


def _like_its_own_data(checkpoint: Checkpoint | None, benchmark: Benchmark) -> dict[str, Any]:
    """As many demonstrations as it learnt from, collected in the same way, but from new initial states."""
    datasets = list(checkpoint.learnt_from.select_related("run").order_by("pk")) if checkpoint else []
    counts = [each.task_counts[task] for each in datasets for task in benchmark.tasks if task in each.task_counts]
    # Any benchmark with one of these tasks gives the same initial states for the same seed.
    collected = [each.run for each in datasets if each.run and each.run.benchmark_id]
    here = [run.params for run in collected if run.benchmark_id == benchmark.pk]
    latest = here[-1] if here else {}
    return {
        "benchmark": benchmark.name,
        "episodes": min(max(counts, default=_USUAL_DEMONSTRATIONS), _MOST_DEMONSTRATIONS),
        "seed": max((run.params.get("seed", 0) + 1 for run in collected), default=0) % 2**31,
        **{name: latest[name] for name in _KEPT_IN_COLLECTING if latest.get(name) is not None},
    }
