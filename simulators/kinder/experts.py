"""Scripted experts. Each takes every object's features by name, and returns the move that it wants, unclipped."""

Objects = dict[str, dict[str, float]]

# Metres from a wall's plane: the robot's radius is 0.1, and its gripper sticks out a little.
_CLEAR, _WAITING = 0.125, 0.17
_IN_LINE = 0.04
_CEILING = 2.5  # a gap may reach beyond it


def motion_2d(objects: Objects) -> list[float]:
    """Lines up with the next wall's gap, crosses it, and at last heads for the target."""
    x, y, target = objects["robot"]["x"], objects["robot"]["y"], objects["target_region"]
    for wall in range(sum(name.startswith("obstacle") for name in objects) // 2):
        below, above = objects[f"obstacle{2 * wall}"], objects[f"obstacle{2 * wall + 1}"]
        if x < below["x"] + below["width"] + _CLEAR:
            gap = (below["y"] + below["height"] + min(above["y"], _CEILING)) / 2
            crossing = abs(gap - y) < _IN_LINE or x > below["x"] - _CLEAR
            return [below["x"] + (_WAITING if crossing else -_WAITING) - x, gap - y]
    return [target["x"] + target["width"] / 2 - x, target["y"] + target["height"] / 2 - y]


def base_motion_3d(objects: Objects) -> list[float]:
    robot, target = objects["robot"], objects["target"]
    # Half of the way, so that a demonstration has several steps and noise is corrected.
    return [(target[axis] - robot[f"pos_base_{axis}"]) / 2 for axis in "xy"]


BY_FAMILY = {"Motion2D": motion_2d, "BaseMotion3D": base_motion_3d}
