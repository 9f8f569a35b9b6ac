"""A factor as a plug-in adds one: `perturb=colour_cast:0.3` takes 30% from one colour channel of each camera."""

import numpy as np

from simulators.perturbations.effect import Effect
from simulators.perturbations.factor import SHARE, Amount


class Cast(Effect):
    def image(self, pixels, camera, step):
        gains = np.ones(3)
        gains[self.random(camera).integers(3)] -= self.level  # without the step, so it stays for the whole episode
        return np.rint(pixels * gains).astype(np.uint8)


FACTOR = Amount(
    title="Colour cast",
    description="The share that one colour channel loses.",
    unit=SHARE,
    bounds=(0, 1),
    levels=(0.3,),
    words=lambda share: f"With a colour cast of {100 * share:g}%",
    effect=Cast,
)
