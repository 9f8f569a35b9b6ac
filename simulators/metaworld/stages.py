"""What each Meta-World task handles, and how. Only its positions are used: its own flags mislead."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from simulators.stages.parts import CARRY, GOAL_RADIUS, MOVE, WIELD, Part
from simulators.stages.watcher import HandlingWatcher, ReachWatcher, Watcher


@dataclass(frozen=True)
class _Task:
    stages: tuple[str, ...]
    body: str  # the one with the joint, or its parent if it has no name
    goal_radius: float = 0.0
    # From Meta-World's goal to where the observed point ends up, if the goal is that of another point of the body.
    offset: tuple[float, float, float] = (0, 0, 0)
    tool_target: str | None = None


_REACHING = ("reach", "reach-wall")
_BUTTON, _DOOR, _LOCK = _Task(MOVE, "button"), _Task(MOVE, "door_link"), _Task(MOVE, "lock_link")
_FAUCET, _HANDLE, _PLATE = _Task(MOVE, "faucet_link2"), _Task(MOVE, "handle_link"), _Task(MOVE, "puck_channel")
_WINDOW = _Task(MOVE, "windowb_a", offset=(0, -0.09, 0))
_PUSHED, _SUNK = _Task(MOVE, "obj"), _Task(MOVE, "obj", GOAL_RADIUS)  # along the table, and into a hole or off its edge
_TASKS = {
    "assembly": _Task(CARRY, "RoundNut", GOAL_RADIUS, (0.13, 0, 0)),
    "basketball": _Task(CARRY, "bsktball", GOAL_RADIUS),
    "bin-picking": _Task(CARRY, "obj", GOAL_RADIUS),
    "box-close": _Task(CARRY, "boxbodytop", GOAL_RADIUS),
    "button-press": _BUTTON,
    "button-press-topdown": _BUTTON,
    "button-press-topdown-wall": _BUTTON,
    "button-press-wall": _BUTTON,
    "coffee-button": _Task(MOVE, "cmbutton"),
    "coffee-pull": _PUSHED,
    "coffee-push": _PUSHED,
    "dial-turn": _Task(MOVE, "dial"),
    "disassemble": _Task(CARRY, "RoundNut", offset=(0.13, 0, 0)),
    "door-close": _DOOR,
    "door-lock": _LOCK,
    "door-open": _DOOR,
    "door-unlock": _LOCK,
    "drawer-close": _Task(MOVE, "drawer_link", offset=(0, 0, 0.05)),
    "drawer-open": _Task(MOVE, "drawer_link"),
    "faucet-close": _FAUCET,
    "faucet-open": _FAUCET,
    "hammer": _Task(WIELD, "hammerbody", offset=(-0.16, -0.06, 0), tool_target="nail_link"),
    "hand-insert": _SUNK,
    "handle-press": _HANDLE,
    "handle-press-side": _HANDLE,
    "handle-pull": _Task(MOVE, "handle_link", offset=(0.05, 0, 0)),
    "handle-pull-side": _Task(MOVE, "handle_link", offset=(-0.05, 0, 0)),
    "lever-pull": _Task(MOVE, "lever_link1"),
    "peg-insert-side": _Task(CARRY, "peg", offset=(0.13, 0, 0)),
    "peg-unplug-side": _Task(MOVE, "plug1"),
    "pick-out-of-hole": _Task(CARRY, "obj"),
    "pick-place": _Task(CARRY, "obj"),
    "pick-place-wall": _Task(CARRY, "obj"),
    "plate-slide": _PLATE,
    "plate-slide-back": _PLATE,
    "plate-slide-back-side": _PLATE,
    "plate-slide-side": _PLATE,
    "push": _PUSHED,
    "push-back": _PUSHED,
    "push-wall": _PUSHED,
    "shelf-place": _Task(CARRY, "obj", GOAL_RADIUS),
    "soccer": _Task(MOVE, "soccer_ball", GOAL_RADIUS),
    "stick-pull": _Task(WIELD, "stick", tool_target="object"),
    "stick-push": _Task(WIELD, "stick", offset=(-0.13, 0, 0), tool_target="object"),
    "sweep": _SUNK,
    "sweep-into": _SUNK,
    "window-close": _WINDOW,
    "window-open": _WINDOW,
}


def watch(name: str, env: Any, observed: Callable[[], np.ndarray], *, stale: bool) -> Watcher:
    """`observed()` is the latest full observation. If the first is `stale`, it shows fixtures where they were."""
    model, data = env.model, env.data
    hand = data.site("endEffector").xpos.tolist
    if name in _REACHING:
        return ReachWatcher(hand, env._target_pos.tolist, env.dt)
    task = _TASKS[name]
    goal = (env._target_pos + task.offset).tolist()
    target = _jointed(model, task.tool_target) if task.tool_target else None
    start = _true_start(env) if stale else None

    def point() -> list[float]:
        return start if start and not env.curr_path_length else observed()[4:7].tolist()

    part = Part(task.stages, _jointed(model, task.body), point, lambda: goal, task.goal_radius, tool_target=target)
    fingers = model.body("leftclaw").id, model.body("rightclaw").id
    return HandlingWatcher(model, data, hand, fingers, [part], env.dt)


def _true_start(env: Any) -> list[float]:
    data, env.data = env.data, mujoco.MjData(env.model)
    try:
        env.data.qpos = data.qpos
        mujoco.mj_kinematics(env.model, env.data)
        return env._get_pos_objects()[:3].tolist()
    finally:
        env.data = data


def _jointed(model: Any, name: str) -> int:
    body = model.body(name).id
    return body if model.body_jntnum[body] else model.body_parentid.tolist().index(body)
