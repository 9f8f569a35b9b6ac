"""What a Python policy says of itself: what it wants to see, and what it promises."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from rollyard.errors import RollyardError
from rollyard.policy import openpi

MOST_CONNECTIONS, LONGEST_HISTORY, LARGEST_IMAGE = 64, 64, 4096


@dataclass(frozen=True)
class Traits:
    cameras: Sequence[str] | None = None  # None is all of the benchmark's
    history: int | None = None  # steps in an observation; None gives one, without a leading axis
    image_size: int | None = None  # frames are fitted into this square
    repeatable: bool = False  # the same observations and seeds give the same actions
    connections: int = 1  # instances that may be in an episode at once

    def __post_init__(self) -> None:
        for name, most in (
            ("history", LONGEST_HISTORY),
            ("image_size", LARGEST_IMAGE),
            ("connections", MOST_CONNECTIONS),
        ):
            if (value := getattr(self, name)) is not None and not (type(value) is int and 1 <= value <= most):
                raise RollyardError(f"{name} must be a whole number from 1 to {most}, not {value!r}.")
        if not isinstance(self.repeatable, bool):
            raise RollyardError(f"repeatable must be True or False, not {self.repeatable!r}.")
        if self.cameras is not None and not _is_names(self.cameras):
            raise RollyardError(f'cameras must be a list of names, such as ["wrist"] or [], not {self.cameras!r}.')

    @classmethod
    def of(cls, policy: object, given: Mapping[str, Any]) -> "Traits":
        """A keyword that was given outranks the policy's attribute."""
        declared = {each.name: getattr(policy, each.name, None) for each in fields(cls)}
        if not isinstance(declared["history"], int):
            declared["history"] = None  # many policies keep a buffer of their own under this name
        chosen = declared | {name: value for name, value in given.items() if value is not None}
        return cls(**{name: value for name, value in chosen.items() if value is not None})

    def metadata(self) -> dict[str, Any]:
        """The server metadata that has a worker send what this policy wants, and no more."""
        mapping = {
            "name": "",
            "cameras": [{"key": [openpi.IMAGES, name], "camera": name} for name in self.cameras or ()],
            "other_cameras": [openpi.IMAGES, "{camera}"] if self.cameras is None else None,
            "state": [{"key": openpi.STATE}],
            "prompt": openpi.PROMPT,
        }
        own = {name: getattr(self, name) for name in ("history", "image_size", "repeatable", "connections")}
        return {openpi.ROLLYARD: {"mapping": mapping, "stateful": True, **own}}


def _is_names(value: object) -> bool:
    return isinstance(value, list | tuple) and len({name for name in value if isinstance(name, str)}) == len(value)
