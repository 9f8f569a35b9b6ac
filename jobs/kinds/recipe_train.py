"""`train recipe=NAME`: trains with an outside tool, and registers its checkpoints as they appear."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from episodes.specs import Specs
from jobs import outputs
from jobs.errors import BadParameters
from jobs.kinds import train
from jobs.kinds.exporting import NO_CAMERAS, ExportParams, exported_specs
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Dataset, Output
from jobs.params import Line, NewName, Params, field, validate
from jobs.recipes import config
from jobs.recipes.commands import fill
from jobs.recipes.parameters import params_model
from jobs.recipes.schema import Export, Recipe
from policies.serving.mapping import KeyMapping, MappingError


class RecipeTrainParams(Params):
    name: NewName | None = field(None, title="Checkpoint name", description="Leave empty to have one chosen.")


class _WithDataset(Params):
    dataset: Line = field(title="Dataset", description="It is exported for the trainer.", choices="dataset")
    cameras: Line | None = field(
        None, title="Cameras", description="Such as corner,wrist. Empty keeps all.", advanced=True
    )


class RecipeDataTrainParams(RecipeTrainParams, _WithDataset):
    pass


def export_params(wanted: Export, params: Mapping[str, Any]) -> ExportParams:
    chosen = {name: fill(text, params) for name, text in wanted.model_dump(exclude={"at"}, exclude_none=True).items()}
    return validate(ExportParams, chosen | {name: params[name] for name in ("dataset", "cameras")})


def mapping_for(recipe: Recipe, params: Mapping[str, Any], specs: Specs | None) -> KeyMapping:
    """Raises BadParameters if it does not fit the training data."""
    mapping = config.find_mapping(params.get("layout") or recipe.mapping)
    try:
        if specs is not None:
            mapping.fitted(specs)
    except MappingError as error:
        raise BadParameters({"layout" if "layout" in params else "dataset": str(error)}) from error
    return mapping


def plan(recipe: Recipe, params: Params) -> Plan:
    values = params.model_dump()
    needs, specs, needs_frames = [], None, False
    if recipe.train and recipe.train.dataset:
        needs.append(outputs.find(Output.DATASET, values["dataset"], field="dataset"))
        export = export_params(recipe.train.dataset, values)
        needs_frames = export.cameras != NO_CAMERAS
        if dataset := Dataset.objects.filter(name=values["dataset"]).first():
            specs, _ = exported_specs(export, Specs.model_validate(dataset.specs))
    mapping_for(recipe, values, specs)
    name = values["name"] or outputs.unused_name(Output.CHECKPOINT, f"{recipe.name}-{values.get('dataset', '')}")
    outputs.require_free_steps(name)
    hosts, validation = values.get("hosts", 1), train.validation_params(values, name)
    return Plan(
        title=f"Train {name} with {recipe.title}",
        params=params.model_copy(update={"name": name}),
        items=train.rank_items(hosts),
        needs=needs,
        makes=[(Output.CHECKPOINT, name)],
        fields={"hosts": hosts, "needs_frames": needs_frames},
        followers=[("evaluate", validation)] if validation else [],
    )


def kind(name: Any) -> RunKind:
    recipe = config.find(name, "train")
    assert recipe.train is not None
    shared = ["validate_on", "validation_episodes", *["hosts"] * (recipe.train.cluster is not None)]
    more = {
        each: (train.TrainParams.model_fields[each].annotation, train.TrainParams.model_fields[each]) for each in shared
    }
    if recipe.train.applies_mapping:
        description = "How frames are named, turned and resized, in training and in every evaluation."
        more["layout"] = (Line, field(recipe.mapping, title="Key mapping", description=description, choices="layout"))
    base = RecipeDataTrainParams if recipe.train.dataset else RecipeTrainParams
    return RunKind(
        title=recipe.title,
        description=f"{recipe.description} {recipe.caveat}",
        params=params_model(base, recipe, recipe.parameters, **more),
        plan=partial(plan, recipe),
        executor="jobs.executors.recipe_train:RecipeTrainExecutor",
        finish=train.finish,
    )
