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


def _log_uniform(rng: Generator, low: float, high: float) -> float:
    """Mild faults are as common as severe ones."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _blur(image: Image.Image, rng: Generator) -> Image.Image:
    radius = max(1.8, max(image.size) * _log_uniform(rng, 0.004, 0.016))
    return image.filter(ImageFilter.GaussianBlur(radius))


def _motion_blur(image: Image.Image, rng: Generator) -> Image.Image:
    """Along a path that may bend, as a shaking hand's does."""
    reach = max(4, round(max(image.size) * _log_uniform(rng, 0.008, 0.035)))
    times = np.linspace(-1, 1, min(2 * reach + 1, 49))
    path = (times + 1j * rng.uniform(-0.6, 0.6) * (times**2 - 0.5)) * np.exp(1j * rng.uniform(0, math.pi))
    offsets = np.rint(reach * (1 + np.stack([path.real, path.imag], axis=1).clip(-1, 1))).astype(int)
    padded = np.pad(np.asarray(image), ((reach, reach), (reach, reach), (0, 0)), mode="edge")
    total = np.zeros((image.height, image.width, 3), np.uint16)
    for left, top in offsets:
        total += padded[top : top + image.height, left : left + image.width]
    return _image(total / np.float32(len(offsets)))


def _noise(image: Image.Image, rng: Generator) -> Image.Image:
    """From fine to coarse grain, and from grey to coloured."""
    size = rng.uniform(1, 2)
    shape = math.ceil(image.height / size), math.ceil(image.width / size)
    fields = (Image.fromarray(rng.standard_normal(shape, dtype=np.float32)) for _ in range(4))
    grain = np.stack([np.asarray(field.resize(image.size)) for field in fields], axis=2)
    colour = rng.uniform(0, math.pi / 2)
    mixed = math.cos(colour) * grain[..., :1] + math.sin(colour) * grain[..., 1:]
    return _image(_pixels(image) + mixed * _log_uniform(rng, 9, 40))


def _compression_artifacts(image: Image.Image, rng: Generator) -> Image.Image:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=round(_log_uniform(rng, 4, 14)))
    return Image.open(encoded).convert("RGB")


def _high_contrast(image: Image.Image, rng: Generator) -> Image.Image:
    return _with_gain(image, rng.uniform(1.8, 3.2), pivot=_brightness(image))


def _low_contrast(image: Image.Image, rng: Generator) -> Image.Image:
    return _with_gain(image, rng.uniform(0.2, 0.5), pivot=rng.uniform(110, 170))


def _overexposure(image: Image.Image, rng: Generator) -> Image.Image:
    # The gain follows the image's own brightness: a fixed one would only repair a dark photo.
    gain = max(1.5, _log_uniform(rng, 185, 400) / _brightness(image))
    return _image(_pixels(image) * gain + rng.uniform(0, 25))


def _underexposure(image: Image.Image, rng: Generator) -> Image.Image:
    """Even the highlights are dim. A camera's tone curve deepens the shadows further."""
    levels = (_pixels(image) / 255) ** rng.uniform(1, 1.5)
    return _image(levels * min(165.0, _log_uniform(rng, 20, 65) / max(float(levels.mean()), 1e-3)))


def _low_light(image: Image.Image, rng: Generator) -> Image.Image:
    """Unlike underexposure: deep shadows beside kept highlights, a warm or cold cast, and some grain."""
    levels = _pixels(image) / 255
    light = levels.max(axis=2, keepdims=True) ** rng.uniform(1.5, 4)
    gain = min(255.0, _log_uniform(rng, 15, 60) / max(float((levels * light).mean()), 1e-3))
    cast = 1 + rng.uniform(-0.2, 0.2) * np.array([-1, 0, 1], np.float32)
    grain = rng.standard_normal(levels.shape, dtype=np.float32) * rng.uniform(0, 3)
    return _image(levels * light * gain * cast + grain)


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
