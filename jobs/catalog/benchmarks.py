"""Benchmarks: the built-in ones, which mirror the simulator registry, and those that a team defines."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from django.db import transaction

from episodes.registry import UnknownName
from jobs.errors import BadParameters, within
from jobs.models import Benchmark
from jobs.params import Line, NewName, Params, StepLimit, field, validate
from simulators.registry import Suite, simulators


def sync_built_ins() -> None:
    """Gives every suite and every task of every simulator a record."""
    stored = {benchmark.name: benchmark for benchmark in Benchmark.objects.all()}
    changed = {}
    for simulator, entry in simulators.loaded().items():
        own_tasks = entry.tasks if entry.task_benchmarks else {}
        single_tasks = {task: Suite((task,), f"{prompt.capitalize()}.") for task, prompt in own_tasks.items()}
        for short_name, suite in (single_tasks | dict(entry.suites)).items():
            name = f"{simulator}/{short_name}"
            fields = {
                "simulator": simulator,
                "config": entry.config(**suite.config).model_dump(mode="json"),
                "tasks": list(suite.tasks),
                "description": suite.description,
                "max_steps": suite.max_steps,
                "metric": suite.metric,
                "built_in": True,
            }
            old = stored.get(name)
            if old is None or (old.built_in and any(getattr(old, key) != value for key, value in fields.items())):
                changed[name] = fields
    if changed:
        with transaction.atomic():
            for name, fields in changed.items():
                Benchmark.objects.update_or_create(name=name, defaults=fields)


def find(name: str) -> Benchmark:
    if benchmark := Benchmark.objects.filter(name=name).first():
        return benchmark
    known = Benchmark.objects.values_list("name", flat=True)
    raise BadParameters({"benchmark": str(UnknownName("benchmark", name, known))})


def usual_layout_of(benchmark: Benchmark | None) -> str:
    entry = simulators.loaded().get(benchmark.simulator) if benchmark else None
    return entry.layout if entry else "rollyard"


def of_evaluator(recipe: str, tasks: Sequence[str]) -> Benchmark:
    """The record under which an external evaluator's results on these tasks are ranked. It is made on first use."""
    tasks = sorted(tasks)
    several = f"{len(tasks)}-tasks-{hashlib.sha256(' '.join(tasks).encode()).hexdigest()[:6]}"
    fields = {"simulator": recipe, "config": {"evaluator": True}, "tasks": tasks, "metric": "score"}
    benchmark, _ = Benchmark.objects.get_or_create(
        name=f"{recipe}/{tasks[0][:150] if len(tasks) == 1 else several}",
        defaults=fields | {"description": "Run by an external evaluator, and ranked by its q-score."},
    )
    if not benchmark.has_own_evaluator:
        raise BadParameters({"tasks": f"Another benchmark has the name '{benchmark.name}'."})
    return benchmark


class Definition(Params):
    name: NewName = field(
        title="Name", description="A benchmark cannot be edited later, so its results stay comparable."
    )
    description: Line | None = field(None, title="Description")
    tasks: list[str] = field([], title="Tasks")
    max_steps: StepLimit | None = field(None, title="Episode step limit", description="Empty keeps the simulator's.")
    success_rule: Literal["ever", "at_end"] = field(
        "ever",
        title="Success rule",
        description="Ever: an episode succeeds once the goal holds. At end: the goal must hold at the step limit.",
    )
    metric: Literal["success", "score"] = field(
        "success", title="Ranked by", description="The score gives partial credit, from 0 to 1."
    )


@transaction.atomic
def define(simulator: str, values: Mapping[str, Any], config: Mapping[str, Any]) -> Benchmark:
    """Errors in the simulator's config name their fields as `config.resolution`."""
    entry = simulators.get(simulator)
    definition = validate(Definition, values)
    if Benchmark.objects.filter(name=definition.name).exists():
        raise BadParameters({"name": f"There is already a benchmark named '{definition.name}'."})
    with within("config"):
        checked = validate(entry.config, config)
    chosen = entry.tasks_of(checked) if entry.tasks_of else _chosen(definition.tasks, entry.tasks)
    tasks = list(dict.fromkeys(chosen))
    if entry.problem and (problem := entry.problem(tasks, checked)):
        raise BadParameters({"tasks": problem})
    fields = definition.model_dump(exclude_none=True) | {"tasks": tasks}
    return Benchmark.objects.create(simulator=simulator, config=checked.model_dump(mode="json"), **fields)


def _chosen(tasks: list[str], known: Mapping[str, str]) -> list[str]:
    if not tasks:
        raise BadParameters({"tasks": "Choose at least one task."})
    for task in tasks:
        if task not in known:
            raise BadParameters({"tasks": str(UnknownName("task", task, known))})
    return tasks
