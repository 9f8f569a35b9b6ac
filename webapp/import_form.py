"""The preview's account of an import: which keys are joined, which are left out, and what it asks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from django.http import QueryDict

from episodes.formats import key_choice, key_guesses
from episodes.formats.sources import Source
from jobs.errors import BadParameters
from jobs.kinds.importing.spec import NO_KEYS
from webapp.forms import Form

if TYPE_CHECKING:
    from webapp.previews import Preview, Vector

_JOINED = ("action", "state")
_QUESTIONS = {  # in the page's order
    "cameras": ("cameras", "Are these all the cameras that you need?"),
    "orientation": ("orientation", "Are the frames upright?"),
    "channels": ("colours", "Do the colours look right?"),
    "action": ("action", "Is this the right action?"),
    "state": ("state", "Is this the right state?"),
    "prompt_key": ("prompt", "Is this the right prompt?"),
    "rate": ("rate", "Is this the right rate?"),
    "splits": ("splits", "Do you want all of these splits?"),
}


@dataclass(frozen=True)
class Question:
    parameter: str
    topic: str
    text: str
    doubt: str


@dataclass(frozen=True)
class Row:
    vector: "Vector"
    places: dict[str, int | None]  # in the action and in the state, from 1
    reason: str  # why the guess leaves it out


def given(form: Form, query: QueryDict) -> dict[str, Any]:
    """The parameters in the page's address, as after cloning a run."""
    return {name: [] if value in ([""], [NO_KEYS]) else value for name, value in form.initial(query).items()}


def joined_keys(values: Mapping[str, Any], posted: QueryDict) -> dict[str, list[str]]:
    """The ticked keys in the order of the numbers beside them. Those without a number come last."""

    def place(name: str, key: str) -> tuple[bool, int]:
        text = posted.get(f"{name}.{key}", "").strip()
        if text and not (text.isdecimal() and len(text) <= 3):
            raise BadParameters({name: f"The place of {key} must be a whole number below 1000."})
        return not text, int(text or 0)

    ordered = {}
    for name in filter(values.__contains__, _JOINED):
        places = {key: place(name, key) for key in values[name]}
        ordered[name] = sorted(places, key=places.__getitem__)
    return ordered


def explained(source: Source, seen: "Preview", values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """For templates/launch/import_preview.html."""
    reasons = key_choice.left_out(source, key_choice.guess(source, values["cameras"]))
    doubts = key_choice.doubts(source, given)
    kept = {source.reward_key: "kept as the reward", source.sim_state_key: "kept as the simulator's state"}
    kept |= dict.fromkeys(source.outcome_keys, "kept as the outcome")
    notes = {key: f"left out: {reason}" for key, reason in reasons.items()} | kept
    by_key = {vector.key: vector for vector in seen.vectors}
    joined = {name: [by_key[key] for key in values[name] if key in by_key] for name in _JOINED}
    rows = [
        Row(
            vector,
            {name: parts.index(vector) + 1 if vector in parts else None for name, parts in joined.items()},
            notes.get(vector.key, "left out"),
        )
        for vector in dict.fromkeys([*joined["action"], *joined["state"], *seen.vectors])
    ]
    pictures = {key: why for key, why in source.unreadable.items() if key_guesses.is_picture_shaped(source, key)}
    if "cameras" not in source.doubts and not any(key_guesses.why_no_camera(source, each.key) for each in seen.cameras):
        doubts.pop("cameras", None)  # what cannot be ticked is stated, and not asked
    return {
        "cameras": [(camera, notes.get(camera.key, "left out")) for camera in seen.cameras],
        "rows": rows,
        "joined": {name: (parts, sum(part.size for part in parts)) for name, parts in joined.items()},
        "guessed_states": {
            "withCameras": key_guesses.state(source, with_cameras=True).keys,
            "withoutCameras": key_guesses.state(source, with_cameras=False).keys,
        },
        # Pairs, since a template would take a key called "items" for the method.
        "texts": list(seen.texts.items()),
        "unreadable_pictures": list(pictures.items()),
        "unreadable": [(key, why) for key, why in source.unreadable.items() if key not in pictures],
        "questions": {
            name: Question(name, *words, doubts[name]) for name, words in _QUESTIONS.items() if name in doubts
        },
        "other_doubts": [doubt for name, doubt in doubts.items() if name not in _QUESTIONS],
    }
