"""What a factor declares. The web process loads every factor, so their modules import nothing heavy."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from simulators.perturbations.effect import Effect

Level = float | str

INSTRUCTION, STATE, CAMERA = "instruction", "state", "camera"  # a policy's inputs
MULTIPLE, SHARE, DEGREES, CENTIMETRES = "×", "share", "°", "cm"  # units that people spell in several ways

_NUMBER = re.compile(r"[×x]? ?([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?(.*)")
# unit → what may follow a number → its size in that unit
_SPELLINGS: dict[str, dict[str, float]] = {
    MULTIPLE: {"x": 1, "%": 0.01},
    SHARE: {"%": 0.01},
    DEGREES: {"deg": 1, "degree": 1, "degrees": 1},
    CENTIMETRES: {"m": 100, "mm": 0.1},
}
_TRAINING_MARGIN = 1.2  # a policy is least sure at the edge of its data, so they reach past the weak level


class BadCondition(ValueError):
    """Its message names the cause, for the person who typed the condition."""


class Range(NamedTuple):
    """Each episode draws a level evenly from it."""

    low: float
    high: float


class Input(NamedTuple):
    """One of a policy's inputs."""

    kind: str  # INSTRUCTION, STATE or CAMERA
    camera: str = ""  # its name, or "all"


@dataclass(frozen=True)
class Testbed:
    """What is known of a benchmark before its simulator runs."""

    __test__ = False  # for pytest, which would collect it

    name: str
    tasks: Sequence[str]
    cameras: Sequence[str] | None = None  # None if only its simulator knows them
    instructions: Mapping[str, str] = field(default_factory=dict)  # by task, of all its simulator's that are known
    simulator_factors: frozenset[str] = frozenset()
    arm_commands: bool = False  # its actions have no bounds, and are in metres and radians


@dataclass(frozen=True, kw_only=True)
class Factor(ABC):
    """One way to perturb an episode."""

    title: str
    description: str = ""  # what a level means
    unit: str = ""
    neutral: Level  # the level that changes nothing
    effect: type[Effect] | None = None  # None leaves the change to the simulator's `perturb`
    changes_physics: bool = False  # so the expert must show that the task stays possible

    @property
    def in_simulator(self) -> bool:
        return self.effect is None

    @abstractmethod
    def level(self, text: str) -> Level:
        """Reads what a person typed. Raises BadCondition, with a message that can follow the factor's name."""

    @abstractmethod
    def grid(self, testbed: Testbed) -> Sequence[Level]:
        """The few levels that a stress test plays unless told otherwise."""

    @abstractmethod
    def phrase(self, level: Level) -> str:
        """Such as "At half the light", which ", success falls by 45 points" can follow."""

    def replaces(self, level: Level) -> Input | None:
        """The input that this level exchanges for a plausible other. If the actions stay, the policy ignores it."""
        return None

    def removes(self, level: Level) -> Input | None:
        """The input that this level blanks. No training shows that, so failing on it is no evidence of use."""
        return None

    def training_range(self, level: Level) -> Range | None:
        """Where to collect demonstrations against a weakness at this level. None if that would make no sense."""
        return None

    def obstacle(self, testbed: Testbed) -> str | None:
        """Why it cannot apply to this benchmark at any level, as a sentence."""
        if self.effect and self.effect.image is not Effect.image and testbed.cameras is not None:
            return None if testbed.cameras else f"{testbed.name} has no camera."
        return None

    def fitted(self, level: Level, testbed: Testbed) -> Level:
        """The level as this benchmark spells it. Raises BadCondition if it cannot have it."""
        return level

    def may_still(self, level: Level, camera: str) -> bool:
        """Whether it can make this camera look frozen while the state moves, which is then no flaw."""
        return not self.changes_physics


@dataclass(frozen=True, kw_only=True)
class Amount(Factor):
    """A factor whose levels are numbers."""

    neutral: float = 0
    bounds: tuple[float, float]
    levels: tuple[float, ...]  # its grid
    words: Callable[[float], str]  # its phrase
    whole: bool = False  # it counts things
    trainable: bool = True

    def level(self, text: str) -> float:
        low, high = self.bounds
        sizes = {"": 1, self.unit.lower(): 1} | _SPELLINGS.get(self.unit, {})
        found = _NUMBER.fullmatch(text.lower())
        number = rounded(float(found[1]) * sizes[found[2]]) if found and found[2] in sizes else math.nan
        if not low <= number <= high or (self.whole and not number.is_integer()):
            takes = f"takes a {'whole ' if self.whole else ''}number from {low:g} to {high:g}"
            raise BadCondition(f"{takes}, such as {self.levels[0]:g}" + (f", not '{text[:30]}'" if text else ""))
        return number

    def grid(self, testbed: Testbed) -> Sequence[Level]:
        return self.levels

    def phrase(self, level: Level) -> str:
        return self.words(float(level))

    def training_range(self, level: Level) -> Range | None:
        if not self.trainable or level == self.neutral:
            return None
        beyond = self.neutral + _TRAINING_MARGIN * (float(level) - self.neutral)
        far = min(max(round(beyond) if self.whole else rounded(beyond), self.bounds[0]), self.bounds[1])
        return Range(*sorted((float(self.neutral), float(far))))


@dataclass(frozen=True, kw_only=True)
class Choice(Factor):
    """A factor whose levels are words."""

    neutral: str
    phrases: Mapping[str, str]  # by level, the neutral one included

    def level(self, text: str) -> str:
        if text.lower() not in self.phrases:
            *first, last = (each for each in self.phrases if each != self.neutral)
            takes = f"takes {', '.join(first)} or {last}" if first else f"takes {last}"
            raise BadCondition(takes + (f", not '{text[:30]}'" if text else ""))
        return text.lower()

    def grid(self, testbed: Testbed) -> Sequence[Level]:
        return [each for each in self.phrases if each != self.neutral]

    def phrase(self, level: Level) -> str:
        return self.phrases[str(level)]


def rounded(number: float) -> float:
    """To the digits that a condition's text keeps, and never -0."""
    return float(f"{number:g}") + 0.0


def times(multiple: float) -> str:
    """Such as "half", "twice" or "30% of", which "the light" can follow."""
    named = {0.25: "a quarter of", 0.5: "half", 2: "twice"}
    return named.get(multiple) or (f"{100 * multiple:g}% of" if multiple <= 1 else f"{multiple:g} times")
