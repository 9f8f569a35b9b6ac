"""`train`: fits a policy to a dataset, and registers its checkpoints."""

from django.urls import reverse

from episodes.registry import UnknownName
from jobs.catalog import outputs
from jobs.errors import BadParameters, blaming
from jobs.kind import Plan
from jobs.kinds.common.recipes import recipe_forms
from jobs.kinds.common.training import TrainingKind, with_preset
from jobs.kinds.train.controller_spec import TrainController
from jobs.kinds.train.params import TrainParams, checkpoint_names, rank_items, to_check_the_data, validation_params
from jobs.kinds.train.recipe_spec import TrainByRecipe
from jobs.models import Checkpoint, Dataset, Output
from jobs.serving.native import Native
from jobs.serving.source import PolicySource, resolve
from policies.layout import Layout
from policies.registry import BackendEntry, Preset, backends, find_preset
from policies.samples import fine_tuning_problem, mixing_problem


def _check_that_the_back_end_can(params: TrainParams, backend: BackendEntry, preset: Preset) -> None:
    for name in ("hosts", "fsdp_devices"):
        if getattr(params, name) != 1 and not backend.distributed:
            raise BadParameters({name: f"The preset '{params.preset}' trains on one device."})
    if params.state_encoding and not hasattr(preset.config, "state_encoding"):
        raise BadParameters({"state_encoding": f"The preset '{params.preset}' has only one."})


def _with_the_model_of(parent: PolicySource, params: TrainParams) -> TrainParams:
    if not isinstance(parent, Native):
        raise BadParameters({"init_from": f"{parent.name} is {parent.what}. {parent.training_advice}".strip()})
    for name, value in parent.model.items():
        if getattr(params, name) not in (value, TrainParams.model_fields[name].default):
            raise BadParameters({name: f"A fine-tuning keeps the model of {parent.name}. Leave this out."})
    return params.model_copy(update=parent.model)


def _check_that_the_data_fit(params: TrainParams) -> None:
    """Checks only the datasets and the checkpoint that exist already. Others may still be queued."""
    found = Dataset.objects.in_bulk(list(params.weights), field_name="name")
    specs = {name: found[name].typed_specs for name in params.weights if name in found}
    if specs and (problem := mixing_problem(specs)):
        raise BadParameters({"mix": problem})
    if (parent := Checkpoint.objects.filter(name=params.init_from or "").first()) and parent.info.specs:
        for name, each in specs.items():
            if problem := fine_tuning_problem(parent.info.specs, name, each):
                raise BadParameters({"init_from": problem})


class Train(TrainingKind[TrainParams]):
    title = "Train"
    description = "Fit a vision-language-action policy to a dataset."
    params = TrainParams
    executor = "jobs.kinds.train.executor:TrainExecutor"
    variants = {"recipe": TrainByRecipe(), "vlm": TrainController()}
    bookkeeping = (
        *("name", "save_every", "validate_on", "validation_episodes", "resume_every", "wandb_project", "hosts"),
        *("fsdp_devices", "accumulate", "save_interval", "log_every", "check_against", "ignore_mismatch"),
    )

    def forms(self) -> list[tuple[str, str]]:
        plain = reverse("launch", args=["train"])
        return [("Rollyard's models", plain), ("Controller on a VLM", f"{plain}?vlm="), *recipe_forms("train", "train")]

    def plan(self, params: TrainParams) -> Plan:
        needs = [outputs.find_dataset(name, "dataset" if name == params.dataset else "mix") for name in params.weights]
        if parent := resolve(params.init_from, "init_from") if params.init_from else None:
            params = _with_the_model_of(parent, params)
        with blaming("preset", UnknownName):
            backend, preset = find_preset(params.preset)
        _check_that_the_back_end_can(params, backends.get(backend), preset)
        batch_size = params.batch_size or preset.batch_size
        # A worker checks again, with the devices that it really has.
        if problem := Layout(params.hosts, 1, 1, batch_size, params.accumulate).batch_problem():
            raise BadParameters({"batch_size": problem})
        _check_that_the_data_fit(params)
        name = params.name or outputs.unused_name(Output.CHECKPOINT, f"{params.preset}-{params.dataset}")
        params = with_preset(params, preset, name)
        names = checkpoint_names(params).values()
        validations = [validation_params(params.model_dump(), name) for name in names]
        source = Native.trained_with(params.model_dump(), backend, preset.config.horizon, preset.config.execute)
        return Plan(
            title=f"Train {params.name}",
            params=params,
            items=rank_items(params.hosts),
            needs=[*needs, parent.output if parent else None],
            requires=[*source.requirements(), *to_check_the_data(params.model_dump())],
            policy=source,
            makes=[(Output.CHECKPOINT, name) for name in reversed(names)],
            fields={"hosts": params.hosts},
            most_gpus=None if backends.get(backend).distributed else 1,
            followers=[("evaluate", each) for each in validations if each],
        )
