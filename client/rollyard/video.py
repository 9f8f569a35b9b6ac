"""Decodes the frames of a video file."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from rollyard.pictures import decode_picture

STEP_TOLERANCE = 0.03  # of a step: how far rounding can move a kept frame from its step's time
BEFORE_ALL = -1e9  # seconds. A video may begin before zero
_PICTURE_CODECS = ("mjpeg", "png")


def open_video(path: Path) -> tuple[InputContainer, VideoStream]:
    # The format is named because FFmpeg would otherwise follow a playlist to other files.
    file = av.open(str(path), format="mp4")
    if not file.streams.video or file.streams.video[0].codec_context is None:
        file.close()
        raise ValueError("it holds no video in a known codec")
    # Otherwise damage is painted over. H.264's decoder marks such frames, and would take an open GOP for damage.
    if (context := file.streams.video[0].codec_context).name != "h264":
        context.options = {"err_detect": "explode"}
    return file, file.streams.video[0]


def decode(file: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    for frame in file.decode(stream):
        if frame.time is None:
            raise ValueError("a frame has no time")
        if frame.is_corrupt:
            raise ValueError(f"the frame at {frame.time:.2f} s is damaged")
        yield frame


def read_frames(path: Path, from_seconds: float = 0.0) -> Generator[np.ndarray, None, None]:
    file, stream = open_video(path)
    with file:
        stream.codec_context.thread_count = 1
        if from_seconds > 0:
            file.seek(int(from_seconds * av.time_base))  # to the keyframe before
        for frame in decode(file, stream):
            if frame.time >= from_seconds:
                yield frame.to_ndarray(format="rgb24")


def read_steps(
    path: Path, steps: Sequence[int], control_dt: float, *, seek_each: bool = False
) -> Generator[np.ndarray, None, None]:
    """The frames of these steps, from a file that may hold others before, between and after them."""
    file, stream = open_video(path)
    with file:
        stream.codec_context.thread_count = 1
        timed = None
        for step in steps:
            earliest, latest = ((step + side * STEP_TOLERANCE) * control_dt for side in (-1, 1))
            # With B-frames, seeking can land on a keyframe that is shown too late.
            for target in (latest, latest - 1, BEFORE_ALL):
                if timed is None or seek_each:
                    file.seek(int(target * av.time_base))
                    timed = _timed(file, stream)
                seconds, frame = next((each for each in timed if each[0] >= earliest), (np.inf, None))
                if seconds <= latest:
                    break
                timed = None
            else:
                raise ValueError(f"it has no frame for step {step}")
            if isinstance(frame, av.VideoFrame):
                yield frame.to_ndarray(format="rgb24")
            else:
                yield decode_picture(bytes(frame or b""))


def _timed(file: InputContainer, stream: VideoStream) -> Iterator[tuple[float, av.VideoFrame | av.Packet]]:
    if stream.codec_context.name in _PICTURE_CODECS:
        return ((float(each.pts * each.time_base), each) for each in file.demux(stream) if each.pts is not None)
    return ((frame.time, frame) for frame in decode(file, stream))
