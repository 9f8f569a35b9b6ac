"""Decodes the frames of a video file."""

from collections.abc import Generator, Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream


def open_video(path: Path) -> tuple[InputContainer, VideoStream]:
    # The format is named because FFmpeg would otherwise follow a playlist to other files.
    file = av.open(str(path), format="mp4")
    if not file.streams.video or file.streams.video[0].codec_context is None:
        file.close()
        raise ValueError("it holds no video in a known codec")
    file.streams.video[0].codec_context.options = {"err_detect": "explode"}  # or damage is painted over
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
