"""Degraded copies of an image, one recipe for each quality tag. Splitting and training share them.

No recipe moves a pixel, so boxes stay valid. Blur grows with the image, so that it survives resizing.
"""

import io
import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import did_you_mean

Generator = np.random.Generator


def _image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.clip(np.rint(pixels), 0, 255).astype(np.uint8))


def _pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image, dtype=np.float32)


def _with_gain(image: Image.Image, gain: float, pivot: float = 0.0) -> Image.Image:
    levels = np.clip(np.rint((np.arange(256) - pivot) * gain + pivot), 0, 255)
    return image.point(levels.astype(int).tolist() * 3)


def _brightness(image: Image.Image) -> float:
    return max(1.0, float(np.asarray(image.convert("L")).mean()))


def _blur(image: Image.Image, rng: Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(max(1.5, max(image.size) * rng.uniform(0.008, 0.018))))


def _motion_blur(image: Image.Image, rng: Generator) -> Image.Image:
    reach = max(3, round(max(image.size) * rng.uniform(0.018, 0.035)))
    angle = rng.uniform(0, math.pi)
    padded = np.pad(np.asarray(image), ((reach, reach), (reach, reach), (0, 0)), mode="edge")
    steps = np.linspace(-reach, reach, min(2 * reach + 1, 49))
    total = np.zeros((image.height, image.width, 3), np.uint16)
    for step in steps:
        left, top = reach + round(step * math.cos(angle)), reach + round(step * math.sin(angle))
        total += padded[top : top + image.height, left : left + image.width]
    return _image(total / np.float32(len(steps)))


def _noise(image: Image.Image, rng: Generator) -> Image.Image:
    grain = rng.standard_normal((image.height, image.width, 3), dtype=np.float32)
    return _image(_pixels(image) + grain * rng.uniform(24, 45))


def _compression_artifacts(image: Image.Image, rng: Generator) -> Image.Image:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=int(rng.integers(3, 9)))
    return Image.open(encoded).convert("RGB")


def _high_contrast(image: Image.Image, rng: Generator) -> Image.Image:
    return _with_gain(image, rng.uniform(2.2, 3.2), pivot=_brightness(image))


def _low_contrast(image: Image.Image, rng: Generator) -> Image.Image:
    return _with_gain(image, rng.uniform(0.2, 0.4), pivot=128)


def _overexposure(image: Image.Image, rng: Generator) -> Image.Image:
    # The gain follows the image's own brightness: a fixed one would only repair a dark photo.
    gain = max(1.6, rng.uniform(250, 320) / _brightness(image))
    return _image(_pixels(image) * gain + 25)


def _underexposure(image: Image.Image, rng: Generator) -> Image.Image:
    return _with_gain(image, min(0.45, rng.uniform(32, 52) / _brightness(image)))


def _low_light(image: Image.Image, rng: Generator) -> Image.Image:
    """Unlike underexposure: deep shadows beside kept highlights, a cold cast and sensor grain."""
    deepened = (_pixels(image) / 255) ** rng.uniform(1.8, 2.4)
    muted = 0.6 * deepened + 0.4 * deepened.mean(axis=2, keepdims=True)
    gain = min(200.0, rng.uniform(16, 28) / max(float(muted.mean()), 1e-3))
    grain = rng.standard_normal(muted.shape, dtype=np.float32) * 3
    return _image(muted * gain * np.array([0.85, 0.95, 1.25], np.float32) + grain)


_RECIPES: dict[str, Callable[[Image.Image, Generator], Image.Image]] = {
    "blur": _blur,
    "compression_artifacts": _compression_artifacts,
    "high_contrast": _high_contrast,
    "low_contrast": _low_contrast,
    "low_light": _low_light,
    "motion_blur": _motion_blur,
    "noise": _noise,
    "overexposure": _overexposure,
    "underexposure": _underexposure,
}
DEGRADATION_TAGS = tuple(_RECIPES)


def eight_bit_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB. Pillow's own conversion clips 16-bit grey to white."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def degrade(image: Image.Image, tag: str, rng: Generator) -> Image.Image:
    """Return an RGB copy of the same size, without metadata, that has the fault which `tag` names."""
    if tag not in _RECIPES:
        raise MumuError(f'No degradation makes the tag "{tag}".{did_you_mean(tag, DEGRADATION_TAGS)}')
    degraded = _RECIPES[tag](eight_bit_rgb(image), rng)
    degraded.info = {}
    return degraded
