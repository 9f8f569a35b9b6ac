"""The MuJoCo factors' names, for a simulator's entry. Imports no physics."""

CAMERA, LIGHT, TABLE_COLOUR, DISTRACTORS = "camera", "light", "table_colour", "distractors"
ARM_START, MASS, FRICTION = "arm_start", "mass", "friction"
MUJOCO_FACTORS = frozenset({CAMERA, LIGHT, TABLE_COLOUR, DISTRACTORS, ARM_START, MASS, FRICTION})
