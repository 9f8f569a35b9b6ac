"""From the parameter `factors` to the conditions of a stress test. Each is one factor at one level."""

import re
from collections.abc import Iterator

from simulators.perturbations.condition import Condition, factor_name
from simulators.perturbations.factor import BadCondition, Choice, Factor, Level, Testbed
from simulators.perturbations.registry import factors, obstacle, offered

MOST_CONDITIONS = 100

_BARE_NAME = re.compile(r"[^\W\d][\w-]*(?: [^\W\d][\w-]*)*")
_ZERO_COMMA = re.compile(r"(?<![\d.])0,\d+")


def conditions_for(text: str | None, testbed: Testbed) -> list[str]:
    """No text, or "all", means the usual levels of every factor that the benchmark offers. Raises BadCondition."""
    parts = list(_parts(text)) if text and text.strip().lower() != "all" else list(offered(testbed)[0])
    found = dict.fromkeys(str(each.fitted(testbed)) for part in parts for each in _conditions(part, testbed))
    if not found:
        raise BadCondition("Name at least one factor, as in light,camera:5")
    if len(found) > MOST_CONDITIONS:
        raise BadCondition(f"That makes {len(found)} conditions, and a stress test takes at most {MOST_CONDITIONS}")
    return list(found)


def factor_and_level(perturb: str) -> tuple[str, Level]:
    name, _, level = perturb.partition(":")
    return name, factor.level(level) if (factor := factor_of(perturb)) else level


def phrase(perturb: str) -> str:
    """Such as "At half the light"."""
    if not perturb:
        return "In the control"
    return factor.phrase(factor_and_level(perturb)[1]) if (factor := factor_of(perturb)) else f"Under {perturb}"


def factor_of(perturb: str) -> Factor | None:
    """None if its plug-in is gone."""
    return factors.loaded().get(perturb.partition(":")[0])


def _parts(text: str) -> Iterator[str]:
    """Each is a bare name, or a factor with one level. In `light:0.5,0.25` the second level is the light's too."""
    if found := _ZERO_COMMA.search(text):
        raise BadCondition(f"'{found[0]}' may be one level or two. Write a decimal point, or a space after the comma")
    for group in re.split(r"[;\n]", text):
        name = ""
        for part in filter(None, (" ".join(each.split()) for each in group.split(","))):
            if name and _is_level_of(name, part):
                yield f"{name}:{part}"
                continue
            name = "" if _BARE_NAME.fullmatch(part) else [*Condition.parse(part).levels][-1]
            yield part


def _is_level_of(name: str, part: str) -> bool:
    if not (isinstance(factor := factors.get(name), Choice) and part.lower() in factor.phrases):
        return part[0] in "0123456789."
    if part.lower() in factors.names():
        raise BadCondition(f"'{part}' is a factor, and a level of {name}. Write {name}:{part}, or put {part} first")
    return True


def _conditions(part: str, testbed: Testbed) -> list[Condition]:
    if not _BARE_NAME.fullmatch(part):
        return [Condition({name: level}) for name, level in Condition.parse(part).levels.items()]
    if reason := obstacle(name := factor_name(part), testbed):
        raise BadCondition(reason)
    return [Condition({name: level}) for level in factors.get(name).grid(testbed)]
