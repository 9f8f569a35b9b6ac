"""Opens frames that are JPEG or PNG files. A preview and a recording decode them here, and so show the same pixels."""

from io import BytesIO

import numpy as np
from PIL import Image


def open_picture(data: bytes) -> Image.Image:
    """Reads only its header."""
    try:
        return Image.open(BytesIO(data), formats=["PNG", "JPEG"])
    except Image.UnidentifiedImageError as error:
        raise ValueError("a frame is neither PNG nor JPEG") from error


def decode_picture(data: bytes) -> np.ndarray:
    """FFmpeg's JPEG decoder differs by a few levels from libjpeg, which Pillow, OpenCV and TensorFlow use."""
    return np.array(open_picture(data).convert("RGB"))
