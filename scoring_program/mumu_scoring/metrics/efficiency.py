"""E, the factor by which a model's cost lowers its score."""

from mumu_scoring.predictions import ModelInfo
from mumu_scoring.rules import Coefficients


def efficiency(model: ModelInfo, coefficients: Coefficients) -> float:
    memory = coefficients.alpha * model.peak_memory_gb
    return 1 / (1 + memory + coefficients.beta * model.parameters_m + coefficients.gamma * model.gflops_224)
