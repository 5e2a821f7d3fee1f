"""The three costs that a submission declares. Measuring them needs no torch in this process."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mumu_baseline.runtime.predictor import Predictor
from mumu_ingestion.profiling import Profile, profile_package
from mumu_scoring.metrics.efficiency import efficiency
from mumu_scoring.predictions import ModelInfo
from mumu_scoring.rules import Rules

logger = logging.getLogger(__name__)

_PROFILED_IMAGES = 3


def measure(package: Path, images: Sequence[Path], *, sandbox: bool = False) -> Profile:
    logger.info("Measuring parameters, GFLOPs and peak memory.")
    # Decoding the largest image takes the most memory, and the size of its file is a cheap guess at that.
    chosen = [*images[: _PROFILED_IMAGES - 1], max(images, key=lambda path: path.stat().st_size)]
    return profile_package(package, list(dict.fromkeys(chosen)), sandbox=sandbox)


def declared_figures(profile: Profile) -> ModelInfo:
    return _rounded_up(profile.parameters_m, profile.gflops_224, profile.peak_memory_gb)


def _rounded_up(*figures: float) -> ModelInfo:
    """Rounding up never understates."""
    return ModelInfo(*(math.ceil(value * 1000) / 1000 for value in figures))


def count_costs(model: Any) -> ModelInfo:
    """Of a torch model without LoRA, in this process, by the organizers' counter. Memory is left at 0."""
    from mumu_ingestion.child.tracing import TorchTrace
    from mumu_ingestion.child.weight_inventory import WeightInventory

    predictor = Predictor(model)
    trace = TorchTrace(inventory := WeightInventory(predictor))
    with trace.watching():
        predictor.forward_224()
    # The inventory also holds every other model of this process. A buffer counts if it serves as a weight.
    tables = (buffer for buffer in model.buffers() if inventory.find(buffer) in trace.cheapest_call)
    parameters = sum(tensor.numel() for tensor in (*model.parameters(), *tables))
    return _rounded_up(parameters / 1e6, trace.macs / 1e9, 0)


def log_costs(model: Any, rules: Rules) -> None:
    if not logger.isEnabledFor(logging.INFO):  # Counting takes a second.
        return
    costs, coefficients = count_costs(model), rules.efficiency.coefficients
    logger.info(
        "The model has %.1f M parameters and %.2f GFLOPs at 224 pixels, so E is %.3f%s.",
        *(costs.parameters_m, costs.gflops_224, efficiency(costs, coefficients)),
        " before its memory, which `mumu pack` measures" if coefficients.alpha else "",
    )
    if costs.parameters_m > (limit := rules.limits.parameters_m):
        logger.warning("The rules allow %g M parameters, so a submission of it will be rejected.", limit)
