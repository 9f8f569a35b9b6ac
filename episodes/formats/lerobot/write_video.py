"""Video as LeRobot reads it: a constant rate, and keyframes close together, since training seeks at random."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from episodes.video import add_h264_stream
from rollyard.specs import CameraSpec

# Lossy video takes LeRobot's own interval. Lossless keyframes are so large that they are kept further apart.
_KEYFRAME_EVERY, _LOSSLESS_KEYFRAME_EVERY = 2, 10


def video_info(camera: CameraSpec, fps: float, crf: int | None) -> dict[str, Any]:
    """The `info` of a camera's feature. A `crf` of None means lossless."""
    return {
        "video.height": camera.height,
        "video.width": camera.width,
        "video.codec": "h264",
        "video.pix_fmt": "gbrp" if crf is None else "yuv420p",
        "video.is_depth_map": False,
        "video.fps": fps,
        "video.channels": 3,
        "has_audio": False,
    }


class VideoFile:
    def __init__(self, path: Path, camera: CameraSpec, rate: Fraction, crf: int | None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.frames = self.bytes = 0
        self._file = av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"})
        options = {"preset": "veryfast", "bf": "0", "forced-idr": "1"}
        if crf is None:
            options |= {"qp": "0", "g": str(_LOSSLESS_KEYFRAME_EVERY)}
        else:
            options |= {"crf": str(crf), "g": str(_KEYFRAME_EVERY)}
        self._stream = add_h264_stream(self._file, camera.height, camera.width, rate, options, lossless=crf is None)
        self._stream.codec_context.time_base = 1 / rate

    def add(self, pixels: np.ndarray, *, starts_episode: bool) -> None:
        frame = av.VideoFrame.from_ndarray(np.array(pixels, order="C"), format="rgb24")
        frame.pts = self.frames
        if starts_episode:
            frame.pict_type = av.video.frame.PictureType.I
        self.frames += 1
        self._write(self._stream.encode(frame))

    def close(self) -> None:
        self._write(self._stream.encode())
        self._file.close()

    def _write(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.duration = 1  # or the file's mean rate, from which torchcodec finds a frame, comes out wrong
            self.bytes += packet.size
            self._file.mux(packet)
