"""Follows the cameras whose names say that they hold blue, green, red."""

from collections.abc import Collection

from episodes.formats import arrays
from episodes.formats.sources import Source


def follow_names(source: Source, compressed: Collection[str]) -> set[str]:
    """Sets the source's order and its doubt. Gives the cameras that the reader must exchange to match the others."""
    cameras = [name for name, key in source.keys.items() if key.kind == "camera"]
    named = [name for name in cameras if "bgr" in arrays.words(name)]
    if source.exported or not named:
        return set()
    if named == cameras:
        source.channels = "bgr"
        source.doubts["channels"] = "Red and blue are exchanged, as the cameras' names say. If not, set channels=rgb."
        return set()
    # OpenCV compresses such pixels into a picture whose colours are right, so the name proves nothing there.
    if unsure := [name for name in named if name in compressed]:
        source.doubts["channels"] = (
            f"The compressed frames of {', '.join(unsure)} are read as RGB like the other cameras', despite the name. "
            "If their colours look wrong, leave them out, or import them without the others and with channels=bgr."
        )
    return set(named).difference(compressed)
