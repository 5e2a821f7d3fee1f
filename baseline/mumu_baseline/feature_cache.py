"""A cache on disk of what a frozen image encoder makes of each image."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mumu_baseline.runs import INHERITED_FILE, Run, digest_of
from mumu_baseline.runtime.backbones.base import ImageFeatures
from mumu_baseline.runtime.images import ImageGeometry
from mumu_baseline.runtime.settings import Architecture
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.files import file_stamp
from mumu_scoring.common.project_files import cache_folder


@dataclass(frozen=True)
class FeatureCache:
    folder: Path
    dtype: torch.dtype = torch.float32
    """Of the grids that it gives."""
    read_only: bool = False

    @classmethod
    def of(
        cls, run: Run, architecture: Architecture, precision: str, *, read_only: bool = False
    ) -> "FeatureCache | None":
        if not run.config.train.cache_features:
            return None
        base = Path(run.checkpoint.name)
        stamps = [file_stamp(path) for path in sorted(base.iterdir())] if base.is_dir() else []
        stamps += [file_stamp(path) for path in run.folder.glob(INHERITED_FILE)]
        pixels = architecture.image_size, architecture.mean, architecture.std, architecture.resample
        layers = architecture.grid_layers, architecture.smooth_positions, architecture.tag_statistics
        key = digest_of(str(base), run.info.base_revision, stamps, pixels, precision, layers)
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        return cls(cache_folder() / "features" / key, dtype, read_only)

    def entry(self, image: Path, variant: object = None) -> Path:
        key = digest_of(file_stamp(image), variant)
        return self.folder / key[:2] / f"{key}.safetensors"

    def read(
        self, path: Path, variant: object, *, with_grid: bool
    ) -> tuple[ImageFeatures, ImageGeometry] | None:
        try:
            with safe_open(self.entry(path, variant), "pt") as stored:
                grid = (
                    self._unpack(stored.get_tensor("grid"), stored.get_tensor("grid_range"))
                    if with_grid
                    else None
                )
                tokens, geometry = stored.get_tensor("features").clone(), stored.get_tensor("frame").tolist()
                names = stored.keys()
                statistics = stored.get_tensor("statistics").clone() if "statistics" in names else None
        except (OSError, SafetensorError):
            return None
        return ImageFeatures(tokens[None], grid, statistics), ImageGeometry(*geometry)

    def write(
        self, path: Path, variant: object, features: ImageFeatures, geometry: ImageGeometry
    ) -> ImageFeatures:
        numbers = torch.tensor([geometry.width, geometry.height, geometry.orientation])
        stored = {"features": features.tokens[0], "frame": numbers}
        if features.statistics is not None:
            stored["statistics"] = features.statistics
        if features.grid is not None:
            stored["grid"], stored["grid_range"] = _pack(features.grid[0].float())
            features = features._replace(grid=self._unpack(stored["grid"], stored["grid_range"]))
        if not self.read_only:
            with atomic_file(self.entry(path, variant)) as scratch:
                save_file({name: value.cpu().contiguous() for name, value in stored.items()}, scratch)
        return features

    def _unpack(self, levels: Tensor, ranges: Tensor) -> Tensor:
        low, step = ranges.to(self.dtype)
        return levels.to(self.dtype).mul_(step).add_(low)[None]


def _pack(grid: Tensor) -> tuple[Tensor, Tensor]:
    """A byte for each value, between its channel's extremes: a quarter of the room, and of the reading."""
    low, high = grid.flatten(0, 1).aminmax(dim=0)
    step = ((high - low) / 255).clamp_min(1e-8)
    return ((grid - low) / step).round().to(torch.uint8), torch.stack([low, step])
