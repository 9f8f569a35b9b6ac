"""What a run requires of a worker, and what this host offers. Both are lists of the same short phrases."""

import importlib.util
from typing import Any

from django.db.models import F, Min

from episodes.recording import Recording
from jobs import installations, storage
from jobs.kinds import playing
from jobs.kinds.registry import run_kinds
from jobs.models import Benchmark, Checkpoint, Episode, Output, Run
from jobs.recipes import commands, config
from policies.registry import backends, presets
from simulators.registry import simulators

RENDERER, TRANSFORMERS = "a renderer", "transformers"
_PACKAGES = {"flow": "jax", "act": "torch", Checkpoint.CORRECTION: "torch"}  # that a back end needs


def offered(renderer: str) -> list[str]:
    found = [package for package in ("jax", "torch", TRANSFORMERS) if importlib.util.find_spec(package)]
    found += [RENDERER] * bool(renderer)
    found += [installations.as_offer(name) for name in simulators.load_all()[0] if installations.of(name).ready]
    found += [f"the back end {name}" for name in backends.load_all()[0] if name not in _PACKAGES]
    recipes = config.load().recipes.values()
    return found + [f"the recipe {recipe.name}" for recipe in recipes if not commands.host_problem(recipe)]


def required(run: Run, needs: list[Output]) -> list[str]:
    params, found = run.params, []
    if recipe := params.get("recipe"):
        found.append(f"the recipe {recipe}")
    for name in sorted(_simulators(run, needs)):
        found.append(installations.as_offer(name))
        if (simulator := simulators.load_all()[0].get(name)) is None or simulator.renders:
            found.append(RENDERER)
    if run.kind == "train" and "vlm" in params:
        found += ["torch", *[TRANSFORMERS] * (not params["feature_servers"])]
    elif run.kind == "train" and not recipe:
        entry = presets()[params["preset"]][0]
        found += [_backend(name) for name, each in backends.load_all()[0].items() if each is entry]
    if run.kind == "correct":
        found.append("torch")
    for output in needs:
        if output.kind == Output.CHECKPOINT:
            found += _to_play(playing.chunk_settings(output), params)
    return list(dict.fromkeys(found))


def renew_for_users_of(maker: Run) -> None:
    """What a dataset takes to replay is known only once it exists."""
    for run in Run.objects.filter(status__in=Run.ACTIVE, needs__run=maker, needs_frames=True):
        Run.objects.filter(pk=run.pk).update(requires=required(run, list(run.needs.all())))


def _simulators(run: Run, needs: list[Output]) -> set[str]:
    """Those that it rolls out or replays episodes in."""
    kind, replayed = run_kinds.get(run.kind), Episode.objects.none()
    if kind.replays and kind.reads:
        replayed = kind.reads(run)
    elif run.needs_frames:
        datasets = [output.name for output in needs if output.kind == Output.DATASET]
        replayed = Episode.objects.filter(datasets__name__in=datasets, frames__lt=F("steps"))
    benchmarks = [run.benchmark, *Benchmark.objects.filter(pk__in=replayed.values("run__benchmark"))]
    found = {each.simulator for each in benchmarks if each and not each.has_own_evaluator}
    if run.needs_frames:  # an imported download names its simulator only in its recordings
        for path in replayed.filter(run__benchmark=None).values("run").annotate(one=Min("path")).values_list("one"):
            found.add(Recording(storage.local_path(path[0])).info.conditions.get("simulator", ""))
        return found & set(installations.usable())  # else no worker could, and the run is to fail and say why
    return found


def _to_play(known: dict[str, Any], params: dict[str, Any]) -> list[str]:
    backend, found = known.get("backend"), ["torch"] * bool(known.get("corrected"))
    if known.get("recipe"):
        return [*found, f"the recipe {known['recipe']}"]
    if backend == Checkpoint.CONTROLLER:
        return ["torch", *[TRANSFORMERS] * (not params.get("feature_servers"))]
    return found if backend in (None, Checkpoint.SERVER) else [*found, _backend(str(backend))]


def _backend(name: str) -> str:
    return _PACKAGES.get(name, f"the back end {name}")
