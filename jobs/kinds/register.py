"""`register`: takes in the checkpoints of an experiment that another tool has trained."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from episodes.specs import Specs
from jobs import outputs
from jobs.errors import BadParameters
from jobs.kinds.recipe_train import mapping_for
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Dataset, Output, Run
from jobs.params import STEP_MARK, Line, NewName, Params, PathText, field
from jobs.recipes import config, folders
from jobs.recipes.parameters import params_model

MAX_CHECKPOINTS = 1000
_LAYOUT_HELP = "What the model expects, such as libero."


class RegisterParams(Params):
    recipe: Line = field(title="Recipe", description="The one that can serve these checkpoints.")
    path: PathText = field(
        title="Folder",
        description="An experiment with all its steps, or one checkpoint, on the server.",
        reaches="path",
    )
    name: NewName | None = field(
        None, title="Checkpoint name", description="Of the last step. Earlier ones are named like name@1000."
    )
    dataset: Line | None = field(
        None,
        title="Trained on",
        description="Optional. The preflight then compares live frames with it, and results on its scenes are flagged.",
        choices="dataset",
    )
    layout: Line | None = field(None, title="Key mapping", description=_LAYOUT_HELP, choices="layout")


def located(text: str, parameter: str) -> Path:
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.isdir(path):
        raise BadParameters({parameter: f"There is no folder {path} on the server."})
    return Path(path)


def plan(params: RegisterParams) -> Plan:
    recipe = config.find(params.recipe, "serve")
    assert recipe.checkpoints is not None
    folder = located(params.path, "path")
    found = folders.registrable(recipe.checkpoints, folder)
    if not 0 < len(found) <= MAX_CHECKPOINTS:
        marks = " or ".join(recipe.checkpoints.finished)
        cause = (
            f"{len(found)} checkpoints, more than {MAX_CHECKPOINTS}" if found else f"no checkpoint with {marks} in it"
        )
        raise BadParameters({"path": f"{folder} has {cause}."})
    needs = [outputs.find(Output.DATASET, params.dataset, field="dataset")] if params.dataset else []
    dataset = Dataset.objects.filter(name=params.dataset or "").first()
    mapping = mapping_for(recipe, params.model_dump(), Specs.model_validate(dataset.specs) if dataset else None)
    name = params.name or outputs.unused_name(Output.CHECKPOINT, folder.name)
    names = {step: name if step == max(found) else f"{name}{STEP_MARK}{step}" for step in found}
    return Plan(
        title=f"Register {name}",
        params=params.model_copy(update={"name": name, "path": str(folder), "layout": mapping.name}),
        items={f"step {step}": {"step": step, "name": names[step], "folder": str(found[step])} for step in found},
        needs=needs,
        makes=[(Output.CHECKPOINT, each) for each in reversed(names.values())],
        fields={"dataset": dataset, "serial": True},
    )


def finish(run: Run) -> dict[str, Any]:
    return {"checkpoint": run.params["name"], "checkpoints": run.checkpoints.count()}


def kind(name: Any) -> RunKind:
    recipe = config.find(name, "serve")
    more = {}
    if recipe.train and recipe.train.applies_mapping:  # its models differ in this, and a guess would quietly score 0
        more["layout"] = (Line, field(title="Key mapping", description=_LAYOUT_HELP, choices="layout"))
    params = params_model(RegisterParams, recipe, recipe.serving_parameters, **more)
    return replace(KIND, title=recipe.title, params=params)


KIND = RunKind(
    title="Register",
    description="Take in the checkpoints of an experiment that was trained elsewhere. Its folder is left as it is.",
    params=RegisterParams,
    plan=plan,
    executor="jobs.executors.outside:RegisterExecutor",
    finish=finish,
    variants={"recipe": "jobs.kinds.register:kind"},
)
