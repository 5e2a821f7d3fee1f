"""A cache on disk of what a frozen image encoder makes of each image."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.arrays import Array
from mumu_baseline.runtime.images import ImageGeometry
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.models.features import ImageFeatures
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.project_files import cache_folder


@dataclass(frozen=True)
class FeatureCache:
    """An entry is named by the encoder's weights, the image's content, and the degradation that it got."""

    folder: Path
    dtype: torch.dtype
    """Of the grids that it gives."""

    @classmethod
    def of(cls, model: UnifiedModel, precision: str) -> Self:
        """The `model` is in float32, and will run in `precision`."""
        weights = hashlib.sha256()
        for module in model.image_encoder_modules():
            for tensor in module.state_dict().values():
                weights.update(tensor.cpu().contiguous().numpy().data)
        key = digest_of(weights.hexdigest(), model.settings.architecture, precision)
        return cls(
            cache_folder() / "features" / key, torch.bfloat16 if precision == "bfloat16" else torch.float32
        )

    def entry(self, image: Path, degradation: object) -> Path:
        key = digest_of(fingerprint(image), degradation)
        return self.folder / key[:2] / f"{key}.safetensors"

    def read(
        self, image: Path, degradation: object, with_grid: bool
    ) -> tuple[ImageFeatures, ImageGeometry] | None:
        try:
            with safe_open(self.entry(image, degradation), "pt") as file:
                names = set(file.keys()) - (set() if with_grid else {"grid", "grid_range"})
                stored = {name: file.get_tensor(name) for name in names}
        except (OSError, SafetensorError):
            return None
        if with_grid and "grid" not in stored:
            return None
        return self._features(stored), ImageGeometry(*stored["geometry"].tolist())

    @torch.no_grad()
    def features(
        self,
        model: UnifiedModel,
        content: ImageFeatures | Array,
        image: Path,
        degradation: object,
        geometry: ImageGeometry,
        with_grid: bool,
    ) -> ImageFeatures:
        """`content` is what `read` gave, or else the pixels, which are encoded and stored now."""
        if isinstance(content, ImageFeatures):
            return content.to(model.device)
        # One at a time, so that what is stored does not depend on the batch that first needed it.
        (features,) = model.encode(content[None])
        stored = {
            "tokens": features.tokens,
            "geometry": torch.tensor([geometry.width, geometry.height, geometry.orientation]),
        }
        if features.statistics is not None:
            stored["statistics"] = features.statistics
        if with_grid and features.grid is not None:
            stored["grid"], stored["grid_range"] = _quantize(features.grid.float())
        with atomic_file(self.entry(image, degradation)) as scratch:
            save_file({name: tensor.cpu().contiguous() for name, tensor in stored.items()}, scratch)
        return self._features(stored)

    def _features(self, stored: dict[str, Tensor]) -> ImageFeatures:
        grid, statistics = None, stored.get("statistics")
        if "grid" in stored:
            low, step = stored["grid_range"].to(self.dtype)
            grid = stored["grid"].to(self.dtype).mul_(step).add_(low)
        return ImageFeatures(
            stored["tokens"].clone(), grid, None if statistics is None else statistics.clone()
        )


def _quantize(grid: Tensor) -> tuple[Tensor, Tensor]:
    """A byte for each value, between its channel's extremes: a quarter of the room, and of the reading."""
    low, high = grid.flatten(0, -2).aminmax(dim=0)
    step = ((high - low) / 255).clamp_min(1e-8)
    return ((grid - low) / step).round().to(torch.uint8), torch.stack([low, step])
