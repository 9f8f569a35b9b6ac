import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from rollyard.env import commands
from tests.simulators.serving import SOURCES, installed, run_script

STILL = [0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement", [([0, 0, 0], [0, 0, 0]), ([-0.2, 0.3, 0.25], [0, 0, 70]), ([0.1, -0.2, 0.6], [15, -20, -130])]
)
def test_each_command_moves_the_real_arm_where_it_should(placement):
    python = installed("robosuite").folder / "bin/python"
    found = json.loads(run_script(python, "arm_check.py", json.dumps(placement), PYTHONPATH=SOURCES).splitlines()[-1])
    print(found)
    assert np.max(found["cartesian"]) < 1e-3  # metres, radians
    assert np.max(found["observed"]) < 1e-5
    assert (np.max(found["cartesian_delta"], 0) < [0.2 * 0.0054, 0.2 * 0.0128]).all()  # a fifth of the move
    assert max(found["joint_pos"], found["hold"]) < 1e-3
    assert found["joint_vel"] < 0.2 * 0.01
    assert found["unreachable"] == [True, pytest.approx(0, abs=1e-3)]
    gaps, reported = np.transpose(found["grips"])
    assert_allclose(gaps, [0, 0.04, 0.08], atol=0.003)
    assert_allclose(reported, [1, 0.5, 0], atol=0.04)


@pytest.mark.parametrize(
    ("command", "grip", "cause"),
    [
        ({"type": "torque"}, 0, "unknown command type 'torque'; known: cartesian, cartesian_delta"),
        ({"type": ["hold"]}, 0, "unknown command type"),
        ({"type": "hold", "q": [0] * 7}, 0, "a hold command has no 'q'"),
        ({"type": "hold", "mode": "impedance"}, 0, "control law is fixed"),
        ({"type": "joint_pos", "q": [0] * 6}, 0, "q must be 7 finite numbers"),
        ({"type": "joint_vel", "dq": [np.nan] * 7}, 0, "dq must be 7 finite numbers"),
        ({"type": "cartesian"}, 0, "pose must be 12 finite numbers"),
        ({"type": "cartesian", "pose": [*STILL[:-1], -1]}, 0, "no rotation matrix"),
        ({"type": "cartesian_delta", "delta": [0] * 12}, 0, "no rotation matrix"),
        ({"type": "hold"}, 255, r"0 \(open\) to 1 \(closed\), not 255"),
        ({"type": "hold"}, "1", "target_grip must be 1 finite number"),
    ],
)
def test_a_bad_command_is_refused_by_name(command, grip, cause):
    with pytest.raises(ValueError, match=cause):
        commands.parse({"robot_command": command, "target_grip": grip}, 7)


@pytest.mark.parametrize("turn", [[0, 0, 0], [1e-9, 0, 0], [0.3, -1.1, 0.7], [np.pi, 0, 0]])
def test_a_vectors_rotation_is_scipys(turn):
    sent = commands.from_vector("cartesian", np.array([1, 2, 3, *turn, 1.2])).as_message()
    assert_allclose(sent["robot_command"]["pose"], [1, 2, 3, *Rotation.from_rotvec(turn).as_matrix().flat], atol=1e-12)
    assert sent["target_grip"] == 1
