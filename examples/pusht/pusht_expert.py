"""A scripted expert for PushT. It goes round the T to where a push brings it closest to the goal, and pushes there."""

from typing import Any

import numpy as np
from shapely import LineString, Point, Polygon

# In pixels, in the T's own frame, about its centre of mass.
CENTRE = np.array([0, 45])
CORNERS = np.array([(-60, 0), (60, 0), (60, 30), (15, 30), (15, 120), (-15, 120), (-15, 30), (-60, 30)]) - CENTRE
GYRATION, PUSHER_RADIUS = 55, 15
LONGEST_MOVE, LONGEST_PUSH = 30, 12  # in one step

TEE = Polygon(CORNERS)
ORBIT, TOO_CLOSE = TEE.buffer(PUSHER_RADIUS + 10).exterior, TEE.buffer(PUSHER_RADIUS + 3)


def contacts() -> tuple[np.ndarray, np.ndarray]:
    """Where the pusher can touch the T, and the direction in which it then pushes."""
    places, normals = [], []
    for start, end in zip(CORNERS, np.roll(CORNERS, -1, axis=0), strict=True):
        length = np.linalg.norm(end - start)
        along = (end - start) / length
        inward = np.array([-along[1], along[0]])
        for distance in np.arange(5, length - 4, 5):
            place = start + distance * along - PUSHER_RADIUS * inward
            if TEE.distance(Point(place - 6 * inward)) > PUSHER_RADIUS + 5:
                places.append(place)
                normals.append(inward)
    return np.array(places), np.array(normals)


PLACES, NORMALS = contacts()
# How a push at each place moves the T: x, y, and its angle as an arc.
TWISTS = np.c_[NORMALS, (PLACES[:, 0] * NORMALS[:, 1] - PLACES[:, 1] * NORMALS[:, 0]) / GYRATION]
TWISTS /= np.linalg.norm(TWISTS, axis=1, keepdims=True)


def rotation(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def way_to(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The next move towards `end` that keeps clear of the T."""
    if not TOO_CLOSE.intersects(LineString([start, end])):
        return end - start
    here = ORBIT.project(Point(start))
    arc = (ORBIT.project(Point(end)) - here + ORBIT.length / 2) % ORBIT.length - ORBIT.length / 2
    for share in (1, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05):
        ahead = np.array(ORBIT.interpolate((here + share * arc) % ORBIT.length).coords[0])
        if not TOO_CLOSE.intersects(LineString([start, ahead])):
            break
    return ahead - start


def expert(info: dict[str, Any]) -> np.ndarray:
    block, goal = info["block_pose"], info["goal_pose"]
    turn = rotation(block[2])
    centre = block[:2] + turn @ CENTRE
    pusher = (info["pos_agent"] - centre) @ turn
    angle = (goal[2] - block[2] + np.pi) % (2 * np.pi) - np.pi
    error = np.r_[(goal[:2] + rotation(goal[2]) @ CENTRE - centre) @ turn, GYRATION * angle]

    gains, distances = TWISTS @ error, np.linalg.norm(PLACES - pusher, axis=1)
    best = np.argmax(gains / (distances + 40))  # a good push nearby beats a better one far away
    place, normal = PLACES[best], NORMALS[best]
    gap = (place - pusher) @ normal
    if -3 < gap < 14 and np.linalg.norm(place - gap * normal - pusher) < 6:
        move = place + normal * min(0.7 * gains[best], LONGEST_PUSH) - pusher
    else:
        move = way_to(pusher, place - 7 * normal)
    move = turn @ move * min(1, LONGEST_MOVE / (np.linalg.norm(move) + 1e-9))
    # The action is the target of a PD controller, which covers only a part of the way in one step.
    return np.clip(info["pos_agent"] + 2.5 * move - 0.1 * info["vel_agent"], 0, 512)
