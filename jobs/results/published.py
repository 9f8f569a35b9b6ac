"""An evaluation's success rates under its preset, beside the published ones."""

from collections.abc import Mapping
from typing import Any

from jobs.models import Run
from jobs.recipes.presets import Preset
from jobs.results import episode_results, rounding

_SUCCESS = "success"


def compare(run: Run) -> dict[str, Any]:
    """Plain data, with rates from 0 to 1.

    A run that departs from its preset gets no published figure, and nor does a group that lacks episodes.
    """
    assert run.benchmark is not None
    preset, results = Preset.model_validate(run.preset), episode_results.load_by_run([run.pk])[run.pk]
    departures = preset.departures(run.params) + [f"the check '{name}' was waived" for name in run.waived]
    published, tasks = None if departures else preset.published, set(run.benchmark.tasks)

    def figure(name: str, of_tasks: set[str], percent: float | None) -> dict[str, Any]:
        own = [result for (task, *_), result in results.items() if task in of_tasks]
        rate, interval, _ = episode_results.estimate(own, _SUCCESS)
        whole = len(own) == preset.episodes * len(of_tasks)
        return {
            "name": name,
            "episodes": len(own),
            "successes": sum(result.outcome == _SUCCESS for result in own),
            "errors": sum(result.outcome == "error" for result in own),
            "rate": rate,
            "interval": interval and list(interval),
            "published": None if percent is None or not whole else round(percent / 100, 8),
        }

    scores = published.groups if published else {}
    return {
        "name": preset.name,
        "title": preset.title,
        "departures": departures,
        "published": published and published.model_dump(include={"checkpoint", "source", "url"}),
        "note": _note(preset, run.policy, departures),
        "groups": [figure(name, set(preset.tasks_of(name, tasks)), scores.get(name)) for name in preset.groups],
        "overall": figure("All episodes", tasks, published.overall if published else None),
        "differences": list(preset.differences),
    }


def _note(preset: Preset, policy: str, departures: list[str]) -> str:
    if departures:
        effect = ", so no published score is shown" if preset.published else ""
        return f"This is not the preset's result{effect}: {'; '.join(departures)}."
    if preset.published is None:
        return preset.unpublished
    return (
        f"The published figures are those of {preset.published.checkpoint}. They say nothing of {policy} "
        "unless it has those very weights, which Rollyard cannot check."
    )


def as_published(rate: float | None) -> str:
    """With all the digits that its source gives."""
    return "–" if rate is None else f"{round(100 * rate, 6)}%"


def in_lines(policy: str, compared: Mapping[str, Any]) -> list[str]:
    """The result of `compare`, for a terminal."""
    lines, source = [f"{compared['title']}: success of {policy}, with 95% intervals"], compared["published"]
    for each in (*compared["groups"], compared["overall"]):
        rate, low, high = (rounding.percentage(value, 1) for value in (each["rate"], *each["interval"]))
        ours = f"{rate:>5}% ({low}–{high}%), {each['successes']} of {each['episodes']}"
        errors = f", errors {each['errors']}" if each["errors"] else ""
        theirs = f"published {as_published(each['published'])}" if source else ""
        lines.append(f"  {each['name']:<14} {ours + errors:<40} {theirs}".rstrip())
    lines.append(compared["note"])
    if source:
        lines.append(f"Source: {source['source']} {source['url'] or ''}".rstrip())
    if compared["differences"]:
        lines += ["What still differs:", *(f"  - {each}" for each in compared["differences"])]
    return lines
