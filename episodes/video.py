"""Writes video files: lossless for training, H.264 for browsers."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

TICKS_PER_SECOND = 90_000
_KEYFRAME_SECONDS = 1.0
# Frames go to the encoder in bursts. One at a time, each would find the CPU's caches filled by the renderer.
_BURST_FRAMES, _BURST_BYTES = 8, 2**22
_BURSTS_AHEAD = 2  # per file

# Encodes while the simulator steps. One thread keeps each file's frames in order.
_encoder = ThreadPoolExecutor(1, "encode")


def add_h264_stream(
    file: OutputContainer, height: int, width: int, rate: Fraction | int, options: dict[str, str], *, lossless: bool
) -> av.VideoStream:
    stream: av.VideoStream = file.add_stream("libx264rgb" if lossless else "libx264", rate=rate, options=options)
    stream.pix_fmt = "rgb24" if lossless else "yuv420p"
    stream.height, stream.width = height, width
    stream.codec_context.thread_count = 1
    if not lossless:
        # The RGB conversion uses BT.601; untagged, browsers guess BT.709 and shift the colours.
        stream.codec_context.colorspace = 6
        stream.codec_context.color_range = 1
    return stream


class VideoWriter:
    """Encodes frames as they come. A frame of step t shows from t × control_dt, however sparse."""

    def __init__(
        self, path: Path, height: int, width: int, control_dt: float, *, lossless: bool, most_kbps: int | None = None
    ) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._control_dt = control_dt
        self._next_keyframe = 0.0
        self._durations: dict[int, int] = {}
        self._held: av.VideoFrame | None = None
        self._burst: list[av.VideoFrame | None] = []  # None flushes the encoder
        self._burst_size = min(_BURST_FRAMES, max(1, _BURST_BYTES // (3 * height * width)))
        self._encoding: deque[Future[None]] = deque()
        self._file = av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"})
        rate = max(1, round(1 / control_dt))
        if lossless:
            options, self._padding = {"qp": "0", "preset": "ultrafast"}, (0, 0)
        else:
            # No B-frames: with uneven frame times they shift the first frame off zero.
            options = {"crf": "17", "preset": "ultrafast", "bf": "0", "forced-idr": "1"}
            if most_kbps:  # the fastest preset would spend so few bits badly
                options |= {"preset": "superfast", "maxrate": f"{most_kbps}k", "bufsize": f"{most_kbps // 2 + 1}k"}
            self._padding = (height % 2, width % 2)  # yuv420p needs even sizes
        height, width = height + self._padding[0], width + self._padding[1]
        self._stream = add_h264_stream(self._file, height, width, rate, options, lossless=lossless)
        self._stream.time_base = self._stream.codec_context.time_base = Fraction(1, TICKS_PER_SECOND)

    def add(self, step: int, pixels: np.ndarray) -> None:
        if any(self._padding):
            pixels = np.pad(pixels, ((0, self._padding[0]), (0, self._padding[1]), (0, 0)), "edge")
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")  # a copy, so the caller may reuse its buffer
        seconds = step * self._control_dt
        frame.pts = round(seconds * TICKS_PER_SECOND)
        if seconds >= self._next_keyframe:
            frame.pict_type = av.video.frame.PictureType.I
            self._next_keyframe = seconds + _KEYFRAME_SECONDS
        self._queue_held(until=frame.pts)
        self._held = frame
        if len(self._burst) >= self._burst_size:
            self._submit()
            self._wait(leaving=_BURSTS_AHEAD)

    def end(self) -> None:
        """Takes no more frames, and lets the encoder finish while the caller does something else."""
        if self._held is not None:
            self._queue_held(until=(self._held.pts or 0) + round(self._control_dt * TICKS_PER_SECOND))
            self._burst.append(None)
            self._submit()
            self._held = None

    def close(self) -> None:
        self.end()
        self._wait(leaving=0)
        self._file.close()

    def _queue_held(self, until: int) -> None:
        """A frame waits for the next one, which tells how long it lasts."""
        if self._held is not None and self._held.pts is not None:
            self._durations[self._held.pts] = until - self._held.pts
            self._burst.append(self._held)

    def _submit(self) -> None:
        self._encoding.append(_encoder.submit(self._encode, self._burst))
        self._burst = []

    def _wait(self, leaving: int) -> None:
        while len(self._encoding) > leaving:
            self._encoding.popleft().result()

    def _encode(self, frames: list[av.VideoFrame | None]) -> None:
        for frame in frames:
            for packet in self._stream.encode(frame):
                packet.duration = self._durations.pop(packet.pts or 0)
                self._file.mux(packet)
