"""Compares live first observations with a policy's specs and training data, to answer "why is it 0%?" beforehand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from policies.checks import CONTROL_RATE, Check, Verdict, reordering
from policies.profile import TrainingProfile
from policies.transforms import prompt_words
from rollyard.policy.external import MIN_SPAN, Statistics
from rollyard.policy.observation import Observation, resize_with_padding
from rollyard.specs import Specs

# A frame is compared with training frames after each way of undoing a common mistake.
_ORIENTATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "": lambda frames: frames,
    "flipped upside down": lambda frames: frames[:, ::-1],
    "flipped left to right": lambda frames: frames[:, :, ::-1],
    "rotated by 180° (flipped both ways)": lambda frames: frames[:, ::-1, ::-1],
    "rotated a quarter turn clockwise": lambda frames: np.rot90(frames, 1, (1, 2)),
    "rotated a quarter turn anticlockwise": lambda frames: np.rot90(frames, -1, (1, 2)),
}
_COLOURS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "": lambda frames: frames,
    "channel-swapped (BGR for RGB)": lambda frames: frames[..., ::-1],
}
# A mistake is certain, or suspected, if undoing it shrinks the distance to the training frames below this share.
_CERTAIN, _SUSPECTED = 0.5, 0.8
_GREY_LEVELS_OF_NOISE = 1.0
_GREY_LEVELS_OF_ANOTHER_SCENE = 25.0
# How far a first state may lie outside all training states, in widths of their range.
_FAR_OUTSIDE, _OUTSIDE = 1.0, 0.1


@dataclass(frozen=True)
class FramePair:
    live: np.ndarray
    training: np.ndarray  # the nearest, once any mistake is undone
    mistake: str = ""  # what seems to have happened to the live frame


def check_specs(trained: Specs | None, live: Specs) -> list[Check]:
    """`trained` is None for a server that does not say what it expects."""
    if trained is None:
        reason = "The server does not say what it expects."
        return [Check(name, "unchecked", reason) for name in ("Cameras", "State size", "Action size", CONTROL_RATE)]
    checks = [_check_cameras(trained, live)]
    for name, theirs, ours in (("State size", trained.state, live.state), ("Action size", trained.action, live.action)):
        if theirs.size != ours.size:
            detail = f"The policy has {theirs.size} values; the simulator has {ours.size}."
            checks.append(Check(name, "mismatch", detail))
        elif moved := reordering(theirs, ours):
            detail = "The order differs: {} is value {} for the policy and value {} in the simulator.".format(*moved)
            checks.append(Check(name, "mismatch", detail))
        elif theirs.names != ours.names:
            names = f"the policy has {', '.join(theirs.names)} and the simulator {', '.join(ours.names)}"
            checks.append(Check(name, "suspect", f"The sizes agree, but {names}."))
        else:
            checks.append(Check(name, "ok", f"{ours.size} values on both sides."))
    rate, live_rate = 1 / trained.control_dt, 1 / live.control_dt
    same_rate = abs(rate / live_rate - 1) < 0.02
    detail = f"The policy was trained at {rate:.4g} Hz; the simulator runs at {live_rate:.4g} Hz."
    return [*checks, Check(CONTROL_RATE, "ok" if same_rate else "mismatch", detail)]


def check_statistics(statistics: Statistics, live: Specs, starts: Sequence[Observation]) -> list[Check]:
    """For a checkpoint that brings only these. Its transforms may change a state first, so nothing here is certain."""
    checks = []
    for name, spread, ours in (("State", statistics.state, live.state), ("Action", statistics.action, live.action)):
        if spread is not None:
            detail = f"Its statistics have {len(spread.low)} values; the simulator has {ours.size}."
            checks.append(Check(f"{name} size", "ok" if len(spread.low) == ours.size else "suspect", detail))
    if statistics.state and len(statistics.state.low) == live.state.size > 0:
        low, high = np.array(statistics.state.low), np.array(statistics.state.high)
        checks.append(_check_range(low, high, live, np.stack([start.state for start in starts]), "suspect"))
    return checks


def check_data(
    profile: TrainingProfile | None, trained: Specs | None, starts: Sequence[Observation], prompts: Sequence[str]
) -> tuple[list[Check], dict[str, FramePair]]:
    """`starts` are live first observations, and `prompts` all that the evaluation will use."""
    if profile is None or trained is None:
        reason = "Rollyard does not have this policy's training data."
        return [Check(name, "unchecked", reason) for name in ("Images", "State range", "Prompts")], {}
    known = {tuple(prompt_words(prompt)) for prompt in profile.prompts}
    familiar = [start for start in starts if tuple(prompt_words(start.prompt)) in known]
    # The initial state of an unseen task may differ for good reasons, so it can raise a suspicion but never stop a run.
    judged = familiar or starts
    worst: Verdict = "mismatch" if familiar else "suspect"
    checks, pairs = [], {}
    references = dict(zip(trained.camera_names, np.moveaxis(profile.start_frames, 1, 0), strict=True))
    for camera in trained.camera_names:
        if camera in judged[0].images:
            check, pairs[camera] = _check_frames(camera, [start.images[camera] for start in judged], references, worst)
            checks.append(check)
    states = np.stack([start.state for start in judged])
    checks.append(_check_range(profile.state_low, profile.state_high, trained, states, worst, profile.start_states))
    if unseen := [prompt for prompt in dict.fromkeys(prompts) if tuple(prompt_words(prompt)) not in known]:
        shown = ", ".join(f"“{prompt}”" for prompt in unseen[:3])
        if len(unseen) > 3:
            shown += f" and {len(unseen) - 3} more"
        checks.append(Check("Prompts", "suspect", f"The policy was never trained on {shown}."))
    else:
        checks.append(Check("Prompts", "ok", "The policy was trained on every prompt."))
    return checks, pairs


def _check_cameras(trained: Specs, live: Specs) -> Check:
    available = {camera.name: camera for camera in live.cameras}
    if missing := [name for name in trained.camera_names if name not in available]:
        detail = f"The policy needs {', '.join(missing)}; the benchmark has {', '.join(available)}."
        return Check("Cameras", "mismatch", detail)
    for camera in trained.cameras:
        if (other := available[camera.name]) != camera:
            sizes = f"{camera.width}×{camera.height} in training and is {other.width}×{other.height} here"
            return Check("Cameras", "suspect", f"The {camera.name} camera was {sizes}, so resized frames will differ.")
    return Check("Cameras", "ok", f"The benchmark has {', '.join(trained.camera_names) or 'all that it needs'}.")


def _check_frames(
    camera: str, frames: Sequence[np.ndarray], references: Mapping[str, np.ndarray], worst: Verdict
) -> tuple[Check, FramePair]:
    name = f"Image: {camera}"
    live = np.stack([resize_with_padding(frame, references[camera].shape[1]) for frame in frames])
    distances = {mistake: _distances(undone, known) for mistake, undone, known in _undoings(camera, live, references)}
    typical = {mistake: float(table.min(1).mean()) + _GREY_LEVELS_OF_NOISE for mistake, table in distances.items()}
    as_is, best = typical[""], min(typical, key=typical.__getitem__)
    nearest = references[camera][distances["" if best.startswith("the view") else best][0].argmin()]
    pair = FramePair(live[0], nearest, best)
    certain = typical[best] < _CERTAIN * as_is
    # Mirroring an unusual start of a known task can bring it nearer to the usual ones, yet leave it unlike them all.
    familiar = worst == "mismatch" and as_is <= _GREY_LEVELS_OF_ANOTHER_SCENE

    def only_unusual() -> bool:
        return familiar and typical[best] - _GREY_LEVELS_OF_NOISE > 2 * _spacing(references[camera])

    if certain or (typical[best] < _SUSPECTED * as_is and not only_unusual()):
        verdict = worst if certain else "suspect"
        evidence = f"Undoing that takes the mean pixel difference from {as_is:.0f} to {typical[best]:.0f} of 255."
        return Check(name, verdict, f"Against the training data, the live image is {best}. {evidence}"), pair
    if np.ptp(live) == 0:
        return Check(name, worst, "The live image is blank."), pair
    if as_is > _GREY_LEVELS_OF_ANOTHER_SCENE:
        detail = f"The scene looks unlike the training data: pixels differ by {as_is:.0f} of 255."
        return Check(name, "suspect", detail), pair
    if alike := [mistake for mistake, distance in typical.items() if mistake and _SUSPECTED * distance < as_is]:
        return Check(name, "unchecked", f"These frames would look much the same if {alike[0]}."), pair
    return Check(name, "ok", "Orientation and colours match the training data."), pair


def _spacing(known: np.ndarray) -> float:
    """How far a training frame lies from its nearest other, on average."""
    return float(np.sort(_distances(known, known))[:, 1].mean()) if len(known) > 1 else 0.0


def undo(mistake: str, frames: np.ndarray) -> np.ndarray:
    """Makes live frames look like the training's. Another camera's view is left as it is."""
    return dict(_undone(frames)).get(mistake, frames)


def _undone(frames: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for colour, recolour in _COLOURS.items():
        for orientation, turn in _ORIENTATIONS.items():
            yield " and ".join(filter(None, (orientation, colour))), recolour(turn(frames))


def _undoings(
    camera: str, live: np.ndarray, references: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for mistake, undone in _undone(live):
        yield mistake, undone, references[camera]
    for other, known in references.items():
        if other != camera:
            yield f"the view of the {other} camera", live, known


def _distances(live: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(live, known): the mean absolute difference of pixels."""
    return np.array([[np.abs(frame.astype(np.int16) - other).mean() for other in known] for frame in live])


