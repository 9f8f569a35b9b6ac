"""`evaluate recipe=NAME`: an outside evaluator drives the loop, and Rollyard serves it and records."""

from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator

from jobs import benchmarks
from jobs.errors import BadParameters
from jobs.kinds import evaluate, playing, rollouts
from jobs.kinds.registry import Plan, RunKind
from jobs.params import EXPERT, Line, Listed, NewName, field, is_url, numbers_in
from jobs.recipes import config
from jobs.recipes.parameters import params_model
from jobs.recipes.schema import Recipe


def task_names(text: str) -> list[str]:
    names = list(dict.fromkeys(text.replace(",", " ").split()))
    if not names or not all(name.isascii() and name.isidentifier() and len(name) <= 100 for name in names):
        raise ValueError("Write names such as turning_on_radio, with commas between them")
    return names


class RecipeEvaluateParams(playing.PlayerParams):
    tasks: Annotated[Listed, AfterValidator(lambda text: ",".join(task_names(text)))] = field(
        title="Tasks", description="Such as turning_on_radio,picking_up_trash."
    )
    instances: Annotated[Listed, AfterValidator(lambda text: numbers_in(text) and text)] = field(
        "0-9", title="Instances", description="Places in each task's list of test instances."
    )
    prompt: Line | None = field(None, title="Prompt", description="Leave empty for each task's own.", advanced=True)
    label: NewName | None = evaluate.EvaluateParams.model_fields["label"]  # type: ignore[assignment]
    frame_stride: rollouts.Stride = field(
        30, title="Frame stride", description="Frames are also kept wherever the policy looked.", advanced=True
    )


def plan(recipe: Recipe, params: RecipeEvaluateParams) -> Plan:
    if params.policy == EXPERT:
        raise BadParameters({"policy": f"{recipe.title} has no scripted expert."})
    if params.label and not is_url(params.policy):
        raise BadParameters({"label": playing.ONLY_ADDRESSES})
    tasks, policy = task_names(params.tasks), params.label or params.policy
    if params.prompt and len(tasks) > 1:
        raise BadParameters({"prompt": "One prompt cannot serve several tasks."})
    benchmark = benchmarks.of_evaluator(recipe.name, tasks)
    return Plan(
        title=f"Evaluate {policy} on {benchmark.name}",
        params=params,
        needs=playing.policy_needs(params),
        items={
            f"{task}/{index}": {"task": task, "split": "test", "seed": 0, "index": index}
            for task in tasks
            for index in numbers_in(params.instances)
        },
        fields={"benchmark": benchmark, "policy": policy, "split": "test", "repeatable": False}
        | playing.server_fields(playing.server_of(params)),
    )


def kind(name: Any) -> RunKind:
    recipe = config.find(name, "evaluate")
    return RunKind(
        title=recipe.title,
        description=f"{recipe.description} {recipe.caveat}",
        params=params_model(RecipeEvaluateParams, recipe, recipe.parameters),
        plan=partial(plan, recipe),
        executor="jobs.executors.recipe_evaluate:RecipeEvaluateExecutor",
        finish=evaluate.finish,
        retries_errors=True,
    )
