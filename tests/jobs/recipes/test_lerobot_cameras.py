"""Which of a base checkpoint's camera slots each of a dataset's cameras takes."""

import pytest

from rollyard.shims.lerobot_cameras import rename_map

SLOTS = ["camera1", "camera2", "camera3"]


@pytest.mark.parametrize(
    ("cameras", "slots", "taken"),
    [
        (["top", "hand"], SLOTS, {"top": "camera1", "hand": "camera2"}),
        (["top", "camera1"], SLOTS, {"top": "camera2", "camera1": "camera1"}),
        (["top", "hand"], ["hand"], {"hand": "hand"}),
        (["top"], [], {}),
    ],
)
def test_a_camera_takes_the_slot_of_its_name_or_else_the_next(cameras, slots, taken):
    assert rename_map(cameras, slots) == taken


def test_no_camera_is_left_out_by_chance():
    with pytest.raises(SystemExit, match=r"has more: a, b, c, d\. Choose 3 of them under `cameras`"):
        rename_map([f"observation.images.{name}" for name in "abcd"], SLOTS)
