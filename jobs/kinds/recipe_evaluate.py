"""`evaluate recipe=NAME`: an outside evaluator drives the loop, and Rollyard serves it and records."""

from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from jobs import benchmarks
from jobs.errors import BadParameters
from jobs.kinds import evaluate, playing, rollouts
from jobs.kinds.registry import Plan, RunKind
from jobs.params import EXPERT, NOT_A_FLAG, Line, NewName, field, is_url
from jobs.recipes import config
from jobs.recipes.parameters import params_model
from jobs.recipes.schema import Recipe


def _comma_separated(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value) if type(value) is int else value


def instance_numbers(text: str) -> list[int]:
    """'0-2,7' is 0, 1, 2 and 7."""
    numbers: list[int] = []
    for part in text.replace(",", " ").split():
        first, dash, last = part.partition("-")
        if not (
            first.isdecimal() and (last if dash else first).isdecimal() and int(first) <= int(last or first) < 1000
        ):
            raise ValueError(f"'{part[:20]}' is no number below 1000, and no range such as 0-9")
        numbers += range(int(first), int(last or first) + 1)
    if not numbers:
        raise ValueError("Name at least one instance")
    return list(dict.fromkeys(numbers))


def task_names(text: str) -> list[str]:
    names = list(dict.fromkeys(text.replace(",", " ").split()))
    if not names or not all(name.isascii() and name.isidentifier() and len(name) <= 100 for name in names):
        raise ValueError("Write names such as turning_on_radio, with commas between them")
    return names


_Listed = Annotated[str, Field(max_length=20_000), BeforeValidator(_comma_separated)]


class RecipeEvaluateParams(playing.PlayerParams):
    tasks: Annotated[_Listed, AfterValidator(lambda text: ",".join(task_names(text)))] = field(
        title="Tasks", description="Such as turning_on_radio,picking_up_trash."
    )
    instances: Annotated[_Listed, AfterValidator(lambda text: instance_numbers(text) and text)] = field(
        "0-9", title="Instances", description="Places in each task's list of test instances."
    )
    prompt: Line | None = field(None, title="Prompt", description="Leave empty for each task's own.", advanced=True)
    label: NewName | None = evaluate.EvaluateParams.model_fields["label"]  # type: ignore[assignment]
    frame_stride: Annotated[rollouts.Stride, NOT_A_FLAG] = field(
        30, title="Frame stride", description="Frames are also kept wherever the policy looked.", advanced=True
    )


def plan(recipe: Recipe, params: RecipeEvaluateParams) -> Plan:
    if params.policy == EXPERT:
        raise BadParameters({"policy": f"{recipe.title} has no scripted expert."})
    if params.label and not is_url(params.policy):
        raise BadParameters({"label": "Only a ws:// policy takes a label."})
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
            for index in instance_numbers(params.instances)
        },
        fields={"benchmark": benchmark, "policy": policy, "split": "test", "repeatable": False},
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
    )
