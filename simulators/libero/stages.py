"""A LIBERO task's parts, from the predicates of its goal."""

from functools import partial
from typing import Any

import mujoco
import numpy as np

from simulators.stages.contacts import Outline
from simulators.stages.parts import CARRY, GOAL_RADIUS, MOVE, Part, Point


def parts_of(env: Any, prompt: str) -> list[Part]:
    """A predicate that holds from the start, such as that a lit stove is on, asks for nothing to be done."""
    predicates = env.parsed_problem["goal_state"]
    unmet = [each for each in predicates if len(each) == 3 or not env._eval_predicate(each)] or predicates
    stages = MOVE if prompt.startswith("push") else CARRY
    return [_placing(env, each, stages) if len(each) == 3 else _operating(env, each) for each in unmet]


def _placing(env: Any, predicate: list[str], stages: tuple[str, ...]) -> Part:
    """An object goes `on` or `in` another one, or a region."""
    model, data, (_, name, place) = env.sim.model._model, env.sim.data._data, predicate
    body = int(model.body_weldid[env.obj_body_id[name]])
    if place in env.object_sites_dict:
        goal, radius = data.site(place).xpos, max(GOAL_RADIUS, np.median(model.site(place).size))
    else:
        goal, radius = data.xpos[env.obj_body_id[place]], GOAL_RADIUS
    return Part(stages, body, data.xpos[body].tolist, goal.tolist, radius, partial(env._eval_predicate, predicate))


def _operating(env: Any, predicate: list[str]) -> Part:
    """A drawer or a door is to `open` or `close`, or a stove to `turnon` or `turnoff`."""
    model, data, (verb, name) = env.sim.model._model, env.sim.data._data, predicate
    region = env.object_sites_dict.get(name)
    fixture = env.get_object(region.parent_name if region else name)
    joint = model.joint((region or fixture).joints[0]).id
    body = int(model.jnt_bodyid[joint])
    accepted = fixture.object_properties["articulation"][f"default_{verb}_ranges"]
    now = data.qpos[model.jnt_qposadr[joint]]
    point = Outline(model, data, body).centre
    goal = _after(model, data, joint, point, np.clip(now, min(accepted), max(accepted)) - now)
    return Part(MOVE, body, point, goal.tolist, is_done=partial(env._eval_predicate, predicate))


def _after(model: Any, data: Any, joint: int, point: Point, travel: float) -> np.ndarray:
    """Where a point of the joint's body is once the joint has travelled so far."""
    axis, anchor = data.xaxis[joint], data.xanchor[joint]
    if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE:
        return point() + travel * axis
    turn, arm = np.zeros(4), np.zeros(3)
    mujoco.mju_axisAngle2Quat(turn, axis, travel)
    mujoco.mju_rotVecQuat(arm, point() - anchor, turn)
    return anchor + arm
