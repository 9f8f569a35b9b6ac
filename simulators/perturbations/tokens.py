"""A reset token carries its episode's perturbation, so that a replay shows what the policy saw."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollyard.env import protocol
from simulators.perturbations.condition import Condition
from simulators.perturbations.effect import Effect
from simulators.perturbations.factor import BadCondition, Level
from simulators.perturbations.registry import factors

KEYS = (protocol.PERTURB, protocol.PERTURB_SEED)


def keys_for(condition: Condition, seed: int) -> dict[str, Any]:
    """Neutral levels are left out, so that they give the control's episode whoever implements them."""
    changes = condition.changes
    return {protocol.PERTURB: changes, protocol.PERTURB_SEED: seed} if changes else {}


def for_simulator(token: Mapping[str, Any]) -> dict[str, Any]:
    """Without the factors that are applied on our side, of which the simulator learns nothing."""
    if own := {name: level for name, level in _levels(token).items() if factors.get(name).in_simulator}:
        return {**token, protocol.PERTURB: own}
    return {key: value for key, value in token.items() if key not in KEYS}


def effects_of(token: Mapping[str, Any]) -> Sequence[Effect]:
    """New ones, in the order in which they apply: what takes a camera away comes before what degrades it."""
    effects = [
        effect(name, level, token[protocol.PERTURB_SEED])
        for name, level in _levels(token).items()
        if (effect := factors.get(name).effect)
    ]
    return sorted(effects, key=lambda effect: type(effect).stilled is Effect.stilled)


def _levels(token: Mapping[str, Any]) -> dict[str, Level]:
    """Checked again, since an imported recording brings its own token."""
    if not (levels := token.get(protocol.PERTURB)):
        return {}
    if not isinstance(levels, dict) or type(token.get(protocol.PERTURB_SEED)) is not int:
        raise BadCondition(f"Its token needs a map as {protocol.PERTURB}, and a number as {protocol.PERTURB_SEED}")
    return Condition.parse(",".join(f"{name}:{level}" for name, level in levels.items())).fixed
