"""The factors that a MuJoCo simulator carries out in its `perturb`, with `rollyard.env.mujoco_factors`."""

from simulators.perturbations.factor import CENTIMETRES, DEGREES, MULTIPLE, SHARE, Amount, times

CAMERA = Amount(
    title="Camera pose",
    description="Degrees by which each fixed camera orbits the table's centre. Wrist cameras stay.",
    unit=DEGREES,
    bounds=(0, 90),
    levels=(5, 15),
    words=lambda degrees: f"With the camera moved {degrees:g}°",
)
LIGHT = Amount(
    title="Light",
    description="A multiple of the scene's light.",
    unit=MULTIPLE,
    neutral=1,
    bounds=(0, 4),
    levels=(0.75, 0.5),
    words=lambda multiple: f"At {times(multiple)} the light",
)
TABLE_COLOUR = Amount(
    title="Table colour",
    description="The share of the way from the table's colour to a random one.",
    unit=SHARE,
    bounds=(0, 1),
    levels=(0.5, 1),
    words=lambda share: f"With the table's colour changed by {100 * share:g}%",
)
DISTRACTORS = Amount(
    title="Distractors",
    description="The number of other objects on the table. They are seen, and cannot be touched.",
    unit="objects",
    bounds=(0, 8),
    levels=(3,),
    whole=True,
    words=lambda count: f"With {count:g} distractor{'' if count == 1 else 's'}",
)
ARM_START = Amount(
    title="Arm start",
    description="Centimetres by which the hand starts away from its usual place.",
    unit=CENTIMETRES,
    bounds=(0, 15),
    levels=(5,),
    changes_physics=True,
    words=lambda centimetres: f"With the hand starting {centimetres:g} cm away",
)
MASS = Amount(
    title="Object mass",
    description="A multiple of the objects' mass.",
    unit=MULTIPLE,
    neutral=1,
    bounds=(0.1, 20),
    levels=(3,),
    changes_physics=True,
    words=lambda multiple: f"At {times(multiple)} the object's mass",
)
FRICTION = Amount(
    title="Object friction",
    description="A multiple of the objects' friction.",
    unit=MULTIPLE,
    neutral=1,
    bounds=(0.05, 5),
    levels=(0.5,),
    changes_physics=True,
    words=lambda multiple: f"At {times(multiple)} the friction",
)
