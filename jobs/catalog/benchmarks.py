"""Benchmarks: the built-in ones, which mirror the simulator registry, and those that a team defines."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from django.contrib.auth.models import User
from django.db import transaction
from pydantic import BeforeValidator, Field

from episodes.registry import UnknownName
from jobs.errors import BadParameters, within
from jobs.models import Benchmark
from jobs.params import Line, NewName, Params, Prompt, StepLimit, field, validate
from simulators.registry import SimulatorEntry, Suite, simulators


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
                "prompts": dict(suite.prompts),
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


def has_expert(benchmark: Benchmark) -> bool:
    entry = simulators.get(benchmark.simulator)
    return benchmark.config["expert"] if entry.tunnelled else entry.has_expert_for(benchmark.tasks)


def repeats(benchmark: Benchmark, *, with_expert: bool = False) -> bool:
    """Whether a seed and the actions decide its episodes. Only a member's environment can say that they do not."""
    return benchmark.tunnel_id is None or benchmark.config["expert_repeatable" if with_expert else "repeatable"]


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


def _prompts_by_task(given: Any) -> Any:
    """A form gives a line for each, as `task: prompt`."""
    if not isinstance(given, str):
        return given
    prompts = {}
    for line in filter(str.strip, given.splitlines()):
        task, _, prompt = map(str.strip, line.partition(": "))
        if task in prompts or not prompt:
            raise ValueError(f"Give each task one line such as 'reach: touch the ball', not '{line[:50]}'")
        prompts[task] = prompt
    return prompts


class Definition(Params):
    name: NewName = field(
        title="Name", description="A benchmark cannot be edited later, so its results stay comparable."
    )
    description: Line | None = field(None, title="Description")
    tasks: list[str] = field([], title="Tasks")
    prompts: Annotated[dict[Line, Prompt], Field(max_length=1000), BeforeValidator(_prompts_by_task)] = field(
        {}, title="Prompts", description="By task. A task that has none here keeps the simulator's."
    )
    max_steps: StepLimit | None = field(None, title="Episode step limit", description="Empty keeps the simulator's.")
    success_rule: Literal["ever", "at_end"] | None = field(
        None,
        title="Success rule",
        description="Ever: an episode succeeds and ends once the goal holds. At end: the goal must hold at its last "
        "step. The default is ever, or at end if it is ranked by return.",
    )
    metric: Literal["success", "score", "return"] = field(
        "success",
        title="Ranked by",
        description="The score gives partial credit, from 0 to 1. The return is the sum of an episode's rewards.",
    )

    def fields(self, tasks: Sequence[str]) -> dict[str, Any]:
        """Those of its record, but for the name. An episode that ended at its first success would lose return."""
        if stray := [task for task in self.prompts if task not in tasks]:
            raise BadParameters({"prompts": f"'{stray[0]}' is not among the benchmark's tasks."})
        return {
            "description": self.description or "",
            "tasks": list(dict.fromkeys(tasks)),
            "prompts": self.prompts,
            "max_steps": self.max_steps,
            "success_rule": self.success_rule or ("at_end" if self.metric == "return" else "ever"),
            "metric": self.metric,
        }


def definable(simulator: str) -> SimulatorEntry:
    known = simulators.loaded()
    if (entry := known.get(simulator)) is None:
        raise BadParameters({"simulator": str(UnknownName("simulator", simulator, known))})
    if entry.tunnelled:
        raise BadParameters({"simulator": "Such a benchmark is defined by serving it, with rollyard.serve_env."})
    return entry


@transaction.atomic
def define(
    simulator: str, values: Mapping[str, Any], config: Mapping[str, Any], creator: User | None = None
) -> Benchmark:
    """Errors in the simulator's config name their fields as `config.resolution`."""
    entry, definition = definable(simulator), validate(Definition, values)
    taken = BadParameters({"name": f"There is already a benchmark named '{definition.name}'."})
    if Benchmark.objects.filter(name=definition.name).exists():
        raise taken
    defaults = entry.return_defaults(config) if definition.metric == "return" else {}
    with within("config"):
        checked = validate(entry.config, {**defaults, **config})
    chosen = entry.tasks_of(checked) if entry.tasks_of else _chosen(definition.tasks, entry.tasks)
    if definition.tasks and set(definition.tasks) != set(chosen):
        raise BadParameters({"tasks": f"Leave this out. The settings of {entry.title} name its tasks."})
    fields = definition.fields(list(chosen)) | {"simulator": simulator, "config": checked.model_dump(mode="json")}
    if entry.problem and (problem := entry.problem(list(fields["tasks"]), checked)):
        raise BadParameters({"tasks": problem})
    benchmark, is_new = Benchmark.objects.get_or_create(name=definition.name, defaults=fields | {"creator": creator})
    if not is_new:  # somebody else was quicker
        raise taken
    return benchmark


def _chosen(tasks: list[str], known: Mapping[str, str]) -> list[str]:
    if not tasks:
        raise BadParameters({"tasks": "Choose at least one task."})
    for task in tasks:
        if task not in known:
            raise BadParameters({"tasks": str(UnknownName("task", task, known))})
    return tasks
