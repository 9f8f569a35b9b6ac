"""Stores a source's own encoded frames in a recording, without decoding them.

The frame of step t gets the timestamp t × control_dt. A frame that is there only because others are predicted from it
lies before zero, after the last step, or just before a step.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.bitstream import BitStreamFilterContext
from av.container import InputContainer, OutputContainer

from episodes.video import TICKS_PER_SECOND
from rollyard.pictures import open_picture
from rollyard.video import BEFORE_ALL, STEP_TOLERANCE, open_video

_TICK = Fraction(1, TICKS_PER_SECOND)
_SEEK_MARGIN_SECONDS = 1.0  # seeking goes by the time of decoding, which B-frames put before the time of showing
_BROWSERS_CODECS, _BROWSERS_PIXELS = ("h264", "av1", "vp9"), ("yuv420p", "yuvj420p")
_PICTURE_CODECS = {"JPEG": ("mjpeg", "yuvj420p"), "PNG": ("png", "rgb24")}


@dataclass(frozen=True)
class VideoSpan:
    """The frames of one episode in a source's video."""

    path: Path
    name: str  # by which the user knows the file
    height: int
    width: int
    lossy: bool
    steps: Mapping[int, int]  # a frame's timestamp, in the file's own units → its step. Both rise

    def before(self, stop: int) -> "VideoSpan":
        return replace(self, steps={stamp: step for stamp, step in self.steps.items() if step < stop})


def packets_from(file: InputContainer, stream: av.VideoStream, seconds: float) -> Iterator[av.Packet]:
    """In the order of decoding, from a keyframe that is shown no later than this."""
    for target in (seconds - _SEEK_MARGIN_SECONDS, BEFORE_ALL):
        file.seek(int(target * av.time_base))
        packets = (packet for packet in file.demux(stream) if packet.size)
        first = next(packets, None)
        if first is not None and (target == BEFORE_ALL or _pts(first) * first.time_base <= seconds):
            yield first
            yield from packets
            return


def copy_span(span: VideoSpan, target: Path, control_dt: float) -> None:
    """Holds only timestamps in memory, and so reads the packets twice."""
    file, stream = open_video(span.path)
    with file, _writing(target) as output:
        first, left = min(span.steps), set(span.steps)
        seconds, stamps, begin = float(first * (stream.time_base or 0)), list[int](), 0
        for packet in packets_from(file, stream, seconds):
            if packet.is_keyframe and _pts(packet) <= first:
                begin = len(stamps)
            stamps.append(_pts(packet))
            left.discard(stamps[-1])
            if not left:
                break
        # What follows a keyframe but is shown before it depends on earlier frames, and nothing later depends on it.
        ticks = _ticks([stamp for stamp in stamps[begin:] if stamp >= stamps[begin]], span.steps, control_dt)
        packets = islice(packets_from(file, stream, seconds), begin, len(stamps))
        _mux(output, stream, (packet for packet in packets if packet.pts in ticks), ticks, control_dt)


def retime(source: Path, target: Path, old_dt: float, new_dt: float) -> None:
    """Copies any video of a recording, for another length of a step."""
    file, stream = open_video(source)
    with file, _writing(target) as output:
        scale = float((stream.time_base or 0) / _TICK) * new_dt / old_dt
        ticks = {_pts(packet): round(_pts(packet) * scale) for packet in packets_from(file, stream, BEFORE_ALL)}
        _mux(output, stream, packets_from(file, stream, BEFORE_ALL), ticks, new_dt)


def write_pictures(pictures: Iterable[tuple[int, bytes]], target: Path, control_dt: float) -> tuple[list[int], bool]:
    """Each JPEG or PNG file becomes a packet. Returns their steps, and whether any is lossy."""
    steps, stream, lossy = [], None, False
    with _writing(target) as output:
        for step, data in pictures:
            picture = open_picture(data)
            lossy |= picture.format != "PNG"
            if stream is None:
                codec, pixels = _PICTURE_CODECS["PNG" if picture.format == "PNG" else "JPEG"]
                stream = output.add_stream(codec, width=picture.width, height=picture.height, pix_fmt=pixels)
                stream.time_base = _TICK
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, _TICK, True
            packet.pts = packet.dts = round(step * control_dt * TICKS_PER_SECOND)
            packet.duration = round(control_dt * TICKS_PER_SECOND)
            output.mux(packet)
            steps.append(step)
    return steps, lossy


def plays_in_browsers(path: Path) -> bool:
    file, stream = open_video(path)
    with file:
        context = stream.codec_context
        return context.codec.canonical_name in _BROWSERS_CODECS and context.pix_fmt in _BROWSERS_PIXELS


def keyframe_steps(path: Path, control_dt: float) -> list[int]:
    """The steps whose frames can be decoded alone. There are none if some frame's header looks damaged."""
    file, stream = open_video(path)
    with file:
        places = []
        parser = BitStreamFilterContext(f"{stream.codec_context.codec.canonical_name}_metadata", stream)
        for packet in packets_from(file, stream, BEFORE_ALL):
            if packet.is_keyframe:
                places.append(float(_pts(packet) * packet.time_base) / control_dt)
            try:
                parser.filter(packet)
            except av.FFmpegError:  # it is stricter than the decoder, which then decides
                return []
    return [round(place) for place in places if abs(place - round(place)) < STEP_TOLERANCE]


@contextmanager
def _writing(path: Path) -> Iterator[OutputContainer]:
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"movflags": "+faststart+write_colr", "movie_timescale": str(TICKS_PER_SECOND)}
    with av.open(str(path), "w", format="mp4", options=options) as output:
        yield output


def _ticks(stamps: Sequence[int], steps: Mapping[int, int], control_dt: float) -> dict[int, int]:
    """Each packet's old timestamp → its new one, in the packets' order."""
    shown = sorted(stamps)
    used = [rank for rank, stamp in enumerate(shown) if stamp in steps]
    places = {}  # in steps
    for rank, stamp in enumerate(shown):
        following = bisect_left(used, rank)
        if stamp in steps:
            places[stamp] = float(steps[stamp])
        elif following == 0:
            places[stamp] = rank - used[0]
        elif following == len(used):
            places[stamp] = steps[shown[used[-1]]] + rank - used[-1]
        else:
            share = (used[following] - rank) / (used[following] - used[following - 1])
            places[stamp] = steps[shown[used[following]]] - 0.05 - 0.4 * share
    ticks = {stamp: round(places[stamp] * control_dt * TICKS_PER_SECOND) for stamp in stamps}
    if len(set(ticks.values())) != len(stamps):
        raise ValueError("some of its frames have the same time")
    return ticks


def _mux(
    output: OutputContainer,
    original: av.VideoStream,
    packets: Iterable[av.Packet],
    ticks: Mapping[int, int],
    control_dt: float,
) -> None:
    stream = output.add_stream_from_template(original, opaque=True)
    stream.time_base = _TICK
    shown, step = sorted(ticks.values()), round(control_dt * TICKS_PER_SECOND)
    # Each packet must be decoded no later than it is shown, so decoding runs ahead by the deepest reordering.
    ahead = int(np.max(np.arange(len(shown)) - np.searchsorted(shown, list(ticks.values()))))
    decoded = [*range(shown[0] - ahead * step, shown[0], step), *shown]
    for packet, dts in zip(packets, decoded, strict=False):
        packet.pts, packet.dts, packet.duration = ticks[_pts(packet)], dts, step
        packet.stream, packet.time_base = stream, _TICK
        output.mux(packet)


def _pts(packet: av.Packet) -> int:
    if packet.pts is None:
        raise ValueError("a frame has no time")
    return packet.pts
