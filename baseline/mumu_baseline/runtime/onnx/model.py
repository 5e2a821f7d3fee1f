"""The exported model. One graph holds the image encoder and all heads."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..findings import Findings, read_findings
from ..settings import Settings
from . import GRAPHS_FILE, GRAPHS_FORMAT
from .backbone import OnnxBackbone
from .graphs import Arrays, Graph


def image_file(size: int) -> str:
    return f"image_{size}.onnx"


class OnnxFeatures(NamedTuple):
    tokens: np.ndarray
    """[1, tokens, width], for the language model."""
    outputs: Arrays
    """The heads' outputs, named `HEAD.OUTPUT`."""


class OnnxHead:
    needs_grid = False

    def __init__(self, name: str, names: Sequence[str]) -> None:
        self._prefix, self._names = f"{name}.", names

    def find(self, images: Sequence[OnnxFeatures], settings: Settings) -> list[Findings]:
        return [found for image in images for found in read_findings(self._own(image.outputs), self._names)]

    def _own(self, outputs: Arrays) -> Arrays:
        prefix = self._prefix
        return {name.removeprefix(prefix): each for name, each in outputs.items() if name.startswith(prefix)}


class OnnxModel:
    needs_grid = False
    predicting = nullcontext

    def __init__(self, folder: Path, settings: Settings) -> None:
        described = json.loads((folder / GRAPHS_FILE).read_bytes())
        if (version := described["format_version"]) > GRAPHS_FORMAT:
            raise ValueError(f"{folder} has format version {version}, which is newer than this code.")
        self.backbone = OnnxBackbone(folder, described["language"])
        self.heads = {name: OnnxHead(name, names) for name, names in described["heads"].items()}
        self._folder, size = folder, settings.architecture.image_size
        self._graphs = {size: Graph(folder / image_file(size))}

    def encode(self, pixels: np.ndarray) -> list[OnnxFeatures]:
        """uint8 [images, 3, size, size] -> each image's features."""
        size = pixels.shape[-1]
        # Shapes are fixed, so the size that GFLOPs are counted on has its own graph over the same weights.
        if size not in self._graphs:
            self._graphs[size] = Graph(self._folder / image_file(size))
        outputs = [self._graphs[size].run({"pixels": np.ascontiguousarray(image[None])}) for image in pixels]
        return [OnnxFeatures(each.pop("image"), each) for each in outputs]
