"""Which of a source's keys are cameras, state, action and prompt: guessed from their names, then corrected."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from episodes.formats.sources import Key, Source, SourceError
from rollyard.recording import Channels, Orientation
from rollyard.specs import VectorSpec

NO_PROMPT_KEY = "none"

_OBSERVED = re.compile(r"^(obs|observations?)[./](images?[./])?")
_ROBOSUITE = [f"robot{arm}_{part}" for arm in (0, 1) for part in ("eef_pos", "eef_quat", "gripper_qpos")]
# The first of these that the source has is the state. LIBERO's is the one that OpenPI trains on.
_STATES = (["state"], ["robot_state"], ["ee_pos", "ee_ori", "gripper_states"], _ROBOSUITE, ["proprio"], ["qpos"])
_OBJECT_STATES = ("env_state", "object", "environment_state")  # what a policy without cameras needs too
_LARGEST_GUESSED_STATE = 64  # larger vectors are embeddings or point clouds
_PROMPTS = ("language_instruction", "natural_language_instruction", "language", "prompt", "instruction", "task")


class ChoiceError(SourceError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Choice:
    cameras: Sequence[str]
    state: Sequence[str]  # joined in this order
    action: Sequence[str]
    prompt_key: str
    orientation: Orientation
    rate: float
    channels: Channels = "rgb"
    prompt: str = ""  # for episodes that have none


def guess(source: Source) -> Choice:
    def of_kind(kind: str) -> list[str]:
        return [name for name, key in source.keys.items() if key.kind == kind and key.common]

    cameras, vectors = of_kind("camera"), of_kind("vector")
    observed = {_OBSERVED.sub("", name): name for name in vectors if _OBSERVED.match(name) or name == "state"}
    small = [short for short, name in observed.items() if source.keys[name].size <= _LARGEST_GUESSED_STATE]
    state = next((names for names in _STATES if names[0] in observed), small)
    state = list(dict.fromkeys([*state, *(() if cameras else _OBJECT_STATES)]))
    whole_action = [name for name in vectors if name in ("action", "actions")]
    texts = {name.rpartition("/")[2]: name for name in reversed(of_kind("text"))}
    return Choice(
        cameras=cameras,
        state=[observed[short] for short in state if short in observed],
        action=whole_action[:1] or [name for name in vectors if re.match(r"actions?[./]", name)],
        prompt_key=next((texts[short] for short in _PROMPTS if short in texts), NO_PROMPT_KEY),
        orientation=source.orientation,
        channels=source.channels,
        rate=source.rate or source.usual_rate,
    )


def choose(source: Source, corrections: Mapping[str, Any]) -> Choice:
    """The guess, overridden by each of the user's corrections that is not None."""
    given = {name: corrections[name] for name in Choice.__annotations__ if corrections.get(name) is not None}
    choice = replace(guess(source), **given)
    prompt_keys = [] if choice.prompt_key == NO_PROMPT_KEY else [choice.prompt_key]
    for field, kind, names in (
        ("cameras", "camera", choice.cameras),
        ("state", "vector", choice.state),
        ("action", "vector", choice.action),
        ("prompt_key", "text", prompt_keys),
    ):
        fitting = [name for name, key in source.keys.items() if key.kind == kind]
        hint = f"There are: {', '.join(fitting)}." if fitting else "There are none."
        if unknown := [name for name in names if name not in fitting]:
            raise ChoiceError(field, f"The source has no {kind} key '{unknown[0]}'. {hint}")
        if field == "action" and not names:
            raise ChoiceError(field, f"Say which keys hold the action. {hint}")
    if not choice.cameras and not choice.state:
        raise ChoiceError("state", "Choose at least one camera or state key.")
    return choice


def left_out(source: Source, choice: Choice) -> dict[str, str]:
    """Each key that the choice does not use, and why."""
    used = {*choice.cameras, *choice.state, *choice.action, choice.prompt_key}
    return source.unreadable | {name: "it was not chosen" for name in source.keys if name not in used}


def doubts(source: Source, corrections: Mapping[str, Any]) -> dict[str, str]:
    """Parameter → a warning, for each guess that may be wrong and that the user has not replaced."""
    choice, found = choose(source, corrections), dict(source.doubts)
    if source.rate is None:
        found["rate"] = f"The source records no rate, so {choice.rate:g} steps per second are assumed."
    if rare := [name for name, key in source.keys.items() if key.kind == "camera" and not key.common]:
        found["cameras"] = f"The camera {', '.join(rare)} is left out, because most episodes lack it."
    return {name: doubt for name, doubt in found.items() if corrections.get(name) is None}


def vector_spec(keys: Mapping[str, Key], chosen: Sequence[str]) -> VectorSpec:
    names: list[str] = []
    for name in chosen:
        key, short = keys[name], _OBSERVED.sub("", name)
        numbered = [f"{short}_{place}" for place in range(key.size)] if key.size != 1 else [short]
        names += key.names if len(key.names) == key.size else numbered
    return VectorSpec(names=tuple(names))


def camera_names(keys: Sequence[str]) -> dict[str, str]:
    """Key → a name that can be a file's: obs/agentview_image becomes agentview."""
    names: dict[str, str] = {}
    for key in keys:
        plain = unicodedata.normalize("NFKD", re.sub(r"_(image|rgb)$", "", _OBSERVED.sub("", key)))
        stem = re.sub(r"[^\w.-]+", "_", plain.encode("ascii", "ignore").decode()).strip("_.-")[:80] or "camera"
        taken = {name.lower() for name in names.values()}  # some file systems ignore case
        candidates = (stem, *(f"{stem}_{number}" for number in range(2, len(keys) + 2)))
        names[key] = next(name for name in candidates if name.lower() not in taken)
    return names
