"""The preflight's findings, and the names by which a user waives them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rollyard.specs import VectorSpec

Verdict = Literal["ok", "suspect", "mismatch", "unchecked"]

IMAGE, CAMERAS, ACTION_RANGE, CONTROL_RATE = "Image", "Cameras", "Action range", "Control rate"
SERVER_REQUESTS = "Server requests"
# The checks that can stop a run. Each camera has an image check of its own, named like `Image: wrist`.
_SHIFTS = (IMAGE, CAMERAS, "State range", "State size", "Action size", ACTION_RANGE, CONTROL_RATE)
# Nobody intends poses that are executed as deltas, so `true` does not waive this.
_ONLY_BY_NAME = (SERVER_REQUESTS,)
WAIVABLE = (*_SHIFTS, *_ONLY_BY_NAME)


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    detail: str


def reordering(one: VectorSpec, other: VectorSpec) -> tuple[str, int, int] | None:
    """If both have the same names in another order: a name, and its place in each, counted from 1."""
    if sorted(one.names) != sorted(other.names):
        return None
    moved = (name for name, there in zip(one.names, other.names, strict=True) if name != there)
    name = next(moved, None)
    return None if name is None else (name, one.names.index(name) + 1, other.names.index(name) + 1)


@dataclass(frozen=True)
class Waiver:
    names: frozenset[str] = frozenset()
    whole_preflight: bool = False

    @classmethod
    def of(cls, given: str | bool | None) -> "Waiver":
        """Takes true, or comma-separated names of checks. Raises ValueError for a name that no check has."""
        if not isinstance(given, str):
            return cls(whole_preflight=bool(given))
        return cls(frozenset(_check_name(name) for name in given.split(",") if name.strip()))

    def covers(self, name: str) -> bool:
        return bool({name, name.partition(":")[0]} & self.names) or (self.whole_preflight and name not in _ONLY_BY_NAME)

    def objections(self, checks: Iterable[Check]) -> list[str]:
        stopping = [each for each in checks if each.verdict == "mismatch" and not self.covers(each.name)]
        return [f"{each.name}: {each.detail}" for each in stopping]


def _check_name(name: str) -> str:
    family, _, camera = name.partition(":")
    words = " ".join(family.replace("_", " ").replace("-", " ").split()).capitalize()
    check = IMAGE if words == "Images" else words
    if check not in WAIVABLE or (camera and check != IMAGE):
        raise ValueError(
            f"No check called '{name.strip()}' can stop a run. Give true, or some of: {', '.join(WAIVABLE)}"
        )
    return f"{check}: {camera.strip()}" if camera.strip() else check
