"""Runs in a simulator's virtualenv, and measures with MuJoCo itself what `perturb` did to the camera and the object."""

import importlib
import json
import sys

import numpy as np
from scipy.spatial.transform import Rotation

adapter, config, task, camera, source, centre, joint = json.loads(sys.argv[1])
module, name = adapter.split(":")
simulator = getattr(importlib.import_module(module), name)(config)
mujoco = importlib.import_module("mujoco")  # after the adapter has chosen a GL back end


def start(**levels):
    simulator.reset({"task": task, "seed": 1})
    simulator.perturb(levels, 7)
    if hasattr(simulator, "_controller"):
        return simulator._env.sim.model._model, simulator._env.sim.data._data
    if hasattr(simulator, "_env"):
        return simulator._env.model, simulator._env.data
    return simulator._task._model, simulator._task._data


def frame():
    return simulator.observe([camera])[camera].astype(float)


def frames_with_the_models_camera_turned(angles):
    model, data = start()
    eye = model.camera(source)
    place, facing = eye.pos.copy(), eye.quat.copy()
    for degrees in angles:
        turn = Rotation.from_euler("z", degrees, degrees=True)
        eye.pos = np.append(centre, 0) + turn.apply(place - np.append(centre, 0))
        eye.quat = np.roll((turn * Rotation.from_quat(np.roll(facing, -1))).as_quat(), 1)
        mujoco.mj_forward(model, data)
        if hasattr(simulator, "_controller"):
            simulator._env._get_observations(force_update=True)
        yield frame()
    eye.pos, eye.quat = place, facing


def mass_by_push(**levels):
    """Force over acceleration, in free fall."""
    model, data = start(**levels)
    data.joint(joint).qpos[2] += 2
    data.joint(joint).qvel = 0
    data.xfrc_applied[model.joint(joint).bodyid, 0] = 0.01
    mujoco.mj_step(model, data)
    data.xfrc_applied = 0
    return 0.01 * model.opt.timestep / data.joint(joint).qvel[0]


def friction_by_slide(**levels):
    """The coefficient that follows from how far the object slides."""
    model, data = start(**levels)
    mujoco.mj_step(model, data, 200)
    before = data.joint(joint).qpos[0]
    data.joint(joint).qvel[0] = speed = 0.25
    mujoco.mj_step(model, data, 200)
    return speed**2 / (2 * 9.81 * (data.joint(joint).qpos[0] - before))


def object_at_start(**levels):
    return start(**levels)[1].joint(joint).qpos.tolist()


start(camera=5)
turned, angles = frame(), [-6, -5, -4, 4, 5, 6]
errors = [np.abs(each - turned).mean() for each in frames_with_the_models_camera_turned(angles)]
found = {
    "camera": sorted(zip(errors, angles, strict=True))[:2],
    "mass": mass_by_push(mass=3) / mass_by_push(),
    "friction": [friction_by_slide(friction=multiple) for multiple in (0.1, 0.3)],
    "objects": [object_at_start(), object_at_start(arm_start=10, mass=2, friction=2, distractors=3)],
}
simulator.close()
print(json.dumps(found))
