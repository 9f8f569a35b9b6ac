"""Finds an episode's frames in a LeRobot video, which may hold other episodes too."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from episodes.formats.sources import Frames
from episodes.kept_frames import VideoSpan, packets_from
from rollyard.video import decode, open_video

_EXACT_PIXELS = ("gbrp", "rgb24", "bgr0", "bgr24")
_LONGER = "A video goes on after the last row, so its frames are shifted if rows were cut from the start"
_TOLERANCE = 0.6  # of a step: how far from a row's time its frame may be


@dataclass(frozen=True)
class Place:
    name: str  # of the file
    start: float = 0.0  # seconds
    end: float = np.inf


def find_span(path: Path, place: Place, seconds: np.ndarray, period: float) -> tuple[VideoSpan, str]:
    """`seconds` are the rows' times within the episode. No frame from outside its place is used, and none twice.

    Also returns a sentence if the frames may not belong to the rows that they are given to.
    """
    file, stream = open_video(path)
    with file:
        entries, unit = stream.index_entries, float(stream.time_base or 0)
        if len(entries) and entries[-1].pos + entries[-1].size > path.stat().st_size:
            raise ValueError("it is cut short")
        slack = min(period, 1 / float(stream.average_rate or 1)) / 2  # the listed times are rounded
        start, end, stamps = place.start - slack, place.end - slack, []
        latest = -np.inf  # seconds
        for packet in packets_from(file, stream, start):
            latest = max(latest, (packet.pts or 0) * unit)
            if packet.dts is not None and packet.dts * unit >= end:
                break
            if packet.pts is not None and not packet.is_discard and start <= packet.pts * unit < end:
                stamps.append(packet.pts)
        stamps.sort()
        doubt = ""
        if len(stamps) in (0, len(seconds)):  # right also where the rows' times come from another clock
            steps = dict(zip(stamps, range(len(stamps)), strict=True))
        else:
            pairs = _nearest(unit * np.array(stamps), place.start + seconds, _TOLERANCE * period)
            steps = {stamps[frame]: step for frame, step in pairs}
            if steps and unit * (stamps[-1] - max(steps)) > 1.5 * period:
                doubt = _LONGER
        if np.isfinite(place.end) and place.end - latest > 1.5 * period:
            doubt = (
                f"{place.name} is shorter than listed, so the frames of any episode in it may be shifted. Noticed in"
            )
        context = stream.codec_context
        span = VideoSpan(path, place.name, context.height, context.width, context.pix_fmt not in _EXACT_PIXELS, steps)
    return span, doubt


def decoded_span(span: VideoSpan) -> Frames:
    if not span.steps:
        return
    file, stream = open_video(span.path)
    with closing(file):
        file.seek(min(span.steps), stream=stream)
        following, last = 0, max(span.steps.values())
        for frame in decode(file, stream):
            if (step := span.steps.get(frame.pts or 0)) is not None:
                yield from [None] * (step - following)
                yield frame.to_ndarray(format="rgb24")
                if (following := step + 1) > last:
                    return


def _nearest(frames: np.ndarray, rows: np.ndarray, tolerance: float) -> list[tuple[int, int]]:
    """(frame, row), both rising. Of several rows whose nearest frame is the same, the nearest gets it."""
    pairs: list[tuple[int, int]] = []
    for row, frame in enumerate(np.searchsorted((frames[1:] + frames[:-1]) / 2, rows).tolist()):
        if abs(frames[frame] - rows[row]) <= tolerance:
            if not pairs or frame > pairs[-1][0]:
                pairs.append((frame, row))
            elif frame == pairs[-1][0] and abs(frames[frame] - rows[row]) < abs(frames[frame] - rows[pairs[-1][1]]):
                pairs[-1] = (frame, row)
    return pairs
