"""What a run requires of a worker, and what this host offers. Both are lists of the same short phrases."""

import importlib.util
from typing import Any

from jobs import installations
from jobs.kinds import playing
from jobs.models import Benchmark, Checkpoint, Output, Run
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
    benchmarks = [run.benchmark] if run.benchmark else []
    if run.kind == "replay":
        benchmarks = list(Benchmark.objects.filter(runs__episodes__in=params["episodes"]).distinct())
    for benchmark in benchmarks:
        if not benchmark.has_own_evaluator:
            found += [
                installations.as_offer(benchmark.simulator),
                *[RENDERER] * simulators.get(benchmark.simulator).renders,
            ]
    if run.kind == "train" and "vlm" in params:
        found += ["torch", *[TRANSFORMERS] * (not params["feature_servers"])]
    elif run.kind == "train" and not recipe:
        entry = presets()[params["preset"]][0]
        found += [_backend(name) for name, each in backends.load_all()[0].items() if each is entry]
    if run.kind == "correct":
        found.append("torch")
    if run.kind == "latents" and run.checkpoint and not run.checkpoint.is_controller:
        found += _to_play(run.checkpoint.info, params)
    for output in needs:
        if output.kind == Output.CHECKPOINT:
            found += _to_play(playing.chunk_settings(output), params)
    return list(dict.fromkeys(found))


def _to_play(known: dict[str, Any], params: dict[str, Any]) -> list[str]:
    backend, found = known.get("backend"), ["torch"] * bool(known.get("corrected"))
    if known.get("recipe"):
        return [*found, f"the recipe {known['recipe']}"]
    if backend == Checkpoint.CONTROLLER:
        return ["torch", *[TRANSFORMERS] * (not params.get("feature_servers"))]
    return found if backend in (None, Checkpoint.SERVER) else [*found, _backend(str(backend))]


def _backend(name: str) -> str:
    return _PACKAGES.get(name, f"the back end {name}")
