"""`evaluate recipe=NAME`: an external evaluator drives the loop, and Rollyard serves the policy and records."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator

from jobs.catalog import benchmarks
from jobs.errors import BadParameters
from jobs.kind import Plan
from jobs.kinds.common import rollouts
from jobs.kinds.evaluate.base import Evaluation, ServerLabel, external_run_fields, row_name
from jobs.kinds.evaluate.ray_tracing import lacks_rt_cores
from jobs.models import Requirement, Run, Worker
from jobs.params import Line, Listed, NumberRanges, field, numbers_in
from jobs.recipes import config
from jobs.recipes.parameters import params_model
from jobs.serving.options import PolicyOptions
from jobs.serving.source import resolve


def task_names(text: str) -> list[str]:
    names = list(dict.fromkeys(text.replace(",", " ").split()))
    if not names or not all(name.isascii() and name.isidentifier() and len(name) <= 100 for name in names):
        raise ValueError("Write names such as turning_on_radio, with commas between them")
    return names


class RecipeEvaluateParams(PolicyOptions):
    recipe: str
    tasks: Annotated[Listed, AfterValidator(lambda text: ",".join(task_names(text)))] = field(
        title="Tasks", description="Such as turning_on_radio,picking_up_trash."
    )
    instances: NumberRanges = field(
        "0-9", title="Instances", description="Indices into each task's list of test instances."
    )
    prompt: Line | None = field(None, title="Prompt", description="Leave empty for each task's own.", advanced=True)
    label: ServerLabel = None
    frame_stride: rollouts.Stride = field(
        30, title="Frame stride", description="Frames are also kept at each step that the policy sees.", advanced=True
    )


class EvaluateByRecipe(Evaluation[RecipeEvaluateParams]):
    params = RecipeEvaluateParams
    executor = "jobs.kinds.evaluate.recipe_executor:RecipeEvaluateExecutor"
    gpu_use = "model"

    def form_model(self, values: Mapping[str, Any]) -> type[RecipeEvaluateParams]:
        recipe = config.find(values["recipe"], "evaluate")
        return params_model(RecipeEvaluateParams, recipe, recipe.parameters)

    def describe(self, values: Mapping[str, Any]) -> str:
        return config.find(values["recipe"], "evaluate").summary

    def lacking(self, worker: Worker, run: Run) -> list[str]:
        """A slot may get any of its worker's GPUs, so all of them must do."""
        if not any(lacks_rt_cores(gpu["name"]) for gpu in worker.gpus):
            return []
        recipe = config.load().recipes.get(run.params["recipe"])
        return ["RT cores in all its GPUs"] if recipe and recipe.evaluate and recipe.evaluate.needs_rt_cores else []

    def plan(self, params: RecipeEvaluateParams) -> Plan:
        recipe, source = config.find(params.recipe, "evaluate"), resolve(params.policy)
        if source.capabilities.privileged:
            raise BadParameters({"policy": f"{recipe.title} has no scripted expert."})
        tasks, name = task_names(params.tasks), row_name(params.policy, params.label)
        if params.prompt and len(tasks) > 1:
            raise BadParameters({"prompt": "One prompt cannot serve several tasks."})
        source.check(params)
        benchmark = benchmarks.of_evaluator(recipe.name, tasks)
        return Plan(
            title=f"Evaluate {name} on {benchmark.name}",
            params=params,
            items={
                f"{task}/{index}": {"task": task, "split": "test", "seed": 0, "index": index}
                for task in tasks
                for index in numbers_in(params.instances)
            },
            needs=[source.output],
            requires=[Requirement("recipe", recipe.name), *source.requirements(params)],
            fields=external_run_fields(benchmark, name) | source.run_fields(params.connections),
        )
