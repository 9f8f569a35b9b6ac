"""KinDER's variants, by their ids without `kinder/` and `-v0`. It has no instructions, so these are our wording."""

import json
from pathlib import Path

_BY_FAMILY = {
    "Obstruction2D": "put the block on the target surface",
    "ClutteredRetrieval2D": "bring the target block to the target region",
    "ClutteredStorage2D": "put all blocks into the shelf",
    "Motion2D": "move to the target region",
    "StickButton2D": "press all buttons",
    "PushPullHook2D": "move the button onto the target with the hook",
    "DynObstruction2D": "put the block on the target surface",
    "DynPushPullHook2D": "pull the block to the wall with the hook",
    "DynPushT2D": "push the t block onto its goal",
    "DynScoopPour2D": "scoop the objects over the wall",
    "BaseMotion3D": "drive to the target",
    "Table3D": "pick up a cube from the table",
    "Transport3D": "carry the objects to the table",
    "KinematicShelf3D": "put the cubes on the shelf",
    "KinematicCylinderShelf3D": "put the cylinders on the shelf",
    "PrplLab3D": "put the cubes on the counter",
    "Obstruction3D": "put the block on the target region",
    "Packing3D": "pack the parts into the rack",
    "Shelf3D": "put the cubes on the shelf",
    "ScoopPour3D": "move the objects into the other bin",
    "BalanceBeam3D": "balance the objects on the beam",
    "Tossing3D": "toss the objects into the bin",
    "Dynamo3D": "drive to the goal past the chairs",
    "ConstrainedCupboard3D": "put the objects into the cupboard",
    "PickPlace3D": "put the object on its target",
    "SweepIntoDrawer3D": "sweep the objects into the drawer",
    "FrankaPickPlace3D": "put the cube on its target",
}

INSTRUCTIONS = {
    f"{family}-{variant}".rstrip("-"): _BY_FAMILY.get(family) or variant.partition("-")[2].replace("_", " ")
    for family, variants in json.loads(Path(__file__).with_name("tasks.json").read_text()).items()
    for variant in variants
}
WITH_EXPERT = frozenset(task for task in INSTRUCTIONS if task.startswith(("Motion2D", "BaseMotion3D")))