def _check_range(
    low: np.ndarray,
    high: np.ndarray,
    trained: Specs,
    states: np.ndarray,
    worst: Verdict,
    known: np.ndarray | None = None,
) -> Check:
    """`known` are first states of training."""
    if states.shape[1] != len(low):
        return Check("State range", "unchecked", "The state's size differs.")
    outside = np.maximum(low - states, states - high) / np.maximum(high - low, 5 * MIN_SPAN)
    episode, dimension = np.unravel_index(outside.argmax(), outside.shape)
    if outside.max() <= _OUTSIDE:
        return Check("State range", "ok", "The first states lie within the training data's range.")
    detail = (
        f"The state is out of range: {trained.state.names[dimension]} is {states[episode, dimension]:.4g}, "
        f"and ran from {low[dimension]:.4g} to {high[dimension]:.4g} in training."
    )
    if known is not None and (factor := _common_factor(states[episode], known)) is not None:
        rounded = float(f"{factor:.2g}")  # the fit is good to a few percent
        return Check("State range", worst, f"{detail} The whole state looks scaled by {rounded:g}: check its units.")
    return Check("State range", worst if outside.max() > _FAR_OUTSIDE else "suspect", detail)


def _common_factor(state: np.ndarray, known: np.ndarray) -> float | None:
    """k, if the state is close to k times a training start and k is clearly not 1."""
    factors = known @ state / np.maximum((known**2).sum(1), 1e-12)
    residuals = np.linalg.norm(state - factors[:, None] * known, axis=1)
    factor = float(factors[residuals.argmin()])
    fits = len(state) > 2 and residuals.min() < 0.02 * np.linalg.norm(state)
    return factor if fits and abs(factor - 1) > 0.2 else None
