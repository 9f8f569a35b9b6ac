"""Which of a source's keys are cameras, state, action and prompt: the guesses, with the user's corrections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from episodes.formats import key_guesses, key_names
from episodes.formats.key_names import Role
from episodes.formats.sources import Source, SourceError
from rollyard.recording import Channels, Orientation
from rollyard.specs import VectorSpec

NO_PROMPT_KEY = "none"

_NOT_CHOSEN = "it was not chosen"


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


def guess(source: Source, cameras: Sequence[str] | None = None) -> Choice:
    """The state depends on whether there are cameras, so `cameras` takes the user's own."""
    cameras = key_guesses.cameras(source).keys if cameras is None else cameras
    rate = 1 / source.exported.control_dt if source.exported else source.rate or source.usual_rate
    return Choice(
        cameras=cameras,
        state=key_guesses.state(source, with_cameras=bool(cameras)).keys,
        action=key_guesses.action(source).keys,
        prompt_key=next(iter(key_guesses.prompt(source).keys), NO_PROMPT_KEY),
        orientation=source.orientation,
        channels=source.channels,
        rate=float(f"{rate:.12g}"),  # 1 / (1 / 29.97) is not quite 29.97
    )


def choose(source: Source, corrections: Mapping[str, Any]) -> Choice:
    """The guess, overridden by each of the user's corrections that is not None."""
    given = {name: corrections[name] for name in Choice.__annotations__ if corrections.get(name) is not None}
    if given.get("prompt") and "prompt_key" in source.doubts:  # the user's own prompt beats one made of a file's name
        given.setdefault("prompt_key", NO_PROMPT_KEY)
    choice = replace(guess(source, given.get("cameras")), **given)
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
            if reason := source.unreadable.get(unknown[0]):
                raise ChoiceError(field, f"The key '{unknown[0]}' cannot be imported, because {reason}.")
            raise ChoiceError(field, f"The source has no {kind} key '{unknown[0]}'. {hint}")
        if field == "action" and not names:
            raise ChoiceError(field, f"Say which keys hold the action. {hint}")
    if not choice.cameras and not choice.state:
        raise ChoiceError("state", "Choose at least one camera or state key.")
    return choice


def left_out(source: Source, choice: Choice) -> dict[str, str]:
    """Each key that the import does not keep, and why. Picture-shaped ones come first."""
    kept = {*choice.cameras, *choice.state, *choice.action, choice.prompt_key, source.reward_key, source.sim_state_key}
    kept |= {*source.outcome_keys, *source.made_keys}
    guessed = guess(source, choice.cameras)
    reasons = source.unreadable | {name: _reason(source, choice, guessed, name) for name in source.keys}
    names = sorted(reasons, key=lambda name: not key_guesses.is_picture_shaped(source, name))
    return {name: reasons[name] for name in names if name not in kept}


def doubts(source: Source, corrections: Mapping[str, Any]) -> dict[str, str]:
    """Parameter → a warning, for each guess that may be wrong and that the user has not replaced."""
    choice = guess(source, corrections.get("cameras"))
    ours = {
        "cameras": key_guesses.cameras(source).doubt,
        "state": key_guesses.state(source, with_cameras=bool(choice.cameras)).doubt,
        "action": key_guesses.action(source).doubt,
        "prompt_key": key_guesses.prompt(source).doubt,
    }
    if source.rate is None and not source.exported and "rate" not in source.doubts:
        ours["rate"] = f"The source records no rate, so {choice.rate:g} steps per second are assumed."
    found = {name: f"{ours.get(name, '')} {source.doubts.get(name, '')}".strip() for name in ours | source.doubts}
    if corrections.get("prompt") and "prompt_key" in source.doubts:
        del found["prompt_key"]
    if not choice.cameras:
        found |= {"orientation": "", "channels": ""}
    return {name: doubt for name, doubt in found.items() if doubt and corrections.get(name) is None}


def vector_spec(source: Source, chosen: Sequence[str]) -> VectorSpec:
    """Of the chosen keys, joined. An export's own state and action come back with their bounds."""
    if note := source.exported:
        if not chosen and note.state_key is None:
            return note.state
        for name, spec in ((note.action_key, note.action), (note.state_key, note.state)):
            if list(chosen) == [name] and source.keys[chosen[0]].size == spec.size:
                return spec
    names: list[str] = []
    for name in chosen:
        key, short = source.keys[name], key_names.short(name)
        numbered = [f"{short}_{place}" for place in range(key.size)] if key.size != 1 else [short]
        names += key.names if len(key.names) == key.size else numbered
    return VectorSpec(names=tuple(names))


def camera_names(source: Source, keys: Sequence[str]) -> dict[str, str]:
    """Key → the camera's name in the recordings."""
    if source.exported and set(keys) <= set(source.exported.cameras):
        noted = {key: source.exported.cameras[key] for key in keys}
        if len({name.lower() for name in noted.values()}) == len(noted):
            return noted
    return key_names.camera_names(keys)


def _reason(source: Source, choice: Choice, guessed: Choice, name: str) -> str:
    key = source.keys[name]
    if name in (*guessed.state, *guessed.action, guessed.prompt_key):
        return _NOT_CHOSEN
    if key.kind == "camera":
        return key_guesses.why_no_camera(source, name) or _NOT_CHOSEN
    if not key.common:
        return "most episodes lack it"
    if key.kind == "text" and name.endswith("/task"):
        return "it names the task, and is not the prompt"
    if key.kind == "text":
        has_prompt = choice.prompt_key != NO_PROMPT_KEY
        return (
            f"it is text, and the prompt is from {choice.prompt_key}"
            if has_prompt
            else "it is text, and is not the prompt"
        )
    if key_guesses.is_action(name):
        return "it looks like an action, and other keys hold the action"
    role = key_names.role(name)
    if role in (Role.GOAL, Role.OBJECT) and choice.cameras:
        return role.value
    if role in (Role.GOAL, Role.OBJECT, Role.ROBOT, Role.UNKNOWN):
        if key.size > key_guesses.LARGEST_STATE_PART:
            return f"its {key.size:,} values are too many for a guessed state"
        if role is not Role.UNKNOWN:
            return "other keys hold the state" if choice.state else "the state is empty"
    return role.value
