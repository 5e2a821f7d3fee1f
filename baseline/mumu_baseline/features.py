"""A cache on disk of what a frozen image encoder makes of each image."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from mumu_baseline.runs import BASE_FOLDER, Run, digest_of
from mumu_baseline.runtime.images import Frame
from mumu_baseline.runtime.settings import Architecture
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.project_files import cache_folder


def file_stamp(path: Path) -> tuple[str, int, int]:
    """Changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return str(path), -1, -1
    return str(path.resolve()), status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class FeatureCache:
    folder: Path

    @classmethod
    def of(cls, run: Run, architecture: Architecture, precision: str) -> "FeatureCache | None":
        if not run.config.train.cache_features:
            return None
        base = Path(run.info.base_model or run.folder / BASE_FOLDER)
        stamps = [file_stamp(path) for path in sorted(base.iterdir())] if base.is_dir() else []
        pixels = architecture.image_size, architecture.mean, architecture.std, architecture.resample
        return cls(
            cache_folder()
            / "features"
            / digest_of(str(base), run.info.base_revision, stamps, pixels, precision)
        )

    def entry(self, image: Path, variant: object = None) -> Path:
        """Where the features of `image` go. `variant` names what was done to its pixels."""
        key = digest_of(file_stamp(image), variant)
        return self.folder / key[:2] / f"{key}.safetensors"


def read_features(entry: Path | None) -> tuple[torch.Tensor, Frame] | None:
    if entry is None:
        return None
    try:
        stored = load_file(entry)
    except (OSError, SafetensorError):
        return None
    return stored["features"].clone(), Frame(*stored["frame"].tolist())


def write_features(entry: Path, features: torch.Tensor, frame: Frame) -> None:
    numbers = torch.tensor([frame.width, frame.height, frame.orientation])
    with atomic_file(entry) as scratch:
        save_file({"features": features.cpu().contiguous(), "frame": numbers}, scratch)
