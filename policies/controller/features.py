"""Features of a vision-language model: what defines them, and how they travel. Imports no torch."""

import base64
import io
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from PIL import Image

from rollyard.specs import Frozen

NAME_MARK = "{name}"
KEY_VARIABLE = "ROLLYARD_FEATURE_KEY"

Pooling = Literal["last", "mean", "image"]


class FeatureSpec(Frozen):
    """Equal specs give equal features."""

    vlm: str  # a name on the Hugging Face Hub, or a folder
    image_size: int
    question: str
    layer: int | None  # None is 70% of the way through
    pooling: Pooling


@dataclass(frozen=True)
class Features:
    """float32, each value exactly a bfloat16."""

    feat: np.ndarray
    base: np.ndarray | None = None  # without the adapter, where there is one
    tokens: int = 1  # the hidden states that stand side by side in it


class FeatureSource(Protocol):
    def ask(self, frame: np.ndarray, name: str) -> Features: ...


def pack_bfloat16(values: np.ndarray) -> str:
    return base64.b64encode((values.astype(np.float32).view(np.uint32) >> 16).astype("<u2").tobytes()).decode()


def unpack_bfloat16(text: str) -> np.ndarray:
    """A bfloat16 is the upper half of a float32."""
    return (np.frombuffer(base64.b64decode(text, validate=True), "<u2").astype(np.uint32) << 16).view(np.float32)


def pack_frame(frame: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def unpack_frame(text: str, max_pixels: int) -> np.ndarray:
    with Image.open(io.BytesIO(base64.b64decode(text, validate=True)), formats=["PNG", "JPEG"]) as image:
        if image.width * image.height > max_pixels:
            raise ValueError(f"it has {image.width} × {image.height} pixels, and the limit is {max_pixels:,}")
        return np.asarray(image.convert("RGB"))
