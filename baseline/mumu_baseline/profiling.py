"""The three costs that a submission declares. Measuring them needs no torch in this process."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from mumu_ingestion.profiling import Profile, profile_package
from mumu_scoring.predictions import ModelInfo

logger = logging.getLogger(__name__)

_PROFILED_IMAGES = 3


def measure(package: Path, images: Sequence[Path], *, sandbox: bool = False) -> Profile:
    logger.info("Measuring parameters, GFLOPs and peak memory.")
    # Decoding the largest image takes the most memory, and the size of its file is a cheap guess at that.
    chosen = [*images[: _PROFILED_IMAGES - 1], max(images, key=lambda path: path.stat().st_size)]
    return profile_package(package, list(dict.fromkeys(chosen)), sandbox=sandbox)


def declared_figures(profile: Profile) -> ModelInfo:
    """Rounding up never understates."""
    figures = profile.parameters_m, profile.gflops_224, profile.peak_memory_gb
    return ModelInfo(*(math.ceil(value * 1000) / 1000 for value in figures))
