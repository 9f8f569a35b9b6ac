"""Finds an episode's frames in a LeRobot video, which may hold other episodes too."""

from pathlib import Path

import av
import numpy as np

from episodes.formats.sources import Frames
from rollyard.video import decode, open_video

_EXACT_PIXEL_FORMATS = ("gbrp", "rgb24", "bgr0", "bgr24")


class Video:
    def __init__(self, path: Path) -> None:
        self._file, self._stream = open_video(path)
        entries = self._stream.index_entries
        if len(entries) and entries[-1].pos + entries[-1].size > path.stat().st_size:
            raise ValueError("it is cut short")
        self.count = self._stream.frames
        self.lossy = self._stream.codec_context.pix_fmt not in _EXACT_PIXEL_FORMATS

    def close(self) -> None:
        self._file.close()

    def every_frame(self) -> Frames:
        yield from (frame.to_ndarray(format="rgb24") for frame in decode(self._file, self._stream))

    def frames_at(self, seconds: np.ndarray, tolerance: float) -> Frames:
        """The nearest frame to each time, or None if it is further off than the tolerance."""
        self._file.seek(int(max(0.0, seconds[0]) * av.time_base))
        decoded = decode(self._file, self._stream)
        nearest, following = next(decoded, None), next(decoded, None)
        for wanted in seconds:
            while nearest and following and abs(following.time - wanted) <= abs(nearest.time - wanted):
                nearest, following = following, next(decoded, None)
            yield nearest.to_ndarray(format="rgb24") if nearest and abs(nearest.time - wanted) <= tolerance else None
