"""Positronic's own EnvServer around a one-joint arm, which wins by closing its grip beyond 0.5 rad."""

import sys

import numpy as np
from positronic.simulator.env_server.server import EnvProtocol, EnvServer


class Slider(EnvProtocol):
    def tasks(self, spec):
        return [{"name": "slide", "room": spec["room"], "task_horizon_sec": 1.0}]

    def reset(self, token):
        assert (token["room"], token["lights"]) == ("lab", "on")
        self.joint, self.grip = np.random.RandomState(token["seed"]).uniform(0, 0.1, 1), 0.0
        return {"slots": [{"obs": self.seen()}], "meta": {"task": "slide it"}, "robot_meta": {}, "control_dt": 0.1}

    def step(self, actions):
        (action,) = actions.values()
        assert action["robot_command"]["type"] == "joint_vel"
        self.joint, self.grip = self.joint + action["robot_command"]["dq"], action["target_grip"]
        won = bool(self.joint[0] > 0.5 and self.grip == 1)
        return {"slots": [{"obs": self.seen(), "done": won, "success": won}], "control_dt": 0.1}

    def seen(self):
        picture = np.full((16, 16, 3), int(100 * self.joint[0]), np.uint8)
        return {"joint_pos": self.joint, "grip": self.grip, "front": picture, "sim_state": np.r_[self.joint, 7.0]}

    def close(self):
        pass


EnvServer(Slider(), "127.0.0.1", int(sys.argv[1])).serve_forever()
