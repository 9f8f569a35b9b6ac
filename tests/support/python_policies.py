"""Policies for the toy simulator, as a user of the client would write them."""

import numpy as np


class Seeker:
    """Steers to the white dot. It remembers its last action, so a missed reset or a shared instance would show."""

    def reset(self):
        self.momentum = np.zeros(2)

    def act(self, obs):
        picture = obs["images"]["front"]
        rows, columns = np.nonzero((picture == 255).all(-1))
        goal = np.array([columns.mean() + 0.5, rows.mean() + 0.5]) / picture.shape[0]
        self.momentum = 0.3 * self.momentum + 0.7 * np.clip(5 * (goal - obs["state"]), -1, 1)
        return self.momentum


class Still:
    cameras = ()

    def reset(self):
        pass

    def act(self, obs):
        return [0, 0]
