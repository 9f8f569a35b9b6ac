"""Runs the preflight on a training's data before its first step, so that no mismatch is found only afterwards."""

import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from jobs.catalog import installations
from jobs.catalog.prompts import prompts_in, sample
from jobs.errors import RunFailed
from jobs.kinds.common.training_records import training_data
from jobs.kinds.train import data_advice
from jobs.models import Benchmark, Dataset, Episode
from jobs.models.episodes import UNPERTURBED
from jobs.processes.servers import ServerFailed, ServerLost
from jobs.queue.claims import Claim
from jobs.rollout.settings import EpisodeSettings
from jobs.serving.preflight import Comparison, compare, live_view
from jobs.serving.simulator import SimulatorHandle
from jobs.storage import storage
from policies import action_checks
from policies.base import PolicyUnusable
from policies.checks import CAMERAS, Check, Waiver
from policies.profile import TrainingProfile
from policies.samples import Mixture
from policies.serving.layouts import OWN
from policies.transforms import prompt_words
from rollyard.policy.external import Spread
from rollyard.policy.mapping import ObservationMapping
from rollyard.recording import Recording
from rollyard.specs import Specs
from simulators.client import SimulatorError
from simulators.registry import simulators

logger = logging.getLogger(__name__)

_NAMING = ("check_against", "validate_on")


class _Unchecked(Exception):
    """Its message says why this worker cannot look at the benchmark."""


def check_data(
    claim: Claim, weights: Mapping[Dataset, float], trained: Specs | None, mapping: ObservationMapping | None = None
) -> None:
    """Raises RunFailed for whatever would stop an evaluation on the benchmark that the training is meant for.

    `trained` has the cameras that the model will see, if not all. `mapping` pairs them with the benchmark's, and
    without one they go by name.
    """
    run, main = claim.item.run, next(iter(weights))
    waiver, stored = Waiver.of(run.params.get("ignore_mismatch")), run.preflight
    if stored and not waiver.objections(Check(each["name"], each["verdict"], "") for each in stored):
        return  # an earlier attempt has passed
    benchmarks = [each for each in _meant_for(run.params, main, mapping) if not _recorded_on(each, weights)]
    if not benchmarks:
        return
    sources = [training_data(dataset, weight) for dataset, weight in weights.items()]
    data = Mixture(sources, partial(logger.debug, "%s"), trained)
    profile = TrainingProfile.of_mixture(data)
    for benchmark in benchmarks:
        logger.info("Checking the data against %s", benchmark.name)
        try:
            found = _compared(benchmark, profile, data.specs, mapping)
        except _Unchecked as cause:
            if benchmark.name == run.params.get("check_against"):
                raise RunFailed(f"The data cannot be checked against {benchmark.name}. {cause}") from cause
            claim.warn(f"The data were not checked against {benchmark.name} before training. {cause}")
            continue
        if mapping:  # an external tool's statistics are compared with the action space too
            found.checks.extend(_check_actions(data, found.live))
        mismatches = [check for check in found.checks if check.verdict == "mismatch"]
        stopping = [check for check in mismatches if not waiver.covers(check.name)]
        claim.update_run(
            preflight=[asdict(check) | found.pictures(check.name) for check in found.checks],
            waived=[] if stopping else sorted(check.name for check in mismatches),
            dataset=main,
        )
        if stopping:
            named = benchmark.name in map(run.params.get, _NAMING)
            raise RunFailed(data_advice.refusal(main, benchmark, stopping, found, guessed=not named))


def _meant_for(params: Mapping[str, Any], dataset: Dataset, mapping: ObservationMapping | None) -> list[Benchmark]:
    """Those that the run names. Failing that, a simulator's own mapping and prompts say what it is meant for."""
    if names := dict.fromkeys(filter(None, map(params.get, _NAMING))):
        return [each for name in names for each in Benchmark.objects.filter(name=name)]
    if mapping is None or mapping.name == OWN.name:
        return []
    if dataset.episodes.filter(run__benchmark__isnull=False).exists():
        return []  # it was collected on a benchmark, whose settings may differ from the built-in ones on purpose
    entries = {name: entry for name, entry in simulators.loaded().items() if entry.layout == mapping.name}
    prompts = {tuple(prompt_words(each)) for each in prompts_in(sample(dataset))} if entries else set()

    def tasks_in_the_data(benchmark: Benchmark) -> int:
        known = entries[benchmark.simulator].tasks
        return sum(tuple(prompt_words(known[task])) in prompts for task in benchmark.tasks if task in known)

    candidates = Benchmark.objects.filter(simulator__in=entries, built_in=True).order_by("pk")
    best = max(candidates, key=tasks_in_the_data, default=None)
    return [best] if best and tasks_in_the_data(best) else []


def _recorded_on(benchmark: Benchmark, datasets: Mapping[Dataset, float]) -> bool:
    """Data that are all perturbed may look quite unlike their own benchmark."""
    episodes = Episode.objects.filter(datasets__in=list(datasets))
    return not episodes.exclude(run__benchmark=benchmark).exists() and episodes.filter(UNPERTURBED).exists()


def _compared(
    benchmark: Benchmark, profile: TrainingProfile, trained: Specs, mapping: ObservationMapping | None
) -> Comparison:
    try:
        if why := _why_not_live(benchmark):
            return compare(None, trained, mapping, _recorded_specs(benchmark, why), (), ())
        with closing(SimulatorHandle().use(benchmark)) as simulator:
            settings_for = partial(EpisodeSettings, max_steps=benchmark.max_steps)
            live = live_view(simulator.client, benchmark.tasks, profile, settings_for)
        return compare(profile, trained, mapping, live.specs, live.starts, live.prompts)
    except PolicyUnusable as error:
        return Comparison([Check(CAMERAS, "mismatch", str(error))], {}, trained)
    except ServerLost:
        raise
    except (SimulatorError, ServerFailed) as error:
        raise _Unchecked(str(error)) from error


def _check_actions(data: Mixture, live: Specs) -> list[Check]:
    """A demonstration's first action stands in for that of the policy."""
    if (data.specs.state.size, data.specs.action.size) != (live.state.size, live.action.size):
        return []
    low, high = np.quantile(np.concatenate([each.labels for each in data.episodes]), [0.01, 0.99], axis=0)
    spread, first = Spread(low=low.tolist(), high=high.tolist()), Recording(data.episodes[0].folder)
    if len(action_checks.commanded_joints(live)) > 1:
        return [action_checks.check_joint_targets(live, first.states[0], first.labels[0], spread)]
    return [action_checks.check_statistics(spread, live.action, lambda: first.labels[0])]


def _why_not_live(benchmark: Benchmark) -> str | None:
    entry = simulators.loaded().get(benchmark.simulator)
    if entry and (entry.tunnelled or entry.one_client):
        return "Its environment may be in use"
    return None if entry and installations.of(benchmark.simulator).ready else "This worker lacks its simulator"


def _recorded_specs(benchmark: Benchmark, why: str) -> Specs:
    if not (latest := Episode.objects.filter(run__benchmark=benchmark, steps__gt=0).order_by("pk").last()):
        raise _Unchecked(f"{why}, and it has no episode yet to compare with. Evaluate `zero` on it first.")
    return Recording(storage().local_path(latest.path)).specs
