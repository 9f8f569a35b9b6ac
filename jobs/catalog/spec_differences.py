"""Says in words why two sets of episodes cannot be one dataset."""

from rollyard.specs import Specs, VectorSpec


def differences(ours: Specs, theirs: Specs) -> list[str]:
    """A phrase for each part that differs, such as "rate: 30 Hz, not 20 Hz". Their value comes first."""
    found = {
        "cameras": _cameras(ours, theirs),
        "state": _vector(ours.state, theirs.state),
        "action": _vector(ours.action, theirs.action),
        "rate": _rate(ours.control_dt, theirs.control_dt),
    }
    return [f"{part}: {how}" for part, how in found.items() if how]


def _cameras(ours: Specs, theirs: Specs) -> str:
    if ours.camera_names != theirs.camera_names:
        one, other = (" and ".join(each.camera_names) or "none" for each in (theirs, ours))
        return f"{one}, not {other}"
    return ", and ".join(
        f"{own.name} is {other.width}×{other.height}, not {own.width}×{own.height}"
        for own, other in zip(ours.cameras, theirs.cameras, strict=True)
        if own != other
    )


def _vector(ours: VectorSpec, theirs: VectorSpec) -> str:
    if ours.size != theirs.size:
        return f"{theirs.size} value{'' if theirs.size == 1 else 's'}, not {ours.size}"
    if places := _unequal(ours.names, theirs.names):
        at = places[0]
        return f"value {at + 1} is named '{theirs.names[at]}', not '{ours.names[at]}'{_more(places)}"
    for side, own, other in (("lower", ours.low, theirs.low), ("upper", ours.high, theirs.high)):
        if own is None or other is None:
            if own != other:
                return f"it has {'no ' if other is None else ''}{side} bounds, unlike the other"
        elif places := _unequal(own, other):
            at = places[0]
            return f"the {side} bound of '{ours.names[at]}' is {other[at]!r}, not {own[at]!r}{_more(places)}"
    return "" if ours == theirs else "the number of its bounds"


def _rate(ours: float, theirs: float) -> str:
    if ours == theirs:
        return ""
    one, other = f"{1 / theirs:g} Hz", f"{1 / ours:g} Hz"
    return f"{one}, not {other}" if one != other else f"a step lasts {theirs!r} s, not {ours!r} s"


def _unequal(ours: tuple[object, ...], theirs: tuple[object, ...]) -> list[int]:
    return [place for place, (own, other) in enumerate(zip(ours, theirs, strict=False)) if own != other]


def _more(places: list[int]) -> str:
    return f" (and {len(places) - 1} more)" if len(places) > 1 else ""
