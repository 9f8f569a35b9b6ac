"""Finds an episode's prompt, task, rate and outcome among whatever was noted about it, by the names in common use."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from episodes.formats.sources import as_rate, as_text
from rollyard.recording import Outcome

Notes = dict[str, Any]  # path → a text, number or flag; those nearest to the episode come first

# Each list is in order of preference.
_PROMPTS = (
    *("language_instruction", "natural_language_instruction", "instruction", "prompt", "language", "lang"),
    *("task_description", "task_instruction", "language_raw", "instructions", "language_instructions", "seen"),
)
_TASKS = ("task", "task_name", "current_task", "env_id")
_RATES = ("control_freq", "control_frequency", "control_hz", "control_rate")
_LOOSE_RATES = ("fps", "frame_rate", "framerate", "frequency", "freq", "hz", "rate", "rate_hz", "sample_rate")
_PERIODS = ("control_dt", "step_dt", "control_timestep")
_TICKS = ("dt", "sim_dt", "physics_dt", "timestep", "sim_timestep")
_TICKS_PER_STEP = ("decimation", "frame_skip", "n_substeps")
NAMES = (*_PROMPTS, *_TASKS, *_RATES, *_LOOSE_RATES, *_PERIODS, "dt")
_OTHER_CLOCK = re.compile(r"(cam|video|render|audio|sensor|sim|physics|controller)[^/]*/", re.I)
_SUCCESS = re.compile(r"((infos?|meta(data)?|ep_meta|side_file)/)*(success|is_success|successful|succeeded|outcome)")
_TIMESTAMPS = re.compile(r"(.*/)?(time_?stamps?(_[mun]?s)?|times?|ts?|stamps?|timestamp/control/step_start)")
_OUTCOMES: dict[str, Outcome] = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "success"), "success"),
    **dict.fromkeys(("false", "0", "0.0", "no", "failure", "fail", "failed"), "failure"),
}
_ALWAYS_JSON = ("env_args", "problem_info")  # damage to these would lose the rate or the prompt
_MAX_DEPTH = 6
_LONGEST_TICK = 0.005  # seconds; a `dt` up to this is a physics engine's


def flatten(values: Mapping[str, Any], prefix: str = "") -> Notes:
    """Unfolds mappings, and texts that hold JSON. A list of texts gives its first."""
    return dict(pair for name, value in values.items() for pair in _leaves(f"{prefix}{name}", value))


def is_prompt(path: str) -> bool:
    return _leaf(path) in _PROMPTS


def prompts(notes: Notes) -> dict[str, str]:
    """The likeliest first. The name of a task counts if it is a sentence."""
    tasks = [(path, text) for path, text in _named(notes, (*_TASKS, "description"), str) if " " in text.strip()]
    sentences = [(path, text) for path, text in tasks if _leaf(path) != "description" or "task" in path]
    # LIBERO's collection script leaves the instruction in quotes.
    return {path: _unquoted(text.strip()) for path, text in (*_named(notes, _PROMPTS, str), *sentences)}


def task(notes: Notes) -> str:
    numbered = (str(number) for _, number in _named(notes, ("task",), int))
    return next((text for _, text in _named(notes, _TASKS, str)), next(numbered, ""))


def environment(notes: Notes) -> str:
    return next((text for _, text in _named(notes, ("env_name",), str)), as_text(notes.get("side_file/env_spec/id")))


def is_outcome(path: str) -> bool:
    return bool(_SUCCESS.fullmatch(path.lower()))


def outcome(notes: Notes) -> Outcome | None:
    said = (_OUTCOMES.get(str(value).lower()) for path, value in notes.items() if is_outcome(path))
    return next(filter(None, said), None)


def rate(notes: Notes) -> float | None:
    """In steps per second. A camera's or a physics engine's own clock is not the robot's."""

    def first(names: tuple[str, ...], anywhere: bool = True) -> float | None:
        found = (_number(value) for path, value in _named(notes, names) if anywhere or not _OTHER_CLOCK.search(path))
        return next((number for number in found if number > 0), None)

    tick, ticks = first(_TICKS), first(_TICKS_PER_STEP)
    period = first(_PERIODS) or (tick * ticks if tick and ticks else None)
    step = first(("dt",), anywhere=False)
    step = step if step and step > _LONGEST_TICK else None
    stated = first(_RATES, anywhere=False) or first(_RATES)
    rates = (stated, period and _per_second(period), first(_LOOSE_RATES, False), step and _per_second(step))
    return next(filter(None, map(as_rate, rates)), None)


def is_timestamps(path: str) -> bool:
    return bool(_TIMESTAMPS.fullmatch(path.lower()))


def _per_second(period: float) -> float:
    return float(f"{1 / period:.6g}")  # 0.02 in float32 is not quite a fiftieth


def _number(value: object) -> float:
    numeric = not isinstance(value, bool) and re.fullmatch(r"\d{1,9}(\.\d*)?(e-?\d{1,2})?", str(value).strip())
    return float(str(value)) if numeric else 0.0


def _unquoted(text: str) -> str:
    return text.strip('"') if text.count('"') == 2 and text[0] == text[-1] == '"' else text


def _leaf(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _named(notes: Notes, names: tuple[str, ...], kind: type = object) -> list[tuple[str, Any]]:
    found = [(path, value) for path, value in notes.items() if _leaf(path) in names and isinstance(value, kind)]
    return sorted((pair for pair in found if pair[1] != ""), key=lambda pair: names.index(_leaf(pair[0])))


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str | bytes):
        value = _parsed(path, as_text(value))
    if isinstance(value, dict):
        if path.count("/") < _MAX_DEPTH:
            yield from flatten(value, f"{path}/").items()
    elif isinstance(value, list):
        if value and all(isinstance(item, str | bytes) for item in value):
            spelt = all(len(item) == 1 for item in value)  # LIBERO has instructions as lists of characters
            yield as_text(path), "".join(map(as_text, value if spelt else value[:1]))
        elif len(value) == 1 and isinstance(value[0], int | float):
            yield as_text(path), value[0]
    elif isinstance(value, str | int | float):
        yield as_text(path), value


def _parsed(path: str, text: str) -> Any:
    if path not in _ALWAYS_JSON and not text.lstrip("\ufeff \r\n\t").startswith(("{", '["')):
        return text
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except ValueError as error:
        if path in _ALWAYS_JSON:
            raise ValueError(f"its attribute '{path}' is not JSON ({error})") from error
        return text
