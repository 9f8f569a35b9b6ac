"""Whether a policy's actions mean what the benchmark takes them to mean."""

import re
from collections.abc import Callable

import numpy as np

from policies.checks import ACTION_RANGE, Check
from rollyard.policy.external import Spread
from rollyard.specs import Specs, VectorSpec

OUT_OF_BOUNDS = "out_of_bounds_steps"  # among the metrics of a recording, if there were any

_ABSURD = 1e6  # in any unit, for an action space that has no bounds
_JUMP_RADIANS = 1.0  # no arm moves a joint this far in one step


def far_out_of_bounds(action: np.ndarray, space: VectorSpec) -> bool:
    """Whether it is outside by more than half the range's width. Good policies often overshoot a little."""
    if not (space.low and space.high):
        return bool(np.abs(action).max(initial=0) > _ABSURD)
    low, high = np.array(space.low), np.array(space.high)
    return bool((np.maximum(low - action, action - high) > (high - low) / 2).any())


def takes_absolute_targets(specs: Specs) -> bool:
    return specs.action.names[:3] == ("x", "y", "z") or bool(commanded_joints(specs))


def commanded_joints(specs: Specs) -> list[int]:
    """The places of the action that are targets for the joint at the same place of the state."""
    if specs.action.size != specs.state.size:
        return []
    joints = [place for place, name in enumerate(specs.action.names) if re.fullmatch(r"q\d+", name)]
    alike = [place for place, name in enumerate(specs.action.names) if name == specs.state.names[place]]
    return joints or [place for place in alike if re.search("joint|^[qj]_?\\d", specs.action.names[place])]


def check_statistics(trained: Spread, space: VectorSpec, first_action: Callable[[], np.ndarray]) -> Check:
    """Compares the range of the actions in training with the bounds of the action space.

    Output transforms may come after the statistics, so only an action that is really outside makes it a mismatch.
    """
    if len(trained.low) != space.size or not (space.low and space.high):
        return Check(ACTION_RANGE, "unchecked", "The action space has another size, or no bounds.")
    low, high, floor, ceiling = map(np.array, (trained.low, trained.high, space.low, space.high))
    slack = (ceiling - floor) / 100  # so that a constant at a bound lies inside
    shared = np.minimum(high, ceiling + slack) - np.maximum(low, floor - slack)
    apart = shared < np.minimum(high - low, ceiling - floor) / 2
    # Some simulators' own experts overshoot this much, and rely on clipping.
    wider = np.maximum(floor - low, high - ceiling) > ceiling - floor
    if not (apart | wider).any():
        return Check(ACTION_RANGE, "ok", "The actions of its training data fit the action space.")
    place = int((apart if apart.any() else wider).argmax())
    detail = (
        f"In training, the action {space.names[place]} ran from {low[place]:.3g} to {high[place]:.3g}; "
        f"the benchmark takes {floor[place]:.3g} to {ceiling[place]:.3g}."
    )
    if apart.any():
        action = first_action()
        if (apart & ((action < floor - slack) | (action > ceiling + slack))).any():
            return Check(ACTION_RANGE, "mismatch", f"{detail} Its first action lies outside the bounds too.")
    return Check(ACTION_RANGE, "suspect", detail)


def check_joint_targets(specs: Specs, state: np.ndarray, action: np.ndarray, trained: Spread | None) -> Check:
    """For a benchmark that takes joint positions, from the policy's first action.

    Statistics alone cannot tell: OpenPI keeps those of position models as offsets from the state, like velocities.
    """
    joints = commanded_joints(specs)
    jumps = np.abs(action - state)[joints]
    place = joints[int(jumps.argmax())]
    if jumps.max() <= _JUMP_RADIANS:
        return Check(ACTION_RANGE, "ok", "The first action is a joint position near the arm's own.")
    detail = (
        f"The benchmark takes joint positions. {specs.action.names[place]} starts at {state[place]:.3g}, "
        f"and the policy's first action sends it to {action[place]:.3g}."
    )
    certain = (jumps > _JUMP_RADIANS).sum() > 1
    if trained and len(trained.low) == specs.action.size:
        low, high = trained.low[place], trained.high[place]
        detail += f" In its statistics, that action runs from {low:.3g} to {high:.3g}."
        certain = certain or not low <= state[place] <= high
    return Check(ACTION_RANGE, "mismatch" if certain else "suspect", f"{detail} It may output velocities or deltas.")
