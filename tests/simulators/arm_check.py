"""Runs in robosuite's virtualenv. Commands go in as protocol messages; the arm is measured in MuJoCo's world frame."""

import json
import sys

import numpy as np
from scipy.spatial.transform import Rotation

from rollyard.env.handler import RequestHandler
from simulators.robosuite.adapter import Robosuite

offset, tilt = json.loads(sys.argv[1])
simulator = Robosuite({"resolution": 16, "control": "native"})
handler = RequestHandler(simulator)
handler.answer({"cmd": "reset", "token": {"task": "Lift", "seed": 0}, "render": []})
sim = simulator._env.sim
model, data = sim.model._model, sim.data._data
base_turn, base = Rotation.from_euler("xyz", tilt, degrees=True), model.body("robot0_base")
base.pos += offset
base.quat[:] = np.roll(base_turn.as_quat(), 1)
sim.forward()
base_place = base.pos.copy()


def send(kind, times=1, grip=0.0, **fields):
    action = {"robot_command": {"type": kind, **fields}, "target_grip": grip}
    return [handler.answer({"cmd": "step", "action": action, "render": []}) for _ in range(times)][-1]["obs"]


def pose(place, turn):
    return np.r_[place, turn.as_matrix().ravel()]


def site():
    sim.forward()
    grasp = data.site("gripper0_right_grip_site")
    return grasp.xpos.copy(), Rotation.from_matrix(grasp.xmat.reshape(3, 3))


def joints():
    return np.array([data.joint(f"robot0_joint{n}").qpos[0] for n in range(1, 8)])


def off_by(place, turn):
    return [float(np.linalg.norm(site()[0] - place)), float((site()[1] * turn.inv()).magnitude())]


found = {"cartesian": [], "observed": [], "cartesian_delta": []}
down = base_turn.inv() * site()[1]
for place, degrees in (([0.45, 0.1, 0.3], [0, 0, 0]), ([0.5, -0.15, 0.35], [0, -35, 0]), ([0.4, 0, 0.4], [30, 0, 50])):
    turn = Rotation.from_euler("xyz", degrees, degrees=True) * down
    seen = send("cartesian", 45, pose=pose(place, turn))
    found["cartesian"].append(off_by(base_place + base_turn.apply(place), base_turn * turn))
    reported = base_turn * Rotation.from_quat(np.roll(seen["eef_quat"], -1))
    found["observed"].append(off_by(base_place + base_turn.apply(seen["eef_pos"]), reported))
    (before, turned), shift, twist = site(), [0.004, -0.003, 0.002], Rotation.from_rotvec([0.01, 0, -0.008])
    send("cartesian_delta", delta=pose(shift, twist)), send("hold", 4)
    wanted = before + base_turn.apply(shift), base_turn * twist * base_turn.inv() * turned
    found["cartesian_delta"].append(off_by(*wanted))

target = np.array([0.2, -0.2, 0.1, -2.0, -0.2, 2.0, 0.4])
send("joint_pos", 45, q=target)
found["joint_pos"] = np.abs(joints() - target).max()
before, nudge = joints(), np.array([1, -1, 0.5, 0, 1, -0.5, 1]) * 0.01
send("joint_vel", dq=nudge), send("hold", 4)
found["joint_vel"] = np.abs(joints() - before - nudge).max()
before = joints()
send("hold", 20)
found["hold"] = np.abs(joints() - before).max()
seen = send("cartesian", 3, pose=pose([3, 0, 0], down))
found["unreachable"] = [bool(seen["arm_error"]), np.abs(joints() - before).max()]
found["grips"] = []
for grip in (1.0, 0.5, 0.0):
    seen = send("hold", 15, grip)
    gap = sum(abs(data.joint(f"gripper0_right_finger_joint{n}").qpos[0]) for n in (1, 2))
    found["grips"].append([gap, float(seen["grip"])])
print(json.dumps(found))
