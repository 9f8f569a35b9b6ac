"""`train recipe=NAME`: trains with an external tool, and registers its checkpoints as they appear."""

from collections.abc import Mapping
from typing import Any

from pydantic import create_model

from jobs.catalog import outputs
from jobs.errors import BadParameters
from jobs.kind import Plan
from jobs.kinds.common.recipes import mapping_for, refuse_pointers
from jobs.kinds.common.training import CheckpointName, TrainingKind
from jobs.kinds.exporting.spec import NO_CAMERAS, ExportParams, exported_specs
from jobs.kinds.train.params import TrainParams, rank_items, to_check_the_data, validation_params
from jobs.models import Dataset, Output, Run
from jobs.params import Line, Params, field, validate
from jobs.recipes import config
from jobs.recipes.commands import fill
from jobs.recipes.parameters import params_model
from jobs.recipes.schema import Export
from jobs.serving.recipe import RecipeServed
from rollyard.policy.mapping import ObservationMapping


class RecipeTrainParams(Params):
    """A recipe's form has those of these that apply to it, and the recipe's own parameters."""

    recipe: str
    dataset: Line | None = field(None, title="Dataset")
    cameras: Line | None = field(
        None, title="Cameras", description="Such as corner,wrist. Empty keeps all.", advanced=True
    )
    name: CheckpointName = None
    hosts: int = 1

    def export(self, wanted: Export, values: Mapping[str, Any]) -> ExportParams:
        templates = wanted.model_dump(exclude={"at"}, exclude_none=True)
        chosen = {name: fill(str(text), values) for name, text in templates.items()}
        if self.cameras == NO_CAMERAS or not chosen.get("image_size"):  # or it names a parameter that was left empty
            chosen.pop("image_size", None)
        return validate(ExportParams, chosen | {"dataset": self.dataset, "cameras": self.cameras})


def mapping_after(export: ExportParams | None, mapping: ObservationMapping) -> ObservationMapping:
    """A policy that learnt from resized frames must be shown live frames that were resized in the same way."""
    if export is None or export.image_size is None:
        return mapping
    if mapping.image_size not in (None, export.image_size):
        problem = (
            f"The recipe trains on frames of {export.image_size} pixels, and the observation mapping "
            f"'{mapping.name}' would show the policy frames of {mapping.image_size}. Make them equal."
        )
        raise BadParameters({"image_size": problem})
    return mapping.model_copy(update={"image_size": export.image_size})


class TrainByRecipe(TrainingKind[RecipeTrainParams]):
    params = RecipeTrainParams
    executor = "jobs.kinds.train.recipe_executor:RecipeTrainExecutor"
    gpu_use = "whole"

    def form_model(self, values: Mapping[str, Any]) -> Any:
        recipe = config.find(values["recipe"], "train")
        assert recipe.train is not None
        own, more = RecipeTrainParams.model_fields, {}
        first = {"name": own["name"]}
        if recipe.train.dataset:
            first = {"dataset": TrainParams.model_fields["dataset"], "cameras": own["cameras"], **first}
        borrowed = ["validate_on", "validation_episodes", "ignore_mismatch"]
        if recipe.train.dataset:
            borrowed.insert(1, "check_against")
        if recipe.train.cluster is not None:
            borrowed.append("hosts")
        for name in borrowed:
            more[name] = (TrainParams.model_fields[name].annotation, TrainParams.model_fields[name])
        if recipe.train.applies_mapping:
            description = "How frames are named, turned and resized, in training and in every evaluation."
            layout = field(recipe.mapping, title="Observation mapping", description=description, choices="layout")
            more["layout"] = (Line, layout)
        shared: dict[str, Any] = {name: (each.annotation, each) for name, each in first.items()}
        return params_model(create_model("RecipeTrain", __base__=Params, **shared), recipe, recipe.parameters, **more)

    def describe(self, values: Mapping[str, Any]) -> str:
        return config.find(values["recipe"], "train").summary

    def wants_all_gpus(self, run: Run) -> bool:
        recipe = config.load().recipes.get(run.params["recipe"])
        return not (recipe and recipe.train and recipe.train.one_gpu_per_host) and super().wants_all_gpus(run)

    def plan(self, params: Params) -> Plan:
        values = params.model_dump()
        known = RecipeTrainParams.model_validate(values, extra="ignore")
        recipe, needs, specs, needs_frames = config.find(known.recipe, "train"), [], None, False
        refuse_pointers(recipe, values)
        export = None
        if recipe.train and recipe.train.dataset:
            export = known.export(recipe.train.dataset, values)
            needs, needs_frames = [outputs.find_dataset(export.dataset)], export.cameras != NO_CAMERAS
            if dataset := Dataset.objects.filter(name=export.dataset).first():
                specs, _ = exported_specs(export, dataset.typed_specs)
        mapping_after(export, mapping_for(recipe, values, specs, recipe.train))
        name = known.name or outputs.unused_name(Output.CHECKPOINT, f"{recipe.name}-{known.dataset or ''}")
        outputs.require_free_steps(name)
        source, validation = RecipeServed(recipe=recipe.name), validation_params(values, name)
        return Plan(
            title=f"Train {name} with {recipe.title}",
            params=params.model_copy(update={"name": name}),
            items=rank_items(known.hosts),
            needs=needs,
            requires=[*source.requirements(), *to_check_the_data(values)],
            makes=[(Output.CHECKPOINT, name)],
            policy=source,
            fields={"hosts": known.hosts, "needs_frames": needs_frames},
            followers=[("evaluate", validation)] if validation else [],
        )
