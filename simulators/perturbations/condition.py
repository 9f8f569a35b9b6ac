"""A condition is factors with their levels, written as `light:0.5,prompt:swap`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from episodes.registry import UnknownName
from simulators.perturbations.cameras import ALL
from simulators.perturbations.effect import Effect
from simulators.perturbations.factor import CAMERA, Amount, BadCondition, Factor, Input, Level, Range, Testbed, rounded
from simulators.perturbations.registry import factors, obstacle

_SEPARATOR = re.compile(r"[;\n]|,(?!\s*[\d.])")  # a comma before a number stays in its level, which refuses it
_PART = re.compile(r"([^\W\d][\w -]*?) ?(?:[:=] ?(.*))?")
_RANGE = re.compile(r"(.+?) ?(?:\.{2,3}|(?<![eE])-) ?(.+)")


class UnavailableFactor(BadCondition):
    """No factor has the name, or its plug-in does not load."""


@dataclass(frozen=True)
class Condition:
    """Without any factor it is the control, which is false and has an empty text."""

    levels: Mapping[str, Level | Range]  # by factor

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """Raises BadCondition."""
        levels: dict[str, Level | Range] = {}
        for part in filter(None, (" ".join(each.split()) for each in _SEPARATOR.split(text or ""))):
            if not (found := _PART.fullmatch(part)):
                raise BadCondition(f"'{part[:40]}' is no factor with a level. Write it as light:0.5,prompt:swap")
            if (name := factor_name(found[1])) in levels:
                raise BadCondition(f"{name} is given twice, and a condition has one level of each factor")
            try:
                levels[name] = _level(factors.get(name), found[2] or "")
            except BadCondition as error:
                raise BadCondition(f"{name} {error}") from error
        return cls(levels)

    def __str__(self) -> str:
        """The same text for the same condition, however it was typed."""
        return ",".join(f"{name}:{_text(level)}" for name, level in sorted(self.levels.items()))

    def __bool__(self) -> bool:
        return bool(self.levels)

    def __hash__(self) -> int:
        return hash(str(self))

    @property
    def fixed(self) -> dict[str, Level]:
        """The levels that are no ranges."""
        return {name: level for name, level in sorted(self.levels.items()) if not isinstance(level, Range)}

    @property
    def changes(self) -> dict[str, Level]:
        """The fixed levels that are not neutral."""
        return {name: level for name, level in self.fixed.items() if level != factors.get(name).neutral}

    @property
    def phrase(self) -> str:
        """Such as "At half the light and with an empty instruction"."""
        phrases = [
            f"With {name} from {level.low:g} to {level.high:g}"
            if isinstance(level, Range)
            else factors.get(name).phrase(level)
            for name, level in sorted(self.levels.items())
        ]
        return " and ".join(phrases[:1] + [each[0].lower() + each[1:] for each in phrases[1:]])

    def may_still(self, camera: str) -> bool:
        """Whether it explains a camera that looks frozen."""
        return any(factors.get(name).may_still(level, camera) for name, level in self.changes.items())

    def blanks(self, camera: str) -> bool:
        """Whether the policy gets nothing of this camera."""
        removed = {factors.get(name).removes(level) for name, level in self.changes.items()}
        return not removed.isdisjoint([Input(CAMERA, camera), Input(CAMERA, ALL)])

    def drawn(self, seed: int) -> "Condition":
        """With a level in place of each range, drawn from a stream of that factor's own."""
        return Condition({name: _drawn(name, level, seed) for name, level in self.levels.items()})

    def fitted(self, testbed: Testbed, *, ranges: bool = False) -> "Condition":
        """As the benchmark spells it. Raises BadCondition if that cannot have it."""
        for name, level in self.levels.items():
            if reason := obstacle(name, testbed):
                raise BadCondition(reason.rstrip("."))
            if isinstance(level, Range) and not ranges:
                raise BadCondition(f"Give {name} one level, and not a range. Only collect draws levels from a range")
        spelt = {name: factors.get(name).fitted(level, testbed) for name, level in self.fixed.items()}
        return Condition({**self.levels, **spelt})


def factor_name(typed: str) -> str:
    """The registered name that was meant. Raises UnavailableFactor."""
    tidy = re.sub(r"[ -]+", "_", typed.strip().lower())
    name = next((each for each in (typed, tidy, tidy.replace("color", "colour")) if each in factors.names()), None)
    if name is None and len(words := typed.lower().split()) > 1 and {*words} <= {*factors.names()}:
        raise BadCondition(f"Put commas between factors, as in {','.join(words)}")
    if name is None:
        hint = str(UnknownName(factors.what, tidy, factors.names()))
        known = f"{hint.partition('Known:')[0]}Known: {', '.join(factors.names())}"
        raise UnavailableFactor(known if "Known:" in hint else hint)
    if name not in factors.loaded():
        raise UnavailableFactor(f"The factor {name} does not load. rollyard doctor says why")
    return name


def _level(factor: Factor, text: str) -> Level | Range:
    if not isinstance(factor, Amount):
        return factor.level(text)
    if "," in text:
        raise BadCondition(f"takes one level, with a decimal point as in 1.5, not '{text[:30]}'")
    if not (ends := _RANGE.fullmatch(text)):
        return factor.level(text)
    unit = re.sub(r"^[\d. ]*", "", ends[2]) if re.fullmatch(r"[\d.]+", ends[1]) else ""  # as in 40..100%
    low, high = sorted((factor.level(ends[1] + unit), factor.level(ends[2])))
    return low if low == high else Range(low, high)


def _text(level: Level | Range) -> str:
    if isinstance(level, Range):
        return f"{level.low:g}..{level.high:g}"
    return level if isinstance(level, str) else f"{level:g}"


def _drawn(name: str, level: Level | Range, seed: int) -> Level:
    if not isinstance(level, Range):
        return level
    factor, random = factors.get(name), Effect(name, level, seed).random("level")
    if isinstance(factor, Amount) and factor.whole:
        return float(random.integers(int(level.low), int(level.high), endpoint=True))
    return min(max(rounded(float(f"{random.uniform(*level):.3g}")), level.low), level.high)


def _as_text(given: Any) -> Any:
    """Python's callers may give a map of levels, or a list of parts."""
    if isinstance(given, dict):
        return ",".join(f"{name}:{level}" for name, level in given.items())
    return ",".join(map(str, given)) if isinstance(given, list) else given


def _canonical(text: str) -> str:
    try:
        return str(Condition.parse(text))
    except UnavailableFactor:  # a stored run outlives a plug-in. At a launch, the plan refuses it
        return text


# A run's parameter. Its plan must still check it against the benchmark, with `Condition.fitted`.
ConditionText = Annotated[str, Field(max_length=500), BeforeValidator(_as_text), AfterValidator(_canonical)]
