"""`register`: copies in the checkpoints of an experiment that an external tool has trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.urls import reverse

from jobs.catalog import outputs
from jobs.errors import BadParameters, blaming
from jobs.kind import Plan, RunKind
from jobs.kinds.common.recipes import located, mapping_for, recipe_forms
from jobs.kinds.common.training import checkpoints_context
from jobs.models import Dataset, Output, Requirement, Run
from jobs.params import NAME_IS_OPTIONAL, STEP_MARK, Line, NewName, Params, PathText, field
from jobs.recipes import config, contents, folders
from jobs.recipes.parameters import params_model
from jobs.recipes.schema import Checkpoints
from jobs.serving.recipe import RecipeServed

MAX_CHECKPOINTS = 1000
_MOST_WARNINGS = 5
_LAYOUT_HELP = "What the model expects, such as libero."
_ONE_PATH_HELP = "One checkpoint on the server. The recipe's loader gets a copy of it."


class RegisterParams(Params):
    recipe: Line = field(title="Recipe", description="The one that can serve these checkpoints.")
    path: PathText = field(
        title="Folder",
        description="An experiment with all its steps, or one checkpoint, on the server.",
        allowlist="path",
    )
    name: NewName | None = field(
        None, title="Checkpoint name", description="The last step gets it. Earlier ones are named like name@1000."
    )
    dataset: Line | None = field(
        None,
        title="Trained on",
        description="Optional. The preflight compares live frames with it, and results on its episodes are flagged.",
        choices="dataset",
    )
    layout: Line | None = field(None, title="Observation mapping", description=_LAYOUT_HELP, choices="layout")


class Register(RunKind[RegisterParams]):
    title = "Register"
    description = "Copy the checkpoints of an experiment that was trained elsewhere. Its folder is left as it is."
    params = RegisterParams
    executor = "jobs.kinds.register.executor:RegisterExecutor"
    gpu_use = "none"

    def form_model(self, values: Mapping[str, Any]) -> type[RegisterParams]:
        if "recipe" not in values:
            return RegisterParams
        recipe, more = config.find(values["recipe"], "serve"), dict[str, Any]()
        if recipe.train and recipe.train.applies_mapping:  # its models differ in this, and a guess would score 0
            more["layout"] = (Line, field(title="Observation mapping", description=_LAYOUT_HELP, choices="layout"))
        if recipe.checkpoints is None:
            more["path"] = (PathText, field(title="File or folder", description=_ONE_PATH_HELP, allowlist="path"))
            more["name"] = (NewName | None, field(None, title="Checkpoint name", description=NAME_IS_OPTIONAL))
        return params_model(RegisterParams, recipe, recipe.serving_parameters, **more)

    def plan(self, params: RegisterParams) -> Plan:
        recipe = config.find(params.recipe, "serve")
        folder = located(params.path, "path", or_file=recipe.checkpoints is None or recipe.checkpoints.may_be_files)
        with blaming("path", OSError):
            found, warnings = _checkpoints_in(recipe.checkpoints, folder)
        if recipe.policy and params.layout not in (None, recipe.mapping):
            raise BadParameters({"layout": "A loader's policy gets observations as they are, with no mapping."})
        needs = [outputs.find_dataset(params.dataset)] if params.dataset else []
        dataset = Dataset.objects.filter(name=params.dataset or "").first()
        mapping = mapping_for(recipe, params.model_dump(), dataset.typed_specs if dataset else None)
        name = params.name or outputs.unused_name(Output.CHECKPOINT, folder.name)
        names = {step: name if step == max(found) else f"{name}{STEP_MARK}{step}" for step in found}
        return Plan(
            title=f"Register {name}",
            params=params.model_copy(update={"name": name, "path": str(folder), "layout": mapping.name}),
            items={f"step {step}": {"step": step, "name": names[step], "folder": str(found[step])} for step in found},
            needs=needs,
            requires=[Requirement("recipe", recipe.name)],
            policy=RecipeServed(recipe=recipe.name),
            makes=[(Output.CHECKPOINT, each) for each in reversed(names.values())],
            fields={"dataset": dataset, "serial": True, "warnings": warnings},
        )

    def finish(self, run: Run) -> dict[str, Any]:
        return {"checkpoint": run.params["name"], "checkpoints": run.checkpoints.count()}

    def page_context(self, run: Run) -> dict[str, Any]:
        return checkpoints_context(run)

    def forms(self) -> list[tuple[str, str]]:
        folders = [(f"{label} folder", address) for label, address in recipe_forms("register", "serve")]
        return [*folders, ("Running server", reverse("register_server"))]


def _checkpoints_in(rules: Checkpoints | None, folder: Path) -> tuple[dict[int, Path], list[str]]:
    """Each step's folder, and warnings about the steps that are left out."""
    found = folders.registrable(rules, folder)
    if rules and not found:
        raise BadParameters({"path": folders.why_none(rules, folder)})
    if len(found) > MAX_CHECKPOINTS:
        raise BadParameters({"path": f"{folder} has {len(found)} checkpoints, more than {MAX_CHECKPOINTS}."})
    for each in found.values():
        contents.check(rules, each)
    warnings = [f"Left out: {reason}" for reason in folders.skipped(rules, folder, found)] if rules else []
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS - 1 :] = [f"{len(warnings) - _MOST_WARNINGS + 1} more steps were left out."]
    return found, warnings


Register.variants = {"recipe": Register()}  # without a recipe, the launch page opens the first one's form
