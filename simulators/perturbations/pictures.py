"""Factors that degrade the picture of every camera. Their sizes are shares of it, whatever its resolution."""

import numpy as np
from PIL import Image, ImageFilter

from simulators.perturbations.effect import Effect
from simulators.perturbations.factor import MULTIPLE, SHARE, Amount, times

_GREY = 128


class _Blur(Effect):
    def image(self, pixels: np.ndarray, camera: str, step: int) -> np.ndarray:
        return np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(self.level / 100 * pixels.shape[1])))


class _Noise(Effect):
    def image(self, pixels: np.ndarray, camera: str, step: int) -> np.ndarray:
        return _as_pixels(pixels + 255 * self.level * self.random(camera, step).standard_normal(pixels.shape, "f"))


class _Brightness(Effect):
    def image(self, pixels: np.ndarray, camera: str, step: int) -> np.ndarray:
        return _as_pixels(np.arange(256) * self.level)[pixels]


class _Crop(Effect):
    def image(self, pixels: np.ndarray, camera: str, step: int) -> np.ndarray:
        height, width, _ = pixels.shape
        left, top, right, bottom = _window(self.random(camera), 1 - self.level)
        box = (left * width, top * height, right * width, bottom * height)
        return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR, box))


class _Occlusion(Effect):
    def image(self, pixels: np.ndarray, camera: str, step: int) -> np.ndarray:
        (height, width, _), covered = pixels.shape, pixels.copy()
        left, top, right, bottom = _window(self.random(camera), self.level**0.5)
        covered[round(top * height) : round(bottom * height), round(left * width) : round(right * width)] = _GREY
        return covered


def _window(random: np.random.Generator, side: float) -> tuple[float, float, float, float]:
    """Left, top, right and bottom of a window somewhere inside the picture. All are shares of its sides."""
    left, top = random.random(2) * (1 - side)
    return left, top, min(left + side, 1), min(top + side, 1)


def _as_pixels(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


BLUR = Amount(
    title="Blur",
    description="The standard deviation of a Gaussian blur, in percent of the picture's width.",
    unit="%",
    bounds=(0, 20),
    levels=(0.5, 2),
    words=lambda percent: f"With a blur of {percent:g}% of the picture's width",
    effect=_Blur,
)
NOISE = Amount(
    title="Pixel noise",
    description="The standard deviation of Gaussian noise on each pixel, as a share of the range from black to white.",
    unit=SHARE,
    bounds=(0, 1),
    levels=(0.1,),
    words=lambda share: f"With {100 * share:g}% pixel noise",
    effect=_Noise,
)
BRIGHTNESS = Amount(
    title="Brightness",
    description="A multiple of each pixel's value.",
    unit=MULTIPLE,
    neutral=1,
    bounds=(0, 4),
    levels=(0.5, 1.5),
    words=lambda multiple: f"At {times(multiple)} the brightness",
    effect=_Brightness,
)
CROP = Amount(
    title="Crop",
    description="The share of the width and height that is cut away. The rest is enlarged to fill the picture.",
    unit=SHARE,
    bounds=(0, 0.9),
    levels=(0.1,),
    words=lambda share: f"With the picture cropped by {100 * share:g}%",
    effect=_Crop,
)
OCCLUSION = Amount(
    title="Occlusion",
    description="The share of the picture's area that a grey patch covers.",
    unit=SHARE,
    bounds=(0, 1),
    levels=(0.1,),
    words=lambda share: f"With {100 * share:g}% of the picture covered",
    effect=_Occlusion,
)
