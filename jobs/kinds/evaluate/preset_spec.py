"""`evaluate preset=NAME`: evaluates as a checkpoint's publisher did, and shows their score beside ours."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jobs.catalog import benchmarks
from jobs.errors import BadParameters, renaming
from jobs.kind import Plan
from jobs.kinds.evaluate.base import Evaluation
from jobs.kinds.evaluate.planning import EvaluateParams, plan_evaluation
from jobs.models import Run
from jobs.params import ChunkSteps, EpisodeCount, Line, Params, PolicyName, field, validate
from jobs.recipes import config
from jobs.recipes.presets import Preset
from jobs.serving.served import Served
from jobs.serving.source import resolve

_PRESETS_OWN = "Leave empty for the preset's."


class _AskedFirst(Params):
    """The fields of a model's last base come first in its form."""

    policy: PolicyName
    preset: Line


class PresetParams(EvaluateParams, _AskedFirst):
    policy: PolicyName = field(
        title="Policy", description="A registered checkpoint or server, or a ws:// address.", choices="policy"
    )
    preset: Line = field(title="Preset", description="Whose evaluation to follow.", choices="evaluation preset")
    benchmark: Line | None = field(None, title="Benchmark", description=_PRESETS_OWN, advanced=True)  # type: ignore[assignment]
    episodes: EpisodeCount | None = field(  # type: ignore[assignment]
        None,
        title="Episodes per task",
        description=f"{_PRESETS_OWN} With another number, the result is not set beside the published one.",
    )
    execute: ChunkSteps | None = field(
        None, title="Actions executed per chunk", description=_PRESETS_OWN, advanced=True
    )
    layout: Line | None = field(
        None, title="Observation mapping", description=_PRESETS_OWN, choices="layout", advanced=True
    )


def keeps_its_mapping(policy: str, preset: Preset) -> str:
    return (
        f"{policy} has an observation mapping of its own, which a preset cannot replace. To give it the same "
        f"episodes, evaluate it with benchmark={preset.benchmark} episodes={preset.episodes} and no preset."
    )


class EvaluateByPreset(Evaluation[PresetParams]):
    """Its methods import the statistics only when called, as those of its base do."""

    description = (
        "Evaluate a checkpoint of OpenPI or LeRobot as its publisher did, and see their score beside yours. "
        "The preset fixes the benchmark, the observation mapping and the episodes. Register the checkpoint first."
    )
    params = PresetParams
    executor = "jobs.kinds.evaluate.preset_executor:PresetExecutor"

    def plan(self, params: PresetParams) -> Plan:
        preset, source = config.find_preset(params.preset), resolve(params.policy)
        _check_benchmark(preset, params.benchmark)
        if source.capabilities.fixed_cameras:
            raise BadParameters({"policy": keeps_its_mapping(source.name, preset)})
        filled: dict[str, Any] = {"benchmark": preset.benchmark, "episodes": params.episodes or preset.episodes}
        if source.capabilities.chunked:
            filled["execute"] = params.execute or preset.execute
        plain = params.model_dump(exclude={"preset"}) | filled
        if isinstance(source, Served) and source.capabilities.chunked:  # even if it was registered with another
            filled["layout"], plain["layout"] = config.find_mapping(params.layout or preset.layout).name, None
        with renaming({"benchmark": "preset"}):
            plan = plan_evaluation(validate(EvaluateParams, plain))
        params = params.model_copy(update=filled | {"perturb": plan.fields.get("perturb")})
        which = "a changed" if preset.departures(params.model_dump()) else "the"
        title = f"Evaluate {plan.fields['policy']} with {which} preset {preset.name}"
        title += f", under {params.perturb}" if params.perturb else ""
        return replace(plan, title=title, params=params, fields={**plan.fields, "preset": preset.model_dump()})

    def finish(self, run: Run) -> dict[str, Any]:
        from jobs.results import published

        return super().finish(run) | {"preset": published.compare(run)}

    def page_context(self, run: Run) -> dict[str, Any]:
        from jobs.results import published

        return super().page_context(run) | {"by_preset": published.compare(run)}

    def result_lines(self, run: Run) -> Sequence[str]:
        from jobs.results import published

        return published.in_lines(run.policy, run.result["preset"]) if "preset" in run.result else ()


def _check_benchmark(preset: Preset, given: str | None) -> None:
    if given not in (None, preset.benchmark):
        raise BadParameters({"benchmark": f"Leave this out. The preset {preset.name} runs {preset.benchmark}."})
    with renaming({"benchmark": "preset"}):
        tasks = benchmarks.find(preset.benchmark).tasks
    if empty := [group for group in preset.groups if not preset.tasks_of(group, tasks)]:
        raise BadParameters({"preset": f"Its group '{empty[0]}' has none of the tasks of {preset.benchmark}."})
