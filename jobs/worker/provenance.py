"""Records the code that takes part in a run on this worker: Rollyard's, a recipe's and a served environment's."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from django.db import IntegrityError

from jobs.catalog.own_code import own_code
from jobs.catalog.provenance import Role, record
from jobs.errors import RunFailed
from jobs.models import Checkpoint, Output, Run
from jobs.processes.process import ProcessFailed, output_of
from jobs.recipes import commands, config
from jobs.recipes.parameters import own_values
from jobs.recipes.schema import EVALUATING_VALUES, SERVING_VALUES, TRAINING_VALUES, Argument, Recipe
from rollyard import provenance

_PROBE = "import json, platform, sys; print(json.dumps([platform.python_version(), sys.path]))"
_PROBE_SECONDS = 10
# Folders and ports differ with each attempt, so they stay placeholders. The run's log has the commands in full.
_PLACEHOLDERS = {name: f"{{{name}}}" for name in (*TRAINING_VALUES, *SERVING_VALUES, *EVALUATING_VALUES)}


def record_code(run_id: int) -> None:
    """The supervisor calls it while the run's process is starting, so that the run does not wait for it."""
    if (run := Run.objects.select_related("benchmark__tunnel").filter(pk=run_id).first()) is None:
        return
    with suppress(IntegrityError):  # the run has just been deleted
        record(run, Role.ROLLYARD, own_code())
        if run.benchmark and run.benchmark.tunnel:
            record(run, Role.ENVIRONMENT, run.benchmark.tunnel.provenance)
        for name in (each.name for each in run.requires if each.category == "recipe"):
            if (recipe := config.load().recipes.get(name)) and (used := _command_for(run, recipe)):
                record(run, Role.RECIPE, _recipe_code(recipe, *used))


def _command_for(run: Run, recipe: Recipe) -> tuple[Sequence[Argument], dict[str, Any]] | None:
    """The recipe's command and its values. A run that only copies the recipe's checkpoints has none."""
    if run.params.get("recipe") == recipe.name:
        section = recipe.train if run.spec.trains else recipe.evaluate if run.spec.ranked else None
        return (section.command, own_values(recipe.parameters, run.params)) if section else None
    needed = Checkpoint.objects.filter(name__in=run.needs.filter(kind=Output.CHECKPOINT).values("name"))
    infos = [each.info_json for checkpoint in needed for each in (checkpoint, checkpoint.parent) if each]
    settings: dict[str, Any] = next((info["config"] for info in infos if info.get("recipe") == recipe.name), {})
    return (recipe.serve.command, own_values(recipe.serving_parameters, settings)) if recipe.serve else None


def _recipe_code(recipe: Recipe, command: Sequence[Argument], values: dict[str, Any]) -> dict[str, Any]:
    code: dict[str, Any] = {"name": recipe.name, "note": "The recipe has no directory, so only its packages are known."}
    try:
        arguments, environment, directory = commands.invocation(recipe, command, _PLACEHOLDERS | values)
        if directory:
            state = provenance.describe(directory.resolve(), diff=provenance.diff_is_asked_for())
            code = {"name": recipe.name, **state}
        code["command"] = provenance.command_line(arguments)
        python = arguments[0]
        code["python"], path = _interpreter(python, os.lstat(python).st_ctime_ns, tuple(environment.items()))
    except (RunFailed, ProcessFailed, OSError, ValueError) as error:  # the run's own process reports it in full
        return code | {"note": f"Its Python could not be asked: {error}"[: provenance.MAX_TEXT_LENGTH]}
    return code | {"packages": provenance.packages_on(path)}


@lru_cache(maxsize=32)
def _interpreter(python: str, made_at: int, environment: tuple[tuple[str, str], ...]) -> tuple[str, list[str]]:
    """Its version and its `sys.path`. `made_at` changes if the virtualenv is made again."""
    output = output_of([python, "-c", _PROBE], dict(environment), _PROBE_SECONDS)
    version, path = json.loads(output.rstrip().rpartition("\n")[2])  # a .pth file may print, too
    return version, path
