"""The layouts of an RLDS export: a generic one, those of KinDER's two builders, and one that is either."""

import re
from collections.abc import Callable
from typing import Literal

from episodes.formats.exporting import ExportError, with_cameras
from rollyard.specs import Specs

Layout = Literal["generic", "planning_twodim_dataset", "planning_threedim_dataset", "planning_dataset"]

# Cameras take these keys in their order.
KINDER_CAMERAS = {
    "planning_twodim_dataset": ("base_image",),
    "planning_threedim_dataset": ("base_image", "wrist_image", "overview_image"),
    "planning_dataset": ("base_image", "wrist_image", "overview_image"),
}
_MIN_CAMERAS = {"planning_twodim_dataset": 1, "planning_threedim_dataset": 2, "planning_dataset": 1}
_BUILDERS_WIDTHS = {"planning_twodim_dataset": {"state": 9, "action": 5}, "planning_threedim_dataset": {"action": 11}}


def kinder_specs(layout: Layout, specs: Specs, *, in_order: bool, warn: Callable[[str], None]) -> Specs:
    """Keeps the cameras that the layout has a key for, as base, wrist, overview: by name, unless `in_order`."""
    keys, names = KINDER_CAMERAS[layout], list(specs.camera_names)
    chosen = names if in_order else _by_name(names)[: len(keys)]
    if not _MIN_CAMERAS[layout] <= len(chosen) <= len(keys):
        wanted = "one camera" if len(keys) == 1 else "a base camera, a wrist camera and optionally an overview"
        raise ExportError(
            f"{layout} takes {wanted}, which these do not fit: {', '.join(names) or 'none'}. "
            "Name the cameras in that order, or choose the generic layout."
        )
    if not specs.state.size:
        raise ExportError(f"{layout} needs a state, and these episodes have none. Choose the generic layout.")
    if unused := [name for name in names if name not in chosen]:
        warn(f"{layout} has no place for these cameras, so they are left out: {', '.join(unused)}.")
    for vector, width in _BUILDERS_WIDTHS.get(layout, {}).items():
        if (size := getattr(specs, vector).size) != width:
            warn(f"The {vector} has {size} values, where KinDER's own {layout} has {width}.")
    return with_cameras(specs, chosen)


def _by_name(names: list[str]) -> list[str]:
    """A camera counts as the wrist or the overview only if its name says so."""
    wrist = [name for name in names if re.search("wrist|hand|gripper", name, re.IGNORECASE)]
    overview = [name for name in names if "overview" in name.lower() and name not in wrist]
    others = sorted((name for name in names if name not in wrist + overview), key=lambda name: "base" not in name)
    base = [*others, *overview, *wrist][:1]
    wrist, overview = ([name for name in group if name not in base][:1] for group in (wrist, overview))
    return base + wrist + (overview if wrist else [])
